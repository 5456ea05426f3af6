"""The structure of one example, and checking values against it."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import tensorflow as tf

from tfweighted._core import arguments, assertions
from tfweighted._core.tensors import convert, dims
from tfweighted._core.types import DenseOrRagged, Nest, TensorLike

type Example = Nest[TensorLike | tf.TensorSpec | None]
# A path holds the keys and indices that lead to one tensor of a nest.
type Path = tuple[str | int, ...]
# This is the template, with the index of each tensor in its place.
type Structure = Nest[int | None]


class Template:
    """A tensor's shape, or a nest of them. A list of plain numbers is a tensor, not a nest.

    A None stands for an entry that passes through.
    """

    def __init__(self, example: Example) -> None:
        self.paths: list[Path] = []
        self.specs: list[tf.TensorSpec] = []
        self._structure = self._read(example, ())
        arguments.check(self.paths, "template", example, "a tensor, or a nest of at least one")
        self.names = [".".join(map(str, ("state", *path))) for path in self.paths]
        # Entries of one name, as in {"a.b": x, "a": {"b": y}}, would share their statistics.
        are_distinct = len(set(self.names)) == len(self.names)
        expected = "a nest whose paths differ once their keys are joined by dots"
        arguments.check(are_distinct, "template", self.paths, expected)
        self.shapes = tuple(tuple(spec.shape.as_list()) for spec in self.specs)

    def flatten[Leaf](self, value: Nest[Leaf], name: str = "value") -> list[Leaf]:
        """Returns the leaves of `value`, in the template's order."""
        return list(_leaves(self._structure, value, name))

    def convert(self, value: Nest[TensorLike]) -> list[DenseOrRagged]:
        """Returns the leaves as dense or ragged tensors that end in the template's shapes."""
        leaves = zip(self.flatten(value), self.paths, self.shapes, strict=True)
        return [_conform(x, label("value", path), list(shape)) for x, path, shape in leaves]

    def spread(self, weights: Nest[TensorLike] | None) -> list[TensorLike | None]:
        """Returns one set of weights per leaf, from one for all or a dict like the template."""
        if isinstance(weights, Mapping):
            return self.flatten(weights, "weights")
        return [weights] * len(self.paths)

    def spread_some[Leaf](self, given: Nest[Leaf] | None, name: str) -> list[Leaf | None]:
        """Like `flatten`, but None may stand for any part, and a dict may lack keys."""
        return list(_leaves(self._structure, given, name, is_partial=True))

    def pack[Leaf](self, leaves: list[Leaf], others: Nest[object] = None) -> Nest[Leaf]:
        """The inverse of `flatten`. What passes through comes from `others`, or is None."""
        return _packed(self._structure, leaves, others)

    def shapes_by_path(self) -> dict[Path, tuple[int, ...]]:
        return dict(zip(self.paths, self.shapes, strict=True))

    def _read(self, node: Example, path: Path) -> Structure:
        """Records the leaves under `node`, and returns its structure with their indices."""
        if node is None:
            return None
        if isinstance(node, Mapping):
            return {key: self._read(node[key], (*path, key)) for key in sorted(node)}
        if isinstance(node, tuple) or (isinstance(node, list) and not _is_array(node)):
            children = [self._read(child, (*path, i)) for i, child in enumerate(node)]
            return tf.nest.pack_sequence_as(_with_nones(node), children)
        name = label("template", path)
        if isinstance(node, tf.TensorShape) or (type(node) is int and node > 1):
            lengths = [node] if isinstance(node, int) else list(node)
            expected = f"an example, not a size. For a size, pass `tf.TensorSpec({lengths})`"
            raise arguments.error(name, node, f"{expected}; for one number, 0.0")
        spec = node if isinstance(node, tf.TensorSpec) else convert(node, name)
        valid = spec.shape.is_fully_defined() and spec.shape.num_elements()
        arguments.check(valid, name, spec, "one example of known size, without a batch axis")
        self.paths.append(path)
        self.specs.append(tf.TensorSpec(spec.shape, spec.dtype))
        return len(self.paths) - 1


def label(name: str, path: Path) -> str:
    """How an error names one entry of an argument, as in `value['speed']`."""
    return name + "".join(f"[{key!r}]" for key in path)


def _is_array(node: list[object]) -> bool:
    return all(isinstance(x, numbers.Number) for x in tf.nest.flatten(node))


def _with_nones(node: Sequence[object]) -> Sequence[None]:
    """A sequence of the same kind and length, for `tf.nest` to pack whole children into."""
    nones = [None] * len(node)
    if hasattr(node, "_make"):
        return node._make(nones)
    return nones if isinstance(node, list) else tuple(nones)


def _leaves[Leaf](
    structure: Structure, value: Nest[Leaf] | None, name: str, is_partial: bool = False
) -> Iterator[Leaf]:
    if structure is None:
        return
    if isinstance(structure, int):
        yield cast(Leaf, value)
    elif is_partial and value is None:
        yield from (cast(Leaf, None) for x in tf.nest.flatten(structure) if x is not None)
    elif isinstance(structure, Mapping):
        needed = {key for key, child in structure.items() if child is not None and not is_partial}
        if not isinstance(value, Mapping) or not needed <= set(value) <= set(structure):
            raise _unlike_template(value, name, f"a dict with the keys {list(structure)}")
        for key, child in structure.items():
            yield from _leaves(child, value.get(key), label(name, (key,)), is_partial)
    else:
        if not isinstance(value, list | tuple) or len(value) != len(structure):
            raise _unlike_template(value, name, f"a sequence of {len(structure)} tensors")
        for index, child in enumerate(structure):
            yield from _leaves(child, value[index], label(name, (index,)), is_partial)


def _packed[Leaf](structure: Structure, leaves: Sequence[Leaf], others: Nest[object]) -> Nest[Leaf]:
    if structure is None or isinstance(structure, int):
        return cast(Leaf, others) if structure is None else leaves[structure]
    if isinstance(structure, Mapping):
        given = others if isinstance(others, Mapping) else dict.fromkeys(structure)
        return {k: _packed(x, leaves, given[k]) for k, x in structure.items() if k in given}
    entries = others if isinstance(others, list | tuple) else [None] * len(structure)
    children = [_packed(x, leaves, entry) for x, entry in zip(structure, entries, strict=True)]
    return tf.nest.pack_sequence_as(_with_nones(structure), children)


def _unlike_template(value: object, name: str, expected: str) -> ValueError:
    outline = tf.nest.map_structure(lambda _: ..., value) if tf.nest.is_nested(value) else None
    received = outline or type(value).__name__
    return ValueError(f"`{name}` must be {expected}, like the template. Received: {received}")


def _conform(given: TensorLike, name: str, features: list[int]) -> DenseOrRagged:
    """Converts a value, and checks that it ends in the shape of the features."""
    value = convert(given, name, tf.float64)
    rank = value.shape.rank
    batch_rank = None if rank is None else max(rank - len(features), 0)
    if not features or (rank is not None and dims(value)[batch_rank:] == features):
        return value
    trailing = value.shape if rank is None else value.shape[batch_rank:]
    message = (
        f"`{name}` must end in the template's shape {tuple(features)}. Received: {name}.shape="
    )
    assertions.require_shape(trailing.is_compatible_with(features), message, value.shape)
    if isinstance(value, tf.RaggedTensor):
        return _make_features_dense(value, features, message)
    # The padding makes a value of too low a rank fail the comparison.
    shape = tf.concat([[-1] * len(features), tf.shape(value)], 0)
    fits = tf.reduce_all(tf.equal(shape[-len(features) :], features))
    value = assertions.after(assertions.require_shape(fits, message, tf.shape(value)), value)
    if rank is not None:
        value.set_shape(dims(value)[:batch_rank] + features)
    return value


def _make_features_dense(
    value: tf.RaggedTensor, features: list[int], message: str
) -> DenseOrRagged:
    """`tf.ragged.constant` makes every axis ragged, also those whose rows are all alike."""
    flat, splits = value.flat_values, list(value.nested_row_splits)
    while flat.shape.rank <= len(features):
        inner, rows = features[-flat.shape.rank :], splits.pop()
        fits = tf.reduce_all(tf.equal(rows[1:] - rows[:-1], inner[0]))
        flat = assertions.after(assertions.require(fits, f"{message} {value.shape}"), flat)
        flat = tf.reshape(flat, [-1, *inner])
    flat = tf.ensure_shape(flat, dims(flat)[: -len(features)] + features)
    return tf.RaggedTensor.from_nested_row_splits(flat, splits, validate=False)
