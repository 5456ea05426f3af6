"""Pieces of formulas whose value and gradients stay right at the edges of their domain."""

import math
from typing import NamedTuple

import tensorflow as tf

from tfweighted import _jit
from tfweighted._batch.class_kinds import SLACK
from tfweighted._core import assertions
from tfweighted._core.extrema import clip
from tfweighted._core.gradients import attach


def probabilities(y_pred: tf.Tensor, remedy: str = "pass `from_logits=True`") -> tf.Tensor:
    """Returns `y_pred`, checked to hold probabilities."""
    message = f"`y_pred` must hold probabilities from 0 to 1. If these are logits, {remedy}."
    return assertions.bounded(y_pred, -SLACK, 1 + SLACK, message)


def times(coefficient: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """A product in which a zero coefficient cancels an infinite `x`."""
    return tf.math.multiply_no_nan(x, coefficient)


def power(base: tf.Tensor, exponent: float) -> tf.Tensor:
    """`base ** exponent` for a base from 0, with a finite gradient at 0."""
    if exponent == 0:
        return tf.ones_like(base)
    if exponent in (1, 2):
        return base if exponent == 1 else tf.square(base)
    zero = base <= 0
    result = tf.exp(exponent * tf.math.log(tf.where(zero, tf.ones([], base.dtype), base)))
    return tf.where(zero, tf.zeros([], base.dtype), result)


def softplus_tail(x: tf.Tensor) -> tf.Tensor:
    """`softplus(x) - x * (x >= 0)`. Unlike `tf.abs`, the select has the right slope at 0."""
    return tf.math.log1p(tf.exp(tf.where(x >= 0, -x, x)))


def share_of(part: tf.Tensor, whole: tf.Tensor, epsilon: float) -> tf.Tensor:
    """`part / whole`, kept `epsilon` away from 0 and 1, as Keras keeps probabilities."""
    return clip(tf.math.divide_no_nan(part, whole), epsilon, 1 - epsilon)


class Exponentials(NamedTuple):
    """`exp(logits - shift)`, where the shift is each row's largest logit."""

    values: tf.Tensor
    shift: tf.Tensor


def shifted_exponentials(logits: tf.Tensor) -> Exponentials:
    """The numerators of a softmax. Losses that share a kernel compute them once."""
    logits = _finite_above(logits)
    shift = tf.stop_gradient(tf.reduce_max(logits, -1))
    return Exponentials(tf.exp(logits - shift[..., None]), shift)


def expectation(y_true: tf.Tensor, costs: tf.Tensor) -> tf.Tensor:
    """`Σ y_true·costs` over the last axis, where a label of zero cancels an infinite cost.

    A NaN must fill its whole row of costs, as it does after a softmax. It then shows even where all
    labels are zero.
    """
    has_nan = tf.math.is_nan(costs[..., 0])
    return assertions.nan_where(has_nan, tf.reduce_sum(times(y_true, costs), -1))


def log_softmax(logits: tf.Tensor) -> tf.Tensor:
    """`tf.nn.log_softmax`, for logits that may be +inf."""
    return tf.nn.log_softmax(_finite_above(logits))


def log_probabilities(y_pred: tf.Tensor, from_logits: bool, epsilon: float) -> tf.Tensor:
    """Log-probabilities over the last axis."""
    if from_logits:
        return log_softmax(y_pred)
    p = probabilities(y_pred)
    return tf.math.log(share_of(p, tf.reduce_sum(p, -1, keepdims=True), epsilon))


def pick(x: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    """The entry of each row of `x` that its id names."""
    picked = tf.gather(x, ids, batch_dims=ids.shape.rank)

    def spread(upstream: tf.Tensor) -> list[tf.Tensor]:
        named = tf.equal(ids[..., None], tf.range(tf.shape(x)[-1]))
        return [tf.where(named, upstream[..., None], tf.zeros([], x.dtype))]

    # The usual gradient is a scatter, which XLA cannot fuse with its neighbours.
    return attach([picked], [x], spread)[0] if _jit.is_compiling() else picked


def softmax_crossentropy(ids: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """`-log_softmax(logits)[ids]`."""
    if _jit.is_compiling():
        # XLA expands TensorFlow's fused op into twice as many passes as this takes.
        values, shift = shifted_exponentials(logits)
        return tf.math.log(tf.reduce_sum(values, -1)) + (shift - pick(_finite_above(logits), ids))
    rows = tf.reshape(_finite_above(logits), [tf.size(ids), tf.shape(logits)[-1]])
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.reshape(ids, [-1]), rows)
    return tf.reshape(losses, tf.shape(ids))


def smoothed(losses: tf.Tensor, costs: tf.Tensor, smoothing: float) -> tf.Tensor:
    """Mixes `losses` with the mean of `costs` over the classes that are not forbidden."""
    if not smoothing:
        return losses
    allowed = tf.not_equal(costs, math.inf)
    total = tf.reduce_sum(tf.where(allowed, costs, tf.zeros([], costs.dtype)), -1)
    uniform = total / tf.reduce_sum(tf.cast(allowed, costs.dtype), -1)
    return (1 - smoothing) * losses + smoothing * uniform


def focal(crossentropy: tf.Tensor, gamma: float) -> tf.Tensor:
    """`-(1 - p)^gamma·ln(p)`, from `-ln(p)`."""
    return power(1 - tf.exp(-crossentropy), gamma) * crossentropy


def _finite_above(logits: tf.Tensor) -> tf.Tensor:
    """Replaces +inf by the largest float, which a softmax can subtract from itself."""
    return tf.where(tf.equal(logits, math.inf), tf.constant(logits.dtype.max, logits.dtype), logits)
