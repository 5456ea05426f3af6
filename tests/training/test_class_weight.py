"""`fit(class_weight=)` and a loss's own `class_weight` take, and validate, the same keys."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import softmax

from tests import modes
from tests.helpers import close, f32, with_gradient
from tests.training.stepping import EAGER, GRAPH, XLA, compiled, each_way, step, weights_of
from tfweighted import losses

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

rng = np.random.default_rng(0)
X = f32(rng.normal(size=(4, 2)))
CLASS_IDS, BITS = np.array([0, 1, 2, 1]), f32([[0], [1], [1], [0]])
ONE_HOT, MULTI_HOT = f32(np.eye(3)[CLASS_IDS]), f32([[1, 0, 0], [1, 0, 1], [0, 1, 0], [0, 0, 0]])
SPARSE_LOSS = losses.SparseCategoricalCrossentropy(True)


def compile_dense(line, units, loss, way=EAGER):
    return compiled(
        line, lambda: line.Sequential([line.Input([2]), line.layers.Dense(units)]), way, loss
    )


def assert_matches_keras(line, units, loss, y_true, class_weight, sample_weight, way=EAGER):
    actual = step(compile_dense(line, units, loss, way), X, y_true, class_weight=class_weight)
    close(actual, step(compile_dense(line, units, loss, None), X, y_true, f32(sample_weight)))


@pytest.mark.parametrize(
    "keys",
    [(False, True), np.arange(2), np.array([False, True]), ("0", "1"), (0.0, "1.0")],
    ids=repr,
)
def test_key_types(line, keys):
    class_weight = dict(zip(keys, (3, 1), strict=True))
    loss = line.losses.BinaryCrossentropy(from_logits=True)
    assert_matches_keras(line, 1, loss, BITS, class_weight, [3, 1, 1, 3])
    assert losses.LogLoss(class_weight=class_weight).get_config()["class_weight"] == {
        "0": 3,
        "1": 1,
    }


@pytest.mark.parametrize("keys", [["cat"], [1.5], [None], [np.nan], [2**40], [1, "1"]], ids=repr)
def test_invalid_key_types_raise(line, keys):
    model = compile_dense(line, 3, SPARSE_LOSS)
    with pytest.raises(ValueError, match="`class_weight` must be keyed by distinct labels"):
        model.train_on_batch(X, CLASS_IDS, class_weight=dict.fromkeys(keys, 2))


@each_way(EAGER, XLA)
@pytest.mark.parametrize(("key", "label"), [(-1, -1), ("-1", 0), (0, -1)])
def test_hinge_negative_class_in_fit(line, way, key, label):
    y_true = f32(np.where(BITS, 1, label))
    assert_matches_keras(line, 1, "hinge", y_true, {key: 3, 1: 0.5}, [3, 0.5, 0.5, 3], way)


def test_hinge_negative_class_in_loss(mode):
    loss = losses.Hinge.from_config(losses.Hinge(class_weight={-1: 3, 1: 0.5}).get_config())
    actual = mode(with_gradient(loss))(f32([-1, 0, 1]), f32([0, 0, 0]))
    close(actual, (6.5 / 3, f32([3, 3, -0.5]) / 3))
    with pytest.raises(ValueError, match="equal for the keys -1 and 0"):
        losses.Hinge(class_weight={-1: 3, 0: 2})([1], [0.0])


def test_regression_loss_takes_any_integer_key(line):
    assert_matches_keras(line, 1, "mse", 9 * BITS - 2, {-2: 3, 7: 2, 8: 5}, [3, 2, 2, 3])


@each_way(EAGER, GRAPH, XLA)
@pytest.mark.parametrize(
    ("loss", "y_true", "class_weight", "match"),
    [
        (SPARSE_LOSS, CLASS_IDS, {1: 1, 2: 2, 3: 5}, "class 3, which does not exist"),
        (SPARSE_LOSS, CLASS_IDS, {-1: 2}, "class -1, which does not exist"),
        (SPARSE_LOSS + SPARSE_LOSS, CLASS_IDS, [1, 2], "one entry per class"),
        (losses.CategoricalCrossentropy(True), ONE_HOT, {3: 5}, "class 3, which does not exist"),
        ("mse", ONE_HOT, {3: 5}, "class 3, which does not exist"),
        (losses.BinaryCrossentropy(True), MULTI_HOT, {0: 2, 1: 8, 2: 4}, r"keys \[2\].*pos_weight"),
        (losses.BinaryCrossentropy(True), MULTI_HOT, [2, 8, 4], "3 entries.*pos_weight"),
        (losses.BinaryCrossentropy(True), MULTI_HOT, {-1: 2}, r"keys \[-1\]"),
    ],
    ids=["ids", "negative", "list", "one_hot", "mse", "binary", "binary_list", "binary_negative"],
)
def test_unknown_class_raises_and_changes_no_state(line, way, loss, y_true, class_weight, match):
    model = compile_dense(line, 3, loss, way)
    initial_weights = weights_of(model)
    with pytest.raises(ValueError, match=match):
        step(model, X, y_true, class_weight=class_weight)
    with pytest.raises(ValueError, match=match):
        model.train_on_batch(X, y_true, class_weight=class_weight)
    close(weights_of(model), initial_weights)
    assert int(model.optimizer.iterations.numpy()) == 0
    if way == EAGER:
        close(step(model, X, y_true), step(compile_dense(line, 3, loss), X, y_true))


@each_way(GRAPH, XLA)
def test_class_count_known_only_at_run_time(line, ours, way):
    class Model(ours.Model):
        def __init__(self):
            super().__init__()
            self.scale = self.add_weight(name="scale", shape=(), initializer="ones")

        def call(self, x):
            return self.scale * x

    def make_dataset():
        specs = tf.TensorSpec([None, None]), tf.TensorSpec([None], tf.int64)
        return tf.data.Dataset.from_generator(
            lambda: [(ONE_HOT, CLASS_IDS)], output_signature=specs
        )

    model = Model()
    model(ONE_HOT)
    model.compile("sgd", SPARSE_LOSS, **way.options)
    # Keras 3 traces the step with the static shapes of the first batch.
    with pytest.raises(
        (ValueError, tf.errors.InvalidArgumentError), match="class 3, which does not exist"
    ):
        model.fit(make_dataset(), class_weight={3: 5}, verbose=0)
    assert model.scale.numpy() == 1
    history = model.fit(make_dataset(), class_weight={2: 5}, verbose=0).history
    close(history["loss"], [-2 * np.log(softmax([1, 0, 0])[0])])


@modes.each(*modes.USER_MODES, modes.dynamic)
@pytest.mark.parametrize("ignored_label", [-1, 255])
def test_ignored_label_may_be_a_key_of_the_loss(mode, ignored_label):
    options = {"ignore_class": ignored_label, "class_weight": {ignored_label: 0, 2: 4}}
    loss = losses.SparseCategoricalCrossentropy(True, **options)
    actual = mode(with_gradient(loss))(np.array([0, ignored_label, 2]), f32(np.zeros((3, 3))))
    close(actual, (2.5 * np.log(3), f32([[1], [0], [4]]) * (1 / 3 - np.eye(3)) / 2))


def test_ignored_label_may_be_a_key_in_fit(line):
    loss, y_true = losses.SparseCategoricalCrossentropy(True, 255), np.array([0, 255, 2, 1])
    actual = step(compile_dense(line, 3, loss), X, y_true, class_weight={255: 0, 2: 4})
    close(actual, step(compile_dense(line, 3, loss), X, y_true, f32([1, 0, 4, 1])))


def test_negative_key_of_an_unsigned_loss_raises():
    with pytest.raises(ValueError, match="class -1, which does not exist"):
        losses.SparseCategoricalCrossentropy(True, class_weight={-1: 2})(CLASS_IDS, ONE_HOT)


def test_pos_weight_replaces_class_weight_per_label():
    logits = np.zeros_like(MULTI_HOT)
    with pytest.raises(ValueError, match=r"keys \[2\].*pos_weight"):
        losses.BinaryCrossentropy(True, class_weight={0: 2, 1: 8, 2: 4})(MULTI_HOT, logits)
    close(losses.BinaryCrossentropy(True, pos_weight=[2, 8, 4])(MULTI_HOT, logits), np.log(4))


@pytest.mark.parametrize("is_sparse", [False, True])
def test_inner_class_axis(line, is_sparse):
    ids = rng.integers(3, size=(4, 2))
    y_true = ids if is_sparse else f32(np.eye(3)[ids]).transpose(0, 2, 1)
    cls = losses.SparseCategoricalCrossentropy if is_sparse else losses.CategoricalCrossentropy

    def build_model():
        return line.Sequential([line.Input([2]), line.layers.Dense(6), line.layers.Reshape([3, 2])])

    def run_step(**options):
        return step(compiled(line, build_model, loss=cls(True, axis=1)), X, y_true, **options)

    close(run_step(class_weight={2: 4}), run_step(w=f32(np.where(ids == 2, 4, 1))))


def test_ignored_label_may_be_a_key_of_a_segmentation_loss():
    labels, probabilities = [[0, 255, 1]], f32([[[0.8, 0.2], [0.5, 0.5], [0.6, 0.4]]])
    actual, expected = (
        losses.SparseDice(ignore_class=255, class_weight=class_weight)(labels, probabilities)
        for class_weight in ({255: 0, 1: 4}, [1, 4])
    )
    close(actual, expected)


def test_ragged_class_ids(line, ours):
    class Model(ours.Model):
        def __init__(self):
            super().__init__()
            self.bias = self.add_weight(name="bias", shape=(3,), initializer="zeros")

        def call(self, x):
            return x.with_flat_values(x.flat_values + self.bias)

    logits, labels = (tf.RaggedTensor.from_row_lengths(x, [3, 1]) for x in (0 * ONE_HOT, CLASS_IDS))
    model, dataset = Model(), tf.data.Dataset.from_tensors((logits, labels))
    model.compile("sgd", SPARSE_LOSS, run_eagerly=True)
    history = model.fit(dataset, class_weight={2: 5}, verbose=0).history
    close(history["loss"], [2 * np.log(3)])
    with pytest.raises(ValueError, match="class 3, which does not exist"):
        model.fit(dataset, class_weight={3: 5}, verbose=0)
