"""Private parts of Keras's losses, variables, layers and models."""

from types import ModuleType
from typing import Any

import keras
import tensorflow as tf
import tf_keras
from keras.src.backend.common import global_state
from keras.src.backend.common.stateless_scope import in_stateless_scope
from tf_keras.src.engine import base_layer_utils

# A mixin's base. It stands for the Keras class that the mixin is combined with, so that the type
# checker accepts calls of that class's methods.
KerasClass: Any = object

type Layer = keras.layers.Layer | tf_keras.layers.Layer
type Loss = keras.losses.Loss | tf_keras.losses.Loss
type Metric = keras.metrics.Metric | tf_keras.metrics.Metric
type Model = keras.Model | tf_keras.Model
type Optimizer = keras.optimizers.Optimizer | tf_keras.optimizers.Optimizer
type Variable = keras.Variable | tf.Variable

# Keras 3's own metrics lack this base, so `tf.train.Checkpoint` refuses them.
Checkpointed: Any = tf.__internal__.tracking.Trackable


def options_of_stock(loss: Loss) -> dict[str, object]:
    """A stock loss's arguments. The config of older versions leaves some out, such as `delta`."""
    config = loss.get_config() | loss._fn_kwargs
    return {name: value for name, value in config.items() if name != "fn"}


def layers_of(model: Layer) -> list[Layer]:
    """All layers of a model, at any depth."""
    return list(model._flatten_layers())


def get_running_layer(keras_module: ModuleType) -> Layer | None:
    """Returns the innermost layer of a Keras package that this thread is calling or building."""
    if keras_module is tf_keras:
        return base_layer_utils.call_context().layer
    scopes = global_state.get_global_attribute("name_scope_stack") or []
    return next((x.caller for x in reversed(scopes) if isinstance(x.caller, keras.Layer)), None)


def storage_of(variable: Variable) -> tf.Variable | None:
    """The `tf.Variable` behind a variable, or None while `stateless_call` stands in for it."""
    if not isinstance(variable, keras.Variable):
        return variable
    return None if in_stateless_scope() else variable.value


def functional_class(line: ModuleType) -> type:
    """The class that `Model(inputs, outputs)` instantiates, which neither line exports."""
    return next(cls for cls in line.Model.__subclasses__() if cls.__name__ == "Functional")


class BuildsFromOneShare(KerasClass):
    """Mixin for a Keras 3 model, which builds from the mean of the replicas' first shares.

    That fails when the shares are uneven or on several workers, and only shapes are needed.
    """

    def _maybe_symbolic_build(self, iterator: KerasClass = None, data_batch: object = None) -> None:
        if peeked := iterator and getattr(iterator.data_adapter, "_first_batches", None):
            # Another iterator over a generator would take batches away from the epoch.
            iterator, data_batch = None, peeked[0]
        elif self.distribute_strategy.num_replicas_in_sync > 1:
            if iterator is not None:
                *_, batches = next(iter(iterator))
                iterator, data_batch = None, next(batches)
            data_batch = self.distribute_strategy.experimental_local_results(data_batch)[0]
        super()._maybe_symbolic_build(iterator, data_batch)
