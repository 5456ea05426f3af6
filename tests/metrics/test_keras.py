"""The metrics beside Keras's own, in models, on replicas, in files and in TensorBoard."""

import io

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from PIL import Image
from sklearn import metrics as sk
from tensorboard.plugins.pr_curve import metadata

import tfweighted as tfw
from tests import modes
from tests.helpers import close, cut, events, f32, mirrored, newest_keras, on_replicas
from tests.metrics import registry
from tests.metrics.registry import (
    bits,
    id_pairs,
    ids,
    multi_hot,
    numbers,
    one_hot,
    spoiled,
    updater,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def channels_first(rng, shape):
    y, p = ids(rng, (*shape, 5))
    return y, p.transpose(0, 2, 1)


@pytest.mark.parametrize(
    ("name", "options", "maker"),
    [
        ("BinaryAccuracy", {"threshold": 0.3}, multi_hot),
        ("TopKCategoricalAccuracy", {"k": 2}, one_hot),
        ("Precision", {"thresholds": [0.3, 0.6]}, multi_hot),
        ("Precision", {"top_k": 2, "class_id": 1}, one_hot),
        ("Recall", {"top_k": 2, "thresholds": 0.3}, one_hot),
        ("F1Score", {}, one_hot),
        ("FBetaScore", {"average": "weighted", "beta": 0.5, "threshold": 0.4}, multi_hot),
        ("MeanIoU", {"num_classes": 4, "ignore_class": 0}, id_pairs),
        pytest.param(
            "MeanIoU",
            {"num_classes": 4, "sparse_y_pred": False, "axis": 1},
            channels_first,
            marks=newest_keras,
        ),
        ("MeanIoU", {"num_classes": 4, "sparse_y_true": False}, registry.one_hot_and_ids),
        ("IoU", {"num_classes": 4, "target_class_ids": [0, 2]}, id_pairs),
        *(
            ("AUC", {"num_thresholds": 18, "curve": curve, "summation_method": method}, one_hot)
            for curve in ("ROC", "PR")
            for method in ("interpolation", "minoring", "majoring")
        ),
        ("AUC", {"thresholds": [0.7, 0.2], "curve": "PR", "from_logits": True}, bits),
        ("AUC", {"num_thresholds": 8, "multi_label": True, "label_weights": [1, 2, 3, 4]}, one_hot),
        pytest.param(
            "R2Score",
            {"class_aggregation": "variance_weighted_average", "num_regressors": 3},
            one_hot,
            marks=newest_keras,
        ),
        ("PearsonCorrelation", {"axis": -1}, one_hot),
        ("RootMeanSquaredError", {}, numbers),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_keras_arguments_mean_the_same(name, options, maker):
    data = maker(np.random.default_rng(0), (60,))
    stock = getattr(keras.metrics, name)(**options)
    close(getattr(tfw.keras, name)(**options)(*data), stock(*data), 1e-4)


@pytest.mark.parametrize("name", sorted(set(tfw.keras.__all__) & set(dir(keras.metrics))))
def test_a_stock_config_loads_with_the_same_name_and_direction(name):
    needs = {"IoU": (3, [1]), "MeanIoU": (3,)}.get(name, ())
    stock, cls = getattr(keras.metrics, name)(*needs), getattr(tfw.keras, name)
    assert cls.from_config(stock.get_config()).name == stock.name
    assert cls(*needs).name.rstrip("_0123456789") == stock.name.rstrip("_0123456789")
    assert getattr(cls, "_direction", None) == getattr(stock, "_direction", None)


def test_early_stopping_knows_which_way_is_better():
    model = keras.Sequential([keras.layers.Dense(2)])
    model.compile("sgd", "mse", metrics=[tfw.keras.CohenKappa()])
    stopping = keras.callbacks.EarlyStopping("cohen_kappa")
    model.fit(np.eye(2), np.eye(2), callbacks=[stopping], verbose=0)
    assert stopping.monitor_op(1, 0)


@pytest.mark.parametrize("entry", registry.CLASSES_ONCE, ids=str)
def test_uneven_and_empty_replicas(entry):
    with mirrored(3).scope():
        metric = entry.make()
    on_replicas(updater(metric), cut(spoiled(entry.data()), [2, 0, 5]), modes.eager)
    close(metric.result(), entry.expected(*entry.data()))


@pytest.mark.parametrize("entry", registry.STATES, ids=str)
def test_a_state_moves_between_strategies(entry, ours, tmp_path):
    shares = cut(entry.data(shape=(13, 3)), [2, 0, 3, 1, 2, 0, 3, 2])
    with mirrored(3).scope():
        first = entry.make(ours)
    on_replicas(updater(first), shares[:3])
    path = tf.train.Checkpoint(metric=first).write(str(tmp_path / "metric"))
    with mirrored(2).scope():
        second = entry.make(ours)
    tf.train.Checkpoint(metric=second).read(path).assert_consumed()
    on_replicas(updater(second), shares[3:5])
    second.update_state(*shares[6])
    third = entry.make(ours)
    third.update_state(*shares[7])
    second.merge_state([third])
    close(second.result(), entry.expected(*entry.data(shape=(13, 3))))


def identity_model(line, cls, entries, data, **options):
    model = cls([line.Input(data[1].shape[1:]), line.layers.Activation("linear")])
    ours = getattr(tfw, line.__name__)
    metrics = [entry.make(ours, name=f"metric_{i}") for i, entry in enumerate(entries)]
    model.compile(
        "sgd", tfw.losses.from_function(zero, "custom"), weighted_metrics=metrics, **options
    )
    return model


@registry.saved_by_name
def zero(y_true, y_pred):
    return 0 * y_pred[..., 0]


def check_logs(logs, entries, data):
    for i, entry in enumerate(entries):
        close(logs[f"metric_{i}"], entry.expected(*data), entry.tolerance)


@pytest.mark.parametrize("maker", [registry.logits, numbers], ids=lambda x: x.__name__)
def test_in_a_stock_model_and_its_file(line, maker, tmp_path):
    entries = [entry for entry in registry.CLASSES_ONCE if entry.maker is maker]
    data = entries[0].data()
    y, x, w = spoiled(data)
    model = identity_model(line, line.Sequential, entries, data)
    model.evaluate(x, y, 7, 0, w)
    model.save(tmp_path / "model.keras")
    loaded = line.models.load_model(tmp_path / "model.keras")
    check_logs(loaded.evaluate(x, y, 3, 0, w, return_dict=True), entries, data)


@pytest.mark.slow
@pytest.mark.parametrize("entry", registry.STATES[1:], ids=str)
def test_in_an_exact_model_on_replicas_with_micro_batches(line, ours, entry):
    y, x, w = data = entry.data()
    with mirrored(2).scope():
        model = identity_model(line, ours.Sequential, [entry], data, micro_batches=2)
    history = model.fit(x, y, 6, epochs=2, sample_weight=w, verbose=0).history
    check_logs({name: values[-1] for name, values in history.items()}, [entry], data)


def test_a_state_that_the_first_step_of_xla_creates(line):
    entries = registry.STATES[:2]
    y, x, w = data = entries[0].data()
    model = identity_model(line, line.Sequential, entries, data, jit_compile=True)
    check_logs(model.evaluate(x, y, 7, 0, w, return_dict=True), entries, data)


@pytest.mark.parametrize("name", ["saved_model", "model.h5"])
def test_the_legacy_formats_of_tf_keras(name, tmp_path):
    y, x = ids(np.random.default_rng(0), (9,))
    model = tf_keras.Sequential([tf_keras.Input([4]), tf_keras.layers.Activation("linear")])
    metrics = [tfw.tf_keras.F1Score("macro"), tfw.tf_keras.LossMetric(registry.CROSSENTROPY)]
    model.compile("sgd", "sparse_categorical_crossentropy", metrics)
    expected = model.evaluate(x, y, verbose=0)
    model.save(tmp_path / name)
    close(tf_keras.models.load_model(tmp_path / name).evaluate(x, y, verbose=0), expected)


def test_a_loss_and_a_metric_of_one_name_both_load(line, ours):
    for made in ours.MeanSquaredError(), tfw.losses.MeanSquaredError():
        config = line.utils.serialize_keras_object(made)
        assert type(line.utils.deserialize_keras_object(config)) is type(made)


def test_a_subclass_overrides_what_it_would_in_keras(ours):
    class Percent(ours.F1Score):
        def __init__(self, scale=100, **options):
            super().__init__(**options)
            self.scale = scale

        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(y_true, -y_pred, sample_weight)

        def result(self):
            return self.scale * super().result()

    metric = Percent.from_config(Percent(10, average="micro").get_config())
    assert [metric([0, 0], tf.eye(2)) for _ in range(4)] == [5] * 4


def test_an_option_that_changes_reaches_the_kernel():
    metric = tfw.keras.BinaryAccuracy()
    for metric.threshold in 0.5, 0.5, 0.5, 0.5, 0.9:
        metric.update_state([1.0], [0.7])
    close(metric.result(), 0.8)


def test_stateless_calls():
    metric = tfw.keras.PearsonCorrelation()
    state = metric.stateless_update_state(metric.variables, [1.0, 2.0], [2.0, 1.0])
    close((metric.stateless_result(state), metric.result()), (-1, 0))


def test_vectors_and_pictures_reach_tensorboard(line, ours, tmp_path, capsys):
    y, x = ids(np.random.default_rng(0), (40,))
    model = line.Sequential([line.Input([4]), line.layers.Activation("linear")])
    metrics = [ours.F1Score(), ours.ConfusionMatrix(), ours.AUC(name="auc")]
    model.compile("sgd", tfw.losses.SparseCategoricalCrossentropy(), metrics=metrics)
    callbacks = [
        line.callbacks.TensorBoard(tmp_path, update_freq=1, write_graph=False),
        ours.MetricSummary(tmp_path, class_names=["ant", "bee", "cat", "dog"]),
    ]
    logs = model.fit(x, y, 20, 2, 1, callbacks, validation_data=(x[:20], y[:20])).history
    assert "f1_score" in capsys.readouterr().out

    for folder, prefix, rows in ("train", "", 40), ("validation", "val_", 20):
        found, labels, scores = events(tmp_path / folder), y[:rows], x[:rows]
        f1 = sk.f1_score(labels, scores.argmax(-1), average=None)
        close(logs[f"{prefix}f1_score"][-1], f1)
        close([found[f"epoch_f1_score/{i}"][-1][2] for i in range(4)], f1)
        close(found["epoch_f1_score"][-1][2], f1.mean())

        assert [x[:2] for x in found["auc"]] == [(i, metadata.PLUGIN_NAME) for i in range(2)]
        curve, is_yes = found["auc"][-1][2][:, 300], np.eye(4)[labels].ravel()
        tn, fp, fn, tp = sk.confusion_matrix(is_yes, scores.ravel() >= 0.3).ravel()
        close(curve, [tp, fp, tn, fn, tp / (tp + fp), tp / (tp + fn)])

        _, plugin, (*_, png) = found["confusion_matrix"][-1]
        # The cells are the last rows and columns before the margin. This takes a corner of each.
        red = np.asarray(Image.open(io.BytesIO(png)))[-212::52, -212::52, 0][:4, :4]
        shares = sk.confusion_matrix(labels, scores.argmax(-1), normalize="true")
        assert plugin == "images"
        np.testing.assert_allclose((255 - red) / 247, shares, atol=0.01)


def test_a_summary_of_many_classes_after_evaluate_and_its_errors(tmp_path):
    model, eye = keras.Sequential([keras.layers.Identity()]), f32(np.eye(1200))

    def evaluate(metric, **options):
        model.compile(loss="mse", metrics=[metric])
        callback = tfw.keras.MetricSummary(tmp_path, **options)
        model.evaluate(eye, eye, 1200, 0, callbacks=[callback])

    evaluate(tfw.keras.ConfusionMatrix())
    assert len(events(tmp_path / "validation")["confusion_matrix"]) == 1
    with pytest.raises(ValueError, match="`class_names` must be as many"):
        evaluate(tfw.keras.ConfusionMatrix(), class_names=["one", "two"])
    with pytest.raises(ValueError, match="a tfweighted `ConfusionMatrix` or `AUC`"):
        evaluate("mae")
