"""Private parts of how both Keras lines compile and run a model."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import keras
import tensorflow as tf
import tf_keras
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.losses.loss import squeeze_or_expand_to_same_rank
from tf_keras.src.engine import compile_utils
from tf_keras.src.utils import losses_utils

from tfweighted._compat.keras_objects import KerasClass, Layer, Metric, layers_of


class OutputMetrics(NamedTuple):
    """The metrics of one output. These are Keras's own lists, so a change to them lasts."""

    unweighted: list[Metric]
    weighted: list[Metric]


def is_only_building() -> bool:
    """Whether Keras 3 runs the calling code on placeholders, to learn shapes and build layers."""
    return bool(in_symbolic_scope())


def compile_arguments(model: KerasClass) -> dict[str, object] | None:
    """What Keras's own `compile` was last given, or None if the model is not compiled."""
    if (stored := getattr(model, "_compile_config", None)) is None:
        return None
    is_tuned = getattr(model, "autotune_steps_per_execution", False)
    step_count = tf.convert_to_tensor(model.steps_per_execution)
    # These can also be assigned after `compile`.
    return stored.config | {
        "optimizer": model.optimizer,
        "run_eagerly": model._run_eagerly,
        "jit_compile": model._jit_compile,
        "steps_per_execution": "auto" if is_tuned else int(step_count),
    }


def recompile(
    model: KerasClass, compile_fn: Callable[..., None], arguments: Mapping[str, object]
) -> None:
    """Calls `compile_fn(model, **arguments)`, and keeps what the last `compile` has decided.

    That is whether the optimizer scales the loss, and which layers were trainable at the time.
    """
    trainable_state = getattr(model, "_compiled_trainable_state", None)
    options = {"auto_scale_loss": False} if isinstance(model, keras.Model) else {}
    with model.distribute_strategy.scope():
        compile_fn(model, **arguments, **options)
    if trainable_state is not None:
        object.__setattr__(model, "_compiled_trainable_state", trainable_state)


def call(model: KerasClass, x: object, training: bool) -> KerasClass:
    """Calls a model as a step does. Keras 3 passes `training` only where `call` takes it."""
    takes_training = getattr(model, "_call_has_training_arg", True)
    return model(x, training=training) if takes_training else model(x)


def metrics_by_output(
    model: KerasClass, y_true: object, y_pred: object, numbers: object
) -> dict[int, OutputMetrics]:
    """The metrics that were given to `compile`, as Keras pairs, copies and names them.

    Args:
        model: a model that has such metrics.
        y_true, y_pred: nests of one structure, whose shapes decide what "accuracy" means.
        numbers: a nest of that structure too, with the number that each output gets in the result.
    """
    is_keras_3 = isinstance(model, keras.Model)
    container = model._compile_metrics if is_keras_3 else model.compiled_metrics
    lists: list[list[list[Metric]]]
    if is_keras_3:
        if not container.built:
            container.build(y_true, y_pred)
        order = container._flatten_y(numbers)
        both = container._flat_metrics, container._flat_weighted_metrics
        lists = [[x.metrics if x else [] for x in each] for each in both]
    else:
        if not container.built:
            container.build(y_pred, y_true)
        order = tf.nest.flatten(numbers)
        lists = [container._metrics, container._weighted_metrics]
    found = {}
    for number, unweighted, weighted in zip(order, *lists, strict=False):
        # An older Keras 3 flattens only the first level of a dict.
        if not tf.nest.is_nested(number):
            found[number] = OutputMetrics(unweighted, weighted)
        elif unweighted or weighted:
            raise ValueError(
                "This Keras cannot pair `metrics` with outputs that are nested inside a dict. "
                "Upgrade Keras, or give each output a key of its own."
            )
    return found


def note_replaced_metrics(model: KerasClass) -> None:
    """Makes a change to the lists of `metrics_by_output` show in the logs."""
    if not isinstance(model, keras.Model):
        model.compiled_metrics._create_ordered_metrics()


def metrics_of_layers(model: KerasClass) -> list[Metric]:
    """The metrics that are attributes of a model, or of its layers."""
    return [metric for layer in layers_of(model) for metric in layer._metrics]


def draws_at_random(layer: Layer) -> bool:
    """Whether a layer has a random generator of Keras's, as dropout does."""
    return hasattr(layer, "seed_generator") or hasattr(layer, "_random_generator")


def function_in(metric: Metric) -> Callable[..., tf.Tensor] | None:
    """The function that a `MeanMetricWrapper` averages."""
    return getattr(metric, "_fn", None)


def as_tf_keras_gives(
    y_true: tf.Tensor, y_pred: tf.Tensor, weights: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]:
    """A metric's arguments with the ranks and types that tf-keras hands it."""
    return compile_utils.match_dtype_and_rank(y_true, y_pred, weights)


def match_function_inputs(
    metric: Metric, y_true: tf.Tensor, y_pred: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Casts and squeezes the inputs of a function metric, if its package is tf-keras.

    The `MeanMetricWrapper` of Keras 3 passes them on unchanged.
    """
    if not isinstance(metric, tf_keras.metrics.Metric) or y_true.dtype == tf.string:
        return y_true, y_pred
    y_true, y_pred = (tf.cast(x, tf_keras.backend.floatx()) for x in (y_true, y_pred))
    if isinstance(y_true, tf.Tensor) and isinstance(y_pred, tf.Tensor):
        y_pred, y_true = losses_utils.squeeze_or_expand_dimensions(y_pred, y_true)
    return y_true, y_pred


def match_nested_ranks[Tensors](y_true: Tensors, y_pred: Tensors) -> tuple[Tensors, Tensors]:
    """Matches the rank of each label and prediction, as Keras 3 does for a loss function.

    Nests of different structures are returned unchanged.
    """
    try:
        tf.nest.assert_same_structure(y_true, y_pred, check_types=False)
    except (TypeError, ValueError):
        return y_true, y_pred
    pairs = map(squeeze_or_expand_to_same_rank, tf.nest.flatten(y_true), tf.nest.flatten(y_pred))
    labels, predictions = zip(*pairs, strict=True)
    return tf.nest.pack_sequence_as(y_true, labels), tf.nest.pack_sequence_as(y_pred, predictions)
