"""Gets variables into the files of both Keras lines, or into SavedModels alone."""

import functools
from collections.abc import Iterable, Iterator, MutableMapping, Sequence

import keras
import numpy as np
import tensorflow as tf
from keras.src.saving.keras_saveable import KerasSaveable

from tfweighted._compat.keras_objects import KerasClass

# This ends the search of a container that holds itself.
_MOST_DEPTH = 6
# A longer container is mostly a table, such as a vocabulary, which is too slow to search.
_MOST_ENTRIES = 256
_CONTAINER_TYPES = dict, list, tuple


class SavedByKeras(KerasSaveable):
    """Mixin for a `tf.Module`, whose variables Keras's files would otherwise silently leave out."""

    # Keras's own `__reduce__` would pickle the module as if it were a model.
    __reduce__ = object.__reduce__

    def save_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        """Called by Keras, when it saves a layer that holds this module."""
        for key, variable in self._stored().items():
            store[key] = variable.numpy()

    def load_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        """Called by Keras, when it loads a layer that holds this module."""
        found = {key: store[key].shape for key in store.keys()}  # noqa: SIM118 (not iterable)
        expected = {key: tuple(variable.shape) for key, variable in self._stored().items()}
        if found != expected:
            raise ValueError(f"The file must hold the variables {expected}. Received: {found}")
        for key, variable in self._stored().items():
            variable.assign(np.asarray(store[key]))

    def _stored(self) -> dict[str, tf.Variable]:
        """The variables, by keys without slashes."""
        raise NotImplementedError

    def _obj_type(self) -> str:
        return "Layer"


class HasTransients(KerasClass):
    """Mixin for an object with variables that no checkpoint holds. A SavedModel needs them all."""

    def _transients(self) -> Sequence[tf.Variable]:
        raise NotImplementedError

    def _trackable_children(
        self, save_type: str = "checkpoint", **kwargs: object
    ) -> dict[str, object]:
        children = super()._trackable_children(save_type, **kwargs)
        transients = self._transients() if save_type == "savedmodel" else []
        return children | {f"_transient_{i}": x for i, x in enumerate(transients)}


def held_by(owner: object) -> Iterator[SavedByKeras]:
    """Yields the modules among an object's attributes, in containers, and within those modules."""
    attributes, skipped_names = vars(owner), _get_base_layer_attribute_names()
    values = [value for name, value in attributes.items() if name not in skipped_names]
    return _find_modules(values, _MOST_DEPTH)


def find_instances[Instance](
    cls: type[Instance], values: Iterable[object], depth: int = _MOST_DEPTH
) -> Iterator[Instance]:
    """Yields the instances of `cls` among `values`, and in their lists, tuples and dicts."""
    for value in values:
        if isinstance(value, cls):
            yield value
        elif isinstance(value, _CONTAINER_TYPES) and depth > 1 and value:
            entries = value.values() if isinstance(value, dict) else value
            if len(value) <= _MOST_ENTRIES or isinstance(next(iter(entries)), cls):
                yield from find_instances(cls, entries, depth - 1)


def _find_modules(values: Iterable[object], depth: int) -> Iterator[SavedByKeras]:
    for module in find_instances(SavedByKeras, values, depth):
        yield module
        if depth > 1:
            yield from _find_modules(list(vars(module).values()), depth - 1)


@functools.cache
def _get_base_layer_attribute_names() -> frozenset[str]:
    """Returns the attributes of every layer. They hold no module, and are most of a search."""
    return frozenset(vars(keras.layers.Layer(name="layer")))
