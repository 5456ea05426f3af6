"""Losses that stop once a prediction is right by a margin."""

from typing import Unpack

import tensorflow as tf

from tfweighted._batch import LabelKind
from tfweighted._batch.class_kinds import Binary
from tfweighted._core import arguments
from tfweighted._core.extrema import at_least
from tfweighted._core.serialization import register
from tfweighted._core.tally import DEFAULT
from tfweighted._core.types import DTypeLike
from tfweighted.losses import numerics
from tfweighted.losses.base import ClassLossOptions
from tfweighted.losses.families import BinaryLoss, CategoricalLoss


@register
class Hinge(BinaryLoss):
    """`max(1 - y·y_pred, 0)` for labels -1 and 1. A label of 0 always means -1.

    >>> float(tfw.losses.Hinge()([0, 1], [0.5, 2.0]))
    0.75
    """

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        sign = tf.where(tf.equal(y_true, 0), tf.constant(-1, y_true.dtype), y_true)
        return at_least(1 - sign * y_pred, 0)

    def _describe_labels(self) -> LabelKind:
        return Binary(signed=True)


@register
class SquaredHinge(Hinge):
    """The square of `Hinge`.

    >>> float(tfw.losses.SquaredHinge()([0, 1], [0.5, 2.0]))
    1.125
    """

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return tf.square(super().call(y_true, y_pred))


@register
class CategoricalHinge(CategoricalLoss):
    """`max(1 + best wrong score - right score, 0)`. As in Keras, the best is at least 0.

    >>> float(tfw.losses.CategoricalHinge()([[0, 1]], [[0.5, 1.0]]))
    0.5
    """

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        # XLA may drop a NaN in a maximum. So the maximum never sees one, and the sum carries it.
        right = tf.where(tf.math.is_nan(y_pred), y_pred, numerics.times(y_true, y_pred))
        wrong = numerics.times(1 - y_true, y_pred)
        wrong = tf.where(tf.math.is_nan(wrong), tf.zeros([], wrong.dtype), wrong)
        return at_least(1 + tf.reduce_max(wrong, -1) - tf.reduce_sum(right, -1), 0)


@register
class Contrastive(BinaryLoss):
    """`y·d² + (1 - y)·max(margin - d, 0)²`, for the distance `d` of a pair that is alike if y = 1.

    Args:
        margin: the distance from which a pair that is not alike costs nothing.

    >>> float(tfw.losses.Contrastive()([1, 0], [0.5, 2.0]))
    0.125
    """

    def __init__(
        self,
        margin: float = 1.0,
        reduction: str | None = DEFAULT,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        **options: Unpack[ClassLossOptions],
    ) -> None:
        super().__init__(reduction, name, dtype, **options)
        self.margin = arguments.non_negative("margin", margin)

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        shortfall = at_least(self.margin - y_pred, 0)
        return y_true * tf.square(y_pred) + (1 - y_true) * tf.square(shortfall)
