"""Adds batches to the variables that hold a normaliser's state."""

import contextlib
import threading
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tfweighted import _jit
from tfweighted._compat.keras_objects import Variable
from tfweighted._core.gradients import Tensors
from tfweighted._core.tally import WeightedValues
from tfweighted._distribute import replicas, variables
from tfweighted.normalize import monitor
from tfweighted.normalize.measurement import Leaf
from tfweighted.normalize.scaling import Scaling
from tfweighted.normalize.state import ROWS, State

# Where only a strategy may write to the variables, eager callers at least take turns.
_lock = threading.Lock()


class Storage(NamedTuple):
    """A normaliser's variables. Each method returns tensors that wait for its writes."""

    # This holds 1 while nothing may be added, and 0 otherwise.
    frozen: Variable
    # Each tensor of the template has one packed state, and the packed reading of its latest batch.
    states: Sequence[Variable]
    readings: Sequence[tf.Variable]
    strategy: replicas.Strategy | None

    def read(self) -> list[tf.Tensor]:
        """The packed states."""
        return [tf.convert_to_tensor(state) for state in self.states]

    def measure(self, batch: Sequence[Leaf], owner: object) -> Tensors:
        """The packed readings of a batch."""
        return [leaf.measure(old, owner) for leaf, old in zip(batch, self.read(), strict=True)]

    def add(self, batch: Tensors, decay: float) -> Tensors:
        """Merges a packed state into each variable, unless they are frozen."""
        if copies := variables.handles_by_device([self.frozen, *self.states], self.strategy):
            results = []
            for frozen, *handles in copies:
                with variables.beside(frozen):
                    pairs = zip(handles, batch, strict=True)
                    results += [_jit.run_locked(_add_by_handle, decay, frozen, *x) for x in pairs]
            return results
        with _lock if replicas.count() == 1 else contextlib.nullcontext():
            frozen = tf.convert_to_tensor(self.frozen)
            merged = [
                _merged(*pair, decay, frozen) for pair in zip(self.read(), batch, strict=True)
            ]
            return [variables.assign(*pair) for pair in zip(self.states, merged, strict=True)]

    def add_readings(self, readings: Tensors, decay: float) -> Tensors:
        """Adds a batch, and keeps it as the latest. That shows drift even while they are frozen."""
        kept = [x.assign(reading) for x, reading in zip(self.readings, readings, strict=True)]
        return [*self.add(list(map(monitor.state_in, readings)), decay), *kept]

    def measure_and_add(self, batch: Sequence[Leaf], decay: float, owner: object) -> Tensors:
        """`add_readings`, for a batch that has yet to be measured. One launch can do both."""
        copies = variables.handles_by_device([self.frozen, *self.states], self.strategy)
        if len(copies) != 1 or self.strategy:
            return self.add_readings(self.measure(batch, owner), decay)
        frozen, *states = copies[0]
        results = []
        with variables.beside(frozen):
            for leaf, state, latest in zip(batch, states, self.readings, strict=True):
                constants = decay, leaf.shape, leaf.options
                tensors = frozen, state, latest.handle, *leaf.given
                results.append(_jit.run(_measure_and_add, *constants, *tensors, owner=owner))
        return results


def _measure_and_add(
    decay: float,
    shape: tuple[int, ...],
    options: Scaling,
    frozen: tf.Tensor,
    state: tf.Tensor,
    latest: tf.Tensor,
    *given: tf.Tensor,
) -> tf.Tensor:
    old = tf.ensure_shape(variables.read(state), [len(ROWS), *shape])
    reading = Leaf(shape, options, WeightedValues(*given)).measure(old)
    with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=latest, value=reading)]):
        return _jit.run_locked(_add_by_handle, decay, frozen, state, monitor.state_in(reading))


def _add_by_handle(
    decay: float, frozen: tf.Tensor, handle: tf.Tensor, added: tf.Tensor
) -> tf.Tensor:
    merged = _merged(variables.read(handle), added, decay, variables.read(frozen))
    with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=handle, value=merged)]):
        return tf.constant(True)


def _merged(old: tf.Tensor, added: tf.Tensor, decay: float, frozen: tf.Tensor) -> tf.Tensor:
    merged = State.unpack(old).merge(State.unpack(added), decay).pack()
    return tf.where(tf.equal(frozen, 0), merged, old)
