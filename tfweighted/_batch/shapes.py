"""Matches the shapes of labels and predictions. They never broadcast."""

import numbers
from collections.abc import Sequence

import tensorflow as tf

from tfweighted._core import arguments, assertions
from tfweighted._core.tensors import at_rank, dims
from tfweighted._core.types import Axes


def match_elements(
    y_true: tf.Tensor, y_pred: tf.Tensor, hint: str = ""
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns both in one shape of rank 2 or more. They may differ by one trailing 1."""
    expected = f"`y_true` must have the shape of `y_pred`, up to one trailing 1.{hint}"
    rank = y_pred.shape.rank
    label_rank = rank if y_true.shape.rank is None else y_true.shape.rank
    labels = y_true[..., None] if label_rank == rank - 1 else y_true
    predictions = y_pred[..., None] if label_rank == rank + 1 else y_pred
    labels = _conform(labels, predictions.shape, tf.shape(predictions), expected, y_true, y_pred)
    # As in Keras, a trailing 1 on one side only is dropped, and rank 1 is a column.
    common_rank = max(2, min(rank, label_rank))
    return at_rank(labels, common_rank), at_rank(predictions, common_rank)


def match_positions(
    y_true: tf.Tensor, y_pred: tf.Tensor, axis: int = -1, hint: str = ""
) -> tf.Tensor:
    """Returns one label per position of `y_pred`, with size 1 on `axis`."""
    expected = f"`y_true` must have the shape of `y_pred` without axis {axis}.{hint}"
    axis %= y_pred.shape.rank
    labels = y_true
    if y_true.shape.rank == y_pred.shape.rank - 1:
        labels = tf.expand_dims(y_true, axis)
    static, dynamic = dims(y_pred), tf.shape(y_pred)
    static[axis] = 1
    dynamic = tf.concat([dynamic[:axis], [1], dynamic[axis + 1 :]], 0)
    return _conform(labels, tf.TensorShape(static), dynamic, expected, y_true, y_pred)


def with_last_axis(y_pred: tf.Tensor, size: int, meaning: str) -> tf.Tensor:
    """Returns `y_pred`, checked to be `[B, ..., size]`."""
    shape = dims(y_pred)
    if len(shape) < 2 or shape[-1] not in (size, None):
        raise ValueError(
            f"`y_pred` must have the shape [batch, ..., {size}], with {meaning} on the last "
            f"axis. Received: y_pred.shape={y_pred.shape}"
        )
    return y_pred if shape[-1] else tf.ensure_shape(y_pred, [*shape[:-1], size])


def as_axes(axis: Axes) -> Axes:
    """An `axis` option in a hashable form: a config turns a tuple into a list."""
    return tuple(axis) if isinstance(axis, Sequence) else axis


def checked_axes(axis: Axes, rank: int, several: bool) -> list[int]:
    """Returns an `axis` option as a list."""
    axes = list(axis) if isinstance(axis, Sequence) else [axis]
    exist = all(isinstance(x, numbers.Integral) and -rank <= int(x) < rank for x in axes)
    are_distinct = exist and len({x % rank for x in axes}) == len(axes)
    right_number = len(axes) >= 1 if several else len(axes) == 1
    expected = f"{'distinct axes' if several else 'an axis'} of `y_pred`, which has rank {rank}"
    arguments.check(are_distinct and right_number, "axis", axis, expected)
    return axes


def _conform(
    labels: tf.Tensor,
    static: tf.TensorShape,
    dynamic: tf.Tensor,
    expected: str,
    y_true: tf.Tensor,
    y_pred: tf.Tensor,
) -> tf.Tensor:
    """Checks that `labels` have the given shape. The last three arguments are for the error."""
    if not labels.shape.is_compatible_with(static):
        raise ValueError(
            f"{expected} Received: y_true.shape={y_true.shape}, y_pred.shape={y_pred.shape}"
        )
    if labels.shape.is_fully_defined() and static.is_fully_defined():
        return labels
    if labels.shape.rank is None:
        # Padding the shape with ones lets it differ by trailing axes of size 1.
        given = tf.concat([tf.shape(labels), tf.ones([static.rank], tf.int32)], 0)[: static.rank]
        same_size = tf.equal(tf.size(labels), tf.reduce_prod(dynamic))
        fits = tf.reduce_all(tf.equal(given, dynamic)) & same_size
    else:
        fits = tf.reduce_all(tf.equal(tf.shape(labels), dynamic))
    received = ("y_true.shape=", tf.shape(y_true), "y_pred.shape=", tf.shape(y_pred))
    checks = assertions.require_shape(fits, f"{expected} Received:", *received)
    labels = assertions.after(checks, labels)
    if labels.shape.rank is None:
        labels = tf.reshape(labels, dynamic)
    labels.set_shape(static)
    return labels
