"""Infers from its loss whether an output holds logits, and converts them for Keras metrics."""

import weakref
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tfweighted._batch import Batch
from tfweighted._batch.class_kinds import Binary, ClassIds, OneHot
from tfweighted._compat import keras_models, keras_tensors
from tfweighted._compat.keras_objects import Metric
from tfweighted._core.tally import Weighting
from tfweighted._core.tensors import compute_dtype, dims
from tfweighted._core.types import DenseOrRagged
from tfweighted._training.targets import Target, losses_in
from tfweighted.losses import WeightedLoss, formula, lookup
from tfweighted.metrics import scores
from tfweighted.metrics.scores import RAW, SIGMOID, ScoreFormat

# These built-in Keras metrics compare the scores with `threshold` or `thresholds`.
_THRESHOLD_METRICS = {
    *("BinaryAccuracy", "BinaryIoU", "F1Score", "FBetaScore", "Precision", "Recall"),
    *("FalseNegatives", "FalsePositives", "TrueNegatives", "TruePositives"),
}
# These compare them with a grid of thresholds from 0 to 1.
_CURVE_METRICS = {
    *("AUC", "PrecisionAtRecall", "RecallAtPrecision"),
    *("SensitivityAtSpecificity", "SpecificityAtSensitivity"),
}
# This tolerance admits a small penalty on the normalizer of a softmax, such as a z-loss.
_SHIFT, _SHIFT_TOLERANCE = 2.0, 1e-2
_probed_formats = weakref.WeakKeyDictionary[WeightedLoss, dict[tuple[int, ...], ScoreFormat]]()


def infer_score_format(target: Target) -> ScoreFormat:
    """Returns an output's format according to the terms of its loss that have `from_logits`."""
    if keras_tensors.tagged_logits(target.output.value) is not None:
        # A Keras sigmoid or softmax has produced the output, whatever the loss declares.
        return RAW
    formats = [
        (loss.name, _infer_activation(loss, target) if from_logits else RAW)
        for loss in losses_in(target.label_loss)
        if (from_logits := _get_loss_option(loss, "from_logits")) is not None
    ]
    if len({score_format for _, score_format in formats}) > 1:
        names = [(name, score_format.name) for name, score_format in formats]
        return ScoreFormat("ambiguous", reason=f"the terms of its loss disagree: {names}")
    return formats[0][1] if formats else RAW


def expects_probabilities(metric: Metric) -> bool:
    """Returns whether `metric` is a built-in Keras threshold metric at its default threshold."""
    classes = type(metric).__mro__
    if not lookup.is_stock(next(cls for cls in classes if "update_state" in vars(cls))):
        # A user's `update_state` may apply the activation itself.
        return False
    keras_class = next(filter(lookup.is_stock, classes))
    name, function = keras_class.__name__, keras_models.function_in(metric)
    if name == "MeanMetricWrapper" and lookup.is_stock(function):
        name = "BinaryAccuracy" if getattr(function, "__name__", "") == "binary_accuracy" else name
    if name not in _THRESHOLD_METRICS | _CURVE_METRICS:
        return False
    config = keras_class.get_config(metric)  # type: ignore[attr-defined]
    if name in _CURVE_METRICS:
        return not config.get("from_logits")
    thresholds = config.get("thresholds", config.get("threshold"))
    ranks_classes = config.get("top_k") is not None or name in ("F1Score", "FBetaScore")
    return not ranks_classes if thresholds is None else scores.is_default_threshold(thresholds)


def convert_to_probabilities(y_pred: DenseOrRagged, score_format: ScoreFormat) -> DenseOrRagged:
    """Applies the activation of `score_format`, if it has one, in float32 or wider."""
    if not scores.require_unambiguous(score_format).is_logits:
        return y_pred
    if isinstance(y_pred, tf.RaggedTensor):
        return y_pred.with_flat_values(convert_to_probabilities(y_pred.flat_values, score_format))
    logits = tf.cast(y_pred, compute_dtype(y_pred.dtype))
    is_sigmoid = score_format == SIGMOID
    return tf.sigmoid(logits) if is_sigmoid else tf.nn.softmax(logits, score_format.axis)


def _get_loss_option(loss: WeightedLoss, name: str) -> object:
    """Returns an option of `loss`, or of the Keras loss or partial function that it wraps."""
    for source in loss, getattr(loss, "loss", None), getattr(loss, "fn", None):
        if (value := getattr(source, name, None)) is not None:
            return value
        # Keras's `LossFunctionWrapper` and `functools.partial` keep their options in these.
        for attribute in "_fn_kwargs", "keywords":
            if isinstance(options := getattr(source, attribute, None), Mapping) and name in options:
                return options[name]
    return None


def _infer_activation(loss: WeightedLoss, target: Target) -> ScoreFormat:
    """Returns the format of the logits that `loss` takes."""
    kind, y_true, shape = loss._describe_labels(), target.y_true, dims(target.output.value)
    if isinstance(kind, Binary) or len(shape) < 2:
        return SIGMOID
    if isinstance(kind, OneHot | ClassIds):
        return ScoreFormat("softmax", kind.last_axes(len(shape))[0] % len(shape) - len(shape))
    axis = _get_loss_option(loss, "axis")
    axis = axis % len(shape) - len(shape) if isinstance(axis, int) else -1
    if shape[axis] == 1:
        return SIGMOID
    softmax = ScoreFormat("softmax", axis)
    if isinstance(y_true, tf.Tensor | tf.RaggedTensor) and y_true.shape.rank is not None:
        label_shape = dims(y_true)
        if len(label_shape) < len(shape) or label_shape[axis] == 1:
            return softmax
    probe_shape = tuple(length or 2 for length in (None, *shape[1:]))
    formats = _probed_formats.setdefault(loss, {})
    if probe_shape not in formats:
        formats[probe_shape] = _probe_activation(loss, probe_shape, softmax)
    return formats[probe_shape]


def _probe_activation(
    loss: WeightedLoss, shape: tuple[int, ...], softmax: ScoreFormat
) -> ScoreFormat:
    """Tells one-hot from multi-label losses: only a softmax ignores a shift of all logits."""
    labels = np.zeros(shape, np.float32)
    np.moveaxis(labels, softmax.axis, 0)[0] = 1
    function = loss._users_formula or loss.call
    try:
        with tf.init_scope():
            batches = [
                Batch(tf.constant(labels), tf.fill(shape, logit), Weighting())
                for logit in (0.0, _SHIFT, -_SHIFT)
            ]
            value, *shifted = (np.mean(formula.call_users(function, x)) for x in batches)
    except Exception as error:
        # A user's loss may reject synthetic inputs with any exception.
        reason = f"{loss.name!r} does not reveal its activation: on one-hot labels, {error!r}"
        return ScoreFormat("ambiguous", reason=reason)
    return softmax if np.allclose(shifted, value, rtol=_SHIFT_TOLERANCE) else SIGMOID
