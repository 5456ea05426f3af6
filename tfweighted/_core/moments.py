"""Weighted mean and variance per feature, in a form that merges exactly."""

import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfweighted._core.extrema import at_least
from tfweighted._core.tally import Weighting
from tfweighted._core.tensors import convert, dims, fits_float32, size
from tfweighted._core.types import Size, TensorLike
from tfweighted._core.weights import Names, align

# From this many elements on, summing in float32 is worth its safeguards.
_LARGE = 1 << 17
# A block of rows is summed in float32, and the blocks in float64. These sizes keep 5 good digits.
_BLOCKS = range(160, 15, -1)
_USUAL_BLOCK = 128
# Below this, products with weights may underflow float32.
_SMALLEST_WEIGHT = 1e-12
# About this many rows are sampled to find an origin near the mean.
_SAMPLE_SIZE = 16
# An origin that is more standard deviations than this from the mean has cost too many digits.
_FARTHEST_ORIGIN = 8

# `total(f, center)` is the weighted sum of `f(rows - center)` over the rows, in float64.
_Total = Callable[[Callable[[tf.Tensor], tf.Tensor], tf.Tensor], tf.Tensor]


class Moments(NamedTuple):
    """Four float64 tensors of one shape.

    Attributes:
        count: how many samples have a weight that is not zero.
        weight: the sum of their weights.
        mean: their weighted mean.
        m2: the weighted sum of their squared deviations from it.

    >>> first, second = tfw.Moments.of(tf.constant([1, 2])), tfw.Moments.of(tf.constant([3, 6]))
    >>> both = first.merge(second)
    >>> print(f"{both.mean:.0f} {both.variance:.3f}")
    3 4.667
    """

    count: tf.Tensor
    weight: tf.Tensor
    mean: tf.Tensor
    m2: tf.Tensor

    @classmethod
    def of(cls, rows: TensorLike, weights: TensorLike | None = None) -> "Moments":
        """The moments over the first axis, leaving out elements that are not finite.

        Args:
            rows: one sample for each index of the first axis.
            weights: finite, not negative, and matched to the leading axes of `rows`.
        """
        samples = convert(rows, "rows", tf.float64)
        aligned = None if weights is None else convert(weights, "weights", tf.float64)
        if aligned is not None and aligned.shape.rank != samples.shape.rank:
            aligned = align(aligned, samples, Names("weights", "rows"))
        is_large = (samples.shape.num_elements() or 0) >= _LARGE
        if is_large and size(samples, 0) >= max(_BLOCKS):
            return cls._of_many(samples, aligned)
        return _in_float64(tf.stop_gradient(samples), aligned)

    @classmethod
    def _of_many(cls, rows: tf.Tensor, weights: tf.Tensor | None) -> "Moments":
        """The same as `of`, in more ops but quicker passes."""
        rows = tf.stop_gradient(rows)
        if not fits_float32(rows.dtype):
            return _in_float64(rows, weights)
        quick, trusted = _in_float32(rows, weights)
        # XLA would compute both branches, unless one of them merely hands back a single tensor.
        # Testing that tensor here also keeps Grappler from moving its packing into the branch.
        packed = tf.stack(quick)
        trusted &= tf.reduce_all(tf.math.is_finite(packed))
        chosen = tf.cond(trusted, lambda: packed, lambda: tf.stack(_in_float64(rows, weights)))
        return cls(*tf.unstack(chosen, len(cls._fields)))

    @property
    def variance(self) -> tf.Tensor:
        """The sample variance for unit weights, at any scale of them; 0 below two samples."""
        biased = tf.math.divide_no_nan(self.m2, self.weight)
        return biased * tf.math.divide_no_nan(self.count, tf.maximum(self.count - 1, 0))

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of samples together, by the formula of Chan et al. (1979).

        Args:
            other: moments of the same shape.
        """
        weight = self.weight + other.weight
        share = tf.math.divide_no_nan(other.weight, weight)
        delta = other.mean - self.mean
        m2 = self.m2 + other.m2 + (delta * self.weight) * (delta * share)
        return Moments(self.count + other.count, weight, self.mean + delta * share, m2)

    def scaled(self, factor: tf.Tensor) -> "Moments":
        """The moments that the samples would have with all weights multiplied by `factor`.

        Args:
            factor: a float64 scalar, or one for each feature.
        """
        return self._replace(weight=self.weight * factor, m2=self.m2 * factor)


def _in_float64(rows: tf.Tensor, weights: tf.Tensor | None) -> Moments:
    """The moments, computed plainly and to full precision."""
    rows = tf.cast(rows, tf.float64)
    weights = None if weights is None else tf.cast(weights, tf.float64)
    weighting = Weighting(weights, tf.math.is_finite(rows))
    present = weighting.present()
    count = tf.reduce_sum(tf.cast(present, tf.float64), 0)
    weight = count if weights is None else tf.reduce_sum(weighting.keep(weights), 0)
    # Measured from a real sample, a constant feature has a spread of exactly zero.
    origin = tf.reduce_max(weighting.keep(rows, -math.inf), 0)
    origin = Weighting(count).keep(origin)

    def total(function: Callable[[tf.Tensor], tf.Tensor], center: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(weighting.apply(function(rows - center)), 0)

    return _two_passes(count, weight, origin, total)


def _in_float32(rows: tf.Tensor, weights: tf.Tensor | None) -> tuple[Moments, tf.Tensor]:
    """The moments, several times quicker, and a flag that says if a finite result can be trusted.

    Elements that are not finite are not left out here, and so make the result NaN or infinite.
    """
    length, features = size(rows, 0), rows.shape.as_list()[1:]
    # A block size that divides the length saves a copy.
    block = min(_BLOCKS, key=lambda n: length % n) if isinstance(length, int) else _USUAL_BLOCK
    in_blocks = length - length % block
    if weights is not None:
        weights = tf.broadcast_to(weights, [length, *dims(weights)[1:]])

    def part(*bounds: Size) -> tuple[tf.Tensor, tf.Tensor | None]:
        return rows[slice(*bounds)], None if weights is None else weights[slice(*bounds)]

    def widen(x: tf.Tensor) -> tf.Tensor:
        # Laying the blocks side by side makes rows that vectorise, however few the features are.
        x = tf.broadcast_to(tf.cast(x, tf.float32), [in_blocks, *features])
        return tf.reshape(x, [block, in_blocks // block * math.prod(features)])

    body, body_weights = part(0, in_blocks)
    wide, weighting = widen(body), Weighting(body_weights).map(widen)

    def total(function: Callable[[tf.Tensor], tf.Tensor], center: tf.Tensor) -> tf.Tensor:
        center = tf.tile(tf.reshape(tf.cast(center, tf.float32), [-1]), [in_blocks // block])
        sums = tf.cast(tf.reduce_sum(weighting.apply(function(wide - center)), 0), tf.float64)
        return tf.reduce_sum(tf.reshape(sums, [-1, *features]), 0)

    count = weight = tf.fill(features, tf.cast(in_blocks, tf.float64))
    if body_weights is not None:
        body_weights = tf.cast(body_weights, tf.float64)
        nonzero = tf.cast(tf.not_equal(body_weights, 0), tf.float64)
        count, weight = (
            tf.broadcast_to(tf.reduce_sum(x, 0), features) for x in (nonzero, body_weights)
        )
    # A shift saves the digits of data far from zero, and would cost those of data around it.
    sample = _in_float64(*part(0, length, length // _SAMPLE_SIZE + 1))
    is_far_from_zero = tf.square(sample.mean) > sample.variance
    origin = tf.cast(tf.where(is_far_from_zero, sample.mean, 0), tf.float32)
    moments = _two_passes(count, weight, origin, total)

    # This comparison is false for NaN, and where the sample was too far from the rest.
    miss = weight * tf.square(moments.mean - tf.cast(origin, tf.float64))
    trusted = tf.reduce_all(miss <= _FARTHEST_ORIGIN**2 * moments.m2)
    if body_weights is not None:
        trusted &= tf.reduce_all(tf.equal(body_weights, 0) | (body_weights > _SMALLEST_WEIGHT))
    if not isinstance(length, int) or in_blocks < length:
        moments = moments.merge(_in_float64(*part(in_blocks, length)))
    return moments, trusted


def _two_passes(count: tf.Tensor, weight: tf.Tensor, origin: tf.Tensor, total: _Total) -> Moments:
    """Finds the mean as an offset from `origin`, and then the spread about the mean."""
    offset = tf.math.divide_no_nan(total(lambda x: x, origin), weight)
    mean = tf.cast(origin, tf.float64) + offset
    center = tf.cast(mean, origin.dtype)
    # The deviations are measured from the rounded mean, which adds this much to their squares.
    rounding = weight * tf.square(mean - tf.cast(center, tf.float64))
    return Moments(count, weight, mean, at_least(total(tf.square, center) - rounding, 0))
