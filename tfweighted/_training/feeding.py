"""Updates the metrics that were given to `compile`, at the positions that have a target."""

import functools
from collections.abc import Container

import tensorflow as tf

from tfweighted._compat import keras_models, keras_tensors
from tfweighted._compat.keras_objects import Metric, Model
from tfweighted._core.tensors import at_rank, dims, move_to_end, size
from tfweighted._core.types import DenseOrRagged
from tfweighted._training import fusing, lines, output_formats, twins
from tfweighted._training.dialect import Dialect
from tfweighted._training.objective import Objective
from tfweighted._training.outputs import Outputs
from tfweighted._training.targets import Target
from tfweighted.heads import projection
from tfweighted.losses import lookup
from tfweighted.metrics import base, foreign, scores

# Each of these stock metrics averages the last axis, whose elements it scores one by one.
_ELEMENTWISE = {
    *("Accuracy", "BinaryAccuracy", "BinaryCrossentropy", "Hinge", "LogCoshError", "Poisson"),
    *("MeanAbsoluteError", "MeanAbsolutePercentageError", "MeanSquaredError", "SquaredHinge"),
    *("MeanSquaredLogarithmicError", "RootMeanSquaredError"),
}
_F_SCORES = {"F1Score", "FBetaScore"}


def update_metrics(
    model: Model,
    compiled: Objective,
    outputs: Outputs,
    targets: list[Target],
    rows_are_present: bool,
) -> None:
    """Updates each output's metrics.

    Args:
        model: a model that has such metrics.
        compiled: what it was compiled with.
        outputs: its predictions.
        targets: one for each of those, and then any others.
        rows_are_present: whether weights that are one per row are known not to be zero.
    """
    for number, (unweighted, weighted) in by_output(model, compiled, outputs, targets).items():
        target = targets[number]
        if target.y_true is None:
            continue
        presence = None
        if target.weights is not None and not (rows_are_present and _is_per_row(target.weights)):
            presence = tf.cast(target.weights, tf.bool)
        for metrics, weights in (unweighted, presence), (weighted, target.weights):
            for metric in filter(None, metrics):
                _update(compiled.dialect, metric, target._replace(weights=weights))


def by_output(
    model: Model, compiled: Objective, outputs: Outputs, targets: list[Target]
) -> dict[int, keras_models.OutputMetrics]:
    """The unweighted and the weighted metrics, by the position of their output. Some are None."""
    targets = targets[: len(outputs.each)]
    labels = [x.output.value if x.y_true is None else tf.nest.flatten(x.y_true)[0] for x in targets]
    y_pred, numbers = outputs.pack(x.value for x in outputs.each), outputs.pack(range(len(targets)))
    with tf.init_scope():
        found = keras_models.metrics_by_output(model, outputs.pack(labels), y_pred, numbers)
        _replace_those_of_keras(compiled, [each for pair in found.values() for each in pair])
        keras_models.note_replaced_metrics(model)
    return found


def _replace_those_of_keras(compiled: Objective, lists: list[list[Metric]]) -> None:
    # tf-keras copies a user's metric for each output, so only its class shows that it is theirs.
    users = {type(x) for x in compiled.metrics}
    for metrics in lists:
        for i, metric in enumerate(metrics):
            is_foreign = metric is not None and not isinstance(metric, base.Metric)
            if is_foreign and type(metric) not in users:
                metrics[i] = twins.exact_metric(metric, lines.CLASSES[compiled.line])


def _update(dialect: Dialect, metric: Metric, target: Target) -> None:
    y_true, y_pred, weights = target.y_true, target.output.value, target.weights
    is_ours = isinstance(metric, base.Metric) and not isinstance(metric, foreign.FunctionMetric)
    infer_format = functools.partial(output_formats.infer_score_format, target)
    has_mask = keras_tensors.mask_of(y_pred) is not None
    if target.ignores_labels or (not is_ours and (has_mask or weights is not None)):
        dense = target.dense()
        y_true, y_pred, weights = dense.y_true, dense.y_pred, dense.sample_weight
        if dense.is_real is not None and dense.is_real.shape.rank == y_pred.shape.rank:
            # Once it is padded, a ragged last axis would pass for classes.
            y_pred = y_pred[..., None]
    if not is_ours:
        if output_formats.expects_probabilities(metric):
            y_pred = output_formats.convert_to_probabilities(y_pred, infer_format())
        if fused := projection.of_logits(y_pred):
            y_true, y_pred = fusing.stand_ins(metric, fused, y_true, weights) or (y_true, y_pred)
        if weights is not None and not isinstance(metric, foreign.FunctionMetric):
            y_true, y_pred, weights = _for_foreign(metric, y_true, y_pred, weights)
        if not tf.nest.is_nested(y_true):
            y_true, y_pred, weights = dialect.for_metrics(y_true, y_pred, weights)
            if isinstance(metric, foreign.FunctionMetric):
                y_true, y_pred = keras_models.match_function_inputs(metric, y_true, y_pred)
            elif weights is not None and _is_built_in(metric, _F_SCORES):
                # tf-keras has added an axis, which these metrics add again.
                weights = tf.reshape(weights, [-1])
    with scores.declare_model_output(y_pred, infer_format):
        metric.update_state(y_true, y_pred, sample_weight=weights)


def _for_foreign(
    metric: Metric, y_true: tf.Tensor, y_pred: tf.Tensor, weights: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Clean values, and weights in a shape that the metric takes."""
    given_rank, rank = weights.shape.rank, y_pred.shape.rank
    name, is_stock = type(metric).__name__, lookup.is_stock(type(metric))
    if not is_stock and not dims(y_pred)[0] and given_rank:
        y_true, y_pred, weights = _pad_empty_batch(y_true, y_pred, weights)
    batch = foreign.cleaned(y_true, y_pred, weights)
    y_true, y_pred, weights = batch.y_true, batch.y_pred, batch.weighting.weights
    if _is_built_in(metric, {"PearsonCorrelation"}):
        # A constant fill value has no correlation, and Keras would multiply that NaN by zero.
        axis = metric.axis % rank
        ramp = tf.reshape(tf.range(size(y_pred, axis)), [-1] + [1] * (rank - 1 - axis))
        y_true, y_pred = (
            tf.where(weights != 0, x, tf.cast(ramp, x.dtype)) for x in (y_true, y_pred)
        )
    if _is_built_in(metric, {"IoU"}):
        # Such a metric flattens the weights before it broadcasts them.
        weights = tf.broadcast_to(weights, tf.shape(y_pred))
        if not metric.sparse_y_pred:
            axis = metric.axis % rank
            weights = move_to_end(weights, [axis])
            weights = foreign.pooled(weights, rank - 1, metric.name)
        return y_true, y_pred, weights
    if rank > 1 and dims(weights)[-1] != 1:
        weights = tf.broadcast_to(weights, tf.shape(y_pred))
        if is_stock and name in _ELEMENTWISE:
            return (
                tf.reshape(y_true, [-1, 1]),
                tf.reshape(y_pred, [-1, 1]),
                tf.reshape(weights, [-1]),
            )
        if keras_models.function_in(metric) or (is_stock and name in _F_SCORES):
            weights = foreign.pooled(weights, rank - 1, metric.name)[..., None]
    takes_rows = (
        is_stock and name != "MeanMetricWrapper" and getattr(metric, "axis", -1) in (-1, 0, None)
    )
    # Only a `Mean` broadcasts weights per example over several further axes.
    if takes_rows and rank > 2 and (given_rank > 1 or not _is_built_in(metric, {"Mean"})):
        # A position becomes a row, since Keras 3 would weigh each batch by its padded length.
        weights = tf.broadcast_to(
            weights, tf.concat([tf.shape(y_pred)[:-1], [size(weights, -1)]], 0)
        )
        y_true = at_rank(y_true, max(y_true.shape.rank, rank))
        y_true, y_pred, weights = (
            tf.reshape(x, [-1, size(x, -1)]) for x in (y_true, y_pred, weights)
        )
    # The weights lose the axes of 1 that aligning has added.
    kept = max([1, *(i + 1 for i, length in enumerate(dims(weights)) if length != 1)])
    return y_true, y_pred, at_rank(weights, kept)


def _is_built_in(metric: Metric, class_names: Container[str]) -> bool:
    """Returns whether `metric` is an instance of one of these built-in Keras classes."""
    return any(cls.__name__ in class_names and lookup.is_stock(cls) for cls in type(metric).__mro__)


def _pad_empty_batch(*inputs: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """Gives an empty batch one example of weight zero, since a user's metric may need one."""

    def pad(x: tf.Tensor) -> tf.Tensor:
        missing_count = 1 - tf.minimum(tf.shape(x)[0], 1)
        padded = tf.pad(x, [[0, missing_count]] + [[0, 0]] * (x.shape.rank - 1))
        return tf.ensure_shape(padded, [None, *x.shape[1:]])

    return tf.nest.map_structure(pad, inputs)


def _is_per_row(weights: DenseOrRagged) -> bool:
    return all(length == 1 for length in dims(weights)[1:])
