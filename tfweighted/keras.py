"""Models, layers, metrics and callbacks for Keras 3, and what only that line needs."""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import MappingProxyType, SimpleNamespace
from typing import ClassVar, cast

import keras
import numpy as np
import tensorflow as tf

from tfweighted._compat.keras_objects import BuildsFromOneShare, Checkpointed
from tfweighted._compat.model_views import ModelView
from tfweighted._core import keras_settings, slicing
from tfweighted._core.gradients import leaves
from tfweighted._distribute import replicas, shares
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
from tfweighted._training.dialect import Dialect, Logs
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

_Arguments = dict[str, object]

_bound = binding(keras, _require_backend=staticmethod(keras_settings.require_tensorflow_backend))


class _Metric(metrics.KerasMetric, keras.metrics.Metric, Checkpointed):
    def _add_state(self, name: str, shape: Shape, aggregation: str) -> keras.Variable:
        variable = self.add_variable(shape, "zeros", "float64", aggregation, name)
        return self._track_trackable(variable, name)


@_bound
class _LossTracker(trackers.LossTracker, _Metric): ...


@_bound
class _FunctionMetric(foreign.FunctionMetric, _Metric): ...


class _Dialect(Dialect):
    keeps_dict_order = True

    def loss_scale(self, optimizer: keras.Optimizer) -> float | tf.Tensor:
        return optimizer.scale_loss(tf.constant(1.0)) if optimizer else 1.0

    def name_in_logs(self, output: Output, loss_name: str) -> str:
        *parents, last = output.path or [0]
        own = last if type(last) is str else output.layer_name or loss_name
        return "/".join(map(str, [*parents, own]))

    def shows_outputs(self, outputs: int, losses: int) -> bool:
        return losses > 1

    def step_logs(self, logs: Logs, strategy: replicas.Strategy) -> Logs:
        if not replicas.spans_workers(strategy):
            return logs
        # Keras 3 averages the workers' logs over their first axis.
        return {name: tf.expand_dims(value, 0) for name, value in logs.items()}


@_bound
class _Steps(exact_steps.ExactSteps, BuildsFromOneShare):
    _exact_dialect = _Dialect()

    @property
    def jit_compile(self) -> bool:
        return cast(bool, super().jit_compile)

    @jit_compile.setter
    def jit_compile(self, value: bool) -> None:
        # Keras 3.16 disables XLA on several replicas. An exact step compiles inside each of them.
        view = ModelView(self, distribute_strategy=SimpleNamespace(num_replicas_in_sync=1))
        keras.Model.jit_compile.fset(view, value)

    def make_predict_function(self, force: bool = False) -> object:
        uses_xla = self.jit_compile and self.distribute_strategy.num_replicas_in_sync == 1
        view = ModelView(self, jit_compile=uses_xla)
        return super().make_predict_function.__func__(view, force)

    def fit(self, *args: object, **kwargs: object) -> object:
        given = _with_all_weights(keras.Model.fit, self, *args, **kwargs)
        if isinstance(data := given.get("validation_data"), list | tuple) and len(data) == 3:
            x, y, weights = data
            given["validation_data"] = x, y, _completed(y, weights)
        return super().fit(**given)

    def evaluate(self, *args: object, **kwargs: object) -> object:
        given = _with_all_weights(keras.Model.evaluate, self, *args, **kwargs)
        return super().evaluate(**cast(_Arguments, given.pop("kwargs", {})), **given)

    def train_on_batch(self, *args: object, **kwargs: object) -> object:
        return super().train_on_batch(**_shared(keras.Model.train_on_batch, self, *args, **kwargs))

    def test_on_batch(self, *args: object, **kwargs: object) -> object:
        return super().test_on_batch(**_shared(keras.Model.test_on_batch, self, *args, **kwargs))


def _shared(
    method: Callable[..., object], model: keras.Model, *args: object, **kwargs: object
) -> _Arguments:
    """Cuts a single batch into shares, where Keras 3 would give every replica all of it."""
    given = _with_all_weights(method, model, *args, **kwargs)
    # Older versions report the mean of all batches so far.
    model.reset_metrics()
    if (strategy := model.distribute_strategy).num_replicas_in_sync > 1:
        data = {name: given[name] for name in ("x", "y", "sample_weight") if name in given}
        given |= cast(
            _Arguments, shares.distribute(strategy, functools.partial(slicing.part, data))
        )
    return given


def _with_all_weights(method: Callable[..., object], *args: object, **kwargs: object) -> _Arguments:
    """A method's arguments by name, with weights for every output."""
    _, *named = inspect.signature(method).bind(*args, **kwargs).arguments.items()
    given = dict(named)
    if "sample_weight" in given:
        given["sample_weight"] = _completed(given.get("y"), given["sample_weight"])
    return given


def _completed(y: object, weights: object) -> object:
    """Keras 3 refuses a dict of weights that leaves out an output, which is then unweighted."""
    if not (isinstance(y, dict) and isinstance(weights, dict) and weights.keys() < y.keys()):
        return weights
    if not (given := leaves(weights)):
        return None
    ones = np.ones(np.shape(given[0])[0], np.float32)
    return type(y)((key, ones if weights.get(key) is None else weights[key]) for key in y)


@_bound
class Model(models.Model, _Steps, keras.Model): ...


@_bound
class Sequential(models.Sequential, _Steps, keras.Sequential): ...


class _Layer(keras.layers.Layer):
    _uncast: ClassVar[Mapping[str, object]] = MappingProxyType({"autocast": False})
    _agreed: ClassVar[Mapping[str, object]] = MappingProxyType(
        {"aggregation": "only_first_replica"}
    )


@_bound
class StreamingNormalization(normalization.StreamingNormalization, _Layer): ...


@_bound
class PopArt(popart.PopArt, _Layer): ...


@_bound
class VocabularyHead(head.VocabularyHead, keras.layers.Layer): ...


@_bound
class NormalizerSummary(callbacks.NormalizerSummary, keras.callbacks.Callback): ...


@_bound
class MetricSummary(callbacks.MetricSummary, keras.callbacks.Callback): ...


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
