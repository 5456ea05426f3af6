"""Every metric of an output skips the positions that have no target."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from sklearn import metrics as sk

import tfweighted as tfw
from tests.helpers import NAN, close, f32
from tests.metrics import registry
from tests.training.stepping import EAGER, GRAPH, Way, compiled, each_way, step
from tfweighted import losses

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

rng = np.random.default_rng(0)
IDS, SCORES = registry.ids(rng, (6, 5))
KEPT = rng.uniform(size=(6, 5)) < 0.6
W = f32(rng.uniform(0.5, 2, (6, 5)))


def evaluate(line, x, y, w=None, way=EAGER, layer=None, **options):
    def build():
        identity = line.layers.Activation("linear")
        return line.Sequential([line.Input([None, *x.shape[2:]]), layer or identity])

    return compiled(line, build, way, **options).evaluate(x, y, 4, 0, w, return_dict=True)


def right(y_true, y_pred):
    return tf.equal(tf.argmax(y_pred, -1), tf.cast(y_true, tf.int64))


@each_way(EAGER, GRAPH)
@pytest.mark.parametrize("marker", ["ignore_class", "ignore_nan", "weight", "mask"])
def test_names_functions_and_objects(line, ours, way, marker):
    class Masking(line.layers.Layer):
        def compute_mask(self, x, mask=None):
            return x[..., 0] > -np.inf

        def call(self, x):
            return x + 0

    y = np.where(KEPT, IDS, NAN if marker == "ignore_nan" else -1)
    x, w = f32(np.where(KEPT[..., None], SCORES, NAN)), W * (KEPT if marker == "weight" else 1)
    options = {"ignore_class": {"ignore_class": -1}, "ignore_nan": {"ignore_nan": True}}.get(
        marker, {}
    )
    stock = line.metrics.SparseCategoricalAccuracy(name="stock")
    logs = evaluate(
        *(line, x, y, w, way, Masking() if marker == "mask" else None),
        loss=losses.SparseCategoricalCrossentropy(class_weight={0: 0}, **options),
        metrics=["accuracy", right, stock, ours.Perplexity(), "sparse_categorical_crossentropy"],
        weighted_metrics=["acc", line.metrics.SparseCategoricalAccuracy(name="weighted")],
    )
    hits, surprise = SCORES.argmax(-1)[KEPT] == IDS[KEPT], sk.log_loss(IDS[KEPT], SCORES[KEPT])
    expected = dict.fromkeys(["accuracy", "right", "stock"], hits.mean())
    expected |= dict.fromkeys(["acc", "weighted"], np.average(hits, weights=W[KEPT]))
    expected |= {"perplexity": np.exp(surprise), "sparse_categorical_crossentropy": surprise}
    close(logs, expected | {"loss": logs["loss"]})
    close(stock.result(), hits.mean())


@pytest.mark.parametrize("by_weight", [False, True])
@pytest.mark.parametrize("shape", [(6, 5), (6, 5, 1)])
def test_stock_metrics_beside_missing_labels(line, shape, by_weight):
    y, p = (x.reshape(6, 5) for x in registry.bits(rng, (6, 5)))
    y[0], y[1] = 0, 1
    kept = KEPT | (np.arange(6) < 2)[:, None]
    stock = line.metrics
    metrics = [
        stock.MeanAbsoluteError("mae"),
        stock.RootMeanSquaredError("rmse"),
        stock.R2Score(name="r2"),
    ]
    metrics += [stock.AUC(1000, name="auc"), stock.Precision(name="precision")]
    labels, loss = (
        f32(np.where(kept, y, NAN)).reshape(shape),
        losses.Huber(ignore_nan=not by_weight),
    )
    w = f32(kept) if by_weight else None
    logs = evaluate(line, p.reshape(shape), labels, w, loss=loss, metrics=metrics)
    by_column = [sk.r2_score(y[rows, i], p[rows, i]) for i, rows in enumerate(kept.T)]
    expected = {
        "mae": sk.mean_absolute_error(y[kept], p[kept]),
        "rmse": sk.root_mean_squared_error(y[kept], p[kept]),
        "r2": np.mean(by_column) if len(shape) == 2 else sk.r2_score(y[kept], p[kept]),
        "auc": sk.roc_auc_score(y[kept], p[kept]),
        "precision": sk.precision_score(y[kept], p[kept] > 0.5),
    }
    close(logs, expected | {"loss": logs["loss"]}, 1e-4)


def test_a_stock_metric_on_batches_of_several_lengths(line):
    def batches():
        yield from ((SCORES[:3, :n], IDS[:3, :n], f32(KEPT[:3, :n])) for n in (2, 5))

    model = tfw.exact(line.Sequential([line.Input([None, 4]), line.layers.Activation("linear")]))
    stock = line.metrics.SparseCategoricalAccuracy()
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=[stock], run_eagerly=True)
    for batch in batches():
        model.test_step(batch)
    hits = np.concatenate([(x.argmax(-1) == y)[w != 0] for x, y, w in batches()])
    close(stock.result(), hits.mean())


def test_under_a_sum_what_every_term_skips(line):
    loss = losses.MeanAbsoluteError(ignore_class=[1, 2]) + losses.Huber(ignore_class=[2, 3])
    y = f32([[1, 2, 3, 8]])
    close(evaluate(line, 0 * y, y, loss=loss, metrics=["mae"])["mae"], 4)


def test_class_weights_remove_no_position(line):
    y, p = f32([[0, 0, 1, 1]]), f32([[0.9, 0.1, 0.9, 0.9]])
    loss = losses.BinaryCrossentropy(class_weight={0: 0})
    logs = evaluate(line, p, y, loss=loss, weighted_metrics=[line.metrics.Precision(name="p")])
    close(logs["p"], 2 / 3)


def test_ragged_labels_and_predictions(line, ours):
    class Model(ours.Model):
        def call(self, x):
            return x

    model = Model()
    metrics = ["mae", line.metrics.MeanSquaredError("mse"), ours.R2Score()]
    model.compile("sgd", losses.Huber(ignore_nan=True), metrics=metrics)
    y, p = (
        tf.ragged.constant([[1.0, NAN, 3.0], [8.0]]),
        tf.ragged.constant([[2.0, 9.0, 3.0], [6.0]]),
    )
    logs = model.test_step((p, y))
    close([logs["mae"], logs["mse"], logs["r2_score"]], [1, 5 / 3, 1 - 5 / 26])


def test_nested_labels_reach_a_metric_whole(line, ours):
    @line.utils.register_keras_serializable("tests")
    def scaled(y, p):
        return y["scale"] * tf.abs(p - y["value"])

    loss = losses.from_function(scaled, "custom")
    x = f32([[1], [3]])
    logs = evaluate(
        line, x, {"value": 0 * x, "scale": x}, loss=loss, metrics=[ours.LossMetric(loss, "again")]
    )
    close(logs, {"loss": 5, "again": 5})


def test_a_metric_that_pools_absent_positions_is_refused(line):
    def batch_error(y_true, y_pred):
        return tf.reduce_mean(tf.abs(y_pred - y_true))

    x, y = f32([[1, 3], [5, 7], [NAN, NAN]]), f32(np.zeros((3, 2)))
    close(evaluate(line, x, y, f32([1, 2, 0]), metrics=[batch_error])["batch_error"], 4)
    for metric in batch_error, line.metrics.CosineSimilarity():
        with pytest.raises(tf.errors.InvalidArgumentError, match="pools positions"):
            evaluate(line, x, y, f32([[1, 0], [1, 1], [0, 0]]), metrics=[metric])


@pytest.mark.parametrize("way", [Way(2, 3, "eager"), Way(2, 3)], ids=str)
def test_user_metric_gets_no_empty_batch(line, way):
    class MinimumScore(line.metrics.Mean):
        def update_state(self, y_true, y_pred, sample_weight=None):
            tf.debugging.assert_positive(tf.size(y_pred))
            super().update_state(tf.reduce_min(y_pred, -1), sample_weight)

    def build():
        return line.Sequential([line.Input([2]), line.layers.Activation("linear")])

    with way.scope():
        metric = MinimumScore(name="minimum")
    model = compiled(line, build, way, weighted_metrics=[metric])
    scores = f32([[1, 2], [9, 9], [9, 9], [9, 9]])
    close(step(model, scores, scores, f32([1, 0, 0, 0]))[0]["minimum"], 1)


@pytest.mark.parametrize(
    ("label_shape", "prediction_shape"), [((4,), (4, 1)), ((4, 3), (4, 3)), ((4, 3), (4, 3, 1))]
)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_tf_keras_function_metric_gets_cast_and_squeezed_inputs(
    label_shape, prediction_shape, is_weighted
):
    def residual(y_true, y_pred):
        return y_true - y_pred

    data = np.random.default_rng(0)
    x, y = f32(data.normal(size=prediction_shape)), data.integers(5, size=label_shape)
    weights = f32([1, 2, 0, 3]) if is_weighted else None
    actual, expected = (
        evaluate(tf_keras, x, y, weights, way, weighted_metrics=[residual])["residual"]
        for way in (EAGER, None)
    )
    close(actual, expected)


# The arguments of each built-in Keras metric, by the format of its labels and predictions.
_ELEMENTWISE_METRICS = {
    **{name: {} for name in ("AUC", "Accuracy", "BinaryAccuracy", "BinaryCrossentropy")},
    **{name: {} for name in ("BinaryIoU", "FalseNegatives", "FalsePositives", "Hinge")},
    **{name: {} for name in ("LogCoshError", "MeanAbsoluteError", "MeanAbsolutePercentageError")},
    **{name: {} for name in ("MeanSquaredError", "MeanSquaredLogarithmicError", "Poisson")},
    **{name: {} for name in ("Precision", "Recall", "RootMeanSquaredError", "SquaredHinge")},
    **{name: {} for name in ("TrueNegatives", "TruePositives")},
    "PrecisionAtRecall": {"recall": 0.5},
    "RecallAtPrecision": {"precision": 0.2},
    "SensitivityAtSpecificity": {"specificity": 0.5},
    "SpecificityAtSensitivity": {"sensitivity": 0.5},
}
KERAS_METRICS = {
    "one_hot": _ELEMENTWISE_METRICS
    | {name: {} for name in ("CategoricalAccuracy", "CategoricalCrossentropy", "CategoricalHinge")}
    | {name: {} for name in ("CosineSimilarity", "KLDivergence", "R2Score")}
    | {name: {"average": "macro"} for name in ("F1Score", "FBetaScore")}
    | {name: {} for name in ("ConcordanceCorrelation", "PearsonCorrelation")}
    | {
        "OneHotIoU": {"num_classes": 4, "target_class_ids": [0, 2]},
        "OneHotMeanIoU": {"num_classes": 4},
        "TopKCategoricalAccuracy": {"k": 2},
    },
    "class_ids": {
        "IoU": {"num_classes": 4, "target_class_ids": [0, 2], "sparse_y_pred": False},
        "MeanIoU": {"num_classes": 4, "sparse_y_pred": False},
        "SparseCategoricalAccuracy": {},
        "SparseCategoricalCrossentropy": {},
        "SparseTopKCategoricalAccuracy": {"k": 2},
    },
    "predicted_ids": {
        "IoU": {"num_classes": 2, "target_class_ids": [1]},
        "MeanIoU": {"num_classes": 2},
    },
}


@pytest.mark.parametrize("label_format", KERAS_METRICS)
@pytest.mark.parametrize("weight_rank", [1, 2])
def test_keras_metrics_on_several_channels_match_repeated_positions(
    line, label_format, weight_rank
):
    def create_metrics():
        classes = {name: getattr(line.metrics, name, None) for name in KERAS_METRICS[label_format]}
        return [
            cls(name=name, **KERAS_METRICS[label_format][name])
            for name, cls in classes.items()
            if cls
        ]

    y = IDS if label_format == "class_ids" else f32(np.eye(4)[IDS])
    x = f32(SCORES > 0.25) if label_format == "predicted_ids" else f32(SCORES)
    weights = np.random.default_rng(0).integers(3, size=IDS.shape[:weight_rank])
    counts = np.broadcast_to(weights.reshape(6, -1), IDS.shape).ravel()
    options = {"loss": lambda y, p: p[..., 0], "weighted_metrics": create_metrics()}
    layers = [line.Input([5, 4]), line.layers.Activation("linear")]
    model = compiled(line, lambda: line.Sequential(layers), **options)
    logs = model.test_on_batch(x, y, f32(weights), return_dict=True)
    positions = [np.repeat(a.reshape(30, *a.shape[2:]), counts, 0) for a in (y, x)]
    for metric in create_metrics():
        metric.update_state(*map(tf.constant, positions))
        np.testing.assert_allclose(
            logs[metric.name], metric.result(), 1e-4, 1e-6, err_msg=metric.name
        )
