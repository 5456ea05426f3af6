"""Reductions, the `Tally` of a loss before its division, and the weighting that computes it."""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfweighted._compat import keras_tensors
from tfweighted._core import arguments, assertions
from tfweighted._core.ragged import densify, joined
from tfweighted._core.tensors import compute_dtype, convert, dims
from tfweighted._core.types import DenseOrRagged, TensorLike
from tfweighted._core.weights import (
    Names,
    align,
    count,
    count_per_example,
    repeats,
    sum_per_example,
)

# Rows shorter than this do not vectorise.
_LONG_ROW = 16


class Reduction(enum.StrEnum):
    """What the weighted sum of the losses is divided by. Keras's spellings are accepted too.

    >>> tfw.Reduction("mean")
    <Reduction.SUM_OVER_BATCH_SIZE: 'sum_over_batch_size'>
    """

    SUM_BY_NONZERO_WEIGHTS = "sum_by_nonzero_weights"
    """The number of elements whose weight is not zero."""
    MEAN_WITH_SAMPLE_WEIGHT = "mean_with_sample_weight"
    """The sum of the broadcast weights."""
    SUM_OVER_BATCH_SIZE = "sum_over_batch_size"
    """The number of elements that are not masked or ignored, zero weights included."""
    MEAN_PER_EXAMPLE = "mean_per_example"
    """Each example's own non-zero count, and then the number of examples that have any."""
    SUM = "sum"
    """Nothing."""
    NONE = "none"
    """Nothing, and the weighted losses are not summed either."""

    @classmethod
    def _missing_(cls, value: object) -> "Reduction":
        if value is None:
            return cls.NONE
        expected = f"one of {[member.value for member in cls]}"
        arguments.check(value in ("mean", "auto"), "reduction", value, expected)
        return cls.SUM_OVER_BATCH_SIZE

    @classmethod
    def of(cls, reduction: str | None) -> "Reduction":
        """The member that a `reduction` argument stands for.

        Args:
            reduction: a member, its name, or None for `NONE`.
        """
        return cls("none" if reduction is None else reduction)

    @property
    def divides(self) -> bool:
        """Whether there is a denominator."""
        return self not in (Reduction.SUM, Reduction.NONE)

    @property
    def sees_rows(self) -> bool:
        """Whether it matters which example a position belongs to."""
        return self in (Reduction.MEAN_PER_EXAMPLE, Reduction.NONE)


DEFAULT = Reduction.SUM_BY_NONZERO_WEIGHTS.value


class Tally(NamedTuple):
    """A loss before its division, so that the parts of a batch can be added up exactly.

    Attributes:
        total: the weighted sum of the losses.
        denominator: what the reduction divides that by, or None for a plain sum.

    >>> first, second = tfw.Tally(total=6.0, denominator=3.0), tfw.Tally.of([6.0, 9.0], [1, 0])
    >>> float(first.merge(second).result())
    3.0
    """

    total: tf.Tensor
    denominator: tf.Tensor | None

    @classmethod
    def of(
        cls, values: TensorLike, weights: TensorLike | None = None, reduction: str = DEFAULT
    ) -> "Tally":
        """This replica's tally of finished values, such as losses that you have computed.

        Args:
            values: dense or ragged, of any shape. Their Keras mask, if they have one, is honoured.
            weights: matched to the leading axes. What a weight of zero marks may hold anything.
            reduction: a `Reduction` with a scalar result, or its name.
        """
        chosen, names = Reduction.of(reduction), Names("weights", "values")
        arguments.check(chosen is not Reduction.NONE, "reduction", reduction, "one that sums")
        mask = keras_tensors.mask_of(values)
        given = WeightedValues.read(values, weights, names, chosen.sees_rows, mask)
        dense, weighting = given.weigh(names)
        return weighting.tally(dense, chosen)

    def merge(self, other: "Tally") -> "Tally":
        """Returns the tally of both parts together.

        Args:
            other: a tally of the same reduction.
        """
        arguments.check(isinstance(other, Tally), "other", other, "a tally of the same loss")
        if self.denominator is None and other.denominator is None:
            return Tally(self.total + other.total, None)
        if self.denominator is None or other.denominator is None:
            raise ValueError("`other` must be a tally of the same reduction: one is a plain sum.")
        return Tally(self.total + other.total, self.denominator + other.denominator)

    def constant(self) -> "Tally":
        """The same tally, without a gradient."""
        return Tally(*(x if x is None else tf.stop_gradient(x) for x in self))

    def result(self) -> tf.Tensor:
        """Divides. A zero denominator gives 0, with a zero gradient."""
        total = tf.convert_to_tensor(self.total, dtype_hint=tf.float32)
        if self.denominator is None:
            return total
        denominator = convert(self.denominator, "denominator", total.dtype)
        return tf.math.divide_no_nan(total, tf.cast(denominator, total.dtype))


class Weighting(NamedTuple):
    """Aligned float weights, and an aligned mask of what exists at all. None means all ones."""

    weights: tf.Tensor | None = None
    mask: tf.Tensor | None = None

    def present(self) -> tf.Tensor | None:
        """Where the losses count."""
        if self.weights is None:
            return self.mask
        nonzero = tf.not_equal(self.weights, 0)
        return nonzero if self.mask is None else nonzero & self.mask

    def present_in(self, shape: tf.Tensor) -> tf.Tensor:
        """`present`, as a bool tensor of the full shape."""
        present = self.present()
        return tf.broadcast_to(True if present is None else present, shape)

    def varies_over(self, axes: Sequence[int]) -> bool:
        """Whether the static shapes allow the weights or the mask to differ along any of `axes`."""
        return any(dims(x)[axis] != 1 for x in self if x is not None for axis in axes)

    def keep(self, x: tf.Tensor, fill: float = 0) -> tf.Tensor:
        """Replaces the absent elements of `x`. Unlike a product, this stops NaN both ways."""
        present = self.present()
        return x if present is None else tf.where(present, x, tf.cast(fill, x.dtype))

    def apply(self, losses: tf.Tensor) -> tf.Tensor:
        """Returns the weighted losses, with zero where absent."""
        if losses.shape.num_elements() == 0:
            # Grappler kills the process on a broadcast product that is empty.
            return losses if self.weights is None else losses + self.weights
        losses = self.keep(losses)
        return losses if self.weights is None else losses * self.masked_weights()

    def masked_weights(self) -> tf.Tensor:
        """The weights, with zero where masked."""
        return Weighting(mask=self.mask).keep(self.weights)

    def masked(self, mask: tf.Tensor) -> "Weighting":
        """Also leaves out the elements where `mask` is false."""
        return Weighting(self.weights, mask if self.mask is None else self.mask & mask)

    def scaled(self, factor: tf.Tensor | None) -> "Weighting":
        """Multiplies the weights."""
        if factor is None:
            return self
        if self.weights is None:
            return Weighting(factor, self.mask)
        return Weighting(self.weights * tf.cast(factor, self.weights.dtype), self.mask)

    def spoiled(self, invalid: tf.Tensor, dtype: tf.DType) -> "Weighting":
        """Gives the positions that failed a check a weight of NaN, which XLA cannot drop."""
        return self.scaled(assertions.nan_where(invalid, tf.ones([], dtype)))

    def spoiled_where_present(self, invalid: tf.Tensor) -> "Weighting":
        """Like `spoiled`, for flags that have been computed at absent positions too."""
        return self.spoiled(self.keep(invalid, False), tf.float32)

    def in_float64(self) -> "Weighting":
        """Casts the weights, for sums that grow over a whole epoch."""
        if self.weights is None:
            return self
        return Weighting(tf.cast(self.weights, tf.float64), self.mask)

    def sum_shared_rows(self, losses: tf.Tensor) -> tf.Tensor:
        """Sums a long last axis to size 1 if it has one weight, which leaves less to weigh."""
        if (losses.shape.rank or 0) < 2 or (dims(losses)[-1] or 0) < _LONG_ROW:
            return losses
        return losses if self.varies_over([-1]) else tf.reduce_sum(losses, -1, keepdims=True)

    def mean_over_last(self, losses: tf.Tensor, axes: int = 1) -> tf.Tensor:
        """Averages the weighted losses over what is present, so that padding does not dilute."""
        last, present = list(range(-axes, 0)), self.present()
        counts = tf.reduce_prod(tf.shape(losses, tf.int64)[-axes:])
        if self.varies_over(last):
            # Where `present` broadcasts, each of its flags stands for several losses.
            flags = tf.reduce_prod(tf.shape(present, tf.int64)[-axes:])
            losses_per_flag = counts // tf.maximum(flags, 1)
            counts = losses_per_flag * tf.reduce_sum(tf.cast(present, tf.int64), last)
        totals = tf.reduce_sum(self.apply(self.sum_shared_rows(losses)), last)
        return Tally(totals, counts).result()

    def map(self, function: Callable[[tf.Tensor], tf.Tensor]) -> "Weighting":
        """Reshapes the weights and the mask alike."""
        return Weighting(*(x if x is None else function(x) for x in self))

    def tally(self, losses: tf.Tensor, reduction: Reduction) -> Tally:
        """Sums the weighted losses. Under `NONE`, the total keeps their shape."""
        if reduction is Reduction.NONE:
            return Tally(self.apply(losses), None)
        weighted, present = self.apply(self.sum_shared_rows(losses)), self.present()
        if reduction is Reduction.MEAN_PER_EXAMPLE:
            counts = count_per_example(True if present is None else present, losses)
            means = tf.math.divide_no_nan(sum_per_example(weighted), counts)
            return Tally(tf.reduce_sum(means), count(counts > 0, counts))
        if reduction is Reduction.SUM:
            denominator = None
        elif reduction is Reduction.SUM_OVER_BATCH_SIZE:
            denominator = count(self.mask, losses)
        elif reduction is Reduction.MEAN_WITH_SAMPLE_WEIGHT and self.weights is not None:
            # Selecting gives the absent weights a gradient of zero.
            weights = self.keep(self.weights)
            denominator = tf.reduce_sum(weights) * tf.cast(repeats(weights, losses), losses.dtype)
        else:
            denominator = count(present, losses)
        return Tally(tf.reduce_sum(weighted), denominator)


class WeightedValues(NamedTuple):
    """Finished values as dense tensors, before their weights and masks are aligned."""

    values: tf.Tensor
    weights: tf.Tensor | None
    # This mask is false where ragged values were padded.
    is_real: tf.Tensor | None
    keras_mask: tf.Tensor | None = None

    @classmethod
    def read(
        cls,
        values: TensorLike,
        weights: TensorLike | None,
        names: Names,
        sees_rows: bool = False,
        mask: DenseOrRagged | None = None,
    ) -> "WeightedValues":
        """Converts what a user passed. Ragged rows are joined, unless the caller `sees_rows`."""
        converted = convert(values, names.values)
        weights = None if weights is None else convert(weights, names.weights, converted.dtype)
        named = {names.values: converted, names.weights: weights, "mask": mask}
        if not sees_rows:
            named = dict(zip(named, joined(**named), strict=True))
        (dense, weights, mask), is_real = densify(**named)
        return cls(dense, weights, is_real, mask)

    def weigh(self, names: Names) -> tuple[tf.Tensor, Weighting]:
        """Returns the values in the type to compute in, and their weighting."""
        values = tf.cast(self.values, compute_dtype(self.values.dtype))
        weights = None if self.weights is None else tf.cast(self.weights, values.dtype)
        weighting = Weighting(weights, self.is_real).map(lambda x: align(x, values, names))
        if self.keras_mask is None:
            return values, weighting
        mask = align(tf.cast(self.keras_mask, tf.bool), values, names._replace(weights="mask"))
        return values, weighting.masked(mask)
