"""A traced or compiled stand-in for a function of tensors, with its derivatives and its errors."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfweighted._compat import tf_internals
from tfweighted._core import assertions
from tfweighted._core.gradients import Tensors, attach, captured, pullback
from tfweighted._core.types import Gradient
from tfweighted._jit import engines
from tfweighted._jit.calls import Slot
from tfweighted._jit.engines import Engine, NotCompilable
from tfweighted._jit.tracing import Output, Trace

# These are indices into a kernel's inputs.
type Positions = tuple[int, ...]


class _GradientKey(NamedTuple):
    """All that tells one of a kernel's gradient kernels from the others."""

    leaf: int
    wanted: Positions
    slots: tuple[Slot, ...]


class CheckFailed(Exception):
    """An eager kernel met bad input. Running the function as written raises the real error."""


class Kernel:
    """Stands in for `function`, or raises `NotCompilable` if it cannot.

    TensorFlow's own gradient would have the kernel write out every intermediate. So a scalar's
    gradient is computed along with it, and any other by a kernel that starts again from the inputs.

    Args:
        function: maps tensors to a nest of them.
        slots: one for each of its arguments.
        engine: what runs it.
    """

    def __init__(
        self, function: Callable[..., object], slots: Sequence[Slot], engine: Engine
    ) -> None:
        self._function, self._slots, self._engine = function, slots, engine
        self._is_eager = tf.executing_eagerly()
        self._trace = Trace(function, slots, engine)
        self._leaves = tf.nest.flatten(self._trace.result)
        self._gradient_kernels: dict[_GradientKey, Kernel | None] = {}

    def __call__(self, *inputs: tf.Tensor) -> object:
        tensors = inputs if self._is_eager else captured(inputs)
        results = self._run_eagerly(tensors) if self._is_eager else self._run_in_graph(tensors)
        outputs = self._trace.outputs
        fused = results[len(outputs) :]
        leaves = list(self._leaves)
        for output, result in zip(outputs, results, strict=False):
            leaves[output.leaf] = self._with_gradient(output, result, tensors, fused)
        for leaf, position in self._trace.handed_back.items():
            leaves[leaf] = inputs[position]
        if isinstance(self._trace.result, tf.Tensor):
            return leaves[0]
        return tf.nest.pack_sequence_as(self._trace.result, leaves)

    def _run_eagerly(self, tensors: Tensors) -> Tensors:
        try:
            results = tf_internals.call_unrecorded(self._trace.graph, tensors)
        except tf.errors.InvalidArgumentError as error:
            raise CheckFailed from error
        if self._trace.has_checks and not results.pop():
            raise CheckFailed
        return results

    def _run_in_graph(self, tensors: Tensors) -> Tensors:
        # TensorFlow must not differentiate the call itself: `_with_gradient` gives the derivatives.
        hidden = [tf.stop_gradient(x) if x.dtype.is_floating else x for x in tensors]
        results = tf_internals.call_unrecorded(self._trace.graph, hidden)
        if not self._trace.has_checks:
            return results

        def raise_the_error() -> bool:
            with engines.under(Engine.AS_WRITTEN):
                self._function(*hidden)
            return False

        passed = tf.cond(results.pop(), lambda: True, raise_the_error)
        # Nothing may store a result, or apply a gradient, before the error is raised.
        return [assertions.after([passed.op], x) for x in results]

    def _with_gradient(
        self, output: Output, result: tf.Tensor, tensors: Tensors, fused: Tensors
    ) -> tf.Tensor:
        """Attaches an output's gradient. `fused` are the gradients that came with the value."""
        watched = tuple([i for i in output.sources if self._slots[i].watched])
        # An eager result that no tape watches now can never be asked for a derivative.
        sources = watched if self._is_eager else output.sources
        if not sources:
            return result

        def on_tapes(upstream: tf.Tensor) -> list[tf.Tensor | None]:
            if fused and tf.executing_eagerly() == self._is_eager:
                gradients = self._scale_fused(output, tensors, fused, upstream)
            else:
                gradients = self._pull_back(output, watched, tensors, upstream)
            by_position = dict(zip(watched, gradients, strict=True))
            return [by_position.get(i) for i in sources]

        def in_graph(upstream: tf.Tensor) -> list[tf.Tensor | None]:
            # Each source gets a kernel of its own, so that the graph can prune the unused.
            return [self._pull_back(output, (i,), tensors, upstream)[0] for i in sources]

        return attach([result], [tensors[i] for i in sources], in_graph, on_tapes)[0]

    def _scale_fused(
        self, output: Output, tensors: Tensors, fused: Tensors, upstream: tf.Tensor
    ) -> Tensors:
        """Turns the gradients that came with the value into those for `upstream`."""
        wanted = self._trace.fused
        positions = wanted if self._is_eager else output.sources

        def fused_as_written(*sources: tf.Tensor) -> Tensors:
            replaced = _replace(tensors, positions, sources)
            with engines.under(Engine.AS_WRITTEN):
                return self._gradient(output.leaf, wanted, *replaced, tf.ones([], upstream.dtype))

        def second_derivatives(*of_gradients: tf.Tensor) -> list[Gradient]:
            return pullback(fused_as_written, sources, of_gradients)

        sources = [tensors[i] for i in positions]
        gradients = attach(fused, sources, second_derivatives)

        def multiply() -> Tensors:
            return [tf.raw_ops.Mul(x=x, y=_cast(upstream, x.dtype)) for x in gradients]

        def recompute() -> Tensors:
            # A product with NaN or inf would also reach the positions that are absent.
            return self._pull_back(output, wanted, tensors, upstream)

        factor = tf.get_static_value(upstream)
        if factor is None and tf_internals.in_xla_context():
            # XLA would compute both branches, and shares this one's work with the forward pass.
            return recompute()
        if factor is None:
            return tf.cond(tf.math.is_finite(upstream), multiply, recompute)
        if factor == 1 and self._is_eager and not _is_differentiated(upstream):
            return gradients
        return multiply() if math.isfinite(factor) else recompute()

    def _pull_back(
        self, output: Output, wanted: Positions, tensors: Tensors, upstream: tf.Tensor
    ) -> Tensors:
        """Computes an output's gradients from the inputs."""
        function = functools.partial(self._gradient, output.leaf, wanted)
        inputs = [*tensors, tf.convert_to_tensor(upstream)]
        # A vectorised Jacobian asks an eager result for its gradient in a graph.
        if tf.executing_eagerly() == self._is_eager and not tf_internals.have_tangents(inputs):
            slots = tuple(
                slot._replace(watched=tf_internals.is_watched(x))
                for slot, x in zip([*self._slots, output.slot], inputs, strict=True)
            )
            key = _GradientKey(output.leaf, wanted, slots)
            if key not in self._gradient_kernels:
                self._gradient_kernels[key] = self._gradient_kernel(function, slots)
            if kernel := self._gradient_kernels[key]:
                return list(tf.nest.flatten(kernel(*inputs)))
        with engines.under(Engine.AS_WRITTEN):
            return function(*inputs)

    def _gradient_kernel(
        self, function: Callable[..., object], slots: Sequence[Slot]
    ) -> "Kernel | None":
        try:
            return Kernel(function, slots, self._engine)
        except NotCompilable:
            return None

    def _gradient(self, leaf: int, wanted: Positions, *inputs: tf.Tensor) -> Tensors:
        """The function's gradient. The last input is the upstream gradient."""
        *tensors, upstream = inputs

        def selected(*sources: tf.Tensor) -> tf.Tensor:
            return tf.nest.flatten(self._function(*_replace(tensors, wanted, sources)))[leaf]

        # The forward pass has made the checks already.
        with assertions.deferred():
            gradients = pullback(selected, [tensors[i] for i in wanted], [upstream])
        return [x if x is None else tf.convert_to_tensor(x) for x in gradients]


def _replace(tensors: Tensors, positions: Positions, replacements: Tensors) -> Tensors:
    replaced = dict(zip(positions, replacements, strict=True))
    return [replaced.get(position, x) for position, x in enumerate(tensors)]


def _cast(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    # `tf.cast` takes as long as an op even where it has nothing to do.
    return x if x.dtype is dtype else tf.cast(x, dtype)


def _is_differentiated(x: tf.Tensor) -> bool:
    """Whether a tape or a forward accumulator may ask for a derivative with respect to `x`."""
    return tf_internals.is_watched(x) or tf_internals.have_tangents([x])
