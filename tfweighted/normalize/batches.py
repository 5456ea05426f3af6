"""Reads whatever `adapt` is given as a stream of batches."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import tensorflow as tf

from tfweighted._core import arguments
from tfweighted._core.types import Nest, TensorLike
from tfweighted._distribute import shares
from tfweighted.normalize.template import Template

# Where the choice is ours, a batch has this many elements, which hides the cost of a call.
_ELEMENTS = 1 << 20

type Source = (
    Nest[TensorLike]
    | tf.data.Dataset
    | tf.distribute.DistributedDataset
    | Iterator[Nest[TensorLike]]
)


class Share(NamedTuple):
    """What one replica would give to `update`."""

    value: Nest[TensorLike]
    weights: Nest[TensorLike] | None = None


class Stream(NamedTuple):
    """Steps that each hold a share for each local replica, and their number if it is known."""

    steps: Iterable[list[Share]]
    length: int | None = None


def of(data: Source, weights: Source | None, template: Template) -> Stream:
    """Returns the batches of `data`, with their weights."""
    if (spec := getattr(data, "element_spec", None)) is not None:
        nested = any(map(tf.nest.is_nested, template.flatten(spec, "dataset")))
        arguments.check(not nested, "dataset", spec, "like the template; `map` any labels away")
    if isinstance(data, tf.distribute.DistributedDataset):
        arguments.check(weights is None, "weights", weights, "None for a distributed dataset")
        return Stream([Share(share) for share in shares.local(batch)] for batch in data)
    if not isinstance(data, tf.data.Dataset | Iterator):
        return _slices(data, weights, template)
    length = None
    if isinstance(data, tf.data.Dataset):
        require_finite(data)
        length = int(data.cardinality()) if data.cardinality() >= 0 else None
        # Several leaves may differ in their number of rows, so they cannot be regrouped.
        if weights is None and len(template.shapes) == 1:
            return _regrouped(data, template)
    if weights is None:
        return Stream(([Share(batch)] for batch in data), length)
    if not isinstance(weights, tf.data.Dataset | Iterator):
        raise arguments.error("weights", type(weights), "a dataset or iterator, like the data")
    return Stream(([Share(*pair)] for pair in zip(data, weights, strict=True)), length)


def require_finite(dataset: tf.data.Dataset) -> None:
    """Refuses a dataset that is known to have no end."""
    finite = dataset.cardinality() != tf.data.INFINITE_CARDINALITY
    arguments.check(finite, "dataset", dataset, "finite; use `dataset.take`")


def _regrouped(dataset: tf.data.Dataset, template: Template) -> Stream:
    """Joins small batches inside `tf.data`, which is far quicker than a call for each."""
    (features,) = template.shapes

    @tf.autograph.experimental.do_not_convert
    def rows(*element: tf.Tensor) -> tf.Tensor:
        # `map` unpacks a plain tuple into arguments, but not a named one.
        was_unpacked = type(dataset.element_spec) is tuple
        (leaf,) = template.convert(element if was_unpacked else element[0])
        return tf.reshape(getattr(leaf, "flat_values", leaf), [-1, *features])

    joined = dataset.map(rows).rebatch(max(1, _ELEMENTS // math.prod(features)))
    return Stream([Share(template.pack([batch]))] for batch in joined)


def _slices(data: Nest[TensorLike], weights: Nest[TensorLike] | None, template: Template) -> Stream:
    """Cuts arrays along their first axis, so that only one slice at a time is converted."""
    leaves, all_weights = template.flatten(data, "dataset"), template.spread(weights)
    shapes = [_shape(x) for x in leaves]
    has_batch_axes = all(len(a) > len(b) for a, b in zip(shapes, template.shapes, strict=True))
    lengths = {shape[0] for shape in shapes} if has_batch_axes else set()
    # A weight is for all rows, or there is one for each.
    weights_fit = all(w is None or _shape(w)[:1] in ((), (1,), (*lengths,)) for w in all_weights)
    if len(lengths) != 1 or not weights_fit:
        # The data has no common axis to cut. If that is a mistake, measuring it raises the error.
        return Stream([[Share(data, weights)]], 1)
    (length,) = lengths
    row_size = sum(math.prod(n or 1 for n in shape[1:]) for shape in shapes)
    step = max(1, _ELEMENTS // row_size)

    def cut(x: tf.Tensor | None, start: int) -> tf.Tensor | None:
        return x if x is None or _shape(x)[:1] != (length,) else x[start : start + step]

    def batch(start: int) -> list[Share]:
        value = template.pack([cut(x, start) for x in leaves])
        cut_weights = [cut(x, start) for x in all_weights]
        per_leaf = isinstance(weights, Mapping)
        return [Share(value, template.pack(cut_weights) if per_leaf else cut_weights[0])]

    starts = range(0, length, step)
    return Stream(map(batch, starts), len(starts))


def _shape(x: object) -> tuple[int, ...]:
    """The shape of an array, or of nested lists by their first entries, without converting."""
    if isinstance(x, list | tuple):
        return (len(x), *itertools.chain.from_iterable(map(_shape, x[:1])))
    return tuple(getattr(x, "shape", ()))
