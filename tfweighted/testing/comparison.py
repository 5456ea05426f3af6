"""Varies a batch in ways that must not matter, and words the differences that result."""

from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow as tf

from tfweighted._core.tensors import at_rank, dims

# Results may differ by this share of their largest element, which is room for rounding alone.
_TOLERANCE = {tf.float64: 1e-9, tf.float32: 1e-4, tf.float16: 1e-2, tf.bfloat16: 3e-2}
# An integer cannot be NaN, so an absent one is overwritten with this.
_INTEGER_GARBAGE = 77

type Results = Mapping[str, np.ndarray | tf.Tensor]


def differences(actual: Results, expected: Results, cause: str, dtype: tf.DType) -> Iterator[str]:
    """A sentence for each result that differs by more than the rounding of `dtype`."""
    for name, result in actual.items():
        ours, theirs = np.asarray(result, float), np.asarray(expected[name], float)
        both_nan = np.isnan(ours) & np.isnan(theirs)
        difference = np.abs(np.where(both_nan, 0, ours - theirs)).max(initial=0)
        scale = np.abs(np.nan_to_num(theirs)).max(initial=0)
        # A value near zero may come from larger terms that cancel, and has their rounding.
        least_scale = 0 if name.endswith("gradient") else 1e-2
        allowed = _TOLERANCE[dtype] * max(scale, least_scale)
        if not difference <= allowed:
            yield (
                f"The {name} depends on {cause}. It differs by {difference:.3g}, where its own "
                f"size is {scale:.3g}."
            )


def spoiled(x: tf.Tensor, present: tf.Tensor, garbage: float) -> tf.Tensor:
    """Overwrites what is absent along the leading axes that `x` shares with `present`."""
    shared, most = 1, min(x.shape.rank, present.shape.rank)
    while shared < most and dims(present)[shared] in (1, dims(x)[shared]):
        shared += 1
    unshared_axes = list(range(shared, present.shape.rank))
    kept = at_rank(tf.reduce_any(present, unshared_axes), x.shape.rank)
    return tf.where(kept, x, tf.cast(garbage if x.dtype.is_floating else _INTEGER_GARBAGE, x.dtype))
