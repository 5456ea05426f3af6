"""Lets a user's function into a kernel only where that cannot change what it means."""

from collections.abc import Callable

import tensorflow as tf

from tfweighted._core import assertions
from tfweighted._core.gradients import pullback
from tfweighted._jit import engines
from tfweighted._jit.engines import NotCompilable

# These are parts of the names of ops that raise on a bad index, where XLA would clamp it.
_INDEXING = ("Gather", "Scatter", "Segment", "Sparse")
# XLA may drop a NaN in these.
_EXTREMA = {"ClipByValue", "Max", "Maximum", "Min", "Minimum", "Relu", "Relu6"}


def call_foreign(function: Callable[..., tf.Tensor], *tensors: tf.Tensor) -> tf.Tensor:
    """Returns `function(*tensors)`. Within `run`, it may make the whole call run as written."""
    if engines.current() in (None, engines.Engine.AS_WRITTEN):
        return function(*tensors)
    if not engines.is_compiling():
        raise NotCompilable("A graph for all lengths would show the function None for a length.")
    graph = tf.compat.v1.get_default_graph()
    earlier = len(graph.get_operations())
    try:
        result = function(*tensors)
    except Exception as error:
        # Code that was written for eager tensors can fail on symbolic ones in any way. If it is at
        # fault itself, it raises again when it runs as written.
        raise NotCompilable("The function cannot be traced.") from error
    for op in graph.get_operations()[earlier:]:
        if _differs_under_xla(op):
            raise NotCompilable(f"XLA may give another result or error for {op.type}.")
    _require_xla_support(function, tensors)
    return result


def _differs_under_xla(op: tf.Operation) -> bool:
    # Variables, random draws, summaries and the user's own assertions are all stateful.
    is_stateful = op.op_def.is_stateful and not assertions.is_ours(op)
    hides_ops = any("func" in attribute.type for attribute in op.op_def.attr)
    indexes = any(part in op.type for part in _INDEXING)
    drops_nan = op.type in _EXTREMA and op.outputs[0].dtype.is_floating
    return is_stateful or hides_ops or indexes or drops_nan


def _require_xla_support(
    function: Callable[..., tf.Tensor], tensors: tuple[tf.Tensor, ...]
) -> None:
    """Raises unless XLA knows every op of the function and of its gradients."""

    def with_gradients(*inputs: tf.Tensor) -> object:
        def of_floats(*floats: tf.Tensor) -> tf.Tensor:
            remaining = iter(floats)
            return function(*(next(remaining) if x.dtype.is_floating else x for x in inputs))

        floats = [x for x in inputs if x.dtype.is_floating]
        with assertions.deferred():
            return function(*inputs), pullback(of_floats, floats)

    # Any length will do in place of an unknown one, except 1, which would broadcast.
    specs = [tf.TensorSpec([n or 2 for n in x.shape.as_list()], x.dtype) for x in tensors]
    compiled = tf.function(with_gradients, jit_compile=True, autograph=False)
    try:
        with tf.init_scope():
            compiled.experimental_get_compiler_ir(*specs)(stage="hlo_serialized")
    except (LookupError, ValueError, tf.errors.OpError) as error:
        raise NotCompilable("XLA lacks an op of the function, or of its gradient.") from error
