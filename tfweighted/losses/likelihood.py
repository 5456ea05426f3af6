"""Negative log-likelihoods and deviances of continuous and count labels."""

import math
from typing import Unpack

import tensorflow as tf

from tfweighted._batch import LabelKind
from tfweighted._batch.kinds import Parameters
from tfweighted._core import arguments, assertions
from tfweighted._core.extrema import at_least
from tfweighted._core.serialization import register
from tfweighted._core.tally import DEFAULT
from tfweighted._core.types import DTypeLike
from tfweighted.losses import numerics
from tfweighted.losses.base import LossOptions, WeightedLoss

# This stands for "above zero" in a closed range. Smaller floats are flushed to zero.
_TINY = 1e-37
_USE_SOFTPLUS = "End the model with a softplus, or pass `log_input=True`."


@register
class Poisson(WeightedLoss):
    """`y_pred - y_true·ln(y_pred)`, for a predicted rate.

    Args:
        log_input: whether the predictions are logarithms of rates, which may have any sign.

    >>> print(f"{tfw.losses.Poisson()([2], [1.0]):.4f}")
    1.0000
    >>> print(f"{tfw.losses.Poisson(log_input=True)([2], [0.0]):.4f}")
    1.0000
    """

    def __init__(
        self,
        reduction: str | None = DEFAULT,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        *,
        log_input: bool = False,
        **options: Unpack[LossOptions],
    ) -> None:
        super().__init__(reduction, name, dtype, **options)
        self.log_input = log_input

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        if self.log_input:
            return tf.exp(y_pred) - numerics.times(y_true, y_pred)
        message = f"`y_pred` must hold rates, which are not negative. {_USE_SOFTPLUS}"
        rate = assertions.bounded(y_pred, 0, math.inf, message)
        return rate - y_true * tf.math.log(rate + self._keras_epsilon)


@register
class Tweedie(WeightedLoss):
    """The Tweedie deviance of a predicted mean.

    Args:
        power: 0 is the squared error, 1 Poisson, 2 gamma and 3 inverse Gaussian. Between 1 and 2
            it fits amounts that are often exactly zero, such as insurance claims.
        log_input: whether the predictions are logarithms of means, which may have any sign.

    >>> print(f"{tfw.losses.Tweedie(power=1.5)([0.0], [4.0]):.4f}")
    8.0000
    """

    def __init__(
        self,
        power: float = 1.5,
        reduction: str | None = DEFAULT,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        *,
        log_input: bool = False,
        **options: Unpack[LossOptions],
    ) -> None:
        super().__init__(reduction, name, dtype, **options)
        self.log_input = log_input
        self.power = arguments.finite("power", power)
        arguments.check(not 0 < self.power < 1, "power", power, "outside (0, 1)")

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        p, y = self.power, y_true
        mean = tf.exp(y_pred) if self.log_input else y_pred
        if p == 0:
            return tf.square(y - mean)
        if not self.log_input:
            message = f"`y_pred` must be above 0. {_USE_SOFTPLUS}"
            mean = assertions.bounded(mean, _TINY, math.inf, message)
        if p >= 1:
            message = "`y_true` must not be negative, and must be above 0 from `power=2` on."
            y = assertions.bounded(y, _TINY if p >= 2 else 0, math.inf, message)

        # The textbook form subtracts terms far larger than the result, near y = mean or p = 1 or 2.
        positive = y >= _TINY
        if self.log_input:
            log_y = tf.math.log(tf.where(positive, y, tf.ones([], y.dtype)))
            log_ratio = tf.where(positive, log_y - y_pred, tf.zeros([], y.dtype))
            scale = tf.exp((1 - p) * y_pred)
        else:
            log_ratio = -tf.math.log(mean / tf.where(positive, y, tf.stop_gradient(mean)))
            scale = numerics.power(mean, 1 - p)
        gap = y * _box_cox(log_ratio, 1 - p) - mean * _box_cox(log_ratio, 2 - p)
        if p < 2:
            # A label of zero or less has no logarithm. The product with 0 lets a NaN label show.
            label_term = y / (1 - p) if p < 0 else 0 * y
            gap = tf.where(positive, gap, mean / (2 - p) - label_term)
        return 2 * scale * gap


@register
class GaussianNLL(WeightedLoss):
    """The negative log-density of `y_true` under a predicted normal distribution.

    `y_pred` is `[..., 2]`: the mean, then the variance, or its logarithm with `log_variance`.
    `y_true` is `[...]`.

    Args:
        log_variance: whether the second prediction is the logarithm of the variance.
        epsilon: a smaller variance is raised to this, and keeps its gradient.

    >>> print(f"{tfw.losses.GaussianNLL()([1.0], [[1.0, 1.0]]):.4f}")
    0.9189
    """

    def __init__(
        self,
        log_variance: bool = False,
        epsilon: float = 1e-6,
        reduction: str | None = DEFAULT,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        **options: Unpack[LossOptions],
    ) -> None:
        super().__init__(reduction, name, dtype, **options)
        self.log_variance = log_variance
        self.epsilon = arguments.positive("epsilon", epsilon)

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        mean, spread = tf.unstack(y_pred, axis=-1)
        if self.log_variance:
            log_variance = _soft_floor(spread, math.log(self.epsilon))
        else:
            message = "`y_pred[..., 1]` must be a variance, unless `log_variance=True`."
            variance = assertions.bounded(spread, 0, math.inf, message)
            log_variance = tf.math.log(_soft_floor(variance, self.epsilon))
        error = tf.square(tf.squeeze(y_true, -1) - mean)
        return 0.5 * (math.log(2 * math.pi) + log_variance + error * tf.exp(-log_variance))

    def _describe_labels(self) -> LabelKind:
        return Parameters(width=2, meaning="the mean and the variance", pools=True)


def _box_cox(log_x: tf.Tensor, power: float) -> tf.Tensor:
    """`(x^power - 1) / power`, which is `ln x` at power 0."""
    return tf.math.expm1(power * log_x) / power if power else log_x


def _soft_floor(x: tf.Tensor, floor: float) -> tf.Tensor:
    """A floor that the gradient passes through, so that a collapsed variance can recover."""
    constant = tf.stop_gradient(x)
    # The difference is exactly zero, so the floor keeps its digits however far below it `x` is.
    return tf.where(x < floor, at_least(constant, floor) + (x - constant), x)
