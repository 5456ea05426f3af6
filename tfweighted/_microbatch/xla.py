"""Compiles the function of one micro-batch, while the step around it stays a plain graph.

XLA compiles a function for each concrete shape of its inputs, so no shape within depends on the
data. XLA also drops assertions, and a failed check becomes NaN instead. The uncompiled function
then repeats the micro-batch, and raises the error.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfweighted._compat import tf_internals
from tfweighted._compat.keras_objects import Variable
from tfweighted._distribute import variables
from tfweighted._microbatch.partitioning import MicroBatch
from tfweighted._microbatch.rollback import Snapshot
from tfweighted._microbatch.tracing import MicroBatchFunction, get_tensors, replace_tensors

# Each number of valid examples is another shape. This many of them are compiled.
MAX_COMPILED_SIZES = 8


@dataclasses.dataclass(frozen=True, eq=False)
class XlaPolicy:
    """When to compile a micro-batch, and what to restore before one is repeated.

    Attributes:
        is_enabled: whether this batch is compiled. If not, the same trace runs without XLA.
        get_state_variables: returns the variables that a micro-batch leaves changed.
    """

    is_enabled: bool | tf.Tensor
    get_state_variables: Callable[[], list[Variable]]

    def call_checked[Result, Output](
        self,
        function: MicroBatchFunction[Result],
        micro_batch: MicroBatch,
        postprocess: Callable[[Result], Output],
    ) -> Output:
        """Returns `postprocess(function(micro_batch))`, from XLA unless that gives a NaN."""
        # Tracing comes first, since it may create variables.
        function.peek(micro_batch)
        snapshot, outputs = Snapshot(self.get_state_variables()), list[Output]()

        def run_compiled() -> tuple[list[tf.Tensor], tf.Tensor]:
            result = function(micro_batch)
            outputs.append(postprocess(result))
            return get_tensors(outputs[-1]), ~_has_nan(result) & ~snapshot.has_new_nan()

        def run_uncompiled() -> list[tf.Tensor]:
            snapshot.restore()
            return get_tensors(postprocess(function(micro_batch)))

        def skip_compiled() -> tuple[list[tf.Tensor], tf.Tensor]:
            specs = get_tensors(outputs[-1])
            return [tf.zeros([n or 0 for n in x.shape], x.dtype) for x in specs], tf.constant(False)

        compiled = compile_function(run_compiled)
        is_static = self.is_enabled is True
        tensors, passed = (
            compiled() if is_static else tf.cond(self.is_enabled, compiled, skip_compiled)
        )
        # Inlined, each op of the unused branch would cost time in every step.
        uncompiled = tf_internals.trace_without_inlining(run_uncompiled)
        return replace_tensors(outputs[-1], tf.cond(passed, lambda: tensors, uncompiled))


class CompiledSizes:
    """Remembers the first few sizes that dropping masked examples has given a replica's batch."""

    def __init__(self) -> None:
        self._sizes: tf.Variable | None = None

    def admit_size(self, size: tf.Tensor) -> tf.Tensor:
        """Returns whether a positive `size` is among them, and adds it if there is room."""
        if self._sizes is None:
            self._sizes = variables.create_per_replica(tf.int64, [MAX_COMPILED_SIZES])
        sizes, size = variables.read_own(self._sizes), tf.cast(size, tf.int64)
        is_known = tf.reduce_any(tf.equal(sizes, size))
        # Free entries are 0, and come last.
        has_room = ~is_known & tf.equal(sizes[-1], 0)
        self._sizes.assign(tf.where(has_room, tf.concat([[size], sizes[:-1]], 0), sizes))
        return (is_known | has_room) & (size > 0)


def compile_function[Result](function: Callable[[], Result]) -> Callable[[], Result]:
    """Traces a function for XLA. The tensors that it captures become its inputs."""
    return tf.function(function, jit_compile=True, autograph=False).get_concrete_function()


def _has_nan(result: Any) -> tf.Tensor:
    # A gradient may overflow under a loss scale, which is no failure.
    checked = get_tensors(result._replace(gradients=[]) if hasattr(result, "gradients") else result)
    return tf.reduce_any(
        [False, *(tf.reduce_any(tf.math.is_nan(x)) for x in checked if x.dtype.is_floating)]
    )
