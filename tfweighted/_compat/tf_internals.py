"""Private functions of TensorFlow, for tapes, tracing and determinism."""

from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.eager import forwardprop_util, record
from tensorflow.python.framework import config
from tensorflow.python.saved_model import save_context


def is_watched(x: tf.Tensor) -> bool:
    """Whether a gradient tape is recording what happens to `x`."""
    return bool(record.should_record_backprop([x]))


def have_tangents(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether forward-mode differentiation is following any of the tensors."""
    return bool(forwardprop_util.pack_tangents(tensors)[1])


def record_gradient(
    outputs: Sequence[tf.Tensor],
    inputs: Sequence[tf.Tensor],
    backward: Callable[..., Sequence[tf.Tensor | None]],
) -> None:
    """What `tf.custom_gradient` tells the tapes, less the introspection that doubles its cost."""
    record.record_operation("tfweighted", list(outputs), list(inputs), backward)


def call_unrecorded(
    function: tf.types.experimental.ConcreteFunction, tensors: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Calls a function that returns a list, out of every tape's sight.

    The arguments are not bound to its signature, which is two thirds of the cost of a call.
    """
    with record.stop_recording():
        return function._call_flat(list(tensors), [])


def as_written[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Keeps AutoGraph from converting a function that runs a user's code.

    Under `do_not_convert` or `autograph=False`, tf-keras would stop converting the user's layers
    and metrics too, and their Python control flow on tensors would raise.
    """
    undecided = ag_ctx.ControlStatusCtx(ag_ctx.Status.UNSPECIFIED)
    return tf.__internal__.autograph.tf_convert(function, undecided, convert_by_default=False)


def in_xla_context() -> bool:
    """Whether the current trace is bound for XLA as a whole."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def uses_merge_call() -> bool:
    """Whether the current strategy has `merge_call`. Under XLA on GPUs, it does not."""
    return not tf.__internal__.distribute.strategy_supports_no_merge_call()


def is_saving() -> bool:
    """Whether the current trace is bound for a SavedModel."""
    return bool(save_context.in_save_context())


def is_deterministic() -> bool:
    """Whether `tf.config.experimental.enable_op_determinism` has been called."""
    return bool(config.is_op_determinism_enabled())


def trace_without_inlining[Result](function: Callable[[], Result]) -> Callable[[], Result]:
    """Traces a function that stays one op in its caller's optimized graph."""
    attributes = {"_noinline": True}
    wrapped = tf.function(function, autograph=False, experimental_attributes=attributes)
    return wrapped.get_concrete_function()
