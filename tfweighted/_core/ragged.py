"""Makes ragged tensors dense: by padding that is marked as absent, or by joining their rows."""

from typing import NamedTuple

import tensorflow as tf

from tfweighted._core import assertions
from tfweighted._core.types import DenseOrRagged


class Padded(NamedTuple):
    """Dense tensors, and a mask over their leading axes that is false at padding.

    The mask is None if nothing was ragged. An argument that was None stays None.
    """

    tensors: list[tf.Tensor]
    is_real: tf.Tensor | None


def densify(**named: DenseOrRagged | None) -> Padded:
    """Pads the ragged tensors among `named` to the lengths of the others."""
    ragged = {name: x for name, x in named.items() if isinstance(x, tf.RaggedTensor)}
    if not ragged:
        return Padded(list(named.values()), None)
    deepest_name, deepest = max(ragged.items(), key=lambda item: item[1].ragged_rank)
    checks: list[tf.Operation] = []
    for name, x in ragged.items():
        if x is not deepest:
            checks += _require_same_rows(name, x, deepest_name, deepest)

    bounds = assertions.after(checks, deepest.bounding_shape(out_type=tf.int32))
    lengths = [bounds[axis] for axis in range(deepest.ragged_rank + 1)]
    for x in named.values():
        if isinstance(x, tf.Tensor):
            for axis in range(1, min(len(lengths), x.shape.rank or 0)):
                lengths[axis] = tf.maximum(lengths[axis], tf.shape(x)[axis])

    def pad(x: tf.RaggedTensor) -> tf.Tensor:
        inner = tf.shape(x.flat_values)[1:]
        dense = x.to_tensor(shape=tf.concat([lengths[: x.ragged_rank + 1], inner], 0))
        return tf.ensure_shape(dense, x.shape)

    is_real = deepest.with_flat_values(tf.fill(tf.shape(deepest.flat_values)[:1], True))
    return Padded([pad(x) if name in ragged else x for name, x in named.items()], pad(is_real))


def joined(**named: DenseOrRagged | None) -> list[DenseOrRagged | None]:
    """Joins the rows of the first tensor into one, which needs no padding, and the others alike.

    This suits a caller that treats each position by itself. The ranks stay as they are. If any
    tensor cannot follow the first, all come back unchanged.
    """
    (first_name, first), *_ = named.items()
    tensors = list(named.values())
    if not isinstance(first, tf.RaggedTensor) or not all(_can_follow(x, first) for x in tensors):
        return tensors

    def join(name: str, x: DenseOrRagged | None) -> tf.Tensor | None:
        if x is None or x.shape.rank == 0:
            return x
        if isinstance(x, tf.RaggedTensor):
            checks = [] if x is first else _require_same_rows(name, x, first_name, first)
            flat = assertions.after(checks, x.flat_values)
        else:
            flat = _for_each_value(name, x, first_name, first)
        return flat[*[tf.newaxis] * first.ragged_rank]

    return [join(name, x) for name, x in named.items()]


def _can_follow(x: DenseOrRagged | None, first: tf.RaggedTensor) -> bool:
    """Whether `x` has the same ragged axes, or does not vary along them."""
    if isinstance(x, tf.RaggedTensor):
        return x.ragged_rank == first.ragged_rank
    if x is None or x.shape.rank is None:
        return x is None
    return all(length == 1 for length in x.shape.as_list()[1 : first.ragged_rank + 1])


def _for_each_value(name: str, x: tf.Tensor, other_name: str, other: tf.RaggedTensor) -> tf.Tensor:
    """Repeats each row's entry of `x` for all the values of that row."""
    # `x` has length 1 on as many of the ragged axes as it has.
    if ragged_axes := list(range(1, min(x.shape.rank, other.ragged_rank + 1))):
        x = tf.squeeze(x, ragged_axes)
    given, needed = tf.shape(x, tf.int64)[0], other.nrows(tf.int64)
    checks = assertions.require_shape(
        tf.equal(given, 1) | tf.equal(given, needed),
        f"`{name}` must have one entry for each row of `{other_name}`. Received:",
        *(given, "for", needed),
    )
    # A single entry serves all rows.
    rows = tf.minimum(tf.range(needed), assertions.after(checks, given) - 1)
    for splits in other.nested_row_splits:
        # `value_rowids` would make a mask of the padded size.
        rows = tf.gather(rows, tf.searchsorted(splits[1:], tf.range(splits[-1]), side="right"))
    return tf.gather(x, rows)


def _require_same_rows(
    name: str, x: tf.RaggedTensor, other_name: str, other: tf.RaggedTensor
) -> assertions.Checks:
    message = f"Ragged `{name}` and `{other_name}` must have the same row lengths. Received:"
    checks: list[tf.Operation] = []
    for ours, theirs in zip(x.nested_row_lengths(), other.nested_row_lengths(), strict=False):
        ours, theirs = tf.cast(ours, tf.int64), tf.cast(theirs, tf.int64)
        same_lengths = tf.raw_ops.Equal(x=ours, y=theirs, incompatible_shape_error=False)
        same = tf.reduce_all(same_lengths) & tf.equal(tf.size(ours), tf.size(theirs))
        checks += assertions.require(same, message, ours, "and", theirs)
    return checks
