"""Chooses the fastest way to run a pure function that gives the same result.

Eager calls are bound by Python, and large graphs by memory traffic. XLA cures both, but each new
shape costs it a compilation, so it is kept for shapes that are likely to come back:

| caller | shapes | runs |
|---|---|---|
| eager | new | as written |
| eager | varying | as one graph for all lengths |
| eager | repeating | by XLA |
| graph | static and large | by XLA |
| graph | large examples, in a batch of unknown size | by XLA, for each size that comes back |
| graph | small rows of unknown number, where the caller says so | the same, if the batch is large |
| graph | otherwise, or for a SavedModel | as written |
"""

import math
from collections.abc import Callable, Hashable
from typing import cast

import tensorflow as tf

from tfweighted._compat import tf_internals
from tfweighted._jit import engines, history
from tfweighted._jit.calls import Call
from tfweighted._jit.engines import Engine, NotCompilable
from tfweighted._jit.kernel import CheckFailed, Kernel

# From this many elements on, a graph gains more from XLA than the compilation is worth.
LARGE = 1 << 17
# Examples of this size make a usual batch large. Smaller rows may be tokens, which vary in number.
LARGE_EXAMPLE = LARGE // 256
# A batch of small rows gains from XLA sooner, because its plain ops would run in float64.
_LARGE_BATCH = LARGE // 16
_MOST_KERNELS = 512

# These are the kernels for eager calls, oldest first. None marks a call that cannot have one.
_kernels: dict[tuple[Call, Engine], Kernel | None] = {}


def run[Result](
    function: Callable[..., Result],
    *arguments: tf.Tensor | Hashable,
    owner: object = None,
    has_rows: bool = False,
) -> Result:
    """Returns `function(*arguments)`, with its derivatives and its errors.

    Args:
        function: a function of the library that depends on its arguments alone, and returns a nest
            of tensors. The NaN of a failed `assertions.bounded` must reach the first, or a scalar.
            It may write to variables whose handles it is given, and then has no derivative. What
            it writes after a check must go through `assertions.zero_unless_passed`.
        arguments: tensors, and options that are hashable and never change.
        owner: whose calls count together towards a kernel; by default, the function's. It is not
            kept alive.
        has_rows: whether an unknown first axis is a batch size, which comes back, rather than a
            number of tokens. A graph then has a branch for large batches.
    """
    tensors = [x for x in arguments if isinstance(x, tf.Tensor)]
    if not _may_use_kernel(tensors):
        return function(*arguments)
    call = Call.of(function, arguments)
    if tf.executing_eagerly():
        return cast(Result, _run_eagerly(call, tensors, function if owner is None else owner))
    return cast(Result, _run_in_graph(call, tensors, has_rows))


def _may_use_kernel(tensors: list[tf.Tensor]) -> bool:
    is_nested = engines.current() is not None
    if is_nested or not tensors or tf.config.functions_run_eagerly():
        return False
    return engines.may_compile() and not tf_internals.have_tangents(tensors)


def _run_eagerly(call: Call, tensors: list[tf.Tensor], owner: object) -> object:
    if kernel := _kernels.get((call, Engine.XLA)):
        return _run_or_explain(kernel, call, tensors)
    if any(0 in (slot.shape or ()) for slot in call.slots()):
        return call.make(*tensors)

    past = history.of(owner, call.function)
    forms = {Engine.XLA: call, Engine.GRAPH: call.for_any_length()}
    for engine, form in forms.items():
        if (form, engine) not in _kernels and past[engine].earns_kernel(form):
            _keep(form, engine)
        if kernel := _kernels.get((form, engine)):
            break
    result = _run_or_explain(kernel, call, tensors) if kernel else call.make(*tensors)
    # Only a call that has succeeded counts, so that no error is ever worded while tracing.
    for engine, form in forms.items():
        past[engine].add(form)
    return result


def _run_in_graph(call: Call, tensors: list[tf.Tensor], has_rows: bool) -> object:
    if engine := _engine_in_graph(call, large_example=LARGE_EXAMPLE):
        kernel = _build(call, engine)
        return kernel(*tensors) if kernel else call.make(*tensors)
    engine = _engine_in_graph(call, large_example=1) if has_rows else None
    if engine and (for_large_batches := _build(call, engine)):
        is_large = tf.reduce_max([tf.size(x, tf.int64) for x in tensors]) >= _LARGE_BATCH
        return tf.cond(is_large, lambda: for_large_batches(*tensors), lambda: call.make(*tensors))
    return call.make(*tensors)


def _run_or_explain(kernel: Kernel, call: Call, tensors: list[tf.Tensor]) -> object:
    """Runs an eager kernel. If a check fails, the function as written raises its error."""
    try:
        return kernel(*tensors)
    except CheckFailed:
        pass
    with engines.under(Engine.AS_WRITTEN):
        return call.make(*tensors)


def _keep(call: Call, engine: Engine) -> None:
    if len(_kernels) >= _MOST_KERNELS:
        _kernels.pop(next(iter(_kernels)), None)
    _kernels[call, engine] = _build(call, engine)


def _engine_in_graph(call: Call, large_example: int) -> Engine | None:
    """The engine that suits a call in a graph that is being traced, or None to run it as written.

    Args:
        call: its shapes decide.
        large_example: from this many elements per example on, XLA pays for an unknown batch size.
    """
    largest = largest_example = 0
    for slot in call.slots():
        shape = slot.shape
        if shape is None or None in shape[1:] or 0 in shape:
            return None
        elements = math.prod(n or 1 for n in shape)
        largest = max(largest, elements)
        if None in shape:
            largest_example = max(largest_example, elements)
    is_static = largest_example == 0
    if call.writes():
        # Writing takes a kernel in any case, and one for the whole call saves many small ops.
        return Engine.XLA if is_static else None
    # A server should not stop to compile, and TensorFlow cannot restore a kernel's gradient inside
    # a loop or a branch.
    if tf_internals.is_saving():
        return None
    if is_static:
        return Engine.XLA if largest >= LARGE else None
    pays = largest_example >= large_example and not tf_internals.in_xla_context()
    return Engine.XLA_ON_DEMAND if pays else None


def _build(call: Call, engine: Engine) -> Kernel | None:
    if engine is not Engine.GRAPH and not engines.has_xla():
        return None
    try:
        return Kernel(call.make, call.slots(), engine)
    except NotCompilable:
        return None
