"""Segmentation losses on class ids, which score each class of each example."""

from typing import Unpack

import tensorflow as tf

from tfweighted._batch import Batch, LabelKind
from tfweighted._batch.class_kinds import ClassIds
from tfweighted._core import arguments, assertions
from tfweighted._core.serialization import register
from tfweighted._core.tally import DEFAULT, Weighting
from tfweighted._core.tensors import at_rank, size
from tfweighted._core.types import DTypeLike, Size
from tfweighted.losses import numerics
from tfweighted.losses.base import ClassLossOptions
from tfweighted.losses.overlap import OverlapLoss, Sums, sum_over


@register
class SparseDice(OverlapLoss):
    """`Dice` for each example and class, on class ids `[B, ...]` and predictions `[B, ..., C]`.

    A class's weight is the weight of its scores. Pixels labelled `ignore_class` are void, and if
    that is one of the classes, it gets no score.

    Args:
        from_logits: whether to apply a softmax to the predictions first.
        smooth: softens the score of a small or missing class.
        axis: the class axis of the predictions.
        whole_batch: gives one score for all examples and classes together, as Keras's `Dice` does
            on one-hot labels. All weights then act inside the sums.

    >>> loss = tfw.losses.SparseDice(class_weight=[1, 10], ignore_class=255)
    >>> print(f"{loss([[0, 1, 255]], [[[0.8, 0.2], [0.6, 0.4], [0.5, 0.5]]]):.3f}")
    2.667
    """

    label_kind = "class_ids"

    def __init__(
        self,
        from_logits: bool = False,
        smooth: float = 0.0,
        axis: int = -1,
        reduction: str | None = DEFAULT,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        *,
        whole_batch: bool = False,
        **options: Unpack[ClassLossOptions],
    ) -> None:
        super().__init__(reduction, name, dtype, **options)
        self._set_options(from_logits, smooth, whole_batch)
        self.axis = axis

    def _describe_labels(self) -> LabelKind:
        return ClassIds(axis=self.axis, scores_examples=True)

    def _sum(self, batch: Batch, weighting: Weighting, axes: list[int]) -> Sums:
        # A pixel's probabilities are `shares * scale`. Neither they nor one-hot labels are held.
        if self.from_logits:
            shares = numerics.shifted_exponentials(batch.y_pred).values
            scale = 1 / tf.reduce_sum(shares, -1)
        else:
            shares = numerics.probabilities(batch.y_pred)
            # A NaN must show even if its class has no weight.
            has_nan = tf.math.is_nan(tf.reduce_sum(shares, -1))
            scale = assertions.nan_where(has_nan, tf.ones([], shares.dtype))
        ids, pixels = batch.y_true, weighting.map(lambda x: x[..., 0])
        weights, scale = pixels.apply(tf.ones_like(scale)), pixels.apply(scale)
        return Sums(
            overlap=_sum_by_class(numerics.pick(shares, ids) * scale, ids, size(shares, -1)),
            true=_sum_by_class(weights, ids, size(shares, -1)),
            predicted=sum_over(shares * scale[..., None], axes),
        )

    def _pixel_axes(self, rank: int) -> list[int]:
        if rank < 3:
            raise ValueError(
                "`y_pred` must have a batch axis, one or more axes of pixels, and a class axis. "
                f"Received: a tensor of rank {rank}"
            )
        return list(range(1, rank - 1))

    def _class_weighting(self, y_pred: tf.Tensor) -> Weighting:
        num_classes, weights = size(y_pred, -1), None
        if self._class_weights is not None:
            ignored_classes = self._label_options.ignored_classes
            weights = self._class_weights.table(num_classes, y_pred.dtype, ignored_classes)[None]
        classes = tf.range(num_classes, dtype=tf.int64)[None]
        ignored = self._describe_labels().ignored(classes, self._label_options)
        return Weighting(weights, None if ignored is None else ~ignored)


@register
class SparseTversky(SparseDice):
    """Like `SparseDice`, with separate costs for the two kinds of error.

    Args:
        alpha: the weight of false positives.
        beta: the weight of false negatives. With both at 0.5, this is `SparseDice`.

    >>> loss = tfw.losses.SparseTversky(alpha=0.3, beta=0.7)
    >>> print(f"{loss([[0, 1]], [[[1.0, 0.0], [1.0, 0.0]]]):.4f}")
    0.6154
    """

    def __init__(
        self,
        alpha: float = 0.5,
        beta: float = 0.5,
        from_logits: bool = False,
        smooth: float = 0.0,
        axis: int = -1,
        reduction: str | None = DEFAULT,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        *,
        whole_batch: bool = False,
        **options: Unpack[ClassLossOptions],
    ) -> None:
        super().__init__(
            from_logits, smooth, axis, reduction, name, dtype, whole_batch=whole_batch, **options
        )
        self.alpha = arguments.non_negative("alpha", alpha)
        self.beta = arguments.non_negative("beta", beta)


def _sum_by_class(values: tf.Tensor, ids: tf.Tensor, num_classes: Size) -> tf.Tensor:
    """Sums one value per pixel into `[examples, classes]`."""
    rows = size(ids, 0)
    offsets = at_rank(tf.range(rows) * num_classes, ids.shape.rank)
    # The values are added one at a time, which would stall in float32.
    sums = tf.math.unsorted_segment_sum(
        tf.cast(values, tf.float64), ids + offsets, rows * num_classes
    )
    return tf.cast(tf.reshape(sums, [rows, num_classes]), values.dtype)
