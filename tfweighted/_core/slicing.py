"""Cuts a nest of tensors into parts along its first axis."""

from typing import NamedTuple

import tensorflow as tf

from tfweighted._compat import keras_tensors
from tfweighted._core import arguments, assertions
from tfweighted._core.types import Nest, Size, TensorLike

type Data = Nest[TensorLike | None]

_EXPECTED = "tensors with one first dimension"


class Bounds(NamedTuple):
    """The first row of a part, and the first row after it."""

    start: Size
    stop: Size


def rows(data: Data) -> Size:
    """The first dimension that the tensors share."""
    lengths = [_length(x) for x in tf.nest.flatten(data) if is_batched(x)]
    known = {length for length in lengths if isinstance(length, int)}
    unknown = [length for length in lengths if not isinstance(length, int)]
    shapes = tf.nest.map_structure(lambda x: getattr(x, "shape", x), data)
    arguments.check(lengths and len(known) < 2, "data", shapes, _EXPECTED)
    length = known.pop() if known else unknown[0]
    if not unknown or len(lengths) == 1:
        return length
    agree = tf.reduce_all(tf.equal(tf.stack(unknown), length))
    message = f"`data` must be {_EXPECTED}. Received:"
    return assertions.after(assertions.require_shape(agree, message, length, *unknown), length)


def bounds(length: Size, index: Size, parts: int) -> Bounds:
    """Where a part of `length` rows lies. The first parts may have one row more than the others."""
    # Dividing first keeps every product within the length, where int32 cannot overflow.
    quotient, remainder = length // parts, length % parts
    least = min if isinstance(length, int) and isinstance(index, int) else tf.minimum
    start, stop = (i * quotient + least(i, remainder) for i in (index, index + 1))
    return Bounds(start, stop)


def part(data: Data, index: int, parts: int) -> Data:
    """Returns one of several parts of nearly equal size."""
    return take(data, tf.range(*bounds(rows(data), index, parts)))


def select(data: Data, kept: tf.Tensor) -> Data:
    """Returns the rows where the bool vector `kept` is true."""
    message = "A row has weight zero, but not all inputs have one entry for each weight. Rows:"
    checks: list[tf.Operation] = []
    for x in filter(is_batched, tf.nest.flatten(data)):
        lengths = tf.cast(tf.shape(x)[0], tf.int32), tf.size(kept)
        checks += assertions.require(tf.equal(*lengths), message, *lengths)
    return take(data, assertions.after(checks, tf.where(kept)[:, 0]))


def take(data: Data, indices: tf.Tensor) -> Data:
    """Returns the rows at rising indices, with their Keras masks. Scalars and Nones stay."""

    def taken(x: tf.Tensor) -> tf.Tensor:
        if not is_batched(x):
            return x
        if isinstance(x, tf.SparseTensor):
            return _take_sparse(x, indices)
        gathered = tf.gather(x, indices)
        if (mask := keras_tensors.mask_of(x)) is not None:
            keras_tensors.set_mask(gathered, taken(mask))
        return gathered

    return tf.nest.map_structure(taken, data)


def as_tensor(x: object) -> object:
    """Converts an array or a number, and leaves None as it is."""
    return x if x is None or tf.is_tensor(x) else tf.convert_to_tensor(x)


def is_batched(x: object) -> bool:
    """Whether `x` has a first axis."""
    return hasattr(x, "shape") and x.shape != ()


def _length(x: tf.Tensor) -> Size:
    known = tf.compat.dimension_value(x.shape[0])
    return tf.cast(tf.shape(x)[0], tf.int32) if known is None else known


def _take_sparse(x: tf.SparseTensor, indices: tf.Tensor) -> tf.SparseTensor:
    """Does for a sparse tensor what `tf.gather` does for the others."""
    ones = tf.ones_like(indices, tf.float32)
    kept = tf.scatter_nd(tf.cast(indices, tf.int64)[:, None], ones, x.dense_shape[:1]) > 0
    counts = tf.cast(kept, tf.int64)
    rest = tf.sparse.retain(x, tf.gather(kept, x.indices[:, 0]))
    renumbered = tf.gather(tf.cumsum(counts, exclusive=True), rest.indices[:, :1])
    coordinates = tf.concat([renumbered, rest.indices[:, 1:]], 1)
    shape = tf.concat([[tf.reduce_sum(counts)], x.dense_shape[1:]], 0)
    selected = tf.SparseTensor(coordinates, rest.values, shape)
    selected.set_shape([None, *x.shape[1:]])
    return selected
