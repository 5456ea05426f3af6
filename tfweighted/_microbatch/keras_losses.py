"""Gives the Keras losses that user code calls in an exact step the global denominator."""

import contextlib
from collections.abc import Callable, Iterator

import tensorflow as tf

from tfweighted import _context
from tfweighted._compat import patches
from tfweighted._context import StepContext
from tfweighted._core.tally import Reduction, Tally, Weighting
from tfweighted._core.tensors import compute_dtype
from tfweighted._core.terms import Term
from tfweighted._core.types import DenseOrRagged, TensorLike
from tfweighted._distribute import reduction as reductions

# Multiplies losses by sample weights and a mask, with the broadcasting of one Keras package.
type WeightFunction = Callable[[TensorLike, TensorLike | None, TensorLike | None], DenseOrRagged]


@contextlib.contextmanager
def reduce_globally() -> Iterator[None]:
    """Within this scope, Keras's means skip zero weights and are those of the global batch."""
    with (
        patches.LOSS_REDUCTION.redirect(_reduce_keras),
        patches.TF_KERAS_LOSS_REDUCTION.redirect(_reduce_tf_keras),
        patches.TF_KERAS_LOSS_MASKING.redirect(_apply_tf_keras_mask),
        patches.LOSS_SCALING.redirect(lambda scale, loss: loss),
    ):
        yield


def _reduce_keras(
    reduce: Callable[..., tf.Tensor],
    values: TensorLike,
    sample_weight: TensorLike | None = None,
    mask: TensorLike | None = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: str | None = None,
) -> tf.Tensor:
    if not (context := _get_reducing_context(values, reduction)):
        return reduce(values, sample_weight, mask, reduction, dtype)
    return _reduce(
        context, lambda *args: reduce(*args, "none", dtype), values, sample_weight, mask, reduction
    )


def _reduce_tf_keras(
    reduce: Callable[..., tf.Tensor],
    losses: TensorLike,
    sample_weight: TensorLike | None = None,
    reduction: str = "sum_over_batch_size",
    name: str | None = None,
) -> tf.Tensor:
    if not (context := _get_reducing_context(losses, reduction)):
        return reduce(losses, sample_weight, reduction, name)
    return _reduce(
        context, lambda x, w, _: reduce(x, w, "none"), losses, sample_weight, None, reduction
    )


def _apply_tf_keras_mask(
    apply_mask: Callable[..., tf.Tensor],
    losses: tf.Tensor,
    sample_weight: tf.Tensor | None,
    mask: tf.Tensor | None,
    reduction: str,
) -> tf.Tensor:
    # For a mean, tf-keras scales the mask to make up for dividing by the masked positions too.
    is_redirected = _get_reducing_context(losses, reduction) is not None
    return apply_mask(losses, sample_weight, mask, "sum" if is_redirected else reduction)


def _get_reducing_context(values: TensorLike, reduction: str | None) -> StepContext | None:
    """Returns the step's context, or None if Keras's own reduction applies."""
    context = _context.get_forward_context()
    if context is None or context.in_loss_function or context.is_nested:
        return None
    is_reduced = reduction not in (None, "none") and tf.is_tensor(values)
    return context if is_reduced and getattr(values, "shape", None) != [] else None


def _reduce(
    context: StepContext,
    apply_weights: WeightFunction,
    values: DenseOrRagged,
    sample_weight: TensorLike | None,
    mask: TensorLike | None,
    reduction: str | None,
) -> tf.Tensor:
    def compute_weighted(x: DenseOrRagged) -> tf.Tensor:
        weighted = apply_weights(x, sample_weight, mask)
        return getattr(weighted, "flat_values", weighted)

    losses, weighting = compute_weighted(values), Weighting()
    dtype = compute_dtype(losses.dtype)
    is_weighted = sample_weight is not None or mask is not None
    if is_weighted:
        weighting = Weighting(mask=tf.not_equal(compute_weighted(tf.ones_like(values)), 0))
    tally = weighting.tally(tf.cast(losses, dtype), Reduction.SUM_BY_NONZERO_WEIGHTS)
    if reduction == "sum":
        # User code may go on to divide a sum by a count of this micro-batch, so it stays local.
        return tf.cast(tally.total, losses.dtype)
    if reduction == "mean_with_sample_weight" and is_weighted:
        weights = tf.cast(compute_weighted(tf.ones([])), dtype)
        # A scalar weight is the denominator of the global batch already.
        is_global = weights.shape.rank == 0
        tally = Tally(tally.total, tf.reduce_sum(weights))
        tally = Tally(tally.result(), None) if is_global else tally
    return tf.cast(reductions.reduce_in_step(context, [Term(1.0, tally)]), losses.dtype)
