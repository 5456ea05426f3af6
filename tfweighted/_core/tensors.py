"""Turns what users pass into tensors, and works with their types and shapes.

In a `tf.Graph` of TensorFlow 1, `==` compares tensors by identity, and a shape may yield
`Dimension` objects. So the library compares with `tf.equal`, and reads shapes with `dims`.
"""

from collections.abc import Iterable, Sequence

import tensorflow as tf

from tfweighted._core import assertions
from tfweighted._core.types import DenseOrRagged, Nest, Size, TensorLike


def convert(x: Nest[TensorLike], name: str, dtype: tf.DType = tf.float32) -> DenseOrRagged:
    """Returns a dense or ragged tensor. Python floats keep their precision if `dtype` needs it."""
    if isinstance(x, tf.Tensor | tf.RaggedTensor):
        tensor = x
    elif isinstance(x, tf.SparseTensor):
        tensor = tf.sparse.to_dense(tf.sparse.reorder(x))
    else:
        needs_float64 = dtype == tf.float64 and not hasattr(x, "dtype")
        try:
            tensor = tf.convert_to_tensor(x, dtype_hint=dtype if needs_float64 else None)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"`{name}` must be a number, list, array or tensor; use `tf.ragged.constant` for "
                f"rows of unequal length. Received a {type(x).__name__}: {error}"
            ) from None
    if tensor.dtype.name in ("string", "complex64", "complex128"):
        raise ValueError(f"`{name}` must be bool, integer or float. Received: {tensor.dtype.name}")
    return tensor


def compute_dtype(dtype: tf.DType) -> tf.DType:
    """The type to compute in: sums overflow and stall in anything narrower than float32."""
    return tf.float64 if dtype == tf.float64 else tf.float32


def widest(dtypes: Iterable[tf.DType]) -> tf.DType:
    """The type to compute in for values of several types."""
    return tf.float64 if tf.float64 in dtypes else tf.float32


def fits_float32(dtype: tf.DType) -> bool:
    """Whether float32 holds every value of the type."""
    return dtype == tf.float32 or dtype.size <= 2


def lossless_dtype(dtypes: Iterable[tf.DType]) -> tf.DType:
    """The float type that keeps the digits of all these types."""
    return tf.float32 if all(map(fits_float32, dtypes)) else tf.float64


def dims(x: DenseOrRagged) -> list[int | None]:
    """The static shape of a tensor whose rank is known."""
    return x.shape.as_list()


def size(x: tf.Tensor, axis: int) -> Size:
    """The length of an axis."""
    known = None if x.shape.rank is None else dims(x)[axis]
    return tf.shape(x)[axis] if known is None else known


def equal(a: Size, b: Size) -> bool | tf.Tensor:
    """Compares two lengths, in Python if both are known."""
    return a == b if isinstance(a, int) and isinstance(b, int) else tf.equal(a, b)


def at_rank(x: tf.Tensor, rank: int) -> tf.Tensor:
    """Appends or drops trailing axes of size 1."""
    if x.shape.rank > rank:
        return tf.squeeze(x, list(range(rank, x.shape.rank)))
    new_axes = [tf.newaxis] * (rank - x.shape.rank)
    return x[..., *new_axes] if new_axes else x


def move_to_end(x: tf.Tensor, axes: Sequence[int]) -> tf.Tensor:
    """Makes `axes` the last."""
    last = [axis % x.shape.rank for axis in axes]
    order = [axis for axis in range(x.shape.rank) if axis not in last] + last
    return x if order == sorted(order) else tf.transpose(x, order)


def op_for_session(results: Iterable[tf.Tensor | tf.Operation]) -> tf.Operation | None:
    """One op that computes the results, for a `Session` to run. TensorFlow 2 needs none."""
    if tf.compat.v1.executing_eagerly_outside_functions():
        return None
    done = tf.group(*results)
    # A function or a branch can return only tensors.
    return assertions.after([done], tf.constant(True)) if tf.inside_function() else done
