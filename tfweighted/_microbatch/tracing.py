"""Functions of a micro-batch, whose result can be inspected before they run."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, Protocol

import tensorflow as tf

from tfweighted._compat import keras_tensors, tf_internals
from tfweighted._distribute import collectives, replicas
from tfweighted._microbatch.partitioning import MicroBatch

_COLLECTIVE_PREFIXES = ("AllToAll", "Collective", "CrossReplica", "Nccl")


class MicroBatchFunction[Result](Protocol):
    """Maps a micro-batch to a nest."""

    def __call__(self, micro_batch: MicroBatch) -> Result:
        """Runs the function."""

    def peek(self, micro_batch: MicroBatch) -> Result:
        """Returns the structure, shapes and dtypes of the next call's result."""


class DirectFunction[Result]:
    """Runs a function inline. `peek` runs it too, and the next call returns that result."""

    def __init__(self, function: Callable[[MicroBatch], Result]) -> None:
        self._function, self._peeked_results = function, list[Result]()

    def __call__(self, micro_batch: MicroBatch) -> Result:
        return self._peeked_results.pop() if self._peeked_results else self._function(micro_batch)

    def peek(self, micro_batch: MicroBatch) -> Result:
        self._peeked_results.append(self(micro_batch))
        return self._peeked_results[0]


class _Trace[Result](NamedTuple):
    function: tf.types.experimental.ConcreteFunction
    # The tensors in this nest belong to the function's graph.
    result: Result


class TracedFunction[Result]:
    """Traces a function once for each static shape of a micro-batch.

    Args:
        function: maps a micro-batch to a nest.
        for_xla: whether to trace it as XLA needs it. Such a trace also runs without XLA.
        drops_writes: whether to prune each op that the result does not need, even if it writes.
    """

    def __init__(
        self,
        function: Callable[[MicroBatch], Result],
        for_xla: bool = False,
        drops_writes: bool = False,
    ) -> None:
        self._function, self._for_xla, self._drops_writes = function, for_xla, drops_writes
        self._traces: dict[Hashable, _Trace[Result]] = {}

    def __call__(self, micro_batch: MicroBatch) -> Result:
        function, result = self._get_trace(micro_batch)
        return replace_tensors(result, function(*get_tensors(_pair_with_masks(micro_batch))))

    def peek(self, micro_batch: MicroBatch) -> Result:
        return self._get_trace(micro_batch).result

    def try_trace(self, micro_batch: MicroBatch) -> bool:
        """Returns false if the function has a collective, which a nested graph cannot hold."""
        try:
            self._get_trace(micro_batch)
        except RuntimeError as error:
            if not collectives.is_nested_collective(error):
                raise
            return False
        return True

    def get_non_trainable_variables(self, micro_batch: MicroBatch) -> list[tf.Variable]:
        """Returns the non-trainable variables that the function reads or writes."""
        return [x for x in self._get_trace(micro_batch).function.variables if not x.trainable]

    def has_only_local_variables(self) -> bool:
        """Returns whether all captured resources are on this replica's device, as XLA requires."""
        if replicas.count() == 1:
            return True
        device = tf.DeviceSpec.from_string(tf.zeros([]).device)
        captures = [x for trace in self._traces.values() for x in trace.function.captured_inputs]
        devices = [tf.DeviceSpec.from_string(x.device) for x in captures if x.dtype == tf.resource]
        return all(
            (x.device_type, x.device_index) == (device.device_type, device.device_index)
            for x in devices
        )

    def _get_trace(self, micro_batch: MicroBatch) -> _Trace[Result]:
        tensors = get_tensors(_pair_with_masks(micro_batch))
        specs = tuple(tf.TensorSpec(x.shape, x.dtype) for x in tensors)

        @tf_internals.as_written
        def add_trace() -> None:
            if specs not in self._traces:
                self._traces[specs] = self._trace(micro_batch, specs)

        if self._for_xla and specs not in self._traces:
            # This outer function is never called. It only provides the XLA context.
            tf.function(add_trace, jit_compile=True, autograph=False).get_concrete_function()
        add_trace()
        return self._traces[specs]

    def _trace(self, template: MicroBatch, specs: Sequence[tf.TensorSpec]) -> _Trace[Result]:
        results: list[Result] = []

        @tf_internals.as_written
        def call_flat(*tensors: tf.Tensor) -> list[tf.Tensor]:
            # In a graph that is named as a wrapped function, tf-keras keeps added losses for good.
            tf.compat.v1.get_default_graph().name = "micro_batch"
            micro_batch, masks = replace_tensors(_pair_with_masks(template), tensors)
            for x, mask in zip(tf.nest.flatten(micro_batch), masks, strict=True):
                if mask is not None:
                    keras_tensors.set_mask(x, mask)
            results.append(self._function(micro_batch))
            return get_tensors(results[-1])

        if self._drops_writes:
            wrapped = tf.compat.v1.wrap_function(call_flat, specs)
            function = wrapped.prune(wrapped.inputs[: len(specs)], wrapped.outputs)
        else:
            function = tf.function(call_flat, autograph=False).get_concrete_function(*specs)
        if replicas.count() > 1 and _has_collective(function.graph):
            raise collectives.NoCollectiveError
        return _Trace(function, results[-1])


def get_tensors(nest: object) -> list[tf.Tensor]:
    """Returns the dense tensors of a nest, and the components of its composite ones."""
    return list(filter(_is_value, tf.nest.flatten(nest, expand_composites=True)))


def replace_tensors[Result](nest: Result, tensors: Iterable[tf.Tensor]) -> Result:
    """Returns the nest with `tensors` in place of those that `get_tensors` returns."""
    remaining = iter(tensors)
    return tf.nest.map_structure(
        lambda x: next(remaining) if _is_value(x) else x, nest, expand_composites=True
    )


def _is_value(x: object) -> bool:
    return isinstance(x, tf.Tensor) and x.dtype != tf.resource


def _pair_with_masks(micro_batch: MicroBatch) -> tuple[MicroBatch, list[tf.Tensor | None]]:
    return micro_batch, [keras_tensors.mask_of(x) for x in tf.nest.flatten(micro_batch)]


def _has_collective(graph: tf.Graph) -> bool:
    """Searches the ops for a collective. Without `merge_call`, tracing one does not raise."""
    if collectives.meet_in_python():
        return False
    definition = graph.as_graph_def()
    nodes = [*definition.node, *(n for f in definition.library.function for n in f.node_def)]
    return any(node.op.startswith(_COLLECTIVE_PREFIXES) for node in nodes)
