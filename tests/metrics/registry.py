"""Every public metric, with inputs and a reference from scikit-learn, SciPy or NumPy.

A maker gives labels and predictions for positions of a given shape. A reference takes the present
positions alone, in a row, with their weights.
"""

import functools
from typing import NamedTuple

import keras
import numpy as np
import pytest
import tf_keras
from scipy import special, stats
from sklearn import metrics as sk

import tfweighted as tfw
from tests.helpers import NAN, f32

CLASSES = 4
ALL = list(range(CLASSES))


def ids(rng, shape):
    y = rng.integers(CLASSES, size=shape)
    logits = rng.normal(size=(*shape, CLASSES)) + np.eye(CLASSES)[y]
    return y, f32(special.softmax(logits, -1))


def logits(rng, shape):
    y, p = ids(rng, shape)
    return y, f32(np.log(p) + 9 * rng.normal(size=(*shape, 1)))


def one_hot(rng, shape):
    y, p = ids(rng, shape)
    return f32(np.eye(CLASSES)[y]), p


def id_pairs(rng, shape):
    y, p = ids(rng, shape)
    return y, p.argmax(-1)


def one_hot_and_ids(rng, shape):
    y, p = one_hot(rng, shape)
    return y, p.argmax(-1)


def ranked_ids(rng, shape):
    y, p = ids(rng, shape)
    return y + 2**30, np.argsort(-p, -1) + 2**30


def multi_hot(rng, shape):
    # Scores on a grid tie, but never differ by less than the bins of `AUC` can tell.
    p = np.round(rng.uniform(size=(*shape, CLASSES)), 2)
    return f32(rng.uniform(size=p.shape) < p), f32(p)


def bits(rng, shape):
    y, p = multi_hot(rng, shape)
    return y[..., 0], p[..., :1]


def bit_logits(rng, shape):
    y, p = bits(rng, shape)
    return y, 40 * p - 20


def numbers(rng, shape):
    y = rng.normal(size=(*shape, 3)) * [1, 2, 5] + [0, 1000, -5]
    return f32(y), f32(y + rng.normal(size=y.shape))


def one_number(rng, shape):
    y, p = numbers(rng, shape)
    return y[..., 1], p[..., 1:2]


def values(rng, shape):
    return numbers(rng, shape)[:1]


def as_ids(x):
    return x if x.ndim == 1 else x.argmax(-1)


def on_ids(score, **options):
    return lambda y, p, w: score(as_ids(y), as_ids(p), sample_weight=w, **options)


def on_bits(score, threshold=0.5, **options):
    return lambda y, p, w: score(y, np.squeeze(p > threshold, -1), sample_weight=w, **options)


def on_rows(score, decide=lambda p: p > 0.5, **options):
    """The score of a matrix of indicators, which scikit-learn takes for multi-label data."""

    def reference(y, p, w):
        rows = np.eye(CLASSES)[y] if y.ndim == 1 else y
        return score(rows, decide(p), sample_weight=w, **options)

    return reference


def best(k):
    return lambda p: np.argsort(np.argsort(-p, -1, kind="stable"), -1) < k


def as_is(score, **options):
    return lambda y, p, w: score(y, p, sample_weight=w, **options)


def top_two(y, p, w):
    return sk.top_k_accuracy_score(as_ids(y), p, k=2, sample_weight=w, labels=ALL)


def area(score, y, p, w):
    """0 where the curve does not exist."""
    exists = y.any() and (score is sk.average_precision_score or not y.all())
    return score(y, p, sample_weight=w) if exists else None


def pooled(score, factors=1):
    def reference(y, p, w):
        p = p.reshape(len(w), -1)
        weights = np.broadcast_to(w[:, None] * factors, p.shape)
        return area(score, y.ravel(), p.ravel(), weights.ravel()) or 0

    return reference


def by_label(score, factors=(1,) * CLASSES, prepare=lambda p: p):
    def reference(y, p, w):
        rows = np.eye(CLASSES)[y] if y.ndim == 1 else y
        areas = [area(score, *pair, w) for pair in zip(rows.T, prepare(p).T, strict=True)]
        kept = [pair for pair in zip(areas, factors, strict=True) if pair[0] is not None]
        return np.average([x for x, _ in kept], weights=[x for _, x in kept]) if kept else 0

    return reference


def pearson(x, y, w):
    if len(x) < 2:
        return 0
    (xx, xy), (_, yy) = np.cov(x.ravel(), y.ravel(), aweights=np.repeat(w, x[0].size), ddof=0)
    return xy / np.sqrt(xx * yy)


def r2(**options):
    # Two copies of each position give the same score, and scikit-learn refuses a single one.
    return lambda *data: as_is(sk.r2_score, **options)(*(np.repeat(x, 2, 0) for x in data))


def adjusted_r2(y, p, w):
    score = r2()(y, p, w)
    return 1 - (1 - score) * (len(y) - 1) / (len(y) - 3) if len(y) > 3 else score


def kappa(weights):
    score = on_ids(sk.cohen_kappa_score, labels=ALL, weights=weights)
    return lambda *data: np.nan_to_num(score(*data))


def iou_of_two(y, p, w):
    seen = [i for i in (1, 3) if i in y or i in as_ids(p)]
    return on_ids(sk.jaccard_score, labels=seen, average="macro")(y, p, w) if seen else 0


def surprise(y, p, w):
    return sk.log_loss(y, p / p.sum(-1, keepdims=True), sample_weight=w, labels=ALL)


def saved_by_name(function):
    for line in keras, tf_keras:
        line.utils.register_keras_serializable("tests")(function)
    return function


@saved_by_name
def is_too_low(y_true, y_pred):
    return y_pred < y_true


class Entry(NamedTuple):
    name: str
    options: dict
    maker: object
    reference: object
    tolerance: float = 1e-5

    def __str__(self):
        plain = (f"{k}={v}" for k, v in self.options.items() if not callable(v))
        return f"{self.name}({','.join(plain)})-{self.maker.__name__}"

    def make(self, ours=tfw.keras, **options):
        return getattr(ours, self.name)(**self.options | options)

    def data(self, seed=0, shape=(7, 3)):
        """Labels, predictions and a weight for each position, a third of them zero."""
        rng = np.random.default_rng(seed)
        weights = rng.uniform(0.1, 3, shape) * (rng.integers(3, size=shape) > 0)
        return *self.maker(rng, shape), f32(weights)

    def expected(self, *data):
        *inputs, weights = data
        present = weights != 0
        wide = (x[present].astype(float if x.dtype.kind == "f" else int) for x in inputs)
        return self.reference(*wide, weights[present].astype(float))


def spoiled(data):
    """The same data with garbage wherever the weight is zero."""
    *inputs, weights = (x.copy() for x in data)
    for x in inputs:
        x[weights == 0] = NAN if x.dtype.kind == "f" else -7777
    return *inputs, weights


precision, recall, f1, fbeta = (
    functools.partial(score, zero_division=0)
    for score in (sk.precision_score, sk.recall_score, sk.f1_score, sk.fbeta_score)
)
roc, pr = sk.roc_auc_score, sk.average_precision_score
CROSSENTROPY = tfw.losses.SparseCategoricalCrossentropy(reduction="mean_with_sample_weight")
FACTORS = [1, 0.5, 2, 3]

# The first entry of each class stands for it in the tests that take longer.
METRICS = [
    Entry("Mean", {}, values, lambda x, w: np.average(x.mean(-1), weights=w)),
    Entry("BinaryAccuracy", {}, bits, on_bits(sk.accuracy_score)),
    Entry("BinaryAccuracy", {"threshold": 0}, bit_logits, on_bits(sk.accuracy_score, 0)),
    Entry("CategoricalAccuracy", {}, one_hot, on_ids(sk.accuracy_score)),
    Entry("SparseCategoricalAccuracy", {}, logits, on_ids(sk.accuracy_score)),
    Entry("TopKCategoricalAccuracy", {"k": 2}, one_hot, top_two),
    Entry("SparseTopKCategoricalAccuracy", {"k": 2}, logits, top_two),
    Entry(
        "SparseTopKCategoricalAccuracy",
        {"k": 2, "from_sorted_ids": True},
        ranked_ids,
        lambda y, p, w: np.average((p[:, :2] == y[:, None]).any(-1), weights=w),
    ),
    Entry("MeanAbsoluteError", {}, numbers, as_is(sk.mean_absolute_error)),
    Entry("MeanSquaredError", {}, one_number, as_is(sk.mean_squared_error)),
    Entry(
        "RootMeanSquaredError", {}, numbers, lambda *x: np.sqrt(as_is(sk.mean_squared_error)(*x))
    ),
    Entry("Precision", {}, bits, on_bits(precision)),
    Entry("Precision", {}, one_hot, on_rows(precision, average="micro")),
    Entry("Precision", {"average": "macro"}, logits, on_ids(precision, average="macro")),
    Entry("Precision", {"top_k": 2}, ids, on_rows(precision, best(2), average="micro")),
    Entry(
        "Precision",
        {"thresholds": [0.255, 0.605], "average": None},
        multi_hot,
        lambda *x: [
            on_rows(precision, lambda p, t=t: p > t, average=None)(*x) for t in (0.255, 0.605)
        ],
    ),
    Entry("Recall", {"average": "weighted"}, logits, on_ids(recall, average="weighted")),
    Entry("Recall", {"class_id": 2}, logits, on_ids(recall, labels=[2], average="micro")),
    Entry("Recall", {"average": "macro"}, multi_hot, on_rows(recall, average="macro")),
    Entry(
        "Recall",
        {"thresholds": 0.305, "top_k": 2, "class_id": 1},
        multi_hot,
        on_rows(recall, lambda p: best(2)(p) & (p > 0.305), labels=[1], average="micro"),
    ),
    Entry("F1Score", {"average": "macro"}, logits, on_ids(f1, average="macro")),
    Entry("F1Score", {}, logits, on_ids(f1, labels=ALL, average=None)),
    Entry("F1Score", {"average": "micro"}, logits, on_ids(f1, average="micro")),
    Entry("F1Score", {"average": "macro"}, one_hot, on_rows(f1, best(1), average="macro")),
    Entry("F1Score", {"average": "macro"}, bits, on_bits(f1)),
    Entry(
        "FBetaScore",
        {"average": "weighted", "beta": 2, "threshold": 0.5},
        multi_hot,
        on_rows(fbeta, beta=2, average="weighted"),
    ),
    Entry("MeanIoU", {"num_classes": 4}, id_pairs, on_ids(sk.jaccard_score, average="macro")),
    Entry("MeanIoU", {}, one_hot, on_ids(sk.jaccard_score, average="macro")),
    Entry("IoU", {"num_classes": 4, "target_class_ids": [1, 3]}, logits, iou_of_two),
    Entry("ConfusionMatrix", {}, logits, on_ids(sk.confusion_matrix, labels=ALL)),
    Entry("ConfusionMatrix", {}, one_hot_and_ids, on_ids(sk.confusion_matrix, labels=ALL)),
    Entry("ConfusionMatrix", {}, bits, on_bits(sk.confusion_matrix, labels=[0, 1])),
    Entry("MatthewsCorrelation", {}, one_hot, on_ids(sk.matthews_corrcoef)),
    Entry("MatthewsCorrelation", {"threshold": 0}, bit_logits, on_bits(sk.matthews_corrcoef, 0)),
    Entry("CohenKappa", {"weightage": "quadratic"}, logits, kappa("quadratic")),
    Entry("CohenKappa", {"num_classes": 4, "weightage": "linear"}, id_pairs, kappa("linear")),
    Entry("CohenKappa", {}, ids, kappa(None)),
    Entry("AUC", {}, bits, pooled(roc)),
    Entry("AUC", {"curve": "PR", "from_logits": True}, bit_logits, pooled(pr)),
    Entry("AUC", {"label_weights": FACTORS}, multi_hot, pooled(roc, np.array(FACTORS))),
    Entry("AUC", {"multi_label": True, "curve": "PR"}, multi_hot, by_label(pr)),
    Entry(
        "AUC",
        {"multi_label": True, "from_logits": True, "label_weights": FACTORS},
        logits,
        by_label(roc, FACTORS, lambda p: special.softmax(p, -1)),
        # These few scores are on no grid, so a pair may share a bin.
        tolerance=5e-3,
    ),
    Entry("R2Score", {}, numbers, r2()),
    Entry("R2Score", {"class_aggregation": None}, numbers, r2(multioutput="raw_values")),
    Entry(
        "R2Score",
        {"class_aggregation": "variance_weighted_average"},
        numbers,
        r2(multioutput="variance_weighted"),
    ),
    Entry("R2Score", {"num_regressors": 2}, one_number, adjusted_r2),
    Entry("PearsonCorrelation", {}, one_number, pearson),
    Entry(
        "PearsonCorrelation",
        {"axis": 0},
        numbers,
        lambda y, p, w: np.mean([pearson(*pair, w) for pair in zip(y.T, p.T, strict=True)]),
    ),
    Entry(
        "PearsonCorrelation",
        {"axis": -1},
        multi_hot,
        lambda y, p, w: np.average(np.nan_to_num(stats.pearsonr(y, p, axis=-1)[0]), weights=w),
    ),
    Entry("LossMetric", {"loss": CROSSENTROPY}, ids, surprise),
    Entry("Perplexity", {}, ids, lambda *data: np.exp(surprise(*data))),
    Entry("ConditionCount", {"condition": is_too_low}, numbers, lambda y, p, w: w @ (p < y).sum(1)),
    Entry("PrecisionAtK", {"k": 2}, logits, lambda *data: top_two(*data) / 2),
    Entry("RecallAtK", {"k": 2}, logits, top_two),
]
CLASSES_ONCE = list({entry.name: entry for entry in reversed(METRICS)}.values())[::-1]
# These have a tally, counts, and moments. The last two learn their shape from the first batch.
STATES = [x for x in CLASSES_ONCE if x.name in ("SparseCategoricalAccuracy", "F1Score", "R2Score")]

each_metric = pytest.mark.parametrize("entry", METRICS, ids=str)
each_class = pytest.mark.parametrize("entry", CLASSES_ONCE, ids=str)


def updater(metric):
    """`update_state` as a function that a graph can hold."""

    def update(*data):
        metric.update_state(*data)

    return update
