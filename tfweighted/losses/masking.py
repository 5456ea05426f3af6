"""Tests whether masked positions change the result of a user-defined loss function."""

import functools
from collections.abc import Callable

import tensorflow as tf

from tfweighted._batch import Batch
from tfweighted._batch.custom_kinds import any_onto
from tfweighted._core import assertions
from tfweighted._core.tally import Weighting
from tfweighted._core.tensors import at_rank, dims, size
from tfweighted._core.types import Nest

# Maps `y_true`, `y_pred` and a valid mask of the rank of `y_pred` to unreduced losses.
type MaskedLossFunction = Callable[[Nest[tf.Tensor], tf.Tensor, tf.Tensor], tf.Tensor]

DEPENDS_ON_MASKED = "depends on masked positions"
# Masked predictions hold 0.5 in the actual call, and this value in the comparison.
_ALTERNATIVE_FILL = 0.875
# The relative difference that another summation order may cause.
_TOLERANCE = 1e-4


def format_error(loss_name: str) -> str:
    """Returns the message for a loss whose result at valid positions depends on masked ones."""
    return (
        f"The loss {loss_name!r} {DEPENDS_ON_MASKED}: its function mixes positions along an axis "
        "on which some are masked, ignored, ragged padding or of weight zero. Add an argument "
        "`mask` to the function, and exclude the elements where it is false. If the function "
        "skips a padding label, give every masked position that label."
    )


def check_independence(
    loss_fn: MaskedLossFunction, batch: Batch, separable_rank: int, loss_name: str
) -> Weighting:
    """Raises if masked positions change the losses of this batch, and returns its weighting.

    Only a batch in which valid and masked positions share a group pays for the comparison. A group
    is one index into the first `separable_rank` axes, and `loss_fn` does not mix groups. Under XLA,
    which drops assertions, the returned weights are NaN instead.
    """
    valid_mask: tf.Tensor = batch.weighting.present()
    mixed_axes = list(range(separable_rank, batch.y_pred.shape.rank))
    is_partial = tf.reduce_any(valid_mask, mixed_axes) & ~tf.reduce_all(valid_mask, mixed_axes)
    y_true = tf.nest.map_structure(tf.stop_gradient, batch.y_true)
    inputs = y_true, tf.stop_gradient(batch.y_pred), valid_mask

    def find_dependence() -> tf.Tensor:
        pairs = [compare_fill_values(loss_fn, *inputs)]
        pairs += compare_padding_lengths(loss_fn, *inputs, separable_rank)
        mismatches = [tf.reduce_any(find_mismatches(*pair)) for pair in pairs]
        # A NaN prediction at a valid position gives a NaN loss, as it does without a mask.
        return tf.reduce_any(mismatches) & tf.reduce_all(tf.math.is_finite(inputs[1]))

    is_dependent = tf.cond(tf.reduce_any(is_partial), find_dependence, lambda: tf.constant(False))
    checks = assertions.require(~is_dependent, format_error(loss_name))
    is_dependent = at_rank(assertions.after(checks, is_dependent), valid_mask.shape.rank)
    return batch.weighting.spoiled(is_dependent, batch.y_pred.dtype)


def compare_fill_values(
    loss_fn: MaskedLossFunction, y_true: Nest[tf.Tensor], y_pred: tf.Tensor, valid_mask: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the valid losses before and after the masked predictions change."""
    refilled = Weighting(mask=valid_mask).keep(y_pred, _ALTERNATIVE_FILL)
    before, after = (loss_fn(y_true, x, valid_mask) for x in (y_pred, refilled))
    return select_valid(before, valid_mask), select_valid(after, valid_mask)


def compare_padding_lengths(
    loss_fn: MaskedLossFunction,
    y_true: Nest[tf.Tensor],
    y_pred: tf.Tensor,
    valid_mask: tf.Tensor,
    axis: int,
) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Returns the losses of each group's valid positions alone, and followed by masked ones.

    Positions are repeated to a length that does not depend on the data, which XLA needs. The list
    is empty if `loss_fn` accepts only the original shape.

    Args:
        loss_fn: the loss function.
        y_true: the labels.
        y_pred: the predictions.
        valid_mask: varies along `axis` or a later axis.
        axis: the first axis that `loss_fn` mixes.
    """
    mask_rank = max(i + 1 for i, length in enumerate(dims(valid_mask)) if length != 1)
    position_shape = [size(y_pred, i) for i in range(mask_rank)]
    group_shape = position_shape[:axis]
    mask = tf.broadcast_to(at_rank(valid_mask, mask_rank), position_shape)
    mask = tf.reshape(mask, [*group_shape, -1])
    length = size(mask, -1)
    order = tf.argsort(tf.cast(~mask, tf.int32), stable=True)
    valid_count = tf.math.count_nonzero(mask, -1, keepdims=True, dtype=tf.int32)
    masked_count = length - valid_count
    valid_indices = tf.range(length) % tf.maximum(valid_count, 1)
    masked_indices = length - 1 - tf.range(length // 2 + 1) % tf.maximum(masked_count, 1)
    is_partial = at_rank((valid_count > 0) & (masked_count > 0), y_pred.shape.rank)

    def gather_positions(indices: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        if not x.shape[:mask_rank].is_compatible_with(y_pred.shape[:mask_rank]):
            return x
        inner_shape = [size(x, i) for i in range(mask_rank, x.shape.rank)]
        flat = tf.reshape(x, [*group_shape, length, *inner_shape])
        gathered = tf.gather(flat, indices, axis=axis, batch_dims=axis)
        return gathered[*[slice(None)] * (axis + 1), *[None] * (mask_rank - axis - 1)]

    def compute_losses(indices: tf.Tensor) -> tf.Tensor:
        indices = tf.gather(order, indices, axis=axis, batch_dims=axis)
        full_mask = tf.broadcast_to(valid_mask, tf.shape(y_pred))
        gather = functools.partial(gather_positions, indices)
        return loss_fn(*tf.nest.map_structure(gather, (y_true, y_pred, full_mask)))

    try:
        unpadded = compute_losses(valid_indices)
        padded = compute_losses(tf.concat([valid_indices, masked_indices], -1))
        padded = tf.slice(padded, tf.zeros_like(tf.shape(unpadded)), tf.shape(unpadded))
    except Exception:
        # User code may reject another length with any exception type.
        return []
    return [(select_valid(unpadded, is_partial), select_valid(padded, is_partial))]


def select_valid(losses: tf.Tensor, valid_mask: tf.Tensor) -> tf.Tensor:
    """Zeroes the losses of the positions that have no valid element."""
    return Weighting(mask=any_onto(valid_mask, losses)).keep(losses)


def find_mismatches(expected: tf.Tensor, actual: tf.Tensor) -> tf.Tensor:
    """Returns where two results differ by more than rounding, or by NaN."""
    magnitude = tf.where(tf.math.is_finite(expected), tf.abs(expected), 0)
    # A loss near zero may be a difference of larger terms, and has their rounding error.
    tolerance = _TOLERANCE * (magnitude + 1e-2 * tf.reduce_max(magnitude))
    difference = tf.abs(actual - expected)
    return (difference > tolerance) | tf.math.is_nan(difference)
