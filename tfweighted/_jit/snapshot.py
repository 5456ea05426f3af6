"""An object's options at one moment, as an argument that a kernel can be kept under."""

import enum
from collections.abc import Container, Hashable, Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

_PLAIN_TYPES = frozenset({type(None), bool, int, float, str, tf.DType})


class Snapshot[Frozen](NamedTuple):
    """The class and the attributes of an object. Later changes to the object do not reach it."""

    cls: type[Frozen]
    attributes: tuple[tuple[str, Hashable], ...]
    # The types tell 1 from 1.0 and True, which are equal as keys.
    types: tuple[type, ...]

    @staticmethod
    def of(
        instance: Frozen, skip: Container[str] = (), **extra: Hashable
    ) -> "Snapshot[Frozen] | None":
        """Returns None if an attribute could change in place, as a list or a variable can.

        Args:
            instance: the object.
            skip: the names of attributes that no result depends on.
            extra: further attributes for the restored object.
        """
        attributes = {name: x for name, x in vars(instance).items() if name not in skip} | extra
        if not all(type(x) in _PLAIN_TYPES or _is_constant(x) for x in attributes.values()):
            return None
        return Snapshot.with_attributes(type(instance), attributes)

    @staticmethod
    def with_attributes(
        cls: type[Frozen], attributes: Mapping[str, Hashable]
    ) -> "Snapshot[Frozen]":
        """The snapshot of an object of `cls` that has these attributes alone."""
        return Snapshot(cls, tuple(attributes.items()), tuple(map(type, attributes.values())))

    def restore(self) -> Frozen:
        """A new object with these attributes. Its constructor is not run."""
        instance = object.__new__(self.cls)
        vars(instance).update(self.attributes)
        return instance


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, (*_PLAIN_TYPES, enum.Enum, np.generic))
