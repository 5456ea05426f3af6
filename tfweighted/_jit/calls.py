"""A call without its tensors: all that a kernel depends on, and the key that it is kept under."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfweighted._compat import tf_internals


class Slot(NamedTuple):
    """The place of a tensor among the arguments. The shape is None if the rank is unknown."""

    shape: tuple[int | None, ...] | None
    dtype: tf.DType
    # This says whether a gradient tape is watching the tensor.
    watched: bool

    @classmethod
    def of(cls, x: tf.Tensor) -> "Slot":
        shape = x.shape
        lengths = None if shape.rank is None else tuple(shape.as_list())
        return cls(lengths, x.dtype, tf_internals.is_watched(x))

    def spec(self) -> tf.TensorSpec:
        return tf.TensorSpec(self.shape, self.dtype)

    def for_any_length(self) -> "Slot":
        """Forgets the lengths, but not which axes broadcast."""
        return self._replace(shape=tuple([1 if n == 1 else None for n in self.shape or ()]))


class Call(NamedTuple):
    """A function and its arguments, with a `Slot` for each tensor."""

    function: Callable[..., object]
    arguments: tuple[Hashable, ...]

    @classmethod
    def of(cls, function: Callable[..., object], arguments: Sequence[Hashable]) -> "Call":
        slotted = [Slot.of(x) if isinstance(x, tf.Tensor) else x for x in arguments]
        return cls(function, tuple(slotted))

    def make(self, *tensors: tf.Tensor) -> object:
        """Makes the call, with one tensor for each slot."""
        remaining = iter(tensors)
        filled = [next(remaining) if isinstance(x, Slot) else x for x in self.arguments]
        return self.function(*filled)

    def slots(self) -> list[Slot]:
        return [x for x in self.arguments if isinstance(x, Slot)]

    def writes(self) -> bool:
        """Whether the function is given handles of variables."""
        return any(slot.dtype == tf.resource for slot in self.slots())

    def for_any_length(self) -> "Call":
        loosened = [x.for_any_length() if isinstance(x, Slot) else x for x in self.arguments]
        return Call(self.function, tuple(loosened))
