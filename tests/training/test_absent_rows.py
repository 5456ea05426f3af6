"""A row whose weight is zero in every output affects nothing, whatever it holds."""

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import NAN, close, f32
from tests.training.stepping import EAGER, GRAPH, XLA, Way, compiled, each_way, step, weights_of
from tfweighted import losses

rng = np.random.default_rng(0)
X, Y = f32(rng.normal(10, 1, (8, 2))), f32(rng.normal(size=(8, 1)))
W = f32([2, 0, 1, 3, 0, 0, 0, 0])
REAL = W != 0
X_NAN, Y_NAN = (f32(np.where(REAL[:, None], x, NAN)) for x in (X, Y))


def penalty(line):
    class Penalty(line.layers.Layer):
        def call(self, x):
            self.add_loss(tf.reduce_mean(tf.square(x)))
            return x

    return Penalty()


def mixing(line, ours, *more):
    """A model in which each row can affect the others in every way."""
    layers = [ours.StreamingNormalization(), line.layers.Dense(2), penalty(line), *more]
    return line.Sequential([line.Input([2]), *layers, line.layers.Dense(1)])


@each_way(EAGER, GRAPH, XLA, Way(2, 1, "eager"), Way(2))
def test_layers_added_losses_and_metrics(line, ours, way):
    """On two replicas, the second has no row left."""

    def build():
        return mixing(line, ours, line.layers.BatchNormalization())

    options = {"metrics": ["mae"], "weighted_metrics": [line.metrics.RootMeanSquaredError()]}
    model = compiled(line, build, way, **options)
    options = {"metrics": ["mae"], "weighted_metrics": [line.metrics.RootMeanSquaredError()]}
    reference = compiled(line, build, None, **options)
    # Keras 3 gives an unweighted metric no weights, so the reference needs no zero among them.
    close(step(model, X_NAN, Y_NAN, W), step(reference, X[REAL], Y[REAL], W[REAL]), 1e-4)
    close(model.layers[0].normalizer.mean, X[REAL].mean(0))
    if way.mode == "eager":
        expected = reference.evaluate(X[REAL], Y[REAL], 8, 0, W[REAL])
        close(model.evaluate(X_NAN, Y_NAN, 3, 0, W), expected, 1e-4)


@each_way(EAGER, GRAPH, Way(2, 2))
def test_a_batch_that_is_empty_everywhere_changes_nothing(line, ours, way):
    def build():
        return mixing(line, ours, line.layers.BatchNormalization())

    model = compiled(line, build, way, optimizer="adam")
    before = step(model, X, Y, W)[1], tuple(x.numpy() for x in model.optimizer.variables)
    logs, weights = step(model, X_NAN, Y_NAN, 0 * W)
    close((weights, tuple(x.numpy() for x in model.optimizer.variables)), before, 0)
    assert logs == {"loss": 0}


def test_layers_that_xla_gets_wrong_on_a_shape_from_the_data(line):
    def build():
        convolution = line.layers.Conv2D(1, 2, dilation_rate=2, padding="same")
        upsampling = line.layers.UpSampling2D(interpolation="bilinear")
        return line.Sequential([line.Input([4, 4, 1]), convolution, upsampling])

    x, y = f32(rng.normal(size=(8, 4, 4, 1))), f32(rng.normal(size=(8, 8, 8, 1)))
    model, reference = compiled(line, build, XLA), compiled(line, build, EAGER)
    for w in W, 1 + W:
        real = w != 0
        close(step(model, x, y, w), step(reference, x[real], y[real], w[real]))


def test_the_other_streams_of_a_stateful_layer(line):
    def build(rows):
        recurrent = line.layers.SimpleRNN(1, stateful=True)
        return lambda: line.Sequential([line.Input([2, 1], batch_size=rows), recurrent])

    model, reference = compiled(line, build(8), GRAPH), compiled(line, build(3), None)
    for _ in range(2):
        actual = step(model, X_NAN[..., None], Y_NAN, W)
        close(actual, step(reference, X[REAL, :, None], Y[REAL], W[REAL]))


@pytest.mark.parametrize("is_declared", [True, False])
def test_a_fixed_batch_size(line, is_declared):
    class Reads(line.layers.Layer):
        def call(self, x):
            return tf.reshape(x, [8 if is_declared else x.shape[0], 2])

    class Subclassed(line.Model):
        def __init__(self):
            super().__init__()
            self.reads, self.dense = Reads(), line.layers.Dense(1)
            self(X)

        def call(self, x):
            return self.dense(self.reads(x))

    def declared():
        x = line.Input([2], batch_size=8)
        return line.Model(x, line.layers.Dense(1)(Reads()(x)))

    model = compiled(line, declared if is_declared else Subclassed, GRAPH)
    reference = compiled(line, lambda: line.Sequential([line.Input([2]), line.layers.Dense(1)]))
    data = tf.data.Dataset.from_tensors((X_NAN, Y_NAN, W))
    model.fit(data, verbose=0)
    close(weights_of(model), step(reference, X[REAL], Y[REAL], W[REAL])[1])


def test_a_sequential_without_an_input_takes_any_batch(line, ours):
    model = ours.Sequential([line.layers.BatchNormalization(momentum=0.0)])
    model.compile("sgd", "mse")
    model.fit(tf.data.Dataset.from_tensors((X_NAN, X_NAN, W)), verbose=0)
    close(model.layers[0].moving_mean.numpy(), X[REAL].mean(0))


@each_way(EAGER, Way(2, 2, "eager"), GRAPH)
@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda: "mse", 1),
        (lambda: losses.MeanSquaredError("sum_over_batch_size"), 2 / 7),
        (lambda: losses.MeanSquaredError("sum_over_batch_size", ignore_class=-1), 2 / 6),
    ],
    ids=["default", "counted", "counted unless ignored"],
)
def test_which_reductions_count_such_rows(line, way, loss, expected):
    def build():
        return line.Sequential([line.Input([1]), line.layers.Activation("linear")])

    y, w = f32([0, 0, 0, 0, 0, 0, -1]), f32([1, 1, 0, 0, 0, 0, 0])
    close(step(compiled(line, build, way, loss()), f32(np.ones([7, 1])), y, w)[0]["loss"], expected)


def test_a_row_counts_while_any_output_has_a_target(line, ours):
    x, layer = line.Input([2]), ours.StreamingNormalization()
    shared = layer(x)
    model = ours.Model(x, {name: line.layers.Dense(1, name=name)(shared) for name in "ab"})
    model.compile("sgd", {"a": "mse", "b": "mse"}, loss_weights={"a": 1, "b": 0}, run_eagerly=True)
    step(model, X, {"a": Y, "b": Y}, {"a": W, "b": np.roll(W, 1)})
    close(layer.normalizer.count, [5, 5])
    # An output that the weights leave out is unweighted.
    step(model, X, {"a": Y, "b": Y}, {"a": W})
    close(layer.normalizer.count, [13, 13])


@each_way(EAGER, GRAPH)
def test_ragged_sparse_and_masked_inputs(line, ours, way):
    class Model(ours.Model):
        def call(self, x):
            masked = tf.where(x["masked"]._keras_mask, x["masked"], 0)
            dense = tf.reduce_sum(tf.sparse.to_dense(x["sparse"]) + masked, 1)
            self.add_loss(tf.reduce_mean(dense + tf.reduce_sum(x["ragged"], 1)))
            return dense

    def test_step():
        masked = tf.constant([[1.0, 9.0], [NAN, NAN], [2.0, 9.0]])
        masked._keras_mask = tf.constant([[True, False]] * 3)
        sparse = tf.SparseTensor([[1, 0], [2, 1]], [NAN, 10.0], [3, 2])
        x = {"masked": masked, "sparse": sparse, "ragged": tf.ragged.constant([[], [NAN], [1.0]])}
        return model.test_step((x, tf.constant([1.0, 0.0, 12.0]), tf.constant([1, 0, 1])))

    model = Model()
    model.compile("sgd", "mae")
    model.built = True
    close((tf.function(test_step) if way is GRAPH else test_step)()["loss"], 7)


def test_inputs_that_are_not_rows_stay_whole(line, ours):
    class Model(ours.Model):
        def call(self, x):
            return x[0] @ x[1]

    model, x = Model(), (X, f32([[1], [1]]))
    model.compile("sgd", "mae")
    close(model.test_step((x, 0 * Y, 1 + 0 * W))["loss"], X.sum(1).mean())
    with pytest.raises(tf.errors.InvalidArgumentError, match="one entry for each weight"):
        model.test_step((x, Y, W))


@pytest.mark.parametrize("mixes", [False, True])
def test_a_step_that_its_caller_compiles_is_exact_or_left_out(line, mixes):
    def build():
        dense = line.layers.Dense(1, kernel_regularizer="l2")
        return line.Sequential([line.Input([2]), dense, *[penalty(line)] * mixes])

    model, reference = compiled(line, build, GRAPH), compiled(line, build, None)
    before = weights_of(model)
    logs = tf.function(model.train_step, jit_compile=True)((X_NAN, Y_NAN, W))
    if mixes:
        assert np.isnan(logs["loss"])
        close(weights_of(model), before, 0)
    else:
        close((logs, weights_of(model)), step(reference, X[REAL], Y[REAL], W[REAL]))
