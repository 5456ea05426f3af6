"""Gives derivatives to results that were computed out of a tape's sight."""

import uuid
import weakref
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfweighted._compat import tf_internals
from tfweighted._core.types import Gradient

type Tensors = Sequence[tf.Tensor]
# A backward function maps the gradient of each result to a gradient for each source.
type Backward = Callable[..., Sequence[Gradient]]


def leaves(nest: object) -> list[tf.Tensor]:
    """The leaves of a nest, without its Nones."""
    return [x for x in tf.nest.flatten(nest) if x is not None]


def captured(tensors: Tensors) -> list[tf.Tensor]:
    """Brings tensors into the current graph, for a `backward` that is going to use them.

    The gradient of a loop or a branch cannot capture an eager tensor by itself.
    """
    return list(tensors if tf.executing_eagerly() else map(tf.identity, tensors))


def attach(
    results: Tensors, sources: Tensors, backward: Backward, on_tapes: Backward | None = None
) -> list[tf.Tensor]:
    """Returns `results`, with `backward(*upstream)` as their gradient for `sources`.

    The tapes that are recording now call `on_tapes` instead, if it is given. It may leave out the
    sources that none of them watches.
    """
    if tf_internals.have_tangents(sources):
        # TensorFlow would give these results a tangent of zero.
        raise NotImplementedError("This needs reverse-mode derivatives: use `tf.GradientTape`.")
    if tf.executing_eagerly():
        tf_internals.record_gradient(results, sources, on_tapes or backward)
        return list(results)
    return _attach_in_graph(results, sources, backward, on_tapes or backward)


def pullback(
    function: Callable[..., object], sources: Tensors, upstream: Tensors | None = None
) -> list[Gradient]:
    """Runs `function(*sources)`, and returns its gradient for each source."""
    # The same tensor may come twice, and each use needs a gradient of its own.
    sources = [tf.identity(x) for x in sources]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        outputs = leaves(function(*sources))
    return tape.gradient(outputs, sources, None if upstream is None else list(upstream))


def _attach_in_graph(
    results: Tensors, sources: Tensors, backward: Backward, on_tapes: Backward
) -> list[tf.Tensor]:
    """Stands in for `tf.custom_gradient`, whose registry would keep the graph alive for good."""
    inputs, count = [*results, *sources], len(results)

    def for_all_inputs(function: Backward) -> Backward:
        """Adapts a function to the op below, whose inputs are the results and then the sources."""
        return lambda *upstream: [None] * count + list(function(*upstream[:count]))

    # A SavedModel traces this function with AutoGraph.
    gradient = tf.autograph.experimental.do_not_convert(for_all_inputs(backward))
    name, weak_gradient = f"tfweighted-{uuid.uuid4()}", weakref.proxy(gradient)
    tf.RegisterGradient(name)(lambda op, *upstream: weak_gradient(*upstream))
    with tf.compat.v1.get_default_graph().gradient_override_map({"IdentityN": name}):
        outputs = tf.identity_n(inputs)
    # The op holds the only strong reference, so the function dies with the graph.
    outputs[0].op.tfweighted_gradient = gradient
    tf_internals.record_gradient(outputs, inputs, for_all_inputs(on_tapes))
    return list(outputs[:count])
