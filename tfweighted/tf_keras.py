"""Models, layers, metrics and callbacks for tf-keras, and what only that line needs."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import ClassVar

import numpy as np
import tensorflow as tf
import tf_keras

from tfweighted._compat import keras_models
from tfweighted._compat.keras_objects import Optimizer
from tfweighted._microbatch.gradients import Gradients
from tfweighted._training import (
    callbacks,
    exact_steps,
    head,
    metrics,
    models,
    normalization,
    popart,
    trackers,
)
from tfweighted._training.dialect import Dialect
from tfweighted._training.lines import binding
from tfweighted._training.outputs import Output
from tfweighted.metrics import (
    accuracy,
    agreement,
    classification,
    correlation,
    curves,
    foreign,
    losses,
    regression,
    top_k,
    values,
)
from tfweighted.metrics.base import Shape

__all__ = [
    "AUC",
    "BinaryAccuracy",
    "CategoricalAccuracy",
    "CohenKappa",
    "ConditionCount",
    "ConfusionMatrix",
    "F1Score",
    "FBetaScore",
    "IoU",
    "LossMetric",
    "MatthewsCorrelation",
    "Mean",
    "MeanAbsoluteError",
    "MeanIoU",
    "MeanSquaredError",
    "MetricSummary",
    "Model",
    "NormalizerSummary",
    "PearsonCorrelation",
    "Perplexity",
    "PopArt",
    "Precision",
    "PrecisionAtK",
    "R2Score",
    "Recall",
    "RecallAtK",
    "RootMeanSquaredError",
    "Sequential",
    "SparseCategoricalAccuracy",
    "SparseTopKCategoricalAccuracy",
    "StreamingNormalization",
    "TopKCategoricalAccuracy",
    "VocabularyHead",
]

_bound = binding(tf_keras)


class _Metric(metrics.KerasMetric, tf_keras.metrics.Metric):
    def reset_state(self) -> None:
        # tf-keras's own assigns a scalar, whatever the variable's shape.
        tf_keras.backend.batch_set_value([(x, np.zeros(x.shape)) for x in self.weights])

    def load_own_variables(self, store: Mapping[str, np.ndarray]) -> None:
        if self._columns is None and "0" in store:
            self._ensure_state(store["0"].shape[-1])
        super().load_own_variables(store)

    def _add_state(self, name: str, shape: Shape, aggregation: str) -> tf.Variable:
        by = tf.VariableAggregation[aggregation.upper()]
        if self._columns is not None:
            return self.add_weight(name, shape, by, initializer="zeros", dtype="float64")
        # A checkpoint may be waiting, and `add_weight` would give all of its sum to each replica.
        on_read = tf.VariableSynchronization.ON_READ
        zeros = np.zeros(shape)
        return tf.Variable(
            zeros, trainable=False, name=name, synchronization=on_read, aggregation=by
        )


@_bound
class _LossTracker(trackers.LossTracker, _Metric): ...


@_bound
class _FunctionMetric(foreign.FunctionMetric, _Metric): ...


class _Dialect(Dialect):
    keeps_dict_order = False

    def loss_scale(self, optimizer: Optimizer) -> float | tf.Tensor:
        return optimizer.get_scaled_loss(tf.constant(1.0)) if _scales_loss(optimizer) else 1.0

    def for_optimizer(self, optimizer: Optimizer, gradients: Gradients) -> Gradients:
        return optimizer.get_unscaled_gradients(gradients) if _scales_loss(optimizer) else gradients

    def name_in_logs(self, output: Output, loss_name: str) -> str:
        return output.name

    def shows_outputs(self, outputs: int, losses: int) -> bool:
        return outputs > 1

    def for_metrics(self, *given: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return keras_models.as_tf_keras_gives(*given)


def _scales_loss(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, tf_keras.mixed_precision.LossScaleOptimizer)


@_bound
class _Steps(exact_steps.ExactSteps):
    _exact_dialect = _Dialect()


@_bound
class Model(models.Model, _Steps, tf_keras.Model): ...


@_bound
class Sequential(models.Sequential, _Steps, tf_keras.Sequential): ...


class _Layer(tf_keras.layers.Layer):
    _uncast: ClassVar[Mapping[str, object]] = MappingProxyType({"experimental_autocast": False})
    _agreed: ClassVar[Mapping[str, object]] = MappingProxyType(
        {"aggregation": tf.VariableAggregation.ONLY_FIRST_REPLICA}
    )


@_bound
class StreamingNormalization(normalization.StreamingNormalization, _Layer): ...


@_bound
class PopArt(popart.PopArt, _Layer): ...


@_bound
class VocabularyHead(head.VocabularyHead, tf_keras.layers.Layer): ...


@_bound
class NormalizerSummary(callbacks.NormalizerSummary, tf_keras.callbacks.Callback): ...


@_bound
class MetricSummary(callbacks.MetricSummary, tf_keras.callbacks.Callback): ...


@_bound
class Mean(values.Mean, _Metric): ...


@_bound
class ConditionCount(values.ConditionCount, _Metric): ...


@_bound
class BinaryAccuracy(accuracy.BinaryAccuracy, _Metric): ...


@_bound
class CategoricalAccuracy(accuracy.CategoricalAccuracy, _Metric): ...


@_bound
class SparseCategoricalAccuracy(accuracy.SparseCategoricalAccuracy, _Metric): ...


@_bound
class TopKCategoricalAccuracy(accuracy.TopKCategoricalAccuracy, _Metric): ...


@_bound
class SparseTopKCategoricalAccuracy(accuracy.SparseTopKCategoricalAccuracy, _Metric): ...


@_bound
class PrecisionAtK(top_k.PrecisionAtK, _Metric): ...


@_bound
class RecallAtK(top_k.RecallAtK, _Metric): ...


@_bound
class Precision(classification.Precision, _Metric): ...


@_bound
class Recall(classification.Recall, _Metric): ...


@_bound
class F1Score(classification.F1Score, _Metric): ...


@_bound
class FBetaScore(classification.FBetaScore, _Metric): ...


@_bound
class ConfusionMatrix(agreement.ConfusionMatrix, _Metric): ...


@_bound
class IoU(agreement.IoU, _Metric): ...


@_bound
class MeanIoU(agreement.MeanIoU, _Metric): ...


@_bound
class MatthewsCorrelation(agreement.MatthewsCorrelation, _Metric): ...


@_bound
class CohenKappa(agreement.CohenKappa, _Metric): ...


@_bound
class AUC(curves.AUC, _Metric): ...


@_bound
class MeanAbsoluteError(regression.MeanAbsoluteError, _Metric): ...


@_bound
class MeanSquaredError(regression.MeanSquaredError, _Metric): ...


@_bound
class RootMeanSquaredError(regression.RootMeanSquaredError, _Metric): ...


@_bound
class R2Score(correlation.R2Score, _Metric): ...


@_bound
class PearsonCorrelation(correlation.PearsonCorrelation, _Metric): ...


@_bound
class LossMetric(losses.LossMetric, _Metric): ...


@_bound
class Perplexity(losses.Perplexity, _Metric): ...
