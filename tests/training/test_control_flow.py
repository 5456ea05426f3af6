"""Python's control flow on tensors works wherever it would without the library."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tfweighted as tfw
from tests.helpers import close, f32
from tests.training.stepping import GRAPH, XLA, Way, compiled, each_way, step

X = f32(np.random.default_rng(0).normal(size=(4, 2)))

pytestmark = pytest.mark.usefixtures("strict_autograph")


def doubled(x):
    if tf.size(x) >= tf.constant(0):
        x *= 2
    return x


class Doubling(tf_keras.layers.Layer):
    def call(self, x):
        return doubled(x)


class DoubledError(tf_keras.metrics.Mean):
    def update_state(self, y_true, y_pred, sample_weight=None):
        return super().update_state(doubled(abs(y_true - y_pred)), sample_weight)


def doubled_square(y_true, y_pred):
    return doubled(tf.reduce_mean(tf.square(y_true - y_pred), -1))


@each_way(GRAPH, XLA, Way(2, 2))
def test_in_the_layers_and_metrics_of_tf_keras(way):
    def build():
        return tf_keras.Sequential([tf_keras.layers.Dense(2, input_shape=[2]), Doubling()])

    def trained(way):
        with (way or GRAPH).scope():
            metrics = [DoubledError("error"), doubled_square]
        return step(compiled(tf_keras, build, way, metrics=metrics), X, X)

    close(trained(way), trained(None))


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_in_the_function_of_accumulate_gradients(micro_batches):
    scale, loss = tf.Variable(3.0), tfw.losses.MeanSquaredError()

    def tally(x):
        return loss.tally(0 * x, scale * doubled(x), x != 0)

    def is_real(x):
        return x != 0

    def accumulated(x, **options):
        value, (gradient,) = tfw.accumulate_gradients(tally, x, [scale], micro_batches, **options)
        return value, gradient

    expected = 36 * np.mean(X**2), 24 * np.mean(X**2)
    for options in {}, {"padding_mask": is_real}:
        close(tf.function(accumulated)(tf.constant(X), **options), expected)


def test_autograph_has_nothing_to_warn_of_in_our_layers(line, ours):
    def build():
        layers = [ours.StreamingNormalization(), ours.PopArt(2), ours.VocabularyHead(2)]
        return line.Sequential([line.Input([2]), *layers])

    model = compiled(line, build, GRAPH, metrics=["mae"])
    step(model, X, X)

    @tf.function
    def loss(x):
        return tfw.losses.get("mse")(x, model(x))

    close(loss(tf.constant(X)), np.mean((X - model(X)) ** 2))
