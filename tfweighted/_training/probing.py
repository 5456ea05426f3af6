"""Runs a model without effect, to build it and to learn whether it takes any batch size."""

import keras
import tensorflow as tf
import tf_keras

from tfweighted._compat import keras_models, keras_objects, keras_tensors, tf_internals
from tfweighted._compat.keras_objects import Model
from tfweighted._context import StepContext
from tfweighted._core import slicing
from tfweighted._core.gradients import leaves
from tfweighted._core.slicing import Data
from tfweighted._microbatch.objective import enter_context
from tfweighted._training import state
from tfweighted._training.objective import Objective


def build_layers(model: Model, config: Objective, x: Data) -> None:
    """Builds the layers that `call` reaches. It tries once, since a layer may never be called."""
    if not config.has_built_layers and not all(x.built for x in keras_objects.layers_of(model)):
        output_shapes(model, x)
    config.has_built_layers = True


def output_shapes(model: Model, x: Data, any_batch_size: bool = False) -> list[tf.TensorShape]:
    """Builds the model, and returns the shapes of its outputs. In a graph, it is only traced."""

    @tf_internals.as_written
    def forward(x: Data, masks: Data) -> list[tf.Tensor]:
        for given, mask in zip(tf.nest.flatten(x), tf.nest.flatten(masks), strict=True):
            if mask is not None:
                keras_tensors.set_mask(given, mask)
        # In a split batch, nothing starts a collective or updates a normalizer.
        context = StepContext(lambda: 1, is_split=True, defers_reduction=True, only_shapes=True)
        with enter_context(context):
            return leaves(keras_models.call(model, x, training=False))

    inputs = x, tf.nest.map_structure(keras_tensors.mask_of, x)
    if tf.executing_eagerly():
        return [output.shape for output in forward(*inputs)]
    if any_batch_size:
        inputs = tf.nest.map_structure(_of_any_batch_size, inputs)
    traced = tf.function(forward, autograph=False).get_concrete_function(*inputs)
    return [output.shape for output in traced.structured_outputs]


def needs_every_row(model: Model, x: Data) -> bool:
    """Whether the model has a stateful layer or a fixed batch size."""
    is_declared = any(
        given.shape[0] is not None for given in leaves(getattr(model, "inputs", None))
    )
    # A `Sequential` without an `Input` declares the size of whatever batch came first.
    is_sequential = isinstance(model, keras.Sequential | tf_keras.Sequential)
    if state.is_stateful(model) or (is_declared and not is_sequential):
        return True
    size = next(filter(slicing.is_batched, leaves(x))).shape[0]
    if tf.executing_eagerly() or (size is None and not is_declared):
        return False
    try:
        shapes = output_shapes(model, x, any_batch_size=True)
    except (TypeError, ValueError):
        # The model's code reads the batch size as a Python number.
        return True
    return any(shape[:1].is_fully_defined() for shape in shapes if shape.rank)


def _of_any_batch_size(x: tf.Tensor) -> object:
    if not slicing.is_batched(x):
        return x
    spec, shape = tf.type_spec_from_value(x), [None, *x.shape[1:]]
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)
