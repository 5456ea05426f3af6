"""Segmentation losses, which score how predictions and labels overlap."""

import math
from typing import NamedTuple, Unpack

import tensorflow as tf

from tfweighted._batch import Batch, LabelKind, shapes
from tfweighted._batch.class_kinds import Binary
from tfweighted._core import arguments, assertions
from tfweighted._core.extrema import at_least
from tfweighted._core.serialization import register
from tfweighted._core.tally import DEFAULT, Tally, Weighting
from tfweighted._core.tensors import size
from tfweighted._core.types import Axes, DTypeLike
from tfweighted.losses import numerics
from tfweighted.losses.base import LossOptions, WeightedLoss
from tfweighted.losses.formula import Scores


class _OverlapOptions(LossOptions, total=False):
    from_logits: bool
    smooth: float
    whole_batch: bool


class Sums(NamedTuple):
    """The weighted sums over the pixels that a score is made of."""

    overlap: tf.Tensor
    true: tf.Tensor
    predicted: tf.Tensor


class OverlapLoss(WeightedLoss):
    """The base of Dice's and Tversky's losses, on masks or on class ids.

    Weights that vary over the pixels act inside the sums, and other weights scale the scores.
    """

    # Dice's score is Tversky's with these two.
    alpha = beta = 0.5

    def _set_options(self, from_logits: bool, smooth: float, whole_batch: bool) -> None:
        self.from_logits, self.whole_batch = bool(from_logits), bool(whole_batch)
        self.smooth = arguments.non_negative("smooth", smooth)
        self._require_mean()

    def call(
        self, y_true: tf.Tensor, y_pred: tf.Tensor, mask: tf.Tensor | None = None
    ) -> tf.Tensor:
        """One loss per example, which is the weighted mean of its scores, for a subclass to use."""
        if mask is not None and self.label_kind == "class_ids":
            mask = tf.reduce_any(mask, -1, keepdims=True)
        losses, weighting = self._score_examples(Batch(y_true, y_pred, Weighting(mask=mask)))
        rank = losses.shape.rank
        return losses if rank == 1 else weighting.mean_over_last(losses, rank - 1)

    @property
    def _denominator_smooth(self) -> float | None:
        return self.smooth / 2 if self.whole_batch else None

    def _score_batch(self, batch: Batch) -> Scores | Tally:
        if not self.whole_batch:
            return self._score_examples(batch)
        self._require_mean()
        sums = self._sum(batch, batch.weighting, self._pixel_axes(batch.y_pred.shape.rank))
        classes = self._class_weighting(batch.y_pred)
        overlap = tf.reduce_sum(classes.apply(sums.overlap))
        errors = tf.reduce_sum(classes.apply(self._errors(sums)))
        return Tally(errors, overlap + errors)

    def _score_examples(self, batch: Batch) -> Scores:
        axes, dtype = self._pixel_axes(batch.y_pred.shape.rank), batch.y_pred.dtype
        pixels, scores = _split_weighting(batch, axes)
        sums = self._sum(batch, pixels, axes)
        hits = sums.overlap + self.smooth / 2
        # Rounding can make a sum of errors slightly negative.
        everything = at_least(hits + self._errors(sums), 0)
        is_empty = tf.equal(everything, 0)
        losses = 1 - tf.math.divide_no_nan(hits, everything) - tf.cast(is_empty, dtype)

        classes = self._class_weighting(batch.y_pred)
        if classes.mask is not None:
            scores = scores.masked(classes.mask)
        return Scores(losses, scores.scaled(classes.weights))

    def _errors(self, sums: Sums) -> tf.Tensor:
        false_positives, false_negatives = sums.predicted - sums.overlap, sums.true - sums.overlap
        return self.alpha * false_positives + self.beta * false_negatives

    def _require_mean(self) -> None:
        valid = self.weighted_reduction.divides or not self.whole_batch
        expected = "a mean under `whole_batch=True`, whose one score is a ratio of sums"
        arguments.check(valid, "reduction", self.weighted_reduction.value, expected)

    def _sum(self, batch: Batch, weighting: Weighting, axes: list[int]) -> Sums:
        """Sums over the axes of the pixels, under their `weighting`."""
        raise NotImplementedError

    def _pixel_axes(self, rank: int) -> list[int]:
        """The axes that one score sums over."""
        raise NotImplementedError

    def _class_weighting(self, y_pred: tf.Tensor) -> Weighting:
        """How much each class's score counts, shaped `[1, classes]`."""
        return Weighting()


@register
class Dice(OverlapLoss):
    """`1 - (2·Σ y·p + smooth) / (Σ y + Σ p + smooth)` for each example; 0 if both are empty.

    Args:
        axis: the axes that one score sums over; by default, all but the batch's.
        from_logits: whether to apply a sigmoid to the predictions first.
        smooth: softens the score of a small mask.
        whole_batch: gives one score for all examples together, as Keras's default does. It is
            still exact under any cut. All weights then act inside the sums.

    >>> print(f"{tfw.losses.Dice()([[1, 1, 0]], [[1.0, 0.0, 1.0]], [[1, 1, 0]]):.4f}")
    0.3333
    """

    def __init__(
        self,
        reduction: str | None = DEFAULT,
        name: str | None = None,
        axis: Axes | None = None,
        dtype: DTypeLike | None = None,
        *,
        from_logits: bool = False,
        smooth: float = 0.0,
        whole_batch: bool = False,
        **options: Unpack[LossOptions],
    ) -> None:
        super().__init__(reduction, name, dtype, **options)
        self._set_options(from_logits, smooth, whole_batch)
        arguments.check(axis is None or not whole_batch, "axis", axis, "None with `whole_batch`")
        self.axis = None if axis is None else shapes.as_axes(axis)
        expected = "a label outside the mask's 0 and 1. To leave out a class, give it weight zero"
        valid = {0, 1}.isdisjoint(self._label_options.ignored_classes)
        arguments.check(valid, "ignore_class", self.ignore_class, expected)

    def _describe_labels(self) -> LabelKind:
        return Binary()

    def _sum(self, batch: Batch, weighting: Weighting, axes: list[int]) -> Sums:
        y, p = batch.y_true, batch.y_pred
        p = tf.sigmoid(p) if self.from_logits else numerics.probabilities(p)
        return Sums(*(sum_over(weighting.apply(x), axes) for x in (y * p, y, p)))

    def _pixel_axes(self, rank: int) -> list[int]:
        if self.axis is None:
            return list(range(1, rank))
        axes = [axis % rank for axis in shapes.checked_axes(self.axis, rank, several=True)]
        expected = "other than the batch's: each example is scored alone, unless `whole_batch=True`"
        arguments.check(0 not in axes, "axis", self.axis, expected)
        return axes


@register
class Tversky(Dice):
    """Like `Dice`, with separate costs for the two kinds of error.

    Args:
        alpha: the weight of false positives.
        beta: the weight of false negatives. With both at 0.5, this is `Dice`.

    >>> print(f"{tfw.losses.Tversky(alpha=0.3, beta=0.7)([[1, 1]], [[1.0, 0.0]]):.4f}")
    0.4118
    """

    def __init__(
        self,
        alpha: float = 0.5,
        beta: float = 0.5,
        reduction: str | None = DEFAULT,
        name: str | None = None,
        axis: Axes | None = None,
        dtype: DTypeLike | None = None,
        **options: Unpack[_OverlapOptions],
    ) -> None:
        super().__init__(reduction, name, axis, dtype, **options)
        self.alpha = arguments.non_negative("alpha", alpha)
        self.beta = arguments.non_negative("beta", beta)


def _split_weighting(batch: Batch, axes: list[int]) -> tuple[Weighting, Weighting]:
    """Returns the weighting of the pixels within a score, and that of the finished scores."""
    (weights, mask), dtype = batch.weighting, batch.y_pred.dtype
    score_mask = None if mask is None else tf.reduce_any(mask, axes)
    if weights is None:
        return Weighting(mask=mask), Weighting(mask=score_mask)
    # This becomes a tensor if a length is unknown while tracing.
    is_per_pixel = min(axes) <= batch.ragged_weight_axes
    for axis in axes:
        is_per_pixel |= size(weights, axis) > 1
    pixel_weights = tf.where(is_per_pixel, weights, tf.ones([], dtype))
    if is_per_pixel is not False:
        message = "`sample_weight` must not be negative where it weighs the pixels of a score."
        unmasked = Weighting(mask=mask).keep(pixel_weights)
        pixel_weights = assertions.bounded(unmasked, 0, math.inf, message)
    any_present = tf.cast(tf.reduce_any(batch.weighting.present(), axes), dtype)
    score_weights = tf.where(is_per_pixel, any_present, tf.reduce_sum(weights, axes))
    return Weighting(pixel_weights, mask), Weighting(score_weights, score_mask)


def sum_over(x: tf.Tensor, axes: list[int]) -> tf.Tensor:
    """`tf.reduce_sum`. A long float32 sum drifts if it keeps the last axis, so that takes steps."""
    if x.shape.rank - 1 in axes:
        return tf.reduce_sum(x, axes)
    for done, axis in enumerate(sorted(axes)):
        x = tf.reduce_sum(x, axis - done)
    return x
