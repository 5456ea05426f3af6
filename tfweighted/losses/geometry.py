"""Losses on directions and boxes."""

from typing import NamedTuple, Unpack

import tensorflow as tf

from tfweighted._batch import LabelKind, shapes
from tfweighted._batch.kinds import Boxes
from tfweighted._core import arguments, assertions
from tfweighted._core.extrema import at_least
from tfweighted._core.serialization import register
from tfweighted._core.tally import DEFAULT
from tfweighted._core.types import Axes, DTypeLike
from tfweighted.losses.base import LossOptions, WeightedLoss


@register
class CosineSimilarity(WeightedLoss):
    """Minus the cosine of the angle between two vectors; 0 if either is zero.

    Args:
        axis: the axis, or the axes, along which the vectors lie.

    >>> print(f"{tfw.losses.CosineSimilarity()([[3.0, 4.0]], [[1.0, 0.0]]):.1f}")
    -0.6
    """

    def __init__(
        self,
        axis: Axes = -1,
        reduction: str | None = DEFAULT,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        **options: Unpack[LossOptions],
    ) -> None:
        super().__init__(reduction, name, dtype, **options)
        self.axis = shapes.as_axes(axis)

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        axes = self._describe_labels().pooled_axes(y_pred.shape.rank)

        def length(x: tf.Tensor) -> tf.Tensor:
            return tf.sqrt(at_least(tf.reduce_sum(tf.square(x), axes), self._keras_epsilon**2))

        return -tf.reduce_sum(y_true * y_pred, axes) / length(y_true) / length(y_pred)

    def _describe_labels(self) -> LabelKind:
        return LabelKind(axis=self.axis, pools=True)


@register
class GIoU(WeightedLoss):
    """One minus the generalised intersection over union of two boxes.

    A box is `[y_min, x_min, y_max, x_max]`, or the same with x first. An inverted box is empty.

    Args:
        mode: `"giou"`; or `"iou"` for the plain one, which has no gradient for boxes that are
            apart.

    >>> float(tfw.losses.GIoU()([[0, 0, 1, 1]], [[0.0, 3.0, 1.0, 4.0]]))
    1.5
    """

    def __init__(
        self,
        mode: str = "giou",
        reduction: str | None = DEFAULT,
        name: str | None = "giou",
        dtype: DTypeLike | None = None,
        **options: Unpack[LossOptions],
    ) -> None:
        super().__init__(reduction, name, dtype, **options)
        arguments.check(mode in ("giou", "iou"), "mode", mode, "'giou' or 'iou'")
        self.mode = mode

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        # XLA may drop a NaN in a maximum. So none sees one, and it is put back at the end.
        has_nan, zero = tf.math.is_nan(y_true + y_pred), tf.zeros([], y_pred.dtype)
        true, predicted = (_Box.of(tf.where(has_nan, zero, x)) for x in (y_true, y_pred))
        low = _Box(*map(tf.minimum, true, predicted))
        high = _Box(*map(tf.maximum, true, predicted))
        intersection = _Box(high.top, high.left, low.bottom, low.right).area()
        union = true.area() + predicted.area() - intersection
        losses = 1 - tf.math.divide_no_nan(intersection, union)
        if self.mode == "giou":
            hull = _Box(low.top, low.left, high.bottom, high.right).area()
            losses += tf.math.divide_no_nan(hull - union, hull)
        return assertions.nan_where(tf.reduce_any(has_nan, -1), losses)

    def _describe_labels(self) -> LabelKind:
        return Boxes()


class _Box(NamedTuple):
    """The edges of one box for each position."""

    top: tf.Tensor
    left: tf.Tensor
    bottom: tf.Tensor
    right: tf.Tensor

    @classmethod
    def of(cls, corners: tf.Tensor) -> "_Box":
        return cls(*tf.unstack(corners, axis=-1))

    def area(self) -> tf.Tensor:
        return tf.maximum(self.bottom - self.top, 0) * tf.maximum(self.right - self.left, 0)
