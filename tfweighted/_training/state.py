"""The variables that a forward pass changes, so that a step can move them once, or not at all."""

from collections.abc import Iterable

import tensorflow as tf

from tfweighted._compat import keras_files, keras_objects
from tfweighted._compat.keras_objects import Layer, Metric, Model, Variable
from tfweighted._context import StepContext
from tfweighted._core.gradients import Tensors, leaves
from tfweighted._distribute import replicas
from tfweighted._microbatch.rollback import Snapshot
from tfweighted.normalize.normalizer import Normalizer

# A variable of another aggregation merges the replicas in its own way.
_OF_EACH_REPLICA = (tf.VariableAggregation.NONE, tf.VariableAggregation.MEAN)


class LayerState:
    """The state that a training step updates once: moving statistics, counters and normalizers.

    Each forward pass starts from the state before the step, returns its updates, and restores that
    state. Moving statistics end at the mean of the updates, weighted by the example counts.
    """

    def __init__(self, model: Model, training: bool) -> None:
        self._moving = _remove_duplicates(moving(model)) if training else []
        self._normalizers = _remove_duplicates(of_normalizers(model)) if training else []
        self.variables = [*self._moving, *self._normalizers]

    def save(self, context: StepContext) -> Snapshot:
        """Saves the state before a forward pass. In a split batch, none updates a normalizer."""
        return Snapshot(self._moving if context.is_split else self.variables)

    def split_updates(self, values: Tensors, context: StepContext) -> tuple[Tensors, Tensors]:
        """Returns what must be summed over micro-batches and replicas, and the final values."""
        count = len(self._moving)
        if not count or (not context.is_split and replicas.count() == 1):
            return [], values
        # One vector saves a model of many small statistics thousands of ops.
        packed = tf.concat([tf.reshape(tf.cast(x, tf.float64), [-1]) for x in values[:count]], 0)
        weighted = tf.math.multiply_no_nan(packed, tf.cast(context.example_count, tf.float64))
        return [weighted], values[count:]

    def commit(self, sums: Tensors, values: Tensors, example_count: tf.Tensor) -> None:
        """Assigns the results of `split_updates`, unless the global batch is empty."""
        if sums:
            mean = tf.math.divide_no_nan(sums[0], tf.cast(example_count, tf.float64))
            vectors = tf.split(mean, [tf.TensorShape(x.shape).num_elements() for x in self._moving])
            values = [*map(_convert_like, vectors, self._moving), *values]
        if values:
            Snapshot(self.variables[: len(values)]).assign_if(example_count > 0, values)


def take_updates(snapshot: Snapshot) -> Tensors:
    """Restores a snapshot, and returns the values that this replaces."""
    values = snapshot.read_current()
    snapshot.restore()
    return values


def moving(model: Model) -> list[Variable]:
    """The statistics and counters that training moves, such as those of a batch normalisation."""
    # The weights of a frozen or LoRA layer never change, and may be large. The states of a
    # stateful layer belong to one replica's rows.
    left_alone = [
        layer
        for layer in keras_objects.layers_of(model)
        if not layer.trainable or getattr(layer, "lora_enabled", False) or _has_streams(layer)
    ]
    skipped = {id(x) for owner in (*left_alone, *model.metrics) for x in owner.variables}
    return [x for x in model.non_trainable_weights if id(x) not in skipped and _may_be_averaged(x)]


def normalizers(model: Model) -> list[tuple[Layer, Normalizer]]:
    """The normalisers that a model's layers hold, each once and with its layer."""
    found: dict[int, tuple[Layer, Normalizer]] = {}
    for layer in keras_objects.layers_of(model):
        for x in *vars(layer).values(), *keras_files.held_by(layer):
            if isinstance(x, Normalizer):
                found.setdefault(id(x), (layer, x))
    return list(found.values())


def of_normalizers(model: Model) -> list[Variable]:
    """The variables that hold the statistics of a model's normalisers."""
    return [state for _, x in normalizers(model) for state in x._storage().states]


def streams(model: Model) -> list[Variable]:
    """The states that recurrent layers carry from batch to batch."""
    layers = filter(_has_streams, keras_objects.layers_of(model))
    return leaves([list(layer.states or []) for layer in layers])


def is_stateful(model: Model) -> bool:
    """Whether a row continues the one that had its place in the last batch."""
    return any(map(_has_streams, keras_objects.layers_of(model)))


def of_metrics(metrics: Iterable[Metric]) -> list[Variable]:
    """The variables of metrics."""
    return [variable for metric in metrics for variable in metric.variables]


def _remove_duplicates(variables: Iterable[Variable]) -> list[Variable]:
    return list({id(x): x for x in variables}.values())


def _convert_like(vector: tf.Tensor, variable: Variable) -> tf.Tensor:
    dtype = tf.as_dtype(variable.dtype)
    return tf.reshape(
        tf.cast(vector if dtype.is_floating else tf.round(vector), dtype), variable.shape
    )


def _has_streams(layer: Layer) -> bool:
    return bool(getattr(layer, "stateful", False)) and hasattr(layer, "states")


def _may_be_averaged(variable: Variable) -> bool:
    stored = keras_objects.storage_of(variable)
    assert stored is not None
    is_counter = stored.dtype in (tf.int32, tf.int64) and stored.shape.rank == 0
    return (stored.dtype.is_floating or is_counter) and stored.aggregation in _OF_EACH_REPLICA
