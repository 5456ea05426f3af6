"""The library's patches of Keras reach nothing that does not use the library."""

import itertools
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tfweighted as tfw
from tests import modes
from tests.helpers import close, f32, mirrored, on_replicas


class Penalty(keras.layers.Layer):
    def call(self, x):
        self.add_loss(tf.reduce_mean(x))
        return x


def test_a_layer_need_not_be_hashable():
    class Comparable(Penalty):
        def __eq__(self, other):
            return self is other

    layer = Comparable()

    def step(x):
        layer.add_loss(tf.reduce_mean(x))
        tfw.compute_weighted_loss(x)
        return layer.losses[-1]

    assert step(tf.ones([1])) == 1
    close(on_replicas(step, [(f32([2]),), (f32([6]),)], modes.eager), (2, 6))


def test_a_replica_that_adds_a_loss_after_a_collective_sees_only_its_own():
    class Model(keras.Model):
        def call(self, x):
            tfw.compute_weighted_loss(x)
            return self.penalty(x)

    with mirrored(2).scope():
        model = Model()
        model.penalty = Penalty()
        model(f32([0]))

    def step(x):
        model(x)
        return model.losses

    close(on_replicas(step, [(f32([2]),), (f32([6]),)]), ([2], [6]))


def test_a_collective_leaves_the_models_of_other_threads_alone():
    """The other thread runs its model while the first replica waits at the all-reduce."""
    other = Penalty()
    other(f32([1]))

    def step(x):
        if x[0] == 6:
            thread = threading.Thread(target=other, args=[f32([5])])
            thread.start()
            thread.join()
        tfw.compute_weighted_loss(x)
        return other.losses

    close(on_replicas(step, [(f32([2]),), (f32([6]),)], modes.eager), ([5], [5]))


def test_a_callback_or_a_data_loader_may_use_objects_of_the_other_line(line):
    other = tfw.tf_keras if line is keras else tfw.keras
    metric, layer = other.LossMetric(tfw.losses.MeanAbsoluteError()), other.StreamingNormalization()

    class Loader(keras.utils.PyDataset if line is keras else tf_keras.utils.Sequence):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return layer(tf.ones([2, 1])).numpy(), np.zeros(2)

    callback = line.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: metric([0], [epoch]))
    model = line.Sequential([line.Input([1]), line.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(Loader(), epochs=3, callbacks=[callback], verbose=0)
    assert metric.result() == 1


def test_dropout_is_as_it_was_outside_a_check(line):
    model = line.Sequential([line.layers.Masking(), line.layers.Dropout(0.5)])
    x = tf.ones([2, 50, 1])
    for call in model, tf.function(model):
        assert set(call(x, training=True).numpy().ravel()) == {0, 2}
        assert call(x).numpy().min() == 1


def test_metric_of_other_package_raises_before_any_update(line):
    other = tfw.tf_keras if line is keras else tfw.keras
    x, message = f32([[1], [2]]), rf"tfweighted\.{line.__name__}`"

    class Composite(line.metrics.Mean):
        def __init__(self):
            super().__init__()
            self.parts = {"error": other.MeanAbsoluteError()}

    def fit(model, argument):
        model.compile("sgd", "mse", run_eagerly=False, **{argument: [other.MeanAbsoluteError()]})
        model.fit(x, 5 * x, verbose=0)

    for convert, argument in itertools.product(
        [lambda model: model, tfw.exact], ["metrics", "weighted_metrics"]
    ):
        model = convert(line.Sequential([line.Input([1]), line.layers.Dense(1)]))
        expected = model.get_weights()
        with pytest.raises(TypeError, match=message):
            fit(model, argument)
        close(tuple(model.get_weights()), tuple(expected), 0)
    for create in Composite, lambda: line.metrics.MeanMetricWrapper(other.MeanAbsoluteError()):
        with pytest.raises(TypeError, match=message):
            create()


def test_layer_in_other_package_needs_an_owner_of_its_own_package(line, ours):
    other = tf_keras if line is keras else keras

    def create_caller(keras_module, function):
        class Caller(keras_module.layers.Layer):
            def call(self, x):
                return function(x)

        return Caller()

    x, layer = tf.ones([2, 1]), ours.StreamingNormalization()
    owner = line.Sequential([line.Input([1]), layer])
    close(create_caller(other, owner)(x), owner(x))
    for caller in create_caller(other, layer), create_caller(line, create_caller(other, layer)):
        with pytest.raises(TypeError, match=rf"tfweighted\.{other.__name__}`"):
            caller(x)
    close(layer(x), owner(x))


def test_weights_include_modules_that_are_added_later():
    layer = keras.layers.Identity()
    layer.normalizers = {"inputs": [None]}
    normalize = tfw.StreamingNormalize(0.0)
    assert layer.weights == []
    layer.normalizers["inputs"][0] = normalize
    assert len(layer.weights) == 2
