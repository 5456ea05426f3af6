"""Nested loss structures in an exact model give the results of built-in Keras 3."""

from typing import NamedTuple

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tfweighted as tfw
from tests.helpers import NAN, close, f32, newest_keras
from tests.training.stepping import EAGER, GRAPH, Way, compiled, each_way, weights_of
from tfweighted import losses

rng = np.random.default_rng(0)
X, LABELS = f32(rng.normal(size=(6, 2))), f32(rng.normal(size=(3, 6, 1)))
WEIGHTS = f32([1, 0, 2, 3, 0, 1])
VALID = WEIGHTS != 0


def product_error(y_true, y_pred):
    labels, predictions = tf.nest.flatten(y_true), tf.nest.flatten(y_pred)
    return tf.square(labels[0] - predictions[0] * predictions[1] + 2 * labels[1])[..., 0]


class GaussianError(keras.losses.Loss):
    def call(self, y_true, y_pred):
        mean, log_variance = y_pred
        return (tf.square(y_true - mean) * tf.exp(-log_variance) + log_variance)[..., 0]


def flat_dict(p, q, r):
    return {"score": p, "other": q}


def list_in_dict(p, q, r):
    return {"score": r, "pair": [p, q]}


def dict_in_dict(p, q, r):
    return {"score": r, "pair": {"z": p, "a": q}}


def list_in_list(p, q, r):
    return [[p, q], r]


def flat_list(p, q, r):
    return [p, q]


class Case(NamedTuple):
    structure: object
    loss: object
    loss_weights: object = None
    metrics: object = None
    label_structure: object = None


CASES = {
    "list of one": Case(flat_dict, {"score": ["mae"]}),
    "list of one, weighted": Case(
        flat_dict, {"score": ["mae"], "other": "mse"}, {"score": 2.0, "other": 3.0}
    ),
    "two losses on an output": Case(
        flat_dict,
        {"score": ["mae", "huber"], "other": "mse"},
        {"score": [2.0, 0.5], "other": 3.0},
        {"score": ["mae"], "other": ["mse"]},
    ),
    "two losses, flat weights": Case(flat_list, [["mae", "huber"], "mse"], [2.0, 0.5, 3.0]),
    "function of a list": Case(list_in_dict, {"pair": product_error}),
    "function beside a loss": Case(
        list_in_dict,
        {"score": "mae", "pair": product_error},
        {"score": 0.5, "pair": 2.0},
        list_in_dict(["mae"], ["mse"], ["mae"]),
    ),
    "function of a dict": Case(dict_in_dict, {"pair": product_error, "score": "mae"}, [2.0, 3.0]),
    "function in a list": Case(list_in_list, [product_error, "mae"], [2.0, 3.0]),
    "list for a dict": Case(dict_in_dict, {"pair": ["mae", "mse"], "score": "huber"}),
    "list of one for a dict": Case(dict_in_dict, {"pair": [product_error], "score": "huber"}),
    "function of all outputs": Case(flat_dict, [product_error], [2.0]),
    "built-in loss of a list": Case(list_in_dict, {"pair": "mse", "score": "mae"}),
    "one label for a list": Case(
        list_in_dict,
        {"pair": GaussianError(), "score": "mae"},
        label_structure=lambda p, q, r: {"pair": p, "score": r},
    ),
}


def create_model(keras_module, case, way, shape=(2,), **options):
    def build():
        x = keras_module.Input(shape)
        heads = [keras_module.layers.Dense(1, name=name)(x) for name in ("p", "q", "r")]
        return keras_module.Model(x, case.structure(*heads))

    options = {"loss_weights": case.loss_weights, "metrics": case.metrics} | options
    return compiled(keras_module, build, way, case.loss, **options)


def run_step(model, case, x=X, labels=LABELS, weights=None):
    y = (case.label_structure or case.structure)(*labels)
    data = tf.nest.map_structure(lambda a: a if a is None else tf.constant(a), (x, y, weights))
    logs = model.train_on_batch(*data, return_dict=True)
    return logs, get_weights_by_layer(model)


def get_weights_by_layer(model):
    return {x.name: tuple(map(np.array, x.weights)) for x in model.layers if x.weights}


def mask_examples(array):
    return np.where(VALID[:, None], array, f32(NAN))


pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")


@newest_keras
@pytest.mark.parametrize("name", CASES)
def test_logs_and_update_match_keras(name):
    case = CASES[name]
    model, reference = (create_model(keras, case, way) for way in (EAGER, None))
    (logs, weights), (expected_logs, expected_weights) = (
        run_step(x, case) for x in (model, reference)
    )
    close(weights, expected_weights)
    if name.startswith("two losses"):
        # Keras gives both losses one name, and logs only one of them.
        assert len(logs) == len(expected_logs) + 1
        close(logs["loss"], expected_logs["loss"])
        return
    close(logs, expected_logs)
    assert list(logs) == list(expected_logs)
    y = (case.label_structure or case.structure)(*LABELS)
    reference.reset_metrics()
    close(model.test_on_batch(X, y), reference.test_on_batch(X, y))


@newest_keras
@pytest.mark.parametrize("name", CASES)
def test_masked_examples_and_micro_batches_match_keras_on_valid_examples(line, name):
    case = CASES[name]._replace(metrics=None)
    model = create_model(line, case, Way(1, 2, "eager"))
    weights = (case.label_structure or case.structure)(*[f32(VALID)] * 3)
    logs, updated = run_step(model, case, mask_examples(X), mask_examples(LABELS), weights)
    reference = create_model(keras, case, None)
    expected_logs, expected = run_step(reference, case, X[VALID], LABELS[:, VALID])
    close((logs["loss"], updated), (expected_logs["loss"], expected))


def test_list_of_one_loss_matches_tf_keras():
    case = Case(flat_dict, {"score": ["mae"], "other": ["mse"]}, {"score": 2.0, "other": 3.0})
    results = [
        run_step(create_model(tf_keras, case, way), case, weights=WEIGHTS + 1)
        for way in (EAGER, None)
    ]
    close(*results)
    assert list(results[0][0]) == list(results[1][0])


@newest_keras
@each_way(GRAPH, Way(1, 2, "xla"), Way(2, 2, "eager"))
def test_weighted_function_matches_keras(way):
    case = CASES["function beside a loss"]._replace(metrics=None)
    model = create_model(keras, case, way)
    actual = run_step(model, case, mask_examples(X), mask_examples(LABELS), WEIGHTS)
    reference = create_model(keras, case, None)
    close(actual, run_step(reference, case, X[VALID], LABELS[:, VALID], WEIGHTS[VALID]))


@newest_keras
@pytest.mark.parametrize("loss", [product_error, "mse"], ids=["function", "built-in"])
def test_fit_with_one_array_of_weights_counts_dropped_examples(loss):
    converted = losses.get(loss)
    converted.reduction = "sum_over_batch_size"
    case = Case(list_in_dict, {"pair": converted})
    model = create_model(keras, case, EAGER)
    y = list_in_dict(*mask_examples(LABELS))
    history = model.fit(mask_examples(X), y, sample_weight=f32(VALID), verbose=0).history
    case = Case(list_in_dict, {"pair": loss}, {"pair": 4 / 6})
    logs, expected = run_step(create_model(keras, case, None), case, X[VALID], LABELS[:, VALID])
    close((history["loss"][0], get_weights_by_layer(model)), (logs["loss"], expected))


@newest_keras
@pytest.mark.parametrize("loss", [product_error, "mse"], ids=["function", "built-in"])
@pytest.mark.parametrize("truncates", [False, True])
def test_weights_per_position_match_keras_on_valid_positions(line, loss, truncates):
    data = np.random.default_rng(1)
    valid_mask = np.arange(4) < np.array([[3], [1], [2]])
    x = f32(data.uniform(1, 2, (3, 4, 2)) * valid_mask[..., None])
    labels = np.where(valid_mask[..., None], f32(data.normal(size=(3, 3, 4))[..., None]), f32(NAN))
    case = Case(list_in_dict, {"pair": loss, "score": "mae"})
    options = {"padding_mask": lambda x: x[..., 0] != 0} if truncates else {}
    model = create_model(line, case, Way(1, 2, "eager"), (None, 2), **options)
    logs, updated = run_step(model, case, x, labels, f32(valid_mask))
    reference = create_model(keras, case, None)
    expected_logs, expected = run_step(reference, case, x[valid_mask], labels[:, valid_mask])
    close((logs["loss"], updated), (expected_logs["loss"], expected))


@newest_keras
def test_function_gets_labels_with_dtype_and_rank_of_keras():
    case = Case(list_in_dict, {"pair": product_error})
    labels = np.arange(18).reshape(3, 6) % 4
    close(*(run_step(create_model(keras, case, way), case, X, labels) for way in (EAGER, None)))


@each_way(EAGER, GRAPH)
def test_function_keeps_mask_and_logits_of_outputs(line, way):
    def crossentropies(y_true, y_pred):
        per_example, per_token = map(line.losses.binary_crossentropy, y_true, y_pred)
        return per_example[:, None] + per_token

    def build():
        layers, inputs = line.layers, line.Input([3], dtype="int32")
        features = layers.Embedding(4, 2, mask_zero=True)(inputs)
        pooled = layers.Dense(1, "sigmoid", name="p")(layers.GlobalAveragePooling1D()(features))
        return line.Model(inputs, {"pair": [pooled, layers.Dense(1, "sigmoid")(features)]})

    ids = np.array([[1, 2, 3], [2, 0, 0], [3, 1, 0]], np.int32)
    labels = [f32([[1], [0], [1]]), f32(ids[..., None] % 2)]
    model = compiled(line, build, way, {"pair": crossentropies})
    # The sigmoid saturates, so only its logits give a gradient.
    model.get_layer("p").bias.assign([50.0])
    with tf.GradientTape() as tape:
        per_token = crossentropies(labels, model(ids)["pair"])
        expected = tf.reduce_mean(per_token[ids != 0])
    gradients = map(tf.convert_to_tensor, tape.gradient(expected, model.trainable_weights))
    updated = tuple(x - 0.1 * g for x, g in zip(model.trainable_weights, gradients, strict=True))
    close(model.train_on_batch(ids, {"pair": labels}, return_dict=True)["loss"], expected)
    close(tuple(map(np.array, model.trainable_weights)), updated)


@each_way(EAGER, GRAPH)
@pytest.mark.parametrize("takes_mask", [False, True])
def test_function_with_mask_or_scalar_result_skips_masked_examples(line, way, takes_mask):
    def masked_error(y_true, y_pred, mask):
        return tf.where(mask[..., 0], product_error(y_true, y_pred), NAN)

    def mean_error(y_true, y_pred):
        return tf.reduce_mean(product_error(y_true, y_pred))

    function = masked_error if takes_mask else mean_error
    case = Case(
        list_in_dict, {"pair": losses.from_function(function, mean_over_rows=not takes_mask)}
    )
    actual = run_step(create_model(line, case, way), case, X, mask_examples(LABELS), WEIGHTS)
    case = CASES["function of a list"]
    reference = create_model(line, case, EAGER)
    close(actual, run_step(reference, case, X[VALID], LABELS[:, VALID], WEIGHTS[VALID]))


@newest_keras
def test_second_loss_on_fusible_head_matches_keras():
    def build():
        x = keras.Input([2])
        heads = {
            "ids": keras.layers.Dense(8192, name="p"),
            "other": keras.layers.Dense(1, name="q"),
        }
        return keras.Model(x, {key: head(x) for key, head in heads.items()})

    def penalty(y_true, y_pred):
        return tf.reduce_mean(tf.square(y_pred), -1)

    loss = {"ids": [keras.losses.SparseCategoricalCrossentropy(from_logits=True), penalty]}
    results = []
    for way in GRAPH, None:
        model = compiled(keras, build, way, loss)
        logs = model.train_on_batch(X, {"ids": np.arange(6), "other": LABELS[0]}, return_dict=True)
        results.append((logs["loss"], get_weights_by_layer(model)))
    close(*results)


def test_sum_with_ignored_label_never_ignores_a_prediction(line):
    term = losses.from_function(product_error, ignore_class=0)
    case = Case(list_in_dict, {"pair": term + 2 * term})
    model = create_model(line, case, EAGER)
    for weight in model.get_layer("q").weights:
        weight.assign(0 * weight)
    labels = LABELS * VALID[:, None]
    expected = 3 * np.mean(np.square(labels[0] + 2 * labels[1])[VALID])
    close(run_step(model, case, X, labels)[0]["loss"], expected)


@pytest.mark.parametrize("name", ["two losses on an output", "function beside a loss"])
def test_loaded_model_takes_same_step(line, name, tmp_path):
    case = CASES[name]._replace(metrics=None)
    model = create_model(line, case, Way(1, 2, "eager"))
    model.save(tmp_path / "model.keras")
    loaded = line.models.load_model(tmp_path / "model.keras", {"product_error": product_error})
    close(*(run_step(x, case, weights=WEIGHTS) for x in (loaded, model)))
    assert tfw.unwrap_model(loaded).loss == case.loss


@pytest.mark.parametrize(
    ("case", "match"),
    [
        (Case(dict_in_dict, {"pair": "mse"}), "takes one tensor"),
        (Case(list_in_dict, {"pair": ["mse"] * 3}), "one entry for each"),
        (Case(dict_in_dict, {"pair": {"unknown": "mse"}}), "keyed by the outputs"),
        (Case(list_in_dict, {"pair": product_error}, {"pair": [1, 2]}), "one number for each loss"),
    ],
)
def test_mismatched_structure_raises(line, case, match):
    model = create_model(line, case, EAGER)
    with pytest.raises(ValueError, match=match):
        run_step(model, case)


def test_unequal_weights_for_one_loss_raise(line):
    case = CASES["function of a list"]
    model = create_model(line, case, EAGER)
    before = weights_of(model)
    with pytest.raises(tf.errors.InvalidArgumentError, match="must be equal for the outputs"):
        run_step(model, case, weights=list_in_dict(WEIGHTS, WEIGHTS + 1, WEIGHTS))
    close(weights_of(model), before)
