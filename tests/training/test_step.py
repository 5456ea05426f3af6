"""The plan of a step, the logs of users' scalars, and Keras's losses inside a step."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests import modes
from tests.helpers import NAN, close, f32
from tests.training.stepping import (
    EAGER,
    EAGERLY_CUT,
    GRAPH,
    Way,
    compiled,
    each_way,
    step,
    weights_of,
)
from tfweighted._microbatch import passes

MSE = tfw.losses.MeanSquaredError()
rng = np.random.default_rng(0)
X, Y = f32(rng.normal(size=(2, 7, 3, 2)))
W = f32(np.arange(3) < np.array([3, 1, 2, 3, 1, 1, 3])[:, None]) * f32([1, 2, 3])


def compute_after_update(normalize, x):
    normalize.update(x)
    return MSE.tally(0 * x, normalize.transform(x))


@modes.each(modes.eager, modes.graph)
@pytest.mark.parametrize(
    ("tally_fn", "expected"),
    [
        (lambda x, _: MSE.tally(0 * x, x), (0, False, False)),
        (lambda x, _: [MSE.tally(0 * x, x), MSE.tally(1 + 0 * x, x)], (0, True, False)),
        (lambda x, _: tf.sqrt(MSE(0 * x, x)), (0, True, True)),
        (lambda x, normalize: compute_after_update(normalize, x), (1, False, False)),
    ],
    ids=["one_ratio", "two_ratios", "scalar", "normalizer"],
)
def test_plan_has_only_required_passes(mode, tally_fn, expected, monkeypatch):
    plans, plan_passes = [], passes.plan_passes
    monkeypatch.setattr(
        passes, "plan_passes", lambda *args: plans.append(plan_passes(*args)) or plans[-1]
    )
    scale, normalize = tf.Variable(1.0), tfw.StreamingNormalize(0.0)
    mode(
        lambda x: tfw.accumulate_gradients(lambda x: tally_fn(scale * x, normalize), x, [scale], 2)
    )(X)
    assert plans[-1].requirements == passes.Requirements(*expected)
    assert plans[-1].is_traced == (mode is modes.graph)


def make_model_factory(keras_module, compute_loss, *layers):
    class Model(keras_module.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight):
            return compute_loss(y, y_pred, sample_weight)

    return lambda: Model(list(layers) or [keras_module.layers.Activation("linear")])


@each_way(EAGER, Way(1, 2))
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (tf.sqrt, 1.0005),
        (lambda loss: tf.maximum(loss, 1.0), 2.5),
        (lambda loss: 3 * loss + 1, 3 * 4.000004 / 5 + 1),
    ],
    ids=["root", "piecewise_linear", "linear"],
)
def test_epoch_log_is_exact_if_linear_and_else_mean_of_batches(line, way, function, expected):
    build = make_model_factory(line, lambda y, y_pred, w: function(MSE(y, y_pred, w)))
    model = compiled(line, build, way, None)
    errors, weights = f32([[0.001] * 4, [2, 9, 9, 9]]), f32([[1] * 4, [1, 0, 0, 0]])
    close(model.evaluate(errors, 0 * errors, 1, 0, weights), expected)
    history = model.fit(errors, 0 * errors, 1, sample_weight=weights, verbose=0).history
    close(history["loss"], [expected])


@each_way(EAGER, EAGERLY_CUT, Way(1, 2))
def test_keras_loss_in_compute_loss_skips_zero_weights(line, way):
    crossentropy = line.losses.SparseCategoricalCrossentropy(from_logits=True)
    # Under a strategy, tf-keras allows a mean only in the losses that `compile` has seen.
    crossentropy._allow_sum_over_batch_size = True
    model = compiled(line, make_model_factory(line, crossentropy), way, None)
    weights = f32(np.arange(4) < np.c_[[4, 1, 2, 3]])
    logs, _ = step(model, np.zeros([4, 4, 4], np.float32), np.zeros([4, 4], np.int32), weights)
    close(logs["loss"], np.log(4))


@each_way(EAGER, Way(1, 3, "eager"), Way(1, 2, "xla"))
@pytest.mark.parametrize("has_keras_mask", [False, True])
def test_keras_loss_in_compute_loss_has_global_gradient(line, way, has_keras_mask):
    def compute_root(y, y_pred, sample_weight):
        if has_keras_mask:
            y_pred._keras_mask, sample_weight = (
                sample_weight != 0,
                sample_weight + 5 * tf.cast(sample_weight == 0, tf.float32),
            )
        return tf.sqrt(line.losses.MeanSquaredError()(y, y_pred, sample_weight))

    def compute_expected(y, y_pred, _):
        return tf.sqrt(
            tf.reduce_sum(tf.reduce_mean((y_pred - y) ** 2, -1) * W) / np.count_nonzero(W)
        )

    def make_factory(compute_loss):
        return make_model_factory(line, compute_loss, line.Input([3, 2]), line.layers.Dense(2))

    expected = step(compiled(line, make_factory(compute_expected), None, None), X, Y)[1]
    close(step(compiled(line, make_factory(compute_root), way, None), X, Y, W)[1], expected)


@pytest.mark.parametrize(
    "reduction", ["sum_over_batch_size", "mean_with_sample_weight", "sum", "none"]
)
@pytest.mark.parametrize(
    "weights", [None, 2.0, f32([1, 2, 3]), 1 + W], ids=["none", "scalar", "trailing", "full"]
)
def test_keras_loss_in_step_is_unchanged_without_zero_weights(reduction, weights):
    loss, results = keras.losses.Huber(reduction=reduction), []

    def compute_loss(data):
        results.append(loss(*data, weights))
        return tf.reduce_sum(results[-1])

    tfw.accumulate_gradients(compute_loss, (tf.constant(Y), tf.constant(X)), [])
    close(results[0], loss(Y, X, weights))


def test_keras_loss_inside_loss_function_stays_local(line):
    keras_loss = line.losses.MeanSquaredError()
    loss = tfw.losses.from_function(lambda y, p: keras_loss(y, p), mean_over_rows=True)
    value, _ = tfw.accumulate_gradients(lambda x: loss(*x), (Y, X, W[:, 1]), [], 2)
    close(value, np.mean((X - Y) ** 2, (1, 2)) @ W[:, 1] / np.count_nonzero(W[:, 1]))


@pytest.mark.parametrize("padding_mask", [None, lambda x: x != 0])
def test_eager_accumulation_repeats_no_write(line, padding_mask):
    metric, counter, scale = line.metrics.Sum(), tf.Variable(0), tf.Variable(1.0)

    def compute_root(x):
        metric.update_state(tf.ones([len(x)]))
        counter.assign_add(len(x))
        return tf.sqrt(MSE(0 * x, scale * x, x != 0))

    x = f32(np.tri(8))
    tfw.accumulate_gradients(compute_root, x, [scale], 2, padding_mask=padding_mask)
    assert (metric.result(), counter.numpy()) == (8, 8)


def test_eager_accumulation_keeps_values_assigned_in_build():
    class Offset(keras.layers.Layer):
        def build(self, shape):
            self.offset = self.add_weight((), "zeros", trainable=False)
            self.offset.assign(3.0)

        def call(self, x):
            return x + self.offset

    layer = Offset()
    value, _ = tfw.accumulate_gradients(lambda x: tf.sqrt(MSE(x, layer(x))), tf.constant(X), [], 2)
    close((value, layer.offset.numpy()), (3, 3))


@each_way(EAGER, GRAPH, Way(1, 2, "eager"), EAGERLY_CUT)
def test_batch_without_valid_examples_changes_nothing(line, way):
    def build():
        layers = line.layers.Dense(2), line.layers.GlobalMaxPooling1D()
        return line.Sequential([line.Input([3, 2]), *layers])

    model = compiled(line, build, way)
    before = weights_of(model)
    close(step(model, X * NAN, Y[:, 0], np.zeros(7)), ({"loss": 0}, before), 0)


@pytest.mark.parametrize("way", [Way(1, 4, "eager"), Way(1, 4)], ids=str)
@pytest.mark.parametrize(
    ("x", "y"),
    [(f32([1] * 4), f32([5] * 4)), (f32([1, 0.01, 0.01, 0.01]), f32([20] * 4))],
    ids=["sum_overflows", "one_example_dominates"],
)
def test_float16_skips_same_steps_in_micro_batches(line, way, x, y):
    line.mixed_precision.set_global_policy("mixed_float16")

    def get_loss_history(step_config):
        def build():
            return line.Sequential([line.Input([1]), line.layers.Dense(1, use_bias=False)])

        model = compiled(line, build, step_config, optimizer=line.optimizers.SGD(0.01))
        history = model.fit(x[:, None], y[:, None], epochs=7, shuffle=False, verbose=0).history
        return np.diff(history["loss"]) != 0

    expected = get_loss_history(None)
    assert expected.any() and not expected.all()
    np.testing.assert_array_equal(get_loss_history(way), expected)


@modes.each(modes.eager, modes.graph)
def test_statistics_and_gradient_pass_share_dropout_masks(mode):
    dropout, scale = keras.layers.Dropout(0.5, seed=1), tf.Variable(2.0)
    reference = keras.layers.Dropout(0.5, seed=1)
    x = f32(np.arange(1, 17))[:, None]
    dropout.build(x.shape)

    def compute_root_error(x):
        return tf.sqrt(MSE(0 * x, scale * dropout(x, training=True)))

    accumulate = mode(lambda x: tuple(tfw.accumulate_gradients(compute_root_error, x, [scale], 4)))
    for _ in range(2):
        dropped = np.concatenate([reference(part, training=True) for part in np.split(x, 4)])
        expected = np.sqrt(np.mean(np.float64(dropped) ** 2))
        value, (gradient,) = accumulate(x)
        close((value, gradient), (2 * expected, expected))


@each_way(Way(1, 4, "eager"), Way(1, 4))
def test_unbuilt_sublayer_updates_moving_statistics_once(line, way):
    class Scaled(line.Model):
        def __init__(self):
            super().__init__()
            self.normalization = line.layers.BatchNormalization(momentum=0.5)

        def build(self, input_shape):
            self.scale = self.add_weight(name="scale", shape=[], initializer="ones")
            self.built = True

        def call(self, x, training=False):
            return self.scale * self.normalization(x, training=training)

    model, x = tfw.exact(Scaled()), f32(np.arange(8))[:, None]
    model.build((None, 1))
    model.compile("sgd", "mse", **way.options)
    model.train_on_batch(x, x)
    close(model.normalization.moving_mean.numpy(), [0.5 * x.mean()])


def test_class_weight_applies_to_each_loss_of_an_output(line):
    def build():
        inputs = line.Input([2])
        return line.Model(inputs, {"score": line.layers.Dense(1)(inputs)})

    x, y = X[:, 0], f32(np.arange(7) % 2)[:, None]
    model = compiled(line, build, loss={"score": ["mae", "mse"]})
    errors, factors = np.float64(model(x)["score"]) - y, np.where(y, 3, 1)
    logs, _ = step(model, x, y, class_weight={0: 1, 1: 3})
    close(logs["loss"], np.mean(factors * (np.abs(errors) + errors**2)))
