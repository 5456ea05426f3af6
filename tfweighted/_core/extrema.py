"""Floors and ceilings that keep a NaN.

From about 4,096 elements on, XLA's CPU compiler drops NaN in `tf.maximum`, `tf.minimum` and their
kin. A comparison with NaN is false everywhere, so these select instead.
"""

import tensorflow as tf


def at_least(x: tf.Tensor, floor: float | tf.Tensor) -> tf.Tensor:
    """`tf.maximum(x, floor)`. A tie gives its gradient to `x`."""
    return tf.where(x < floor, tf.convert_to_tensor(floor, x.dtype), x)


def at_most(x: tf.Tensor, ceiling: float | tf.Tensor) -> tf.Tensor:
    """`tf.minimum(x, ceiling)`. A tie gives its gradient to `x`."""
    return tf.where(x > ceiling, tf.convert_to_tensor(ceiling, x.dtype), x)


def clip(x: tf.Tensor, low: float, high: float) -> tf.Tensor:
    """`tf.clip_by_value(x, low, high)`."""
    return at_most(at_least(x, low), high)


def rows_with_nan(rows: tf.Tensor) -> tf.Tensor:
    """Which rows hold a NaN, which their maximum would not show. The last axis has size 1."""
    # Without their signs, infinities cannot add up to NaN.
    return tf.math.is_nan(tf.reduce_sum(tf.abs(rows), -1, keepdims=True))
