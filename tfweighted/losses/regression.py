"""Losses on the distance between a prediction and its label."""

import math
from collections.abc import Sequence
from typing import Unpack

import tensorflow as tf

from tfweighted._batch import LabelKind
from tfweighted._batch.kinds import Parameters
from tfweighted._core import arguments
from tfweighted._core.extrema import at_least
from tfweighted._core.serialization import register
from tfweighted._core.tally import DEFAULT
from tfweighted._core.types import DTypeLike
from tfweighted.losses import numerics
from tfweighted.losses.base import LossOptions, WeightedLoss

# A label that broadcasts over so short a row does not vectorise, and columns are twice as fast.
_FEW_QUANTILES = 8


@register
class MeanAbsoluteError(WeightedLoss):
    """`|y_pred - y_true|`.

    >>> float(tfw.losses.MeanAbsoluteError()([0, 0, 0], [2.0, 4.0, 9.0], [1, 1, 0]))
    3.0
    """

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return tf.abs(y_pred - y_true)


@register
class MeanSquaredError(WeightedLoss):
    """`(y_pred - y_true)²`.

    >>> float(tfw.losses.MeanSquaredError(ignore_nan=True)([1.0, float("nan")], [3.0, 0.0]))
    4.0
    """

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return tf.square(y_pred - y_true)


@register
class Huber(WeightedLoss):
    """Half the squared error up to `delta`, and linear beyond it.

    Args:
        delta: the error at which the loss turns from quadratic to linear.

    >>> float(tfw.losses.Huber(delta=2)([0.0], [5.0]))
    8.0
    """

    def __init__(
        self,
        delta: float = 1.0,
        reduction: str | None = DEFAULT,
        name: str | None = "huber_loss",
        dtype: DTypeLike | None = None,
        **options: Unpack[LossOptions],
    ) -> None:
        super().__init__(reduction, name, dtype, **options)
        self.delta = arguments.positive("delta", delta)

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        error = y_pred - y_true
        distance = tf.abs(error)
        linear = self.delta * (distance - 0.5 * self.delta)
        return tf.where(distance <= self.delta, 0.5 * tf.square(error), linear)


@register
class MeanAbsolutePercentageError(WeightedLoss):
    """`100 · |y_pred - y_true| / |y_true|`.

    >>> float(tfw.losses.MeanAbsolutePercentageError()([4.0], [5.0]))
    25.0
    """

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return tf.abs(y_pred - y_true) * (100 / at_least(tf.abs(y_true), self._keras_epsilon))


@register
class MeanSquaredLogarithmicError(WeightedLoss):
    """`(ln(1 + y_pred) - ln(1 + y_true))²`. Negative values count as zero.

    >>> print(f"{tfw.losses.MeanSquaredLogarithmicError()([1.0], [3.0]):.4f}")
    0.4805
    """

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        floor = self._keras_epsilon
        ratio = (1 + at_least(y_pred, floor)) / (1 + at_least(y_true, floor))
        return tf.square(tf.math.log(ratio))


@register
class LogCosh(WeightedLoss):
    """`ln cosh(y_pred - y_true)`.

    >>> print(f"{tfw.losses.LogCosh()([0.0], [1.0]):.4f}")
    0.4338
    """

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        error = y_pred - y_true
        return tf.where(error >= 0, error, -error) + numerics.softplus_tail(2 * error) - math.log(2)


@register
class Pinball(WeightedLoss):
    """The loss whose minimum is at a quantile of the labels.

    For a sequence of Q quantiles, `y_pred` is `[..., Q]` and `y_true` is `[...]`, or `[..., Q]`
    with one label per quantile.

    Args:
        quantile: from 0 to 1, or a sequence of several.

    >>> print(f"{tfw.losses.Pinball(quantile=0.9)([10.0], [8.0]):.1f}")
    1.8
    >>> print(f"{tfw.losses.Pinball(quantile=[0.1, 0.9])([10.0], [[8.0, 12.0]]):.1f}")
    0.2
    """

    def __init__(
        self,
        quantile: float | Sequence[float] = 0.5,
        reduction: str | None = DEFAULT,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        **options: Unpack[LossOptions],
    ) -> None:
        super().__init__(reduction, name, dtype, **options)
        self.quantile = arguments.floats("quantile", quantile, 0, 1)
        arguments.check(self.quantile != (), "quantile", quantile, "at least one number")

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        quantiles = tf.constant(self.quantile, y_pred.dtype)
        count = quantiles.shape.num_elements()
        if not (1 < count <= _FEW_QUANTILES and y_true.shape[-1] == 1):
            return _pinball(y_true - y_pred, quantiles)
        columns = zip(tf.unstack(y_pred, count, axis=-1), tf.unstack(quantiles), strict=True)
        labels = y_true[..., 0]
        return tf.stack([_pinball(labels - column, q) for column, q in columns], -1)

    def _describe_labels(self) -> LabelKind:
        if isinstance(self.quantile, tuple):
            return Parameters(
                width=len(self.quantile),
                meaning="one prediction per quantile",
                takes_label_for_each=True,
            )
        return LabelKind()


def _pinball(error: tf.Tensor, quantile: tf.Tensor) -> tf.Tensor:
    return error * tf.where(error >= 0, quantile, quantile - 1)
