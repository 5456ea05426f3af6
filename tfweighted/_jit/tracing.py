"""Traces a function into one graph that gives its outputs, their gradients and its checks."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfweighted._core import assertions
from tfweighted._jit import engines
from tfweighted._jit.calls import Slot
from tfweighted._jit.engines import Engine, NotCompilable

# No gradient flows through these, although floats go in and come out.
_NOT_DIFFERENTIABLE = {"OnesLike", "StopGradient", "ZerosLike"}


class Output(NamedTuple):
    """A tensor that the function computes.

    Attributes:
        leaf: its position among the leaves of the function's result.
        slot: its shape and type.
        sources: the positions of the inputs that it has a gradient for.
    """

    leaf: int
    slot: Slot
    sources: tuple[int, ...]


class Trace:
    """A traced function. `graph` returns the `outputs`, then the gradients, then a flag.

    Attributes:
        graph: the concrete function.
        result: what the function returned while it was traced.
        outputs: the tensors of that result, but for the inputs that it hands back.
        handed_back: for each such input, its leaf of the result and its position as an input.
        fused: the positions of the inputs for which `graph` gives the first output's gradient.
        has_checks: whether `graph` ends with a flag that says if all checks passed.
    """

    def __init__(
        self, function: Callable[..., object], slots: Sequence[Slot], engine: Engine
    ) -> None:
        self._function, self._slots, self._engine = function, slots, engine
        traced = tf.function(self._body, jit_compile=engine is Engine.XLA, autograph=False)
        # An eager kernel is shared, so it must not remember the device of its first caller.
        with tf.device(None) if tf.executing_eagerly() else contextlib.nullcontext():
            self.graph = traced.get_concrete_function(*(slot.spec() for slot in slots))
        if self.graph.captured_inputs:
            raise NotCompilable("A function that captures variables or tensors is not compiled.")

    def _body(self, *inputs: tf.Tensor) -> list[tf.Tensor]:
        on_demand = self._engine is Engine.XLA_ON_DEMAND
        scope = tf.xla.experimental.jit_scope() if on_demand else contextlib.nullcontext()
        # Where lengths are unknown, a wrong shape must raise before any op trips over it.
        deferring = assertions.deferred(shapes=self._engine is Engine.XLA)
        with scope, engines.under(self._engine), deferring as checks:
            with tf.GradientTape() as tape:
                tape.watch([x for x, slot in zip(inputs, self._slots, strict=True) if slot.watched])
                self.result = self._function(*inputs)
            tensors = self._find_outputs(inputs)
            if not tensors:
                raise NotCompilable("A function that computes nothing needs no kernel.")
            gradients = self._fuse(tape, inputs, tensors)
            scalars = [x for x in tensors[1:] if x.shape.rank == 0 and x.dtype.is_floating]
            passed = checks.verdict([tensors[0], *scalars])
            self.has_checks = passed is not None
        return [*tensors, *gradients, *([passed] if self.has_checks else [])]

    def _find_outputs(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Sorts the result's tensors into `outputs` and `handed_back`, and returns the former."""
        positions = {id(x): position for position, x in enumerate(inputs)}
        sources = _sources_by_name(inputs)
        self.outputs: list[Output] = []
        self.handed_back: dict[int, int] = {}
        tensors = []
        for leaf, x in enumerate(tf.nest.flatten(self.result)):
            if id(x) in positions:
                self.handed_back[leaf] = positions[id(x)]
            elif isinstance(x, tf.Tensor):
                own_sources = tuple(sorted(sources.get(x.name, ())))
                self.outputs.append(Output(leaf, Slot.of(x), own_sources))
                tensors.append(x)
        return tensors

    def _fuse(
        self, tape: tf.GradientTape, inputs: Sequence[tf.Tensor], tensors: list[tf.Tensor]
    ) -> list[tf.Tensor]:
        """Returns the gradients that a tape is going to ask for, if those are known already.

        They are known if the first output is a scalar, and no other depends on a watched input.
        """
        self.fused: tuple[int, ...] = ()
        watched, *watched_of_others = (
            [i for i in output.sources if self._slots[i].watched] for output in self.outputs
        )
        if not watched or any(watched_of_others) or tensors[0].shape.rank != 0:
            return []
        # A half-precision gradient must not be rounded before it meets the loss scale.
        if any(self._slots[i].dtype.size <= 2 for i in watched):
            return []
        gradients = tape.gradient(tensors[0], [inputs[i] for i in watched])
        if any(gradient is None for gradient in gradients):
            return []
        self.fused = tuple(watched)
        return [tf.convert_to_tensor(gradient) for gradient in gradients]


def _sources_by_name(inputs: Sequence[tf.Tensor]) -> dict[str, frozenset[int]]:
    """For each tensor of the inputs' graph, the inputs that it may have a gradient for."""
    sources = {x.name: frozenset([i]) for i, x in enumerate(inputs) if x.dtype.is_floating}
    for op in inputs[0].graph.get_operations():
        reached = frozenset[int]().union(*(sources.get(x.name, ()) for x in op.inputs))
        if reached and op.type not in _NOT_DIFFERENTIABLE:
            # A loop keeps its floats in lists, whose type is variant.
            carriers = (x for x in op.outputs if x.dtype.is_floating or x.dtype == tf.variant)
            sources.update((x.name, reached) for x in carriers)
    return sources
