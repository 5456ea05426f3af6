"""What is kept about one tensor of the template, and the mathematics on it, as plain tensors."""

from typing import NamedTuple

import tensorflow as tf

from tfweighted._core.moments import Moments

# The rows of a packed state. This order is the stored format.
ROWS = ("count", "weight", "mean", "m2", "skipped", "latest", "rounding")
# A deviation below this share of the mean is put down to rounding, in data of each type.
FLOAT32_ROUNDING, FLOAT64_ROUNDING = 2.0**-23, 2.0**-48


class State(NamedTuple):
    """Float64 tensors shaped like the features. All zeros is the state of no data."""

    moments: Moments
    # This counts the elements that were present but not finite.
    skipped: tf.Tensor
    # This is the mean of the latest batch.
    latest: tf.Tensor
    # This is the relative precision of the coarsest type that data came in.
    rounding: tf.Tensor

    @classmethod
    def unpack(cls, packed: tf.Tensor) -> "State":
        *moments, skipped, latest, rounding = tf.unstack(packed, len(ROWS))
        return cls(Moments(*moments), skipped, latest, rounding)

    @classmethod
    def of(cls, moments: Moments, rounding: tf.Tensor) -> "State":
        """The state of data that has had nothing skipped."""
        zeros = tf.zeros_like(moments.mean)
        return cls(moments, zeros, moments.mean, zeros + rounding)

    def variance(self, ddof: int = 1) -> tf.Tensor:
        """The sample variance, or for a `ddof` of 0 that of the population."""
        moments = self.moments
        return moments.variance if ddof else tf.math.divide_no_nan(moments.m2, moments.weight)

    def has_spread(self) -> tf.Tensor:
        """Which features vary by more than their rounding."""
        return self.moments.variance > tf.square(self.rounding * self.moments.mean)

    def pack(self) -> tf.Tensor:
        """One tensor, so that one assignment changes all of the state or none of it."""
        return tf.stack(tf.nest.flatten(self))

    def merge(self, other: "State", decay: float = 1.0) -> "State":
        """Adds later data. Features that get any forget the earlier data by `decay`."""
        has_new_data, moments = other.moments.count > 0, self.moments
        if decay != 1:
            kept, forgotten = tf.ones([], tf.float64), tf.constant(decay, tf.float64)
            moments = moments.scaled(tf.where(has_new_data, forgotten, kept))
        return State(
            moments.merge(other.moments),
            self.skipped + other.skipped,
            tf.where(has_new_data, other.latest, self.latest),
            tf.maximum(self.rounding, other.rounding),
        )

    def pool(self, other: "State") -> "State":
        """Adds another share of the same batch."""
        merged = self.merge(other)
        return merged._replace(latest=merged.moments.mean)
