"""Pairs a model's outputs with what `compile` and the data give for each."""

import collections
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

from tfweighted._core import arguments
from tfweighted._core.types import DenseOrRagged, Nest

type Path = tuple[str | int, ...]


class Field(str):
    """The name of a named tuple's entry, in a path."""


class Output(NamedTuple):
    """One tensor of a model's predictions."""

    path: Path
    # A functional model names each output after the layer behind it.
    layer_name: str | None
    value: DenseOrRagged

    @property
    def name(self) -> str:
        """The layer's name, or else the one that tf-keras makes up from the path."""
        made_up = "_".join(
            str(key + 1 if isinstance(key, int) else key) for key in self.path or [0]
        )
        is_keyed = self.path and isinstance(self.path[0], str)
        return self.layer_name or (made_up if is_keyed else f"output_{made_up}")

    def paths(self) -> list[tuple[object, ...]]:
        """Where a nest may hold this output's entry."""
        return [self.path, ("_".join(map(str, self.path)),), (self.name,)]


class Assignment[Entry](NamedTuple):
    """One entry of `loss`, and the predictions that it applies to."""

    entry: Entry
    # The path of the entry in `loss`.
    loss_path: Path
    # The path of an output, or of a nest of outputs, in the predictions.
    path: Path
    # The flat indices of those outputs.
    indices: list[int]


class Outputs(NamedTuple):
    """All outputs, in the order in which a Keras line flattens them."""

    each: list[Output]
    y_pred: Nest[DenseOrRagged]
    # Keras 3 takes an `OrderedDict` in its own order, and tf-keras by its sorted keys.
    keeps_order: bool

    @classmethod
    def of(
        cls, y_pred: Nest[DenseOrRagged], layer_names: Sequence[str] | None, keeps_order: bool
    ) -> "Outputs":
        leaves = list(_leaves(y_pred, keeps_order))
        names: Sequence[str | None] = [None] * len(leaves)
        if layer_names and len(layer_names) == len(leaves):
            names = layer_names
        each = [Output(path, names[i], x) for i, (path, x) in enumerate(leaves)]
        return cls(each, y_pred, keeps_order)

    def assign_losses[Entry](self, losses: Nest[Entry]) -> list[Assignment[Entry]]:
        """Pairs each entry of `losses` with predictions, in the order of the outputs.

        As in Keras 3, an entry at the path of a nest applies to that nest, and the entries of a
        list that matches no list of outputs all apply to the same predictions.

        Raises:
            ValueError: if the structure of `losses` does not match the predictions.
        """

        def assign(entry: Nest[Entry], loss_path: Path, path: Path) -> Iterator[Assignment[Entry]]:
            indices, node = self._get_indices(path), get_at_path(self.y_pred, path)
            if not isinstance(entry, Mapping | list | tuple):
                yield Assignment(cast(Entry, entry), loss_path, path, indices)
                return
            names = [self.each[i].name for i in indices]
            children: list[tuple[Path, Nest[Entry]]]
            children = [((key,), x) for key, x in _children(entry, self.keeps_order)]
            leaves = list(_leaves(entry, self.keeps_order))
            is_flat = all(len(key) == 1 for key, _ in leaves)
            node_keys = _get_keys(node)
            if isinstance(entry, Mapping):
                by_key = {key: x.path for x in self.each for key in x.paths() if not path}
                by_key |= {(key,): (*path, key) for key in node_keys}
                valid = all(key in by_key for key, _ in children)
                arguments.check(valid, "loss", list(entry), f"keyed by the outputs {names}")
                paths = [by_key[key] for key, _ in children]
            elif len(leaves) == len(indices) and (is_flat or isinstance(node, Mapping)):
                children, paths = list(leaves), [self.each[i].path for i in indices]
            elif isinstance(node, list | tuple) and len(entry) == len(node):
                paths = [(*path, key) for key in node_keys]
            else:
                expected = f"one entry for each of the outputs {names}"
                has_type_of_node = isinstance(node, list if isinstance(entry, list) else tuple)
                valid = not has_type_of_node if path else isinstance(node, Mapping)
                arguments.check(valid, "loss", f"{len(leaves)} entries", expected)
                paths = [path] * len(children)
            for (key, child), child_path in zip(children, paths, strict=True):
                yield from assign(child, (*loss_path, *key), child_path)

        if not isinstance(losses, Mapping | list | tuple):
            return [
                Assignment(cast(Entry, losses), (), x.path, [i]) for i, x in enumerate(self.each)
            ]
        return sorted(assign(losses, (), ()), key=lambda x: x.indices[:1])

    def _get_indices(self, path: Path) -> list[int]:
        return [i for i, output in enumerate(self.each) if output.path[: len(path)] == path]

    def entries[Entry](
        self, given: Nest[Entry], argument: str, shared_paths: Sequence[Path] = ()
    ) -> list[Entry | None]:
        """One entry per output: the same for all, by position, or by name (None if missing).

        Args:
            given: the nest of entries.
            argument: its name, for errors.
            shared_paths: the paths of nests whose outputs all take the entry at that path.
        """
        # Below an output's own key, a nest is that output's entry, such as its custom labels.
        keys = {key for output in self.each for key in output.paths() if key} | {*shared_paths}
        found: dict[tuple[object, ...], Entry] = dict(_leaves(given, self.keeps_order, (), keys))
        for path in shared_paths:
            found |= {self.each[i].path: found[path] for i in self._get_indices(path)}
            del found[path]
        if () in found:
            return [found[()]] * len(self.each)
        names = [output.name for output in self.each]
        if not isinstance(given, Mapping) and not shared_paths:
            valid, expected = len(found) == len(names), f"one entry for each of the outputs {names}"
            arguments.check(valid, argument, f"{len(found)} entries", expected)
            return list(found.values())
        picked = []
        for output in self.each:
            matches = [key for key in output.paths() if key in found]
            picked.append(found.pop(matches[0]) if matches else None)
        arguments.check(not found, argument, _get_keys(given), f"keyed by the outputs {names}")
        return picked

    def rank_in_logs(self, output: Output, losses: object) -> list[int]:
        """A key that sorts the outputs as Keras 3 lists their losses.

        That is the order of a dict of losses, which is sorted unless it is the outermost, and
        otherwise that of the outputs' own dict.
        """
        ranks, node = [], self.y_pred
        for depth, key in enumerate(output.path if self.keeps_order else ()):
            children = dict(_children(node, keeps_order=True))
            given = (
                dict(_children(losses, True)) if isinstance(losses, Mapping | list | tuple) else {}
            )
            order = [*children]
            if isinstance(node, Mapping):
                leading = (given if depth else losses) if isinstance(losses, Mapping) else {}
                order = [*leading, *node]
            ranks.append(order.index(key))
            node, losses = children[key], given.get(key)
        return ranks

    def pack[Entry](self, entries: Iterable[Entry]) -> Nest[Entry]:
        """The inverse of `entries`: a nest in the structure of the predictions."""
        by_path = dict(zip((output.path for output in self.each), entries, strict=True))

        def packed(node: object, path: Path) -> Nest[Entry]:
            if isinstance(node, Mapping):
                cls = collections.OrderedDict if isinstance(node, collections.OrderedDict) else dict
                return cls((key, packed(x, (*path, key))) for key, x in node.items())
            if isinstance(node, list | tuple):
                children = (packed(x, (*path, key)) for key, x in _children(node, True))
                return getattr(node, "_make", list if isinstance(node, list) else tuple)(children)
            return by_path[path]

        return packed(self.y_pred, ())


def get_at_path[Entry](nest: Nest[Entry], path: Path) -> Nest[Entry] | None:
    """Returns the entry or the nest at `path`, or None if `nest` has no such path."""
    if not path:
        return nest
    if not isinstance(nest, Mapping | list | tuple):
        return None
    child = dict(_children(nest, True)).get(path[0])
    return None if child is None else get_at_path(child, path[1:])


def flatten_by_path[Entry](nest: Nest[Entry]) -> dict[Path, Entry]:
    """Returns the entries that are not None, by their paths."""
    return {path: x for path, x in _leaves(nest, keeps_order=False) if x is not None}


def is_entry_for(given: object, output: Output) -> bool:
    """Whether a nest holds one entry, for a model's only output, and is not that entry itself."""
    if isinstance(given, Mapping):
        return len(given) == 1 and tuple(given) in [path[:1] for path in output.paths()]
    return isinstance(given, list | tuple) and len(given) == 1


def _get_keys(node: object) -> list[str | int]:
    is_nest = isinstance(node, Mapping | list | tuple)
    return [key for key, _ in _children(cast(Sequence[object], node), True)] if is_nest else []


def _children[Entry](
    node: Mapping[str, Entry] | Sequence[Entry], keeps_order: bool
) -> Iterable[tuple[str | int, Entry]]:
    if not isinstance(node, Mapping):
        keys = map(Field, node._fields) if hasattr(node, "_fields") else range(len(node))
        return zip(keys, node, strict=True)
    in_order = keeps_order and isinstance(node, collections.OrderedDict)
    return [(key, node[key]) for key in (node if in_order else sorted(node))]


def _leaves[Entry](
    node: Nest[Entry],
    keeps_order: bool,
    path: Path = (),
    stop_at: Container[tuple[object, ...]] = (),
) -> Iterator[tuple[Path, Entry]]:
    if path in stop_at or not isinstance(node, Mapping | list | tuple):
        yield path, cast(Entry, node)
        return
    for key, child in _children(node, keeps_order):
        yield from _leaves(child, keeps_order, (*path, key), stop_at)
