"""Weighted sums in float64, which stay exact over an epoch of any length.

Absent values may hold anything. A sum over given axes keeps them, with size 1.
"""

from collections.abc import Sequence

import tensorflow as tf

from tfweighted._core.tally import Tally, Weighting
from tfweighted._core.tensors import dims, widest
from tfweighted.metrics import reductions


def total(values: tf.Tensor, weighting: Weighting, axes: Sequence[int]) -> tf.Tensor:
    """The sum of weight times value."""
    # Summing first where one weight serves many values leaves far less to weigh.
    if shared := _shared_axes(values, weighting, axes):
        values = reductions.wide_sum(values, shared)
    if weighting.weights is not None:
        dtype = widest([values.dtype, weighting.weights.dtype])
        values = tf.cast(values, dtype)
        weighting = weighting._replace(weights=tf.cast(weighting.weights, dtype))
    return reductions.wide_sum(weighting.apply(values), axes)


def count(
    flags: tf.Tensor, weighting: Weighting, axes: Sequence[int], is_nan: tf.Tensor | None = None
) -> tf.Tensor:
    """The summed weight of the true flags. It is NaN if `is_nan` marks a present one."""
    if weighting.mask is not None and weighting.varies_over([-1]):
        masked, weighting = Weighting(mask=weighting.mask), Weighting(weighting.weights)
        flags, is_nan = (x if x is None else masked.keep(x, False) for x in (flags, is_nan))
    if shared := _shared_axes(flags, weighting, axes):
        return total(reductions.count(flags, shared, is_nan), weighting, axes)
    return total(reductions.as_numbers(flags, is_nan), weighting, axes)


def weight(values: tf.Tensor, weighting: Weighting, axes: Sequence[int]) -> tf.Tensor:
    """The sum of the weights, once broadcast to `values`. Other axes may keep a size of 1."""
    if weighting.weights is not None:
        weights = weighting.masked_weights()
    elif weighting.mask is not None:
        weights = weighting.mask
    else:
        weights = tf.ones([1] * values.shape.rank)
    # This reads shapes, because a sum of ones would count the padding that a TPU adds to a batch.
    repeats = _size(values, axes) // tf.maximum(_size(weights, axes), 1)
    add_up = reductions.count if weights.dtype == tf.bool else reductions.wide_sum
    return add_up(weights, axes) * tf.cast(repeats, tf.float64)


def mean(values: tf.Tensor, weighting: Weighting, is_nan: tf.Tensor | None = None) -> Tally:
    """The tally of the weighted mean of all values, or of flags as `count` takes them."""
    axes = range(values.shape.rank)
    is_flags = values.dtype == tf.bool
    summed = count(values, weighting, axes, is_nan) if is_flags else total(values, weighting, axes)
    return Tally(tf.reshape(summed, []), tf.reshape(weight(values, weighting, axes), []))


def average(scores: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """The mean of finite scores over their last axis, which it drops. The weights may be bool."""
    weights = tf.cast(weights, scores.dtype)
    return tf.math.divide_no_nan(tf.reduce_sum(scores * weights, -1), tf.reduce_sum(weights, -1))


def by_id(ids: tf.Tensor, weighting: Weighting, count: int | tf.Tensor) -> tf.Tensor:
    """The summed weight of each of the ids from 0 to `count - 1`, as a vector."""
    weights = weighting.present() if weighting.weights is None else weighting.masked_weights()
    weights = tf.cast(1 if weights is None else weights, tf.float64)
    flat = tf.reshape(tf.broadcast_to(weights, tf.shape(ids)), [-1])
    return tf.math.unsorted_segment_sum(flat, tf.reshape(ids, [-1]), count)


def _shared_axes(values: tf.Tensor, weighting: Weighting, axes: Sequence[int]) -> list[int]:
    """Those of `axes` along which several values have one weight."""
    return [i for i in axes if dims(values)[i] != 1 and not weighting.varies_over([i])]


def _size(x: tf.Tensor, axes: Sequence[int]) -> tf.Tensor:
    known = tf.TensorShape([dims(x)[i] for i in axes]).num_elements()
    if known is None:
        return tf.reduce_prod(tf.gather(tf.shape(x, tf.int64), list(axes)))
    return tf.constant(known, tf.int64)
