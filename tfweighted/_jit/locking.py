"""Changes variables without losing what other threads change.

A graph that reads, computes and assigns can be overtaken by another, as in a parallel
`Dataset.map`. An XLA kernel keeps its variables locked while it runs; without XLA, a mutex does.
"""

import functools
from collections.abc import Callable, Hashable

import tensorflow as tf

from tfweighted._compat import tf_internals
from tfweighted._jit import engines
from tfweighted._jit.calls import Call
from tfweighted._jit.engines import Engine


def run_locked(function: Callable[..., tf.Tensor], *arguments: tf.Tensor | Hashable) -> tf.Tensor:
    """Returns `function(*arguments)`, while no other such call can touch the same variables.

    Args:
        function: reads and writes the variables whose handles it is given, and returns a tensor
            that waits for the writes.
        arguments: as for `run`, with static shapes. Each new shape costs a compilation.
    """
    if engines.current() is Engine.XLA:
        return function(*arguments)
    tensors = [x for x in arguments if isinstance(x, tf.Tensor)]
    by_xla = tf_internals.in_xla_context() or (engines.may_compile() and engines.has_xla())
    # A function that was traced for a `Session` belongs to that session's graph.
    trace = _trace_once if tf.compat.v1.executing_eagerly_outside_functions() else _trace
    return tf_internals.call_unrecorded(trace(Call.of(function, arguments), by_xla), tensors)[0]


def _trace(call: Call, by_xla: bool) -> tf.types.experimental.ConcreteFunction:
    def locked(*tensors: tf.Tensor) -> list[tf.Tensor]:
        return [call.make(*tensors) if by_xla else _under_mutex(call, tensors)]

    with tf.init_scope(), tf.device(None):
        traced = tf.function(locked, jit_compile=by_xla, autograph=False)
        return traced.get_concrete_function(*(slot.spec() for slot in call.slots()))


_trace_once = functools.lru_cache(maxsize=256)(_trace)


def _under_mutex(call: Call, tensors: tuple[tf.Tensor, ...]) -> tf.Tensor:
    # `tf.CriticalSection` makes its mutex outside the graph, where a SavedModel cannot find it.
    mutex = tf.raw_ops.MutexV2(shared_name="tfweighted")
    # The inputs come first, because computing them may need the mutex too.
    with tf.control_dependencies(tensors):
        lock = tf.raw_ops.MutexLock(mutex=mutex)
    with tf.control_dependencies([lock]):
        result = call.make(*tensors)
    with tf.control_dependencies([result]):
        released = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
    with tf.control_dependencies([released]):
        return tf.identity(result)
