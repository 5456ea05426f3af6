"""Hands a replica's gradients to an optimizer of either line."""

import math
from collections.abc import Iterator

import tensorflow as tf

from tfweighted._compat import keras_objects, keras_variables
from tfweighted._compat.keras_objects import Model, Optimizer
from tfweighted._core import arguments
from tfweighted._distribute import collectives, replicas
from tfweighted._microbatch import xla
from tfweighted._microbatch.gradients import Gradients
from tfweighted._training.dialect import Dialect

_CLIPS = ("clipnorm", "global_clipnorm", "clipvalue")


def check(optimizer: Optimizer | str | None) -> None:
    """Refuses Keras's own accumulation, which averages means of unequal counts."""
    for each in _with_inner(optimizer):
        steps = getattr(each, "gradient_accumulation_steps", None)
        expected = "None; for exact accumulation use a larger batch and `compile(micro_batches=)`"
        arguments.check(not steps, "gradient_accumulation_steps", steps, expected)


def apply_gradients(
    model: Model,
    dialect: Dialect,
    gradients: Gradients,
    condition: bool | tf.Tensor,
    is_compiled: bool | tf.Tensor,
) -> None:
    """Applies this replica's gradients of the scaled loss.

    Args:
        model: has the optimizer and the variables.
        dialect: that of its Keras package.
        gradients: one for each trainable variable.
        condition: whether to apply them. All replicas agree on it.
        is_compiled: whether XLA has computed them. It then also runs the update, except on
            replicas, where the optimizer has a collective.
    """
    optimizer, variables = model.optimizer, model.trainable_variables
    if not getattr(optimizer, "built", True):
        with tf.init_scope():
            optimizer.build(variables)
    # A wrapper may learn of its inner optimizers only as it is built.
    check(optimizer)

    def update() -> None:
        scales_loss = hasattr(optimizer, "inner_optimizer")
        prepared = _overflow_like_float16(model, gradients) if scales_loss else gradients
        prepared = dialect.for_optimizer(optimizer, prepared)
        clips = any(getattr(x, name, None) for x in _with_inner(optimizer) for name in _CLIPS)
        if replicas.count() > 1 and (clips or scales_loss):
            # Keras 3 clips, and looks for overflow, before it sums over the replicas.
            prepared = collectives.sum_on_first(prepared)
        pairs = list(zip(prepared, variables, strict=True))
        collectives.only_if(condition, lambda: optimizer.apply_gradients(pairs))

    if is_compiled is False or replicas.count() > 1:
        update()
    elif is_compiled is True or not any(isinstance(x, tf.IndexedSlices) for x in gradients):
        xla.compile_function(update)()
    else:
        # A sparse gradient has the size of its batch, and only a few of those may be compiled.
        traced = tf.function(update, autograph=False).get_concrete_function()
        tf.cond(is_compiled, xla.compile_function(traced), traced)


def _overflow_like_float16(model: Model, gradients: Gradients) -> Gradients:
    """Makes a sum over micro-batches infinite where one backward pass in float16 would overflow."""
    layers = [x for x in keras_objects.layers_of(model) if x.compute_dtype == "float16"]
    float16_ids = {id(x) for layer in layers for x in keras_variables.get_autocast_variables(layer)}
    return [
        tf.where(tf.abs(gradient) > tf.float16.max, tf.constant(math.inf, gradient.dtype), gradient)
        if isinstance(gradient, tf.Tensor) and id(variable) in float16_ids
        else gradient
        for gradient, variable in zip(gradients, model.trainable_variables, strict=True)
    ]


def _with_inner(optimizer: Optimizer | str | None) -> Iterator[object]:
    yield optimizer
    for inner in [
        getattr(optimizer, "inner_optimizer", None),
        *getattr(optimizer, "optimizers", ()),
    ]:
        if inner is not None:
            yield from _with_inner(inner)
