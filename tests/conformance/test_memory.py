"""A deleted model frees its graphs and weights, as a hyperparameter search needs."""

import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests.helpers import mirrored, with_gradient

newest_tensorflow = pytest.mark.skipif(
    tuple(map(int, tf.__version__.split(".")[:2])) < (2, 22),
    reason="Before 2.22, TensorFlow's own all-reduce keeps the graph, and stock models leak too.",
)


def survivors(train):
    """Which of the objects that `train()` returns are still alive after it."""
    references = [weakref.ref(x) for x in train()]
    for _ in range(3):  # Freeing a function releases the next layer of cycles.
        gc.collect()
    assert references
    return [x for reference in references if (x := reference()) is not None]


def with_loss(x, kernel, ids):
    return tfw.losses.SparseCategoricalCrossentropy(from_logits=True)(ids, x @ kernel)


def with_head(x, kernel, ids):
    return tfw.linear_cross_entropy(ids, x, kernel)


def with_negatives(x, kernel, ids):
    return tfw.in_batch_softmax(x @ kernel, x @ kernel, key_ids=ids)


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=newest_tensorflow)])
@pytest.mark.parametrize("loss", [with_loss, with_head, with_negatives])
def test_a_custom_loop(loss, replicas):
    def train():
        strategy = mirrored(replicas)
        with strategy.scope():
            kernel, normalize = tf.Variable(tf.ones([3, 5])), tfw.StreamingNormalize(tf.zeros(3))

        def step(x):
            normalize.update(x)
            with tf.GradientTape() as tape:
                value = loss(normalize.transform(x), kernel, tf.zeros([4], tf.int32))
            return tape.gradient(value, kernel)

        run = tf.function(lambda x: strategy.run(step, [x]), autograph=False)
        concrete = run.get_concrete_function(tf.TensorSpec([4, 3]))
        concrete(tf.ones([4, 3]))
        return [concrete.graph, normalize, *concrete.captured_inputs]

    assert not survivors(train)


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=newest_tensorflow)])
def test_the_parts_for_reinforcement_learning(ours, replicas):
    def train():
        strategy = mirrored(replicas)
        with strategy.scope():
            scaler, layer = tfw.ReturnScaler(4), ours.PopArt(3)
            layer.build([None, 3])

        def step(x):
            layer.update(scaler(x, x > 0))
            with tf.GradientTape() as tape:
                value = tfw.global_mean(tfw.standardize(layer(x)) * x)
            return tape.gradient(value, layer.trainable_weights)

        x = tf.ones([4, 3])
        for _ in range(4):
            strategy.run(step, [x])
        run = tf.function(lambda x: strategy.run(step, [x]), autograph=False)
        concrete = run.get_concrete_function(x)
        concrete(x)
        return [concrete.graph, scaler, layer, *concrete.captured_inputs]

    assert not survivors(train)


def test_objects_that_were_called_eagerly():
    class Own(tfw.losses.WeightedLoss):
        jit_compile = True

        def call(self, y_true, y_pred):
            return tf.square(y_pred - y_true)

    def train():
        normalize, metric = tfw.StreamingNormalize(tf.zeros(3)), tfw.keras.RecallAtK(1)
        losses, x = [tfw.losses.Huber(), Own()], tf.ones([4, 3])
        for _ in range(5):
            normalize.update(x, [1, 1, 1, 0])
            metric.update_state([0, 1, 2, 0], normalize.inverse(normalize.transform(x)))
            for loss in losses:
                with_gradient(loss)(x, x)
        normalize.adapt(iter([x] * 5), verbose=False)
        return [normalize, *normalize.variables, metric, *losses]

    assert not survivors(train)


@newest_tensorflow
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_fit(line, ours, micro_batches):
    def train():
        model = ours.Sequential([line.Input((3,)), line.layers.Dense(2)])
        model.compile("sgd", tfw.losses.MeanSquaredError(), micro_batches=micro_batches)
        model.fit(np.ones((4, 3)), np.ones((4, 2)), 2, verbose=0)
        line.backend.clear_session()
        return [model, *(x.handle for x in model.weights)]

    assert not survivors(train)
