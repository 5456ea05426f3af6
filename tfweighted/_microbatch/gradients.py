"""Arithmetic on lists of gradients, which may be dense, sparse or None."""

from collections.abc import Sequence

import tensorflow as tf

from tfweighted._compat.keras_objects import Variable
from tfweighted._core.types import Gradient

# The list has one gradient for each variable.
type Gradients = list[Gradient]


def scale(factor: tf.Tensor, gradients: Gradients) -> Gradients:
    """Multiplies each gradient."""
    return [g if g is None else tf.scalar_mul(tf.cast(factor, g.dtype), g) for g in gradients]


def zero_unless(condition: tf.Tensor, gradients: Gradients) -> Gradients:
    """Makes the dense gradients zero where `condition` is false, even those that are NaN."""
    dense = {i: g for i, g in enumerate(gradients) if isinstance(g, tf.Tensor)}
    if dense:
        # Unlike a selection, a branch hands the gradients on without a copy.
        dense = tf.cond(condition, dense.copy, lambda: tf.nest.map_structure(tf.zeros_like, dense))
    return [dense.get(i, g) for i, g in enumerate(gradients)]


def compute_gradients(
    tape: tf.GradientTape,
    target: tf.Tensor,
    variables: Sequence[Variable],
    loss_scale: float | tf.Tensor,
    unit: tf.Tensor | None = None,
) -> Gradients:
    """Returns the gradients of `loss_scale * target`, with the static shapes of the variables.

    Args:
        tape: has recorded `target`.
        target: a scalar.
        variables: what to differentiate for.
        loss_scale: multiplies the gradients.
        unit: if `target` is a sum, the denominator of its mean. The backward pass then runs on that
            mean, which keeps float16 gradients in range.
    """
    seed = tf.cast(loss_scale, target.dtype)
    if unit is None:
        gradients = tape.gradient(target, variables, seed)
    else:
        unit = tf.where(tf.equal(unit, 0), tf.ones([], unit.dtype), tf.abs(unit))
        gradients = scale(unit, tape.gradient(target, variables, seed / unit))
    return list(map(_restore_shape, gradients, variables))


def _restore_shape(gradient: Gradient, variable: Variable) -> Gradient:
    shape = tf.TensorShape(variable.shape)
    if gradient is None or not shape.is_fully_defined():
        return gradient
    if isinstance(gradient, tf.IndexedSlices):
        dense_shape = tf.constant(shape.as_list(), tf.int64)
        return tf.IndexedSlices(gradient.values, gradient.indices, dense_shape)
    gradient.set_shape(shape)
    return gradient
