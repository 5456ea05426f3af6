"""Running sums of tensors and gradients, in time and memory that grow no faster than the data."""

from typing import NamedTuple

import tensorflow as tf

from tfweighted import _context
from tfweighted._core.types import Gradient, Size


class _Slices(NamedTuple):
    """The sparse addends so far. They are joined once, at the end."""

    values: tf.TensorArray
    indices: tf.TensorArray


type Sums = list[tf.Tensor | _Slices | tuple[()]]


class _Spec(NamedTuple):
    shape: tf.TensorShape
    dtype: tf.DType
    stays_sparse: bool


class Accumulator[Result]:
    """Sums the tensors of nests that have one structure. A loop carries the `Sums`.

    Args:
        template: one result, which gives the shapes, and all leaves that are not tensors.
        keeps_sparse: whether `tf.IndexedSlices` are concatenated, and not added to a dense sum.
    """

    def __init__(self, template: Result, keeps_sparse: bool) -> None:
        self._specs = [_get_spec(x, keeps_sparse) for x in tf.nest.flatten(template)]
        self._template = tf.nest.map_structure(lambda x: None if _is_addend(x) else x, template)

    def make_zeros(self) -> Sums:
        """Returns the sums of no results."""
        return [() if spec is None else _make_zero(spec) for spec in self._specs]

    def add(self, sums: Sums, index: Size, result: Result) -> Sums:
        """Adds the result of the micro-batch at `index`."""
        addends = [x if _is_addend(x) else None for x in tf.nest.flatten(result)]
        _context.check_same_calls(len(sums), len(addends), "values in its result")
        return [_add(total, index, x) for total, x in zip(sums, addends, strict=True)]

    def get_result(self, sums: Sums) -> Result:
        """Returns the sums in the structure of a result."""
        totals = map(_finish_sum, sums, self._specs)
        pairs = zip(totals, tf.nest.flatten(self._template), strict=True)
        return tf.nest.pack_sequence_as(self._template, [y if x is None else x for x, y in pairs])

    @staticmethod
    def get_tensors(sums: Sums) -> list[tf.Tensor]:
        """Returns tensors that exist once the sums do."""
        return [getattr(x, "flow", x) for x in tf.nest.flatten(sums)]


def _is_addend(x: object) -> bool:
    return isinstance(x, tf.Tensor | tf.IndexedSlices)


def _get_spec(x: Gradient, keeps_sparse: bool) -> _Spec | None:
    if isinstance(x, tf.IndexedSlices):
        return _Spec(tf.TensorShape(tf.get_static_value(x.dense_shape)), x.dtype, keeps_sparse)
    return _Spec(x.shape, x.dtype, False) if isinstance(x, tf.Tensor) else None


def _make_zero(spec: _Spec) -> tf.Tensor | _Slices:
    if not spec.stays_sparse:
        return tf.zeros(spec.shape, spec.dtype)
    options = {"size": 0, "dynamic_size": True, "infer_shape": False}
    values = tf.TensorArray(spec.dtype, element_shape=[None, *spec.shape[1:]], **options)
    return _Slices(values, tf.TensorArray(tf.int64, element_shape=[None], **options))


def _add(total: tf.Tensor | _Slices | tuple[()], index: Size, x: Gradient) -> object:
    if isinstance(total, _Slices):
        # Eagerly, a function may give another kind of gradient for other data.
        if not isinstance(x, tf.IndexedSlices):
            dense = total.values.read(0)[:0] if x is None else x
            x = tf.IndexedSlices(dense, tf.range(len(dense)))
        indices = total.indices.write(index, tf.cast(x.indices, tf.int64))
        return _Slices(total.values.write(index, x.values), indices)
    if x is None:
        return total
    if not isinstance(total, tf.Tensor):
        return tf.convert_to_tensor(x)
    if isinstance(x, tf.IndexedSlices):
        return tf.tensor_scatter_nd_add(total, x.indices[:, None], x.values)
    return total + x


def _finish_sum(total: tf.Tensor | _Slices | tuple[()], spec: _Spec | None) -> Gradient:
    if isinstance(total, _Slices) and spec:
        values = tf.ensure_shape(total.values.concat(), [None, *spec.shape[1:]])
        indices = tf.ensure_shape(total.indices.concat(), [None])
        return tf.IndexedSlices(values, indices, tf.constant(list(spec.shape), tf.int64))
    return total if isinstance(total, tf.Tensor) else None
