"""Aligning, checking, broadcasting and counting weights."""

from typing import NamedTuple

import tensorflow as tf

from tfweighted._core import assertions
from tfweighted._core.ragged import Padded, densify
from tfweighted._core.tensors import compute_dtype, convert, dims, op_for_session
from tfweighted._core.types import TensorLike

_STRICT_RULE = "Pass a scalar, or weights of the values' rank with each dimension 1 or equal."
_LEADING_RULE = "Weights match the leading axes, so each of their dimensions must be 1 or equal."


class Names(NamedTuple):
    """What the caller calls the two arguments, for its errors."""

    weights: str
    values: str


_OWN_NAMES = Names("weights", "values")


@tf.autograph.experimental.do_not_convert
def assert_broadcastable(weights: TensorLike, values: TensorLike) -> tf.Operation | None:
    """Checks that `weights` are a scalar, or have the rank of `values` and broadcast to them.

    Raises `ValueError` if the static shapes show a mismatch, and `InvalidArgumentError` at run
    time otherwise, also under XLA. For a `Session`, it returns the op that checks.

    Args:
        weights: numbers or bools, dense or ragged.
        values: what they weigh. Only its shape and type are read.

    >>> tfw.assert_broadcastable(tf.ones([2, 1]), tf.ones([2, 3]))
    >>> tfw.assert_broadcastable(tf.ones([3]), tf.ones([2, 3]))
    Traceback (most recent call last):
    ValueError: weights can not be broadcast to values...
    """
    dense_weights, dense_values = _dense_pair(weights, values).tensors
    return op_for_session([_fit(dense_weights, dense_values, strict=True)])


@tf.autograph.experimental.do_not_convert
def broadcast_weights(weights: TensorLike, values: TensorLike) -> tf.Tensor:
    """Broadcasts `weights` to the shape of `values`, under the rule of `assert_broadcastable`.

    The result has the type of `values` if that is a float. Ragged values count as padded, and
    their padding gets weight zero.

    Args:
        weights: numbers or bools, dense or ragged.
        values: what they weigh. Only its shape and type are read.

    >>> tfw.broadcast_weights([[1], [0]], tf.ones([2, 3])).numpy().tolist()
    [[1.0, 1.0, 1.0], [0.0, 0.0, 0.0]]
    """
    (dense_weights, dense_values), is_real = _dense_pair(weights, values)
    fitted = _fit_and_cast(dense_weights, dense_values, is_real, strict=True)
    return tf.broadcast_to(fitted, tf.shape(dense_values))


@tf.autograph.experimental.do_not_convert
def align_weights(weights: TensorLike, values: TensorLike) -> tf.Tensor:
    """Matches `weights` to the leading axes of `values`, and checks that they then broadcast.

    Appends axes of size 1, or drops one surplus trailing 1, so `[B]` always means per example.
    Types and ragged values are treated as in `broadcast_weights`.

    Args:
        weights: numbers or bools, dense or ragged.
        values: what they weigh. Only its shape and type are read.

    >>> tfw.align_weights([1, 0], tf.ones([2, 2])).numpy().tolist()
    [[1.0], [0.0]]
    """
    (dense_weights, dense_values), is_real = _dense_pair(weights, values)
    return _fit_and_cast(dense_weights, dense_values, is_real, strict=False)


@tf.autograph.experimental.do_not_convert
def num_present(
    losses: TensorLike, weights: TensorLike | None, per_batch: bool = False
) -> tf.Tensor:
    """Counts the elements of `losses` whose weight is not zero, as a float.

    Args:
        losses: dense or ragged. Only their shape and type are read.
        weights: matched to their leading axes, or None for all ones.
        per_batch: whether to return one count for each example.

    >>> tfw.num_present(tf.ones([2, 3]), [2, 0]).numpy().tolist()
    3.0
    >>> tfw.num_present(tf.ones([2, 3]), [2, 0], per_batch=True).numpy().tolist()
    [3.0, 0.0]
    """
    (dense_weights, values), is_real = _dense_pair(1 if weights is None else weights, losses)
    present = tf.cast(align(dense_weights, values), tf.bool)
    if is_real is not None:
        present &= align(is_real, values)
    return count_per_example(present, values) if per_batch else count(present, values)


def align(weights: tf.Tensor, values: tf.Tensor, names: Names = _OWN_NAMES) -> tf.Tensor:
    """`align_weights` for dense tensors, with the caller's argument names in its errors."""
    return _fit(weights, values, strict=False, names=names)


def count(present: tf.Tensor | None, values: tf.Tensor) -> tf.Tensor:
    """Counts the elements of `values` that an aligned bool tensor selects; None selects all."""
    if present is None:
        return tf.cast(tf.size(values, tf.int64), compute_dtype(values.dtype))
    # Counts are int64, because float32 stalls at 2^24, and a GPU sums int32 on the host.
    selected = tf.reduce_sum(tf.cast(present, tf.int64))
    return tf.cast(selected * repeats(present, values), compute_dtype(values.dtype))


def count_per_example(present: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Like `count`, for each index of the first axis."""
    ones = tf.broadcast_to(tf.cast(present, tf.int64), tf.shape(values))
    return tf.cast(sum_per_example(ones), compute_dtype(values.dtype))


def sum_per_example(values: tf.Tensor) -> tf.Tensor:
    """Sums over all axes but the first."""
    return tf.reduce_sum(values, tf.range(tf.minimum(1, tf.rank(values)), tf.rank(values)))


def repeats(weights: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """How many elements of `values` each aligned weight stands for."""
    # This reads shapes, because a sum of ones would count the padding that a TPU adds to a batch.
    return tf.size(values, tf.int64) // tf.maximum(tf.size(weights, tf.int64), 1)


def _dense_pair(weights: TensorLike, values: TensorLike) -> Padded:
    converted = convert(values, "values")
    return densify(weights=convert(weights, "weights", converted.dtype), values=converted)


def _fit_and_cast(
    weights: tf.Tensor, values: tf.Tensor, is_real: tf.Tensor | None, strict: bool
) -> tf.Tensor:
    if values.dtype.is_floating and weights.dtype != values.dtype:
        weights = tf.cast(weights, values.dtype)
    weights = _fit(weights, values, strict)
    if is_real is None:
        return weights
    return tf.where(align(is_real, values), weights, tf.zeros([], weights.dtype))


def _fit(
    weights: tf.Tensor, values: tf.Tensor, strict: bool, names: Names = _OWN_NAMES
) -> tf.Tensor:
    """Returns `weights` at the rank of `values`, once they are known to broadcast."""
    rank = values.shape.rank
    if weights.shape.rank is None or rank is None:
        is_scalar = weights.shape.rank == 0
        return weights if is_scalar else _fit_at_run_time(weights, values, strict, names)

    given = dims(weights)
    surplus = given[rank:]
    must_agree = [(a, b) for a, b in zip(given, dims(values), strict=False) if a != 1]
    lengths_differ = any(a != b and None not in (a, b) for a, b in must_agree)
    rank_fits = len(given) in (0, rank) if strict else surplus in ([], [1], [None])
    if lengths_differ or not rank_fits:
        raise ValueError(
            f"{_mismatch(strict)} "
            f"{names.weights}.shape={weights.shape}, {names.values}.shape={values.shape}"
        )
    aligned = (given + [1] * rank)[:rank]
    if None in surplus or any(None in pair for pair in must_agree):
        weights = _fit_at_run_time(weights, values, strict, names)
        weights.set_shape(aligned)
        return weights
    return weights if len(given) == rank or strict else tf.reshape(weights, aligned)


def _fit_at_run_time(
    weights: tf.Tensor, values: tf.Tensor, strict: bool, names: Names
) -> tf.Tensor:
    """Does what `_fit` does, for lengths or ranks that are unknown while tracing."""
    given, wanted = tf.shape(weights), tf.shape(values)
    given_rank, rank = tf.rank(weights), tf.rank(values)
    padded = tf.concat([given, tf.ones([rank + 1], tf.int32)], 0)
    aligned = padded[:rank]
    if strict:
        rank_fits = tf.equal(given_rank, 0) | tf.equal(given_rank, rank)
    else:
        rank_fits = (given_rank <= rank + 1) & tf.equal(padded[rank], 1)
    fits = rank_fits & tf.reduce_all(tf.equal(aligned, 1) | tf.equal(aligned, wanted))
    received = (f"{names.weights}.shape=", given, f"{names.values}.shape=", wanted)
    with tf.control_dependencies(assertions.require_shape(fits, _mismatch(strict), *received)):
        weights = tf.reshape(weights, aligned)
    if values.shape.rank is not None:
        weights.set_shape([1 if n == 1 else None for n in dims(values)])
    return weights


def _mismatch(strict: bool) -> str:
    """The start of the error for weights that do not fit."""
    rule = _STRICT_RULE if strict else _LEADING_RULE
    return f"weights can not be broadcast to values. {rule} Received:"
