"""Applies a loss's formula, which may be a user's own, to a prepared batch."""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfweighted import _context, _jit
from tfweighted._batch import Batch
from tfweighted._compat import keras_tensors
from tfweighted._core import assertions
from tfweighted._core.tally import Weighting
from tfweighted._core.tensors import at_rank, dims
from tfweighted._core.types import Nest

type Formula = Callable[..., tf.Tensor]


class Scores(NamedTuple):
    """Unreduced losses, and the weighting that is still to be applied to them."""

    losses: tf.Tensor
    weighting: Weighting


def is_built_in(code: object) -> bool:
    """Whether a class or a function is the library's, and not a user's."""
    return str(getattr(code, "__module__", "")).startswith("tfweighted.")


def takes_mask(formula: Formula) -> bool:
    """Whether a formula asks for the mask, as a Keras layer does."""
    code = getattr(formula, "__code__", None)
    if code is None or hasattr(formula, "__wrapped__"):
        return "mask" in inspect.signature(formula).parameters
    # Building a signature would be a noticeable part of a small eager call.
    return "mask" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def call_users(formula: Formula, batch: Batch) -> tf.Tensor:
    """Runs a user's formula on a batch, and returns its result in the predictions' type."""
    labels, predictions = batch.y_true, batch.y_pred
    if batch.call_ranks:
        labels, predictions = map(at_rank, (labels, predictions), batch.call_ranks)
        logits = keras_tensors.tagged_logits(batch.y_pred)
        if logits is not None and predictions is not batch.y_pred:
            logits = at_rank(logits, predictions.shape.rank)
            predictions = keras_tensors.with_logits(predictions, logits)
    tensors = [*tf.nest.flatten(labels), predictions]
    if has_mask := takes_mask(formula):
        mask = batch.weighting.present_in(tf.shape(batch.y_pred))
        tensors.append(at_rank(mask, predictions.shape.rank))

    def of_tensors(*given: tf.Tensor) -> tf.Tensor:
        options = {"mask": given[-1]} if has_mask else {}
        *labels, y_pred = given[:-1] if has_mask else given
        y_true = tf.nest.pack_sequence_as(batch.y_true, labels)
        losses = invoke(formula, y_true, y_pred, **options)
        if losses is None:
            raise ValueError(f"A loss's formula must return its losses, but {formula} gave None.")
        return losses

    with _context.enter_loss_function():
        losses = _jit.call_foreign(of_tensors, *tensors)
    result = tf.cast(losses, batch.y_pred.dtype)
    if (losses_mask := keras_tensors.mask_of(losses)) is not None:
        keras_tensors.set_mask(result, losses_mask)
    return result


def call_with_mask(
    formula: Formula,
    call_ranks: tuple[int, int] | None,
    y_true: Nest[tf.Tensor],
    y_pred: tf.Tensor,
    valid_mask: tf.Tensor,
) -> tf.Tensor:
    """Runs `call_users` on a batch that has a mask and no weights."""
    batch = Batch(y_true, y_pred, Weighting(mask=valid_mask), call_ranks=call_ranks)
    return call_users(formula, batch)


def get_rank_without_kept_axes(losses: tf.Tensor, y_pred: tf.Tensor) -> int:
    """Returns the rank of `losses` without the trailing axes that `keepdims=True` has left."""
    rank = losses.shape.rank or 0
    while rank > 1 and dims(losses)[rank - 1] == 1 and dims(losses)[1:rank] != dims(y_pred)[1:rank]:
        rank -= 1
    return rank


def check_unreduced(losses: tf.Tensor, y_pred: tf.Tensor, loss_name: str) -> tf.Tensor:
    """Checks the result of a user's formula, and removes the axes of 1 that a reduction kept."""
    message = (
        f"The formula of {loss_name!r} must return unreduced losses, shaped like `y_pred` or its "
        "leading axes. Do not reduce over the batch axis. Received:"
    )
    rank = get_rank_without_kept_axes(losses, y_pred)
    given = dims(losses) if rank else []
    wanted = dims(y_pred)
    rank_fits = 0 < rank <= len(wanted)
    if not rank_fits or not tf.TensorShape(given[:rank]).is_compatible_with(wanted[:rank]):
        raise ValueError(f"{message} {losses.shape} for y_pred.shape={y_pred.shape}")
    losses = at_rank(losses, rank)
    if None not in given + wanted[:rank]:
        return losses
    shapes = tf.shape(losses), tf.shape(y_pred)[:rank]
    checks = assertions.require_shape(tf.reduce_all(tf.equal(*shapes)), message, *shapes)
    return assertions.after(checks, losses)


def invoke(
    formula: Formula, y_true: tf.Tensor, y_pred: tf.Tensor, **options: tf.Tensor
) -> tf.Tensor:
    """Lets a formula use Python's control flow on tensors, as it could in any `tf.function`."""
    call = _invoke if tf.executing_eagerly() else _invoke_with_autograph()
    return call(formula, y_true, y_pred, options)


@functools.cache
def _invoke_with_autograph() -> Formula:
    # AutoGraph converts what a converted function calls, and copes with any kind of callable.
    return tf.autograph.to_graph(_invoke)


def _invoke(
    formula: Formula, y_true: tf.Tensor, y_pred: tf.Tensor, options: dict[str, tf.Tensor]
) -> tf.Tensor:
    return formula(y_true, y_pred, **options)
