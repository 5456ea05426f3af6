"""Normalises a tensor by a packed state, and undoes that.

Once the state is constant, float32 and integer input take only ops that LiteRT and ONNX have.
"""

import enum
from typing import NamedTuple

import tensorflow as tf

from tfweighted import _jit
from tfweighted._core import arguments, assertions
from tfweighted._core.tensors import compute_dtype, fits_float32
from tfweighted.normalize.state import State

# Within this many deviations of zero, rounding to float32 moves a result by about 1e-6.
_NEAR_ZERO = 16.0


class Scaling(NamedTuple):
    """The steps of normalising, each of which can be off."""

    center: bool
    scale: bool
    clip: float | None
    epsilon: float = 0.0
    ddof: int = 1


class Missing(enum.Enum):
    """What becomes of a NaN."""

    REFUSE = enum.auto()
    FILL = enum.auto()
    KEEP = enum.auto()

    @classmethod
    def of(cls, fill_missing: bool, keep_missing: bool) -> "Missing":
        """The choice that two arguments make."""
        expected = "False with `fill_missing=True`, since a NaN is either kept or filled"
        arguments.check(not (fill_missing and keep_missing), "keep_missing", True, expected)
        return cls.FILL if fill_missing else cls.KEEP if keep_missing else cls.REFUSE


class Terms(NamedTuple):
    """What is subtracted from each feature, and what it is then divided by."""

    offset: tf.Tensor
    divisor: tf.Tensor

    @classmethod
    def of(cls, scaling: Scaling, state: State) -> "Terms":
        mean, variance = state.moments.mean, state.variance(scaling.ddof)
        is_scaled = scaling.scale & state.has_spread()
        divisor = tf.sqrt(tf.where(is_scaled, variance + scaling.epsilon, 1))
        return cls(mean if scaling.center else tf.zeros_like(mean), divisor)

    def split_offset(self, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
        """The offset rounded to `dtype`, and the remainder, which keeps a large mean's digits."""
        high = tf.cast(self.offset, dtype)
        low = self.offset - tf.cast(high, tf.float64)
        return high, tf.cast(low, compute_dtype(dtype))

    def apply(self, x: tf.Tensor) -> tf.Tensor:
        """Centres and scales `x`, in float32 or in its own wider type."""
        if fits_float32(x.dtype):
            x = tf.cast(x, tf.float32)
        elif x.dtype in (tf.int32, tf.uint32):
            x = tf.cast(x, tf.int64)
        elif x.dtype == tf.uint64:
            x = tf.cast(x, tf.float64)
        high, low = self.split_offset(x.dtype)
        return (tf.cast(x - high, low.dtype) - low) * tf.cast(1 / self.divisor, low.dtype)

    def apply_in_float32(self, x: tf.Tensor) -> tf.Tensor:
        """`apply`, for a float32 result. An exported model keeps float64 only if it needs to."""
        if x.dtype != tf.float64:
            return self.apply(x)
        keeps_digits = tf.abs(self.offset) <= _NEAR_ZERO * self.divisor
        is_in_range = (self.divisor > 1e-30) & (self.divisor < 1e30)
        return tf.cond(
            tf.reduce_all(keeps_digits & is_in_range),
            lambda: self.apply(tf.cast(x, tf.float32)),
            lambda: tf.cast(self.apply(x), tf.float32),
        )


def transform(
    scaling: Scaling,
    missing: Missing,
    is_narrow: bool,
    name: str,
    packed: tf.Tensor,
    value: tf.Tensor,
) -> tf.Tensor:
    """Centres, scales and clips `value`. Raises, under its `name`, unless the result is finite.

    If `is_narrow`, the result is float32 even for float64.
    """
    state = State.unpack(packed)
    terms = Terms.of(scaling, state)
    result = scaled = terms.apply_in_float32(value) if is_narrow else terms.apply(value)
    if scaling.clip:
        # XLA's minimum drops a NaN, so it is put back. Clipping by `tf.where` would not do, since
        # ONNX's converter turns that into products, which make NaN of inf.
        clipped = tf.maximum(tf.minimum(result, scaling.clip), -scaling.clip)
        result = tf.where(tf.math.is_nan(scaled), scaled, clipped)
    if missing is Missing.FILL:
        mean = tf.cast((state.moments.mean - terms.offset) / terms.divisor, result.dtype)
        mean = tf.clip_by_value(mean, -scaling.clip, scaling.clip) if scaling.clip else mean
        result = tf.where(tf.math.is_nan(scaled), mean, result)
    result = result if is_narrow else tf.cast(result, _output_dtype(value))

    if missing is Missing.KEEP:
        is_fine = ~tf.reduce_any(tf.math.is_inf(result))
    elif not scaling.clip:
        is_fine = tf.reduce_all(tf.math.is_finite(result))
    elif _jit.is_compiling() and missing is Missing.REFUSE and value.dtype == tf.float32:
        # The input can be tested without waiting for the result. If only its sum overflows, the
        # call is repeated without the kernel, and then passes.
        constants = tf.cast(terms.offset, tf.float32) + tf.cast(1 / terms.divisor, tf.float32)
        is_fine = tf.math.is_finite(tf.reduce_sum(value) + tf.reduce_sum(constants))
    else:
        # A sum is the cheapest test, and float32 cannot overflow on clipped values.
        is_fine = tf.math.is_finite(tf.reduce_sum(tf.cast(result, tf.float32)))
    checks = assertions.require(
        is_fine,
        f"`{name}` holds NaN or inf, or overflows its type once normalised. For inputs, "
        "`fill_missing=True` treats NaN as the mean; for targets, `keep_missing=True` leaves it to "
        "a loss's `ignore_nan`. `clip` bounds inf.",
    )
    return assertions.after(checks, result)


def inverse(scaling: Scaling, packed: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """Undoes the scaling and the centring."""
    dtype, terms = compute_dtype(value.dtype), Terms.of(scaling, State.unpack(packed))
    high, low = terms.split_offset(dtype)
    unscaled = tf.cast(value, dtype) * tf.cast(terms.divisor, dtype)
    return tf.cast((unscaled + low) + high, _output_dtype(value))


def bounds(scaling: Scaling, state: State) -> tuple[tf.Tensor, tf.Tensor]:
    """The least and the greatest value of each feature that is not clipped."""
    offset, divisor = Terms.of(scaling, state)
    return offset - scaling.clip * divisor, offset + scaling.clip * divisor


def _output_dtype(value: tf.Tensor) -> tf.DType:
    return value.dtype if value.dtype.is_floating else tf.float32
