"""Adds batches to the variables that hold a metric's state.

A state that is a sum has a share on each replica, and reading it adds those up. Any other state is
merged over the replicas at each update, so that each holds the whole.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfweighted import _context, _jit
from tfweighted._compat.keras_objects import Variable
from tfweighted._core import assertions
from tfweighted._core.gradients import Tensors
from tfweighted._distribute import collectives, replicas, variables

# A measure gives one float64 tensor for each variable, and is a function that `_jit.run` can take.
type Measure = Callable[..., Tensors]
type Merge = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]

_IN_RUN = "Call `update_state` directly from the function given to `strategy.run`."
_REMEDIES = variables.Remedies("metric", "Evaluate it on the coordinator.", _IN_RUN)


class Storage(NamedTuple):
    """A metric's variables. Each method that writes returns tensors that wait for it."""

    state: Sequence[Variable]
    # None stands for addition.
    merge: Merge | None
    strategy: replicas.Strategy | None

    def read(self) -> list[tf.Tensor]:
        """The state of all replicas; inside `strategy.run`, a sum is this replica's alone."""
        return [tf.convert_to_tensor(variable) for variable in self.state]

    def measure_and_add(
        self, measure: Measure, arguments: Sequence[tf.Tensor | Hashable], owner: object
    ) -> Tensors:
        """Adds `measure(*arguments)`. Eagerly, one launch does both."""
        copies = variables.handles_by_device(self.state, self.strategy)
        is_direct = tf.executing_eagerly() and _context.get_pending_writes() is None
        if self.strategy or len(copies) != 1 or not is_direct:
            return self.add(_jit.run(measure, *arguments, owner=owner))
        (handles,) = copies
        with variables.beside(handles[0]):
            options = measure, self.merge, len(handles)
            return [_jit.run(_measure_and_write, *options, *handles, *arguments, owner=owner)]

    def add(self, measured: Tensors) -> Tensors:
        """Adds the state of this replica's share of a batch."""
        if (waiting := _context.get_pending_writes()) is not None:
            waiting.append(functools.partial(self.add, measured))
            return []
        guards: assertions.Checks = ()
        if self.merge:
            guards = variables.require_exclusive_write(self.strategy, "`update_state`", _REMEDIES)
            if replicas.count() > 1:
                shares = collectives.all_gather(measured, _IN_RUN)
                measured = [functools.reduce(self.merge, each) for each in shares]
        measured = [assertions.after(guards, tf.stop_gradient(x)) for x in measured]
        if copies := variables.handles_by_device(self.state, self.strategy):
            writes = []
            # Each device holds all of a merged state, but only a share of a sum.
            for handles in copies if self.merge else copies[:1]:
                with variables.beside(handles[0]):
                    writes.append(_write(self.merge, handles, measured))
            return writes
        if self.merge:
            return self.absorb([measured])
        return [x.assign_add(added) for x, added in zip(self.state, measured, strict=True)]

    def absorb(self, states: Sequence[Tensors]) -> Tensors:
        """Adds states that are whole already, as `read` gives them."""
        merged = [
            functools.reduce(self.merge or tf.add, each)
            for each in zip(self.read(), *states, strict=True)
        ]
        return [variables.assign(*pair) for pair in zip(self.state, merged, strict=True)]


def _measure_and_write(
    measure: Measure, merge: Merge | None, count: int, *arguments: tf.Tensor
) -> tf.Tensor:
    """Takes the handles of `count` variables, and then the arguments of `measure`."""
    handles, given = arguments[:count], arguments[count:]
    return _write(merge, handles, assertions.zero_unless_passed(measure(*given)))


def _write(merge: Merge | None, handles: Tensors, measured: Tensors) -> tf.Tensor:
    if merge:
        return _jit.run_locked(_merge_by_handle, merge, *handles, *measured)
    # No variable may change before the checks of all have passed.
    with tf.control_dependencies(measured):
        pairs = zip(handles, measured, strict=True)
        return _after([tf.raw_ops.AssignAddVariableOp(resource=h, value=x) for h, x in pairs])


def _merge_by_handle(merge: Merge, handle: tf.Tensor, added: tf.Tensor) -> tf.Tensor:
    old = tf.ensure_shape(variables.read(handle), added.shape)
    return _after([tf.raw_ops.AssignVariableOp(resource=handle, value=merge(old, added))])


def _after(writes: Sequence[tf.Operation]) -> tf.Tensor:
    with tf.control_dependencies(writes):
        return tf.constant(True)
