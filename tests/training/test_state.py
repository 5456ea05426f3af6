"""A layer's state moves once a step, however the batch is cut."""

import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests import modes
from tests.helpers import close, f32
from tests.training.stepping import EAGERLY_CUT, Way, compiled, each_way, step

rng = np.random.default_rng(0)
X, Y = f32(rng.normal(5, 2, (9, 2))), f32(rng.normal(size=(9, 2)))


@each_way(Way(1, 4), EAGERLY_CUT, Way(1, 2, "xla"))
def test_batch_normalization_and_a_counter(line, way):
    class Counter(line.layers.Layer):
        def build(self, shape):
            options = {"initializer": "zeros", "trainable": False, "dtype": "int32"}
            self.calls = self.add_weight(name="calls", shape=(), **options)

        def call(self, x, training=False):
            if training:
                self.calls.assign_add(1)
            # This makes the step rehearse.
            self.add_loss(tfw.compute_weighted_loss(x))
            return x

    def build():
        x, twice = line.Input([2]), line.layers.BatchNormalization(momentum=0.5, name="twice")
        return line.Model(x, Counter(name="counter")(twice(x) + twice(3 * x)))

    model = compiled(line, build, way)
    step(model, X, Y)
    close(model.get_layer("twice").moving_mean.numpy(), X.mean(0) * (0.25 + 1.5))
    assert model.get_layer("counter").calls.numpy() == 1


@each_way(Way(1, 1), Way(1, 3), EAGERLY_CUT)
def test_infinite_and_huge_values_are_no_start_for_a_difference(line, way):
    start = f32([-np.inf, 0.1, np.inf, 3e38])

    class Lowest(line.layers.Layer):
        def build(self, shape):
            self.low = self.add_weight(name="low", shape=[4], initializer="zeros", trainable=False)

        def call(self, x, training=False):
            if training:
                self.low.assign(tf.minimum(self.low, 3.0))
            return x

    model = compiled(line, lambda: line.Sequential([line.Input([2]), Lowest()]), way)
    model.layers[0].set_weights([start])
    step(model, X, Y)
    np.testing.assert_array_equal(model.layers[0].low.numpy(), np.minimum(start, 3))


@each_way(Way(1, 4), EAGERLY_CUT)
def test_a_normalizer_that_a_layer_holds_and_updates_twice(line, way):
    class Holder(line.layers.Layer):
        def __init__(self):
            super().__init__()
            self.normalize = tfw.StreamingNormalize(tf.TensorSpec([2]))

        def call(self, x, training=False):
            before = self.normalize.transform(x)
            if training:
                self.normalize.update(x)
            return before + self.normalize.transform(x)

        def compute_output_shape(self, shape):
            return shape

    def build():
        x, holder = line.Input([2]), Holder()
        return line.Model(x, holder(line.layers.Dense(2)(holder(x))))

    model, whole = compiled(line, build, way), compiled(line, build, None)
    for _ in range(2):
        close(step(model, X, Y), step(whole, X, Y), 1e-4)
    ours, theirs = (x.layers[1].normalize for x in (model, whole))
    close((ours.count, ours.mean, ours.variance), ([36, 36], theirs.mean, theirs.variance))


def test_a_normalizer_in_a_custom_loop(mode):
    normalize, scale = tfw.StreamingNormalize(tf.TensorSpec([2])), tf.Variable(1.0)

    def objective(x):
        normalize.update(x)
        return tf.reduce_mean(scale * tf.abs(normalize.transform(x)))

    value, (gradient,) = mode(lambda x: tfw.accumulate_gradients(objective, x, [scale], 3))(X)
    expected = np.abs((X - X.mean(0)) / X.std(0, ddof=1)).mean()
    close((value, gradient, normalize.count), (expected, expected, [9, 9]))


def test_an_update_that_cannot_be_replayed_is_refused():
    normalize = tfw.StreamingNormalize(0.0)

    def objective(x):
        tf.cond(x[0, 0] > 0, lambda: normalize.update(x), lambda: None)
        return tf.reduce_mean(x)

    with pytest.raises(ValueError, match="`update` cannot run inside"):
        modes.graph(lambda x: tfw.accumulate_gradients(objective, x, [], 2))(X)
