"""User-defined Keras losses and functions: Keras's values, and independence of masked positions."""

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import strategies

import tfweighted as tfw
from tests import modes
from tests.helpers import NAN, close, f32, refused, with_gradient
from tests.training import stepping
from tfweighted import losses

DEPENDS_ON_MASKED = "depends on masked positions.*`mask`"
REDUCTIONS = {
    keras: ["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none"],
    tf_keras: ["sum_over_batch_size", "auto", "sum", "none"],
}


def make_keras_loss(keras_module, loss_fn, **options):
    class UserLoss(keras_module.losses.Loss):
        def call(self, y_true, y_pred):
            return loss_fn(y_true, y_pred)

    return UserLoss(**options)


def compute_squared_error(y_true, y_pred):
    return tf.square(y_pred - y_true)


def compute_listnet(y_true, y_pred):
    return -y_true * tf.nn.log_softmax(y_pred)


def make_pairwise_loss(is_valid, list_reduction=None):
    """Returns a logistic ranking loss that recognizes padding by its labels."""

    def compute_pairwise_loss(y_true, y_pred):
        is_ordered = y_true[..., None] > y_true[..., None, :]
        is_counted = is_ordered & is_valid(y_true)[..., None] & is_valid(y_true)[..., None, :]
        pair_losses = tf.nn.softplus(y_pred[..., None, :] - y_pred[..., None])
        item_losses = tf.reduce_sum(tf.where(is_counted, pair_losses, 0), -1)
        return item_losses if list_reduction is None else list_reduction(item_losses, -1)

    return compute_pairwise_loss


PAIRWISE = {label: make_pairwise_loss(lambda y, label=label: y != label) for label in (-1, -999)}
LOSS_FUNCTIONS = {
    "elementwise": compute_squared_error,
    "last_axis_mean": lambda y, p: tf.reduce_mean(tf.square(p - y), -1),
    "keepdims": lambda y, p: tf.reduce_sum(tf.abs(p - y), -1, keepdims=True),
    "per_example": lambda y, p: tf.reduce_sum(tf.square(p - y), list(range(1, p.shape.rank))),
    "listnet": compute_listnet,
    "pairs": lambda y, p: tf.square(p[..., None] - y[..., None, :]),
    "two_columns": lambda y, p: tf.stack([tf.square(p - y), tf.abs(p)], -1),
    "flat": lambda y, p: tf.reshape(tf.square(p - y), [-1]),
}


@pytest.mark.parametrize("name", LOSS_FUNCTIONS)
@hypothesis.given(strategies.data())
def test_value_and_gradient_equal_keras_without_masked_positions(line, name, data):
    shape = data.draw(strategies.lists(strategies.integers(1, 4), min_size=1, max_size=4))
    reduction = data.draw(strategies.sampled_from(REDUCTIONS[line]))
    rng, loss_fn = np.random.default_rng(shape), LOSS_FUNCTIONS[name]
    y_true, y_pred = (tf.constant(f32(rng.normal(size=shape))) for _ in range(2))
    result_shape = list(loss_fn(y_true, y_pred).shape)
    # These results lose the batch axis, for which weights are an error.
    is_per_example = name != "flat" and (
        len(shape) > 1 or name not in ("last_axis_mean", "keepdims")
    )
    hypothesis.assume(is_per_example or name == "flat")
    weights = keras_weights = None
    if is_per_example and data.draw(strategies.booleans()):
        max_rank = min(len(shape) - (name == "keepdims"), len(result_shape))
        weights = f32(rng.uniform(0.5, 2, shape[: data.draw(strategies.integers(0, max_rank))]))
        keras_weights = weights.reshape(weights.shape + (1,) * (len(result_shape) - weights.ndim))

    keras_loss = make_keras_loss(line, loss_fn, reduction=reduction)
    expected = with_gradient(keras_loss)(y_true, y_pred, keras_weights)
    for loss in losses.get(keras_loss), losses.from_function(loss_fn, reduction=reduction):
        close(modes.eager(with_gradient(loss))(y_true, y_pred, weights), expected)


@modes.each(*modes.USER_MODES, modes.dynamic, modes.eager_compiled)
@pytest.mark.parametrize("name", ["elementwise", "keepdims", "pairs"])
def test_sum_reduction_equals_keras_in_every_mode(line, mode, name):
    y_true, y_pred = f32(np.random.default_rng(0).normal(size=(2, 3, 4)))
    weights = f32([1, 2, 3])
    keras_loss = make_keras_loss(line, LOSS_FUNCTIONS[name], reduction="sum")
    keras_weights = weights.reshape([3, 1, 1] if name == "pairs" else [3, 1])
    expected = modes.eager(with_gradient(keras_loss))(y_true, y_pred, keras_weights)
    close(mode(with_gradient(losses.get(keras_loss)))(y_true, y_pred, weights), expected)


def evaluate_identity(keras_module, loss, y_true, y_pred, is_exact=True, **options):
    model = keras_module.Sequential([keras_module.layers.Activation("linear")])
    model = tfw.exact(model) if is_exact else model
    model.compile(loss=loss)
    return model.evaluate(y_pred, y_true, verbose=0, **options)


def test_sum_reduction_keeps_last_axis_in_exact_model(line):
    loss = make_keras_loss(line, compute_squared_error, reduction="sum")
    assert evaluate_identity(line, loss, np.zeros((1, 4)), np.ones((1, 4))) == 4


@pytest.mark.parametrize("is_class", [False, True])
def test_labels_have_dtype_and_rank_of_keras(line, is_class):
    def compute_error(y_true, y_pred):
        if line is keras:
            return tf.square(y_pred[:, 0] - y_true) + y_pred[:, 1]
        return tf.square(y_pred - tf.cast(y_true, tf.float32))

    loss = make_keras_loss(line, compute_error) if is_class else compute_error
    data = np.array([0, 2, 1]), f32([[1, 2], [3, 5], [0, 1]])
    close(evaluate_identity(line, loss, *data), evaluate_identity(line, loss, *data, False))


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda y, p: tf.square(p[:, 0] - y),
        lambda y, p: tf.reduce_mean(tf.square(p - y[:, None]), -1),
        lambda y, p: tf.reduce_mean(tf.square(p - y), -1),
    ],
    ids=["squeezes", "expands", "would_broadcast"],
)
def test_label_vector_never_broadcasts_against_prediction_column(line, mode, loss_fn):
    loss = with_gradient(losses.get(make_keras_loss(line, loss_fn)))
    close(mode(loss)(f32([0, 1, 5]), f32([[1], [3], [5]])), (5 / 3, [[2 / 3], [4 / 3], [0]]))


def test_mask_on_result_is_applied(line, mode):
    def compute_crossentropy(y_true, y_pred):
        return line.losses.sparse_categorical_crossentropy(y_true, y_pred, True, ignore_class=-1)

    loss = losses.get(make_keras_loss(line, compute_crossentropy))
    close(mode(loss)(np.int32([[0, -1, -1]]), np.zeros((1, 3, 4), np.float32)), np.log(4))


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_mean_over_rows_accepts_keras_activation(line, mode, activation):
    def compute_mean(y_true, y_pred):
        return tf.reduce_mean(line.losses.binary_crossentropy(y_true, y_pred))

    loss = losses.from_function(compute_mean, mean_over_rows=True)
    run = mode(lambda y, x, w: loss(y, line.activations.get(activation)(x), w))
    close(run(f32([[1, 0], [NAN, 0]]), f32([[0, 0], [NAN, 1]]), f32([2, 0])), 2 * np.log(2))


@pytest.mark.slow
@pytest.mark.parametrize("padding_label", PAIRWISE)
@pytest.mark.parametrize("list_reduction", [None, tf.reduce_sum])
@modes.each(*modes.USER_MODES, modes.dynamic, modes.eager_compiled)
def test_loss_with_padding_label_equals_unpadded(line, mode, padding_label, list_reduction):
    loss_fn = make_pairwise_loss(lambda y: y != padding_label, list_reduction)
    run = mode(with_gradient(losses.get(make_keras_loss(line, loss_fn, reduction="sum"))))
    for count in 0, 3:
        y_true = f32([[2, 0] + [padding_label] * count, [NAN] * (2 + count)])
        y_pred, weights = f32([[1, 2] + [NAN] * count] * 2), f32(y_true >= 0)
        gradient = [[-0.731059, 0.731059] + [0] * count, [0] * (2 + count)]
        close(run(y_true, y_pred, weights), (1.313262, gradient))


def test_ranking_loss_needs_no_label_at_masked_positions(mode):
    run = mode(losses.from_function(PAIRWISE[-1], reduction="sum"))
    close(run(f32([[2, 0, 7, NAN]]), f32([[1, 2, 3, 4]]), f32([[1, 1, 0, 0]])), 1.313262)


def test_ranking_loss_accepts_ragged_lists():
    y_true, y_pred = tf.ragged.constant([[2.0, 0], [1]]), tf.ragged.constant([[1.0, 2], [5]])
    close(losses.from_function(PAIRWISE[-1], reduction="sum")(y_true, y_pred), 1.313262)


MIXING_FUNCTIONS = {
    "mixes_predictions": compute_listnet,
    "mixes_labels": lambda y, p: tf.square(p - y) / tf.reduce_max(y, -1, keepdims=True),
    "no_padding_label": lambda y, p: make_pairwise_loss(tf.math.is_finite)(-y, p),
    "mean_over_padding": lambda y, p: tf.reduce_mean(tf.where(y == 3, 0.0, tf.square(p - y)), -1),
    "ignores_mask": lambda y, p, mask: compute_listnet(y, p),
    "fixed_length": lambda y, p: tf.square(tf.matmul(p - y, tf.ones([3, 3]))),
    "random": lambda y, p: compute_listnet(y, p + 0.01 * tf.random.normal(tf.shape(p))),
    "pairs": LOSS_FUNCTIONS["pairs"],
}


@pytest.mark.parametrize("name", MIXING_FUNCTIONS)
def test_dependence_on_masked_positions_raises(mode, name):
    loss = losses.from_function(MIXING_FUNCTIONS[name])
    y_true, y_pred = f32([[2, 1, 3], [1, 2, 0]]), f32([[1, 2, 3], [0, 1, 2]])
    run = mode(loss)
    assert np.isfinite(run(y_true, y_pred, f32([[1, 1, 1], [0, 0, 0]])))
    refused(mode, loss, y_true, y_pred, f32([[1, 1, 0], [1, 1, 1]]), match=DEPENDS_ON_MASKED)


def test_dependence_on_masked_examples_raises(mode):
    loss = losses.from_function(lambda y, p: tf.square(p - y - tf.reduce_mean(p, 0)))
    close(mode(loss)(f32([0, 0]), f32([1, 3]), f32([1, 1])), 1)
    refused(mode, loss, f32([0, 0]), f32([1, 3]), f32([1, 0]), match=DEPENDS_ON_MASKED)


@pytest.mark.parametrize("make_coefficient", [float, tf.Variable])
def test_coefficient_of_zero_does_not_hide_dependence(make_coefficient):
    class WarmUpLoss(losses.WeightedLoss):
        def call(self, y_true, y_pred):
            return tf.square(y_pred - y_true) + self.coefficient * compute_listnet(y_true, y_pred)

    loss, data = WarmUpLoss(), (f32([[1, 0, 1]]), f32([[2, 0, 1]]), f32([[1, 1, 0]]))
    loss.coefficient = make_coefficient(0.0)
    close(loss(*data), 0.5)
    loss.coefficient = make_coefficient(1.0)
    refused(modes.eager, loss, *data, match=DEPENDS_ON_MASKED)


def test_analysis_runs_once_and_writes_no_variable():
    counter, calls = tf.Variable(0), []

    def compute_counted_error(y_true, y_pred):
        calls.append(counter.assign_add(1))
        return tf.square(y_pred - y_true)

    loss = losses.from_function(compute_counted_error)
    loss(tf.ones([2, 2]), tf.ones([2, 2]), np.eye(2))
    calls.clear()
    for length in range(3, 7):
        loss(tf.ones([length, length]), tf.ones([length, length]), np.eye(length))
    assert (len(calls), int(counter)) == (4, 5)


def test_random_and_eager_only_functions_accept_masked_positions():
    noisy = losses.from_function(lambda y, p: p + 1e-3 * tf.random.uniform(tf.shape(p)))
    eager_only = losses.from_function(lambda y, p: p * y.numpy())
    for loss in noisy, eager_only:
        close(loss(f32([[1, NAN]]), f32([[3, NAN]]), f32([[1, 0]])), 3, 1e-3)
    mixing = losses.from_function(lambda y, p: p * y.numpy().sum(-1, keepdims=True))
    refused(modes.eager, mixing, f32([[1, 2]]), f32([[3, 4]]), f32([[1, 0]]), match="`mask`")


@pytest.mark.parametrize("weights", [None, [1, 2], [[1, 1, 1], [1, 1, 1]], np.tri(2, 3, 1, bool)])
def test_check_loss_reports_mixed_positions(weights):
    data = f32([[2, 0, 1], [1, 2, 0]]), f32([[1, 2, 3], [0, 1, 2]]), weights
    with pytest.raises(AssertionError, match=DEPENDS_ON_MASKED):
        tfw.testing.check_loss(losses.from_function(compute_listnet), *data)
    tfw.testing.check_loss(losses.from_function(PAIRWISE[-1]), *data)


ITEM_IDS = np.array([[1, 2, 3, 4], [2, 4, 0, 0], [3, 1, 2, 0]])
GRADES = f32([[2, 0, 1, 3], [0, 1, 0, 0], [1, 2, 0, 0]])


def build_ranker(keras_module):
    item_ids = keras_module.Input([None], dtype="int32")
    scores = keras_module.layers.Embedding(5, 1, mask_zero=True)(item_ids)

    class Squeeze(keras_module.layers.Layer):
        def call(self, x):
            return x[..., 0]

        def compute_mask(self, inputs, mask=None):
            return mask

    return keras_module.Model(item_ids, Squeeze()(scores))


@stepping.each_way(stepping.EAGERLY_CUT, stepping.Way(1, 2), stepping.XLA)
@pytest.mark.parametrize("padding_label", PAIRWISE)
def test_exact_step_on_padded_lists_equals_unpadded(line, way, padding_label):
    loss = make_keras_loss(line, PAIRWISE[padding_label])
    options = {"padding_mask": lambda x: x != 0} if way.micro_batches == 2 else {}
    model = stepping.compiled(line, lambda: build_ranker(line), way, loss, **options)
    table = tf.constant(model.get_weights()[0])
    with tf.GradientTape() as tape:
        tape.watch(table)
        total = sum(
            tf.reduce_sum(loss.call(grades[ids != 0], tf.gather(table[:, 0], ids[ids != 0])))
            for ids, grades in zip(ITEM_IDS, GRADES, strict=True)
        )
        expected = total / np.count_nonzero(ITEM_IDS)
    gradient = tape.gradient(expected, table)
    logs, weights = stepping.step(model, ITEM_IDS, f32(np.where(ITEM_IDS, GRADES, padding_label)))
    close((logs["loss"], weights[0]), (expected, table - 0.1 * gradient))


@stepping.each_way(stepping.EAGER, stepping.Way(1, 2), stepping.XLA)
def test_exact_step_raises_on_dependence_and_changes_no_weight(line, way):
    model = stepping.compiled(line, lambda: build_ranker(line), way, compute_listnet)
    before = stepping.weights_of(model)
    model.train_on_batch(ITEM_IDS[:1], GRADES[:1])
    model.set_weights(before)
    for method in model.train_on_batch, model.test_on_batch:
        with pytest.raises(tf.errors.InvalidArgumentError, match="depends on masked positions"):
            method(ITEM_IDS, GRADES)
    close(stepping.weights_of(model), before)
