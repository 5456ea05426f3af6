"""Weighs the losses of a user's formula that pools several elements into one position."""

import tensorflow as tf

from tfweighted._core import assertions
from tfweighted._core.tally import Weighting
from tfweighted.losses import masking

# Rounding may put a mean of equal weights this far from them, relative to their size.
_TOLERANCE = 1e-4


def pool(
    weighting: Weighting, axes: list[int], name: str, excludes_masked: bool, dtype: tf.DType
) -> Weighting:
    """Returns the weighting of the positions, with size 1 on the `axes` that were pooled.

    A position is present if any of its elements is, and has the weight that those share.

    Args:
        weighting: that of the elements.
        axes: the axes that the formula has reduced.
        name: the loss's name, for the errors.
        excludes_masked: whether the formula is known to leave out the masked elements.
        dtype: the type of the losses.
    """
    present = weighting.present()
    any_present = tf.reduce_any(present, axes, keepdims=True)
    weights, mask = weighting
    invalid = tf.zeros_like(any_present)
    checks: list[tf.Operation] = []
    if not excludes_masked:
        invalid |= any_present & ~tf.reduce_all(present, axes, keepdims=True)
        checks += assertions.require(~tf.reduce_any(invalid), masking.format_error(name))
    if weights is not None and Weighting(weights).varies_over(axes):
        count = tf.reduce_sum(tf.cast(present, weights.dtype), axes, keepdims=True)
        total = tf.reduce_sum(weighting.keep(weights), axes, keepdims=True)
        shared = tf.math.divide_no_nan(total, count)
        differs = present & (tf.abs(weights - shared) > _TOLERANCE * tf.abs(shared))
        checks += assertions.require(
            ~tf.reduce_any(differs),
            f"The formula of {name!r} pools an axis along which `sample_weight` or `class_weight` "
            "varies. Give the elements of a position one weight, or zero where they are absent.",
        )
        weights, invalid = shared, invalid | tf.reduce_any(differs, axes, keepdims=True)
    mask = None if mask is None else tf.reduce_any(mask, axes, keepdims=True)
    return Weighting(weights, mask).spoiled(assertions.after(checks, invalid), dtype)
