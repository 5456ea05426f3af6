"""`from_logits` on the threshold metrics, outside an exact model."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit, softmax
from sklearn import metrics as sk

import tfweighted as tfw
from tests.helpers import INF, NAN, close, f32, refused
from tfweighted.metrics import bins

rng = np.random.default_rng(0)
LOGITS, WEIGHTS = f32(rng.normal(size=60)), f32(rng.uniform(0.5, 2, 60))
LABELS = f32(rng.uniform(size=60) < expit(2 * LOGITS))
# Each class has its required arguments, and its reference in scikit-learn.
METRICS = {
    "BinaryAccuracy": ({}, sk.accuracy_score),
    "Precision": ({}, sk.precision_score),
    "Recall": ({}, sk.recall_score),
    "F1Score": ({"average": "micro"}, sk.f1_score),
    "FBetaScore": ({"average": "micro"}, sk.f1_score),
    "ConfusionMatrix": ({}, sk.confusion_matrix),
    "IoU": ({"num_classes": 2, "target_class_ids": [1]}, sk.jaccard_score),
    "MeanIoU": ({}, lambda *args, **kwargs: sk.jaccard_score(*args, average="macro", **kwargs)),
    "MatthewsCorrelation": ({}, sk.matthews_corrcoef),
    "CohenKappa": ({}, sk.cohen_kappa_score),
}
each_metric = pytest.mark.parametrize("name", METRICS)


def build_metric(name, threshold=None, bindings=tfw.keras, **options):
    if threshold is not None:
        options["thresholds" if name in ("Precision", "Recall") else "threshold"] = threshold
    return getattr(bindings, name)(**METRICS[name][0], **options)


def compute_expected(name, predictions, weights=WEIGHTS):
    return METRICS[name][1](LABELS, f32(predictions), sample_weight=weights)


def make_updater(metric):
    def update_metric(*batch):
        metric.update_state(*batch)
        return metric.result()

    return update_metric


@each_metric
@pytest.mark.parametrize("threshold", [None, 0.7])
def test_true_compares_probabilities(mode, name, threshold):
    update = mode(make_updater(build_metric(name, threshold, from_logits=True)))
    expected = compute_expected(name, expit(LOGITS) > (threshold or 0.5))
    close(update(LABELS, LOGITS, WEIGHTS), expected)


@each_metric
@pytest.mark.parametrize(
    ("from_logits", "threshold"), [(False, None), (False, 0.5), (None, 0.0), (None, 0.7)]
)
def test_raw_scores_are_compared(name, from_logits, threshold):
    metric = build_metric(name, threshold, from_logits=from_logits)
    expected = compute_expected(name, np.greater(LOGITS, 0.5 if threshold is None else threshold))
    close(metric(LABELS, LOGITS, WEIGHTS), expected)


@each_metric
@pytest.mark.parametrize("threshold", [None, 0.5])
def test_none_raises_on_logits_at_default_threshold(mode, name, threshold):
    update = make_updater(build_metric(name, threshold))
    refused(mode, update, LABELS, LOGITS, match="`from_logits=True`.*`from_logits=False`")


def test_range_check_skips_masked_positions_and_keeps_state(any_mode):
    metric = tfw.keras.Recall([0.5])
    close(any_mode(make_updater(metric))(f32([1, 1, 1]), f32([0.9, 0.1, 7]), f32([1, 1, 0])), 0.5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="from_logits"):
        metric([1], [7.0])
    close(metric.result(), 0.5)


def test_list_with_another_threshold_compares_raw_scores():
    close(tfw.keras.Recall([0.0, 0.5])([1, 1], [0.2, 3.0]), [1, 0.5])


def test_extreme_logits_and_thresholds(mode):
    metric = tfw.keras.Recall([0, 0.5, 1 - 1e-10, 1], from_logits=True)
    logits = f32([-200, 0, 1e-20, 20, 30, INF])
    close(mode(make_updater(metric))(np.ones(6), logits), f32([6, 4, 2, 0]) / 6)
    assert np.isnan(tfw.keras.BinaryAccuracy(from_logits=True)([1], [NAN]))


def test_class_ids_use_softmax(mode):
    ids, logits = rng.integers(3, size=40), f32(rng.normal(size=(40, 3)) + 5)
    metric = tfw.keras.Recall(0.4, from_logits=True)
    expected = np.mean(softmax(logits, -1)[np.arange(40), ids] > 0.4)
    close(mode(make_updater(metric))(ids, logits), expected)


@pytest.mark.parametrize("from_logits", [None, True])
def test_ranks_do_not_depend_on_from_logits(from_logits):
    logits, rows = [[30.0, 40.0, -5.0]], [[0, 1, 0]]
    assert tfw.keras.Precision(from_logits=from_logits)([1], logits) == 1
    assert tfw.keras.Precision(top_k=1, from_logits=from_logits)(rows, logits) == 1
    assert tfw.keras.F1Score("micro", from_logits=from_logits)(rows, logits) == 1
    assert tfw.keras.MeanIoU(from_logits=from_logits)([1], logits) == 1


@each_metric
@pytest.mark.parametrize("from_logits", [None, False, True])
def test_config_keeps_from_logits(ours, name, from_logits):
    metric = build_metric(name, bindings=ours, from_logits=from_logits)
    assert type(metric).from_config(metric.get_config()).from_logits is from_logits


@each_metric
def test_invalid_options_raise(name):
    with pytest.raises(ValueError, match=r"from 0 to 1 with `from_logits=True`.*=-1"):
        build_metric(name, -1, from_logits=True)
    with pytest.raises(ValueError, match="from_logits='auto'"):
        build_metric(name, from_logits="auto")


def test_rescaled_logits_share_bins_with_probabilities_and_do_not_saturate():
    histogram, logits = bins.by_logit(1), tf.linspace(-5.0, 5.0, 101)
    actual = histogram.of(bins.rescale_like_probabilities(logits), is_logit=True)
    assert np.abs(actual - histogram.of(tf.sigmoid(logits), is_logit=False)).max() <= 1
    rescaled = bins.rescale_like_probabilities(tf.range(-200.0, 200.0))
    assert (np.diff(histogram.of(rescaled, is_logit=True)) > 0).all()
