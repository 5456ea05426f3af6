"""`update_state` beside the faster of the two Keras lines' metrics of the same name."""

from typing import NamedTuple

import keras
import tensorflow as tf
import tf_keras

import tfweighted as tfw
from benchmarks.timing import bind, eager, graph, race, xla

# These are (rows, classes). A single column is timed only for the metrics that take one.
SMALL = [(48, 20), (200, 1)]
LARGE = [(60_000, 20), (4000, 500), (1_500_000, 1)]


def ids(rows, classes):
    scores = tf.nn.softmax(tf.random.normal([rows, classes]))
    return tf.random.uniform([rows], 0, classes, tf.int32), scores


def one_hot(rows, classes):
    labels, scores = ids(rows, classes)
    return tf.one_hot(labels, classes), scores


def bits(rows, classes):
    chances = tf.random.uniform([rows, classes])
    return tf.cast(tf.random.uniform([rows, classes]) < chances, tf.float32), chances


def numbers(rows, classes):
    return tf.random.normal([rows, classes]), tf.random.normal([rows, classes])


def values(rows, classes):
    return numbers(rows, classes)[:1]


class Case(NamedTuple):
    maker: object
    # Maps the number of classes to the constructor's arguments.
    options: object = lambda classes: {}
    # Where Keras lacks the name, this makes its nearest relative from its `metrics` module.
    relative: object = None


def _scores(classes):
    return {"num_classes": classes, "sparse_y_pred": False}


def _mean_iou(stock, classes):
    return stock.MeanIoU(**_scores(classes))


def _crossentropy(stock, classes):
    return stock.SparseCategoricalCrossentropy()


def _top_five(stock, classes):
    return stock.SparseTopKCategoricalAccuracy(5)


CASES = {
    "Mean": Case(values),
    "BinaryAccuracy": Case(bits),
    "CategoricalAccuracy": Case(one_hot),
    "SparseCategoricalAccuracy": Case(ids),
    "TopKCategoricalAccuracy": Case(one_hot),
    "SparseTopKCategoricalAccuracy": Case(ids),
    "MeanAbsoluteError": Case(numbers),
    "MeanSquaredError": Case(numbers),
    "RootMeanSquaredError": Case(numbers),
    "Precision": Case(bits),
    "Recall": Case(bits),
    "F1Score": Case(one_hot, lambda classes: {"average": "macro"}),
    "FBetaScore": Case(bits, lambda classes: {"average": "micro", "beta": 2.0, "threshold": 0.5}),
    "IoU": Case(ids, lambda classes: _scores(classes) | {"target_class_ids": [1]}),
    "MeanIoU": Case(ids, _scores),
    "AUC": Case(bits),
    "R2Score": Case(numbers),
    "PearsonCorrelation": Case(numbers),
    "ConfusionMatrix": Case(ids, relative=_mean_iou),
    "MatthewsCorrelation": Case(ids, relative=_mean_iou),
    "CohenKappa": Case(ids, relative=_mean_iou),
    "Perplexity": Case(ids, relative=_crossentropy),
    "LossMetric": Case(
        ids, lambda classes: {"loss": tfw.losses.SparseCategoricalCrossentropy()}, _crossentropy
    ),
    "PrecisionAtK": Case(ids, lambda classes: {"k": 5}, _top_five),
    "RecallAtK": Case(ids, lambda classes: {"k": 5}, _top_five),
    "ConditionCount": Case(
        bits, lambda classes: {"condition": tf.greater}, lambda stock, _: stock.TruePositives()
    ),
}


def contenders(name, rows, classes):
    """Our metric, its peers by line, and a batch with a weight for each row, a third of them 0."""
    maker, options, relative = CASES[name]
    peers = {
        line.__name__: relative(line.metrics, classes)
        if relative
        else getattr(line.metrics, name)(**options(classes))
        for line in (keras, tf_keras)
        if relative or hasattr(line.metrics, name)
    }
    weights = tf.cast(tf.range(rows) % 3, tf.float32)
    return getattr(tfw.keras, name)(**options(classes)), peers, (*maker(rows, classes), weights)


def _races(mode, size, shapes, select):
    for name, case in CASES.items():
        for rows, classes in shapes:
            if select not in name or (classes == 1 and case.maker in (ids, one_hot)):
                continue
            ours, peers, data = contenders(name, rows, classes)
            # A metric may create its state at its first batch, which XLA does not allow.
            for metric in ours, *peers.values():
                metric.update_state(*data)
            calls = {line: bind(mode, _updater(x), *data) for line, x in peers.items()}
            group = f"metrics, {mode.__name__}, {size}" + (" (other name)" if case.relative else "")
            timed = bind(mode, _updater(ours), *data)
            yield race(group, f"{name} {(rows, classes)}", timed, calls, rounds=5, warm_up=8)


def _updater(metric):
    def update(*data):
        metric.update_state(*data)

    return update


def small(select):
    for mode in eager, graph:
        yield from _races(mode, "small", SMALL, select)


def large(select):
    yield from _races(graph, "1M to 4M", LARGE, select)
    yield from _races(xla, "1M", LARGE[:1], select)


SUITES = {"metrics_small": small, "metrics_large": large}
