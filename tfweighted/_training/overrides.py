"""Checks what a model's own class overrides: its steps, and the logs of `compute_metrics`."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import cast

import keras
import tensorflow as tf
import tf_keras

from tfweighted._compat import keras_objects, tf_internals
from tfweighted._compat.keras_objects import KerasClass, Model, Variable
from tfweighted._distribute import replicas
from tfweighted._training.cutting import UNCUT
from tfweighted._training.dialect import Logs
from tfweighted._training.objective import Objective

_OPTIMIZER_CLASSES = (
    keras.Optimizer,
    tf_keras.optimizers.Optimizer,
    tf_keras.optimizers.legacy.Optimizer,
    tf_keras.mixed_precision.LossScaleOptimizer,
)


class ChecksSteps(KerasClass):
    """Mixin for a model that learns, when a step first runs, whether it calls the exact step."""

    _exact_objective: Objective | None = None
    # `exact` sets this. Otherwise a subclass may replace a step, and then forgoes the guarantee.
    _requires_exact_steps: bool = False
    # The names of the exact steps that have been traced or run.
    _called_steps: frozenset[str] = frozenset()


def record_step(model: ChecksSteps, name: str) -> None:
    """Records that the exact step of that name was called."""
    object.__setattr__(model, "_called_steps", model._called_steps | {name})


def requests_xla(model: Model) -> bool:
    """Returns whether the user wants the steps compiled."""
    return bool(model.jit_compile) and not model.run_eagerly


def add_step_check(method: Callable[..., Logs], name: str) -> Callable[..., Logs]:
    """Makes a subclass's step raise if it must call the exact step, and does not.

    It must after `exact`. A `train_step` also must with `micro_batches`, `padding_mask` or
    `class_weight`. The error comes from the first trace or eager call, and changes no variable.

    Args:
        method: the subclass's method.
        name: "train_step" or "test_step".
    """

    @functools.wraps(method)
    def checked_step(model: ChecksSteps, *args: object, **kwargs: object) -> Logs:
        if name in model._called_steps or getattr(type(model), name) is not checked_step:
            return method(model, *args, **kwargs)
        if _requires_exact_step(model, name):
            with _raise_unless_called(model, name):
                return method(model, *args, **kwargs)
        if _can_apply_xla(model):
            return _trace_and_compile(model, name, lambda: method(model, *args, **kwargs))
        return method(model, *args, **kwargs)

    return checked_step


@tf_internals.as_written
def _requires_exact_step(model: ChecksSteps, name: str) -> bool:
    objective = model._exact_objective
    has_options = objective and (objective.cutting != UNCUT or objective.class_weights)
    return model._requires_exact_steps or bool(name == "train_step" and has_options)


@tf_internals.as_written
def _can_apply_xla(model: ChecksSteps) -> bool:
    # A nested function cannot hold the collectives of several replicas.
    return requests_xla(model) and not tf.executing_eagerly() and replicas.count() == 1


@tf_internals.as_written
def _trace_and_compile(model: ChecksSteps, name: str, step: Callable[[], Logs]) -> Logs:
    """Compiles a step as a whole, as Keras would, unless it calls the exact step."""
    traced = tf.function(step).get_concrete_function()
    if name in model._called_steps:
        return cast(Logs, traced())
    return cast(Logs, tf.function(lambda: traced(), jit_compile=True, autograph=False)())


@tf_internals.as_written
@contextlib.contextmanager
def _raise_unless_called(model: ChecksSteps, name: str) -> Iterator[None]:
    # A trace changes no variable. An eager step has already run by the time that it is known.
    saved: list[tuple[Variable, object]] = []
    is_eager = tf.executing_eagerly()

    def create_and_save(create: Callable[..., tf.Variable], **kwargs: object) -> tf.Variable:
        variable = create(**kwargs)
        saved.append((variable, variable.numpy()))
        return variable

    def restore_variables(_: tf.distribute.Strategy) -> None:
        for variable, value in saved:
            variable.assign(value)

    if is_eager:
        saved += [(x, x.numpy()) for x in _get_variables(model)]
    with tf.variable_creator_scope(create_and_save) if is_eager else contextlib.nullcontext():
        yield
    if name in model._called_steps:
        return
    if is_eager:
        tf.distribute.get_replica_context().merge_call(restore_variables)
    # After a failed trace, a second call of that `tf.function` may return None instead of raising.
    model.train_function = model.test_function = None
    raise TypeError(
        f"`{type(model).__name__}.{name}` never calls `super().{name}`, so it cannot be exact, "
        "and cannot honor `micro_batches`, `padding_mask` or `class_weight`. Call that, or move "
        "its loss into `compute_loss`. To drop it for Keras's usual steps, use "
        "`tfweighted.exact(model, replace_steps=True)`."
    )


def _get_variables(model: Model) -> Iterable[Variable]:
    """Returns the weights of a model, and the state of the optimizers among its attributes."""
    variables: list[Variable] = []
    for layer in keras_objects.layers_of(model):
        # tf-keras refuses to list the weights of an unbuilt model, whose layers may have some.
        with contextlib.suppress(ValueError):
            variables += layer.weights
    for optimizer in (x for x in vars(model).values() if isinstance(x, _OPTIMIZER_CLASSES)):
        variables += optimizer.variables() if callable(optimizer.variables) else optimizer.variables
    return {id(x): x for x in variables}.values()


_LOGS_COME_LAST = (
    "An exact model reads its metrics once all parts of the batch have run, so `compute_metrics` "
    "can only update them. Give the model a metric of that name, or compute this in a callback."
)


class PendingLogs(dict[str, tf.Tensor]):
    """What a subclass's `compute_metrics` gets in the place of the metrics' results."""

    def __missing__(self, name: str) -> tf.Tensor:
        raise KeyError(f"The result {name!r} is not known yet. {_LOGS_COME_LAST}")


def require_logged(promised: Iterable[str], logged: Iterable[str]) -> None:
    """Raises if a subclass's `compute_metrics` has returned a key that would not be logged."""
    if lost := sorted(set(promised) - set(logged)):
        raise ValueError(
            f"No metric logs {lost}, which `compute_metrics` returns. {_LOGS_COME_LAST}"
        )
