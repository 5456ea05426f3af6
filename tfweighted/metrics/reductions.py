"""Reductions in the shapes that XLA runs quickly on a CPU.

XLA reduces a short axis of integers in the pass that computes them. For a long axis, or for floats
that come from a selection, it first writes all elements to memory.
"""

import math
from collections.abc import Sequence

import tensorflow as tf

from tfweighted import _jit
from tfweighted._compat import tf_internals
from tfweighted._core.tensors import dims, size

_SHORT_AXIS = 32
# A long axis is cut into this many slabs, which are added element by element.
_SLABS = 16
# A NaN is counted as this, which makes a sum over a short axis negative whatever else it holds.
_NAN_CODE = -2 * _SHORT_AXIS


def wide_sum(x: tf.Tensor, axes: Sequence[int]) -> tf.Tensor:
    """The sum in float64. The axes are kept, with size 1."""
    long_axes = [i for i in axes if (dims(x)[i] or 0) > _SHORT_AXIS]
    if dims(x)[-1:] != [1] or not long_axes or not _is_for_xla():
        return tf.reduce_sum(tf.cast(x, tf.float64), list(axes), keepdims=True)
    # XLA sums ten times as slowly before a last axis of 1, and undoes a mere squeeze. Stacking the
    # two halves of the squeezed tensor is the cheapest step that it keeps.
    unit_axes = [i for i, length in enumerate(dims(x)) if length == 1]
    kept_axes = [i for i in range(x.shape.rank) if i not in unit_axes]
    summed_axes = [kept_axes.index(i) for i in axes if i in kept_axes]
    half, odd = divmod(size(x, long_axes[-1]), 2)
    split_axis = kept_axes.index(long_axes[-1])
    *halves, rest = tf.split(tf.squeeze(x, unit_axes), [half, half, odd], split_axis)
    result = wide_sum(tf.stack(halves), [0, *(i + 1 for i in summed_axes)])[0]
    if odd:
        result += wide_sum(rest, summed_axes)
    with_unit_axes = tuple(None if i in unit_axes else slice(None) for i in range(x.shape.rank))
    return result[with_unit_axes]


def count(flags: tf.Tensor, axes: Sequence[int], is_nan: tf.Tensor | None = None) -> tf.Tensor:
    """`wide_sum` of bool flags, which is NaN wherever one of them `is_nan`."""
    known = [i for i in axes if (dims(flags)[i] or 0) > 1]
    if not known or not _is_for_xla():
        return wide_sum(as_numbers(flags, is_nan), axes)
    codes = tf.cast(flags, tf.int32)
    if is_nan is not None:
        codes = tf.where(is_nan, _NAN_CODE, codes)
    partial_sums = _short_sums(codes, axis=known[-1])
    return tf.add_n([wide_sum(as_numbers(x, is_nan=x < 0), axes) for x in partial_sums])


def as_numbers(flags: tf.Tensor, is_nan: tf.Tensor | None) -> tf.Tensor:
    """Flags or small counts in float32, with NaN where `is_nan`."""
    numbers = tf.cast(flags, tf.float32)
    return numbers if is_nan is None else tf.where(is_nan, math.nan, numbers)


def argmax(rows: tf.Tensor) -> tf.Tensor:
    """The first position of each row's highest number, as int32 with a last axis of 1."""
    length = dims(rows)[-1] or 0
    width = next((n for n in range(_SHORT_AXIS, 4, -1) if length % n == 0), None)
    if length <= 2 * _SHORT_AXIS or width is None or not _is_for_xla():
        return tf.argmax(rows, -1, tf.int32)[..., None]
    # A maximum is several times as quick as its position, so that is sought in one block alone.
    blocks = _split(rows, rows.shape.rank - 1, length // width, width)
    chosen = argmax(tf.reduce_max(blocks, -1))
    block = tf.gather(blocks, chosen[..., 0], batch_dims=rows.shape.rank - 1)
    return chosen * width + argmax(block)


def _short_sums(x: tf.Tensor, axis: int) -> list[tf.Tensor]:
    """Sums of a few elements each, which together hold every element along `axis` once."""
    length = x.shape.as_list()[axis]
    if length <= _SHORT_AXIS:
        return [tf.reduce_sum(x, axis, keepdims=True)]
    body, rest = tf.split(x, [length - length % _SLABS, length % _SLABS], axis)
    sums = [tf.reduce_sum(_split(body, axis, _SLABS, length // _SLABS), axis)]
    return sums + _short_sums(rest, axis) if length % _SLABS else sums


def _split(x: tf.Tensor, axis: int, *lengths: int) -> tf.Tensor:
    """Makes several axes of one."""
    shape = [size(x, i) for i in range(x.shape.rank)]
    return tf.reshape(x, [*shape[:axis], *lengths, *shape[axis + 1 :]])


def _is_for_xla() -> bool:
    return _jit.is_compiling() or tf_internals.in_xla_context()
