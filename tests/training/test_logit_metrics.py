"""In an exact model, threshold metrics follow the `from_logits` of their output's loss."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit, softmax
from sklearn import metrics as sk

import tfweighted as tfw
from tests.helpers import NAN, close, f32
from tests.metrics import test_logits
from tests.training.stepping import EAGER, EAGERLY_CUT, GRAPH, XLA, compiled, each_way, step
from tfweighted import losses

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

rng = np.random.default_rng(0)
LABELS, LOGITS = f32([[1], [1], [0], [1]]), f32([[0.2], [0.4], [-1], [2]])
CLASS_IDS = rng.integers(3, size=40)
ONE_HOT = f32(np.eye(3)[CLASS_IDS])
CLASS_LOGITS = f32(rng.normal(size=(40, 3)) + ONE_HOT)
SIGMOIDS, SOFTMAXES = expit(CLASS_LOGITS), softmax(CLASS_LOGITS, -1)


def compile_identity(line, shape, loss, metrics, way=EAGER, activation="linear", **options):
    def build_model():
        return line.Sequential([line.Input(shape[1:]), line.layers.Activation(activation)])

    return compiled(line, build_model, way, loss, metrics=metrics, **options)


def evaluate_scores(line, y_true, y_pred, loss, metrics, weights=None, **options):
    model = compile_identity(line, y_pred.shape, loss, metrics, **options)
    logs = model.test_on_batch(y_pred, y_true, weights, return_dict=True)
    return {name: value for name, value in logs.items() if not name.endswith("loss")}


def assert_precision_uses(line, loss, expected_scores, y_true=ONE_HOT, y_pred=CLASS_LOGITS):
    metrics = [getattr(tfw, line.__name__).Precision(name="a"), line.metrics.Precision(name="b")]
    logs = evaluate_scores(line, y_true, y_pred, loss, metrics)
    expected = sk.precision_score(y_true.ravel(), expected_scores.ravel() > 0.5)
    close([logs["a"], logs["b"]], [expected] * 2)


@each_way(EAGER, GRAPH, XLA, EAGERLY_CUT)
def test_accuracy_and_recall_of_a_perfect_model(line, ours, way):
    def build_model():
        return line.Sequential([line.Input([1]), line.layers.Dense(1)])

    with way.scope():
        metrics = ["accuracy", "AUC", ours.Recall(name="a"), line.metrics.Recall(name="b")]
    loss = line.losses.BinaryCrossentropy(from_logits=True)
    model = compiled(line, build_model, way, loss, metrics=metrics)
    model.layers[0].set_weights([f32([[1]]), f32([0])])
    logs, (kernel, _) = step(model, LOGITS, LABELS)
    close([value for name, value in logs.items() if name != "loss"], [1] * 4)
    close(kernel, [[1 - 0.1 * np.mean((expit(LOGITS) - LABELS) * LOGITS)]])


@each_way(EAGER, XLA)
def test_every_threshold_metric_follows_the_loss(line, ours, way):
    labels, logits = test_logits.LABELS[:, None], test_logits.LOGITS[:, None].copy()
    weights = f32(np.arange(60) % 4 != 0)
    predictions, logits[weights == 0] = test_logits.LOGITS > 0, NAN
    names = [name for name in test_logits.METRICS if name != "ConfusionMatrix"]
    metrics = [test_logits.build_metric(name, bindings=ours) for name in names]
    loss = losses.BinaryCrossentropy(from_logits=True)
    evaluate_scores(line, labels, logits, loss, metrics, weights, way=way)
    for name, metric in zip(names, metrics, strict=True):
        close(metric.result(), test_logits.compute_expected(name, predictions, weights))


@each_way(EAGER, GRAPH)
def test_built_in_keras_metrics_receive_probabilities(line, way):
    class Subclass(line.metrics.Recall):
        pass

    def build_metrics():
        names = ["BinaryAccuracy", "BinaryIoU", "Precision", "AUC", "TruePositives"]
        names += ["TrueNegatives", "FalsePositives", "FalseNegatives"]
        metrics = [getattr(line.metrics, name)() for name in names]
        names = ["PrecisionAtRecall", "RecallAtPrecision"]
        names += ["SensitivityAtSpecificity", "SpecificityAtSensitivity"]
        metrics += [getattr(line.metrics, name)(0.6) for name in names]
        metrics += [line.metrics.MeanMetricWrapper(line.metrics.binary_accuracy, name="wrapper")]
        return [*metrics, Subclass(0.5), line.metrics.F1Score("macro", 0.5)]

    metrics, loss = build_metrics(), losses.BinaryCrossentropy(from_logits=True)
    evaluate_scores(line, ONE_HOT, CLASS_LOGITS, loss, metrics, way=way)
    for actual, reference in zip(metrics, build_metrics(), strict=True):
        close(actual.result(), reference(tf.constant(ONE_HOT), tf.constant(SIGMOIDS)))


def test_explicit_options_take_precedence(line, ours):
    metrics = [
        ours.Recall(from_logits=False, name="raw"),
        ours.Recall(0.3, name="threshold"),
        ours.Recall(0.7, from_logits=True, name="logits"),
        line.metrics.BinaryAccuracy("keras_threshold", threshold=0.3),
        line.metrics.BinaryCrossentropy("crossentropy", from_logits=True),
    ]
    logs = evaluate_scores(line, LABELS, LOGITS, losses.BinaryCrossentropy(True), metrics)
    expected = {"raw": 1 / 3, "threshold": 2 / 3, "logits": 1 / 3, "keras_threshold": 0.75}
    close(logs, expected | {"crossentropy": sk.log_loss(LABELS, expit(LOGITS))})


def test_keras_auc_on_logits_is_not_converted_twice(line):
    metric, reference = (line.metrics.AUC(5, from_logits=True) for _ in range(2))
    evaluate_scores(line, ONE_HOT, CLASS_LOGITS, losses.BinaryCrossentropy(True), [metric])
    close(metric.result(), reference(ONE_HOT, CLASS_LOGITS))


@pytest.mark.parametrize(
    ("loss", "expected_scores"),
    [
        (losses.BinaryFocalCrossentropy(from_logits=True), SIGMOIDS),
        (losses.Dice(from_logits=True), SIGMOIDS),
        (losses.CategoricalCrossentropy(from_logits=True), SOFTMAXES),
        (losses.KLDivergence(from_logits=True), SOFTMAXES),
        (losses.MeanSquaredError() + losses.BinaryCrossentropy(True), SIGMOIDS),
        (losses.CategoricalCrossentropy(True) + losses.KLDivergence(from_logits=True), SOFTMAXES),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_activation_follows_the_loss(line, loss, expected_scores):
    assert_precision_uses(line, loss, expected_scores)


def test_loss_without_from_logits_compares_raw_scores(line, ours):
    metrics = ["accuracy", ours.F1Score("micro", name="f1")]
    logs = evaluate_scores(line, LABELS, LOGITS, losses.Hinge(), metrics)
    close(logs, {"accuracy": 0.5, "f1": 0.5})


@each_way(EAGER, GRAPH)
def test_softmax_over_an_inner_axis(line, ours, way):
    def move_classes(x):
        return x.reshape(10, 4, 3).transpose(0, 2, 1)

    metrics = [ours.Precision(name="a"), line.metrics.Precision(name="b"), ours.AUC(name="auc")]
    metrics.append(ours.Precision(from_logits=True, name="c"))
    loss = losses.CategoricalCrossentropy(True, axis=1)
    data = map(move_classes, (ONE_HOT, CLASS_LOGITS))
    logs = evaluate_scores(line, *data, loss, metrics, way=way)
    expected = dict.fromkeys("abc", sk.precision_score(ONE_HOT.ravel(), SOFTMAXES.ravel() > 0.5))
    close(logs, expected | {"auc": sk.roc_auc_score(ONE_HOT.ravel(), SOFTMAXES.ravel())}, 1e-3)


def test_class_ids_beside_softmax_logits(line, ours):
    metrics = [ours.Recall(0.5, name="recall"), ours.AUC(name="auc")]
    loss = losses.SparseCategoricalCrossentropy(True)
    expected = {
        "recall": np.mean(SOFTMAXES[ONE_HOT == 1] > 0.5),
        "auc": sk.roc_auc_score(ONE_HOT.ravel(), SOFTMAXES.ravel()),
    }
    close(evaluate_scores(line, CLASS_IDS, CLASS_LOGITS, loss, metrics), expected, 1e-3)


def test_auc_ranks_saturated_logits(line, ours):
    logits = f32([[30], [120], [25], [110]])
    logs = evaluate_scores(line, LABELS, logits, losses.BinaryCrossentropy(True), [ours.AUC()])
    close(list(logs.values()), [1])


@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
@pytest.mark.parametrize("definition", ["attribute", "subclass", "partial", "weighted_loss"])
def test_user_defined_loss_with_from_logits(line, activation, definition):
    is_sigmoid = activation == "sigmoid"
    function = getattr(line.losses, f"{'binary' if is_sigmoid else 'categorical'}_crossentropy")

    class UserLoss(losses.WeightedLoss if definition == "weighted_loss" else line.losses.Loss):
        from_logits = True

        def call(self, y_true, y_pred):
            return function(y_true, y_pred, from_logits=True)

    class Subclass(
        getattr(line.losses, f"{'Binary' if is_sigmoid else 'Categorical'}Crossentropy")
    ):
        pass

    loss = {
        "subclass": Subclass(from_logits=True),
        "partial": functools.partial(function, from_logits=True),
    }.get(definition, UserLoss())
    assert_precision_uses(line, loss, SIGMOIDS if is_sigmoid else SOFTMAXES)


@each_way(EAGER, XLA)
def test_user_defined_loss_is_probed_while_tracing(line, ours, way):
    class UserLoss(line.losses.Loss):
        from_logits = True

        def call(self, y_true, y_pred):
            return tf.nn.softmax_cross_entropy_with_logits(y_true, y_pred)

    metrics = [ours.Recall(name="recall")]
    logs = evaluate_scores(line, ONE_HOT, CLASS_LOGITS, UserLoss(), metrics, way=way)
    close(logs["recall"], np.mean(SOFTMAXES[ONE_HOT == 1] > 0.5))


@each_way(EAGER, GRAPH)
def test_activated_output_is_not_converted(line, ours, way):
    metrics = ["accuracy", line.metrics.Precision(name="precision")]
    loss = losses.BinaryCrossentropy(True)
    logs = evaluate_scores(line, LABELS, LOGITS, loss, metrics, way=way, activation="sigmoid")
    close(logs, {"accuracy": 1, "precision": 1})


def test_terms_that_disagree_raise_only_for_a_dependent_metric(line, ours):
    loss = losses.BinaryCrossentropy(True) + losses.CategoricalCrossentropy(True)
    evaluate = functools.partial(evaluate_scores, line, ONE_HOT, CLASS_LOGITS, loss)
    for metric in ours.Precision(), line.metrics.Precision():
        with pytest.raises(ValueError, match=r"`from_logits` must be True or False.*disagree"):
            evaluate([metric])
    logs = evaluate(["accuracy", ours.F1Score("micro"), ours.Recall(from_logits=True, name="r")])
    close(logs["r"], np.mean(SIGMOIDS[ONE_HOT == 1] > 0.5))


def test_overridden_update_state_is_not_converted_twice(line, ours):
    def build_metric(base, name, activation):
        class Subclass(base):
            def update_state(self, y_true, y_pred, sample_weight=None):
                return super().update_state(y_true, activation(y_pred), sample_weight)

        return Subclass(name=name)

    metrics = [
        build_metric(ours.BinaryAccuracy, "a", tf.sigmoid),
        build_metric(ours.BinaryAccuracy, "b", lambda x: x),
        build_metric(line.metrics.BinaryAccuracy, "c", tf.sigmoid),
    ]
    logs = evaluate_scores(line, LABELS, LOGITS, losses.BinaryCrossentropy(True), metrics)
    close(logs, dict.fromkeys("abc", 1))


@each_way(EAGER, GRAPH)
def test_shared_metric_follows_each_output_and_stays_unchanged(line, ours, way):
    def build_model():
        x = line.Input([1])
        return line.Model(x, [line.layers.Activation(f)(x) for f in ("linear", tf.sigmoid)])

    metric, loss = ours.BinaryAccuracy(), [losses.BinaryCrossentropy(x) for x in (True, False)]
    # tf-keras rejects a repeated object, and copies a flat list for each output.
    metrics = [metric] if line.__name__ == "tf_keras" else [[metric], [metric]]
    model = compiled(line, build_model, way, loss, metrics=metrics)
    logs = model.test_on_batch(LOGITS, [LABELS, LABELS], return_dict=True)
    assert {float(value) for name, value in logs.items() if "accuracy" in name} == {1}
    assert metric.get_config()["from_logits"] is None
    with pytest.raises(tf.errors.InvalidArgumentError, match="from_logits"):
        metric(LABELS, LOGITS)


def test_ragged_logits(line, ours):
    class Model(ours.Model):
        def call(self, x):
            return x

    model = Model()
    metrics = [ours.BinaryAccuracy("a"), line.metrics.BinaryAccuracy("b")]
    model.compile("sgd", losses.BinaryCrossentropy(True, ignore_class=-1), metrics=metrics)
    labels = tf.ragged.constant([[1.0, -1.0, 0.0], [1.0]])
    logs = model.test_step((tf.ragged.constant([[0.2, NAN, -1.0], [0.4]]), labels))
    close([logs["a"], logs["b"]], [1, 1])
