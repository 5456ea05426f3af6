"""Inputs on which stock metrics go wrong, with their right answers."""

from concurrent import futures

import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats
from sklearn import metrics as sk

import tfweighted as tfw
from tests import modes
from tests.helpers import INF, close, f32
from tests.metrics.registry import updater

pytestmark = pytest.mark.optimized_xla


def streamed(metric, *data, rows, mode=modes.eager):
    update = mode(updater(metric))
    for start in range(0, len(data[0]), rows):
        update(*(x[start : start + rows] for x in data))
    return metric.result().numpy()


def test_cross_entropy_with_half_the_labels_ignored(ours, mode):
    loss = tfw.losses.SparseCategoricalCrossentropy(ignore_class=-1)
    data = np.array([0, -1, 1, -1]), f32([[0.35, 0.65], [1, 0], [0.65, 0.35], [0, 1]])
    close(streamed(ours.LossMetric(loss), *data, rows=2, mode=mode), -np.log(0.35))


def test_mean_iou_with_weights_below_one(ours, mode):
    data = np.array([0, 0, 1, 1]), np.array([0, 1, 1, 1]), np.full(4, 0.5)
    close(streamed(ours.MeanIoU(2), *data, rows=2, mode=mode), (1 / 2 + 2 / 3) / 2)


def test_counts_go_on_past_two_to_the_24(ours):
    matrix, recall = ours.ConfusionMatrix(2), ours.Recall(dtype="float64")
    for metric in matrix, recall:
        metric.update_state([1, 1], [1.0, 0.0], [2**24, 2**24])
        streamed(metric, np.ones(1000), np.ones(1000), rows=1, mode=modes.eager_compiled)
    assert matrix.result()[1, 1] == 2**24 + 1000
    assert recall.result() == (2**24 + 1000) / (2**25 + 1000)


def test_one_batch_past_two_to_the_24():
    flags = tf.ones([2**24 + 3], tf.bool)
    metric = tfw.keras.ConditionCount(dtype="float64")
    modes.graph(updater(metric))(flags)
    assert metric.result() == 2**24 + 3


@pytest.mark.parametrize("from_logits", [False, True])
@pytest.mark.parametrize(
    ("rows", "share", "separation"),
    [(5000, 0.5, 1), (100_000, 0.0012, 1.2), (400_000, 1e-4, 1), (400_000, 1e-4, 3.5)],
)
def test_auc_down_to_one_positive_in_ten_thousand(rows, share, separation, from_logits):
    rng = np.random.default_rng(0)
    y, w = np.arange(rows) < rows * share, f32(rng.uniform(0.1, 2, rows))
    z = rng.normal(size=rows) + separation * y + special.logit(share)
    p = f32(z if from_logits else special.expit(z))
    for curve, score, bound in (
        ("ROC", sk.roc_auc_score, 1e-4),
        ("PR", sk.average_precision_score, 1e-3),
    ):
        metric = tfw.keras.AUC(curve=curve, from_logits=from_logits)
        assert abs(streamed(metric, y, p, w, rows=rows // 2) - score(y, p, sample_weight=w)) < bound


def test_minoring_and_majoring_bound_the_area():
    rng = np.random.default_rng(0)
    y, z = rng.integers(2, size=500), f32(rng.normal(size=500) * 1e-3)
    low, high = (
        tfw.keras.AUC(summation_method=method, from_logits=True)(y, z)
        for method in ("minoring", "majoring")
    )
    assert low < sk.roc_auc_score(y, z) < high


@pytest.mark.parametrize(
    ("low", "high", "from_logits"),
    [
        *((z, z + step, True) for z, step in [(0, 3e-4), (-8, 1e-3), (16, 3e-3), (100, 0.05)]),
        *((p, p * (1 + step), False) for p, step in [(0.5, 3e-4), (1e-4, 2e-3), (1e-9, 1e-2)]),
        *[(-INF, -500, True), (500, INF, True), (0, 1e-30, False), (1 - 2**-24, 1, False)],
    ],
)
def test_the_resolution_of_auc_is_what_the_manual_says(low, high, from_logits):
    assert tfw.keras.AUC(from_logits=from_logits)([0, 1], f32([low, high])) == 1


@pytest.mark.parametrize("from_logits", [False, True])
def test_equal_scores_share_a_bin_in_every_mode(from_logits):
    p = f32(np.random.default_rng(0).uniform(size=50_000))
    written, compiled = (tfw.keras.AUC(from_logits=from_logits) for _ in range(2))
    modes.eager(updater(written))(p > 0.5, p)
    modes.xla(updater(compiled))(p > 0.5, p)
    assert np.array_equal(written.variables[0].numpy(), compiled.variables[0].numpy())


def test_auc_ranks_a_saturated_softmax():
    metric = tfw.keras.AUC(multi_label=True, from_logits=True)
    assert metric([0, 1], [[40.0, 0.0], [30.0, 0.0]]) == 1


@pytest.mark.parametrize(("mean", "dtype"), [(1e4, np.float32), (1e11, np.float64)])
def test_r2_and_pearson_far_from_zero(ours, mode, mean, dtype):
    rng = np.random.default_rng(0)
    y = np.sort(rng.normal(size=64))
    y, p = ((mean + x).astype(dtype) for x in (y, y + rng.normal(size=64) / 2))
    centered = [x.astype(float) - mean for x in (y, p)]
    close(streamed(ours.R2Score(), y, p, rows=8, mode=mode), sk.r2_score(*centered), 1e-4)
    correlation = streamed(ours.PearsonCorrelation(), y, p, rows=8, mode=mode)
    close(correlation, stats.pearsonr(*centered)[0], 1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_constant_labels_have_no_spread(dtype):
    rng = np.random.default_rng(0)
    y, w = np.full(60, 1234.567, dtype), rng.uniform(size=60).astype(dtype)
    p = y + rng.normal(size=60).astype(dtype)
    assert streamed(tfw.keras.R2Score(), y, y, w, rows=7) == 1
    assert streamed(tfw.keras.R2Score(), y, p, w, rows=7) == 0
    assert streamed(tfw.keras.PearsonCorrelation(), y, p, w, rows=7) == 0


def test_sequences_with_a_weight_for_each_position(ours, mode):
    ids, w = np.array([[0, 1, 1], [1, 0, 0]]), f32([[1, 2, 0], [3, 1, 1]])
    guesses = np.array([[0, 1, 0], [0, 0, 1]])
    f1 = streamed(ours.F1Score("macro"), ids, f32(np.eye(2)[guesses]), w, rows=1, mode=mode)
    close(f1, sk.f1_score(ids.ravel(), guesses.ravel(), sample_weight=w.ravel(), average="macro"))
    close(streamed(ours.MeanAbsoluteError(), ids, f32(guesses), w, rows=1, mode=mode), 0.5)


def test_weights_for_each_element():
    rng = np.random.default_rng(0)
    y, p, w = (
        rng.integers(2, size=(40, 3)),
        f32(rng.uniform(size=(40, 3))),
        rng.integers(3, size=(40, 3)),
    )
    spoiled = np.where(w, p, np.nan)
    best = np.eye(3)[np.where(w, p, -1).argmax(-1)]
    for metric, score, decided in [
        (tfw.keras.F1Score(threshold=0.5), sk.f1_score, p > 0.5),
        (tfw.keras.F1Score(), sk.f1_score, best),
        (tfw.keras.Precision(top_k=1, average=None), sk.precision_score, best),
        (tfw.keras.R2Score(None), sk.r2_score, p),
    ]:
        expected = [score(y[:, i], decided[:, i], sample_weight=w[:, i]) for i in range(3)]
        close(metric(y, spoiled, w), expected)
    close(
        tfw.keras.Recall(class_id=2)(y, spoiled, w),
        sk.recall_score(y[:, 2], p[:, 2] > 0.5, sample_weight=w[:, 2]),
    )


@pytest.mark.parametrize("classes", [100, 131])
@modes.each(modes.eager, modes.xla)
def test_ties_in_long_rows(mode, classes):
    rng = np.random.default_rng(0)
    y, p = rng.integers(classes, size=300), f32(np.round(rng.uniform(-1, 1, (300, classes))))
    y[:100], labels = p[:100].argmax(-1), range(classes)
    for metric, expected in [
        (tfw.keras.SparseCategoricalAccuracy(), sk.accuracy_score(y, p.argmax(-1))),
        (tfw.keras.ConfusionMatrix(classes), sk.confusion_matrix(y, p.argmax(-1), labels=labels)),
        (
            tfw.keras.SparseTopKCategoricalAccuracy(40),
            sk.top_k_accuracy_score(y, p, k=40, labels=labels),
        ),
    ]:
        close(streamed(metric, y, p, rows=300, mode=mode), expected)


def test_a_sequence_as_long_as_the_classes_stays_a_sequence():
    metric = tfw.keras.ConfusionMatrix(2)
    metric.update_state([[0, 0, 1]], [[0.1, 0.2, 0.9]])
    close(metric([[0, 1]], [[0.8, 0.9]]), [[2, 1], [0, 2]])


def test_auc_of_two_softmax_outputs_is_the_binary_one(mode):
    y, p = np.array([0, 0, 1, 1]), f32([0.1, 0.3, 0.2, 0.05])
    area = streamed(tfw.keras.AUC(), y, np.stack([1 - p, p], -1), rows=4, mode=mode)
    close(area, sk.roc_auc_score(y, p))


def test_threads_that_bring_the_first_batch_at_once(ours):
    metric = ours.ConfusionMatrix()
    with futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: metric.update_state([1], [[0.0, 1.0]]), range(40)))
    assert metric.result()[1, 1] == 40


def test_a_row_of_zeros_is_no_class():
    y, p = [[0, 1], [0, 0]], [[0.2, 0.8], [0.3, 0.7]]
    assert tfw.keras.CategoricalAccuracy()(y, p) == 1
    close(tfw.keras.ConfusionMatrix(sparse_y_true=False)(y, p), [[0, 0], [0, 1]])


def test_memory_grows_with_the_classes_and_not_their_square():
    classes = 200_000
    y, p = [5, classes - 1], tf.one_hot([5, 7], classes)
    for metric in [
        tfw.keras.F1Score("macro"),
        tfw.keras.MeanIoU(),
        tfw.keras.MatthewsCorrelation(),
        *(tfw.keras.CohenKappa(weightage=x) for x in (None, "linear", "quadratic")),
    ]:
        assert 0 < metric(y, p) < 1
        assert metric.variables[0].numpy().size <= 4 * classes
