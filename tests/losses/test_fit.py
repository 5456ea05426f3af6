"""The losses in stock Keras models."""

import numpy as np
import pytest
import tensorflow as tf

from tests import oracles
from tests.helpers import NAN, close, f32, mirrored
from tfweighted import aggregate_losses, losses
from tfweighted._jit import door

rng = np.random.default_rng(0)
X, Y = f32(rng.normal(size=(13, 4, 3))), f32(rng.normal(size=(13, 4, 2)))
W = f32(rng.uniform(0.5, 2, (13, 4)) * (np.arange(4) < rng.integers(5, size=(13, 1))))
PADDED = f32(np.where(W[..., None], Y, NAN))
KERNEL = f32(rng.normal(size=(3, 2)))


def reference_kernel(denominator):
    """SGD on batches of 6, 6 and 1, with the gradient worked out by hand."""
    kernel = KERNEL.astype(float)
    for x, y, w in zip(*(np.split(a, [6, 12]) for a in (X, Y, W)), strict=True):
        kernel -= 0.1 * np.einsum("btf,bto,bt->fo", x, 2 * (x @ kernel - y), w) / denominator(w)
    return kernel


def linear(line, **options):
    model = line.Sequential([line.Input((4, 3)), line.layers.Dense(2, use_bias=False)])
    model.set_weights([KERNEL])
    model.compile(line.optimizers.SGD(0.1), **options)
    return model


@pytest.mark.parametrize(("replicas", "large_example"), [(3, door.LARGE_EXAMPLE), (2, 0)])
def test_fit_gives_the_one_device_weights(line, replicas, large_example, monkeypatch):
    """With a threshold of 0, each batch size that comes back is compiled."""
    monkeypatch.setattr(door, "LARGE_EXAMPLE", large_example)
    with mirrored(replicas).scope():
        model = linear(line, loss=losses.MeanSquaredError())
    logged = model.evaluate(X[:6], PADDED[:6], sample_weight=W[:6], verbose=0)
    close(logged, oracles.reduce((X[:6] @ KERNEL - Y[:6]) ** 2, W[:6], "sum_by_nonzero_weights"))
    model.fit(X, PADDED, sample_weight=W, batch_size=6, shuffle=False, verbose=0)
    close(model.get_weights()[0], reference_kernel(lambda w: 2 * np.count_nonzero(w)))


@pytest.mark.parametrize("options", [{"jit_compile": True}, {"run_eagerly": True}], ids=str)
def test_fit_in_other_modes(line, options):
    model = linear(line, loss=losses.MeanSquaredError(), **options)
    model.fit(X, PADDED, sample_weight=W, batch_size=6, shuffle=False, verbose=0)
    close(model.get_weights()[0], reference_kernel(lambda w: 2 * np.count_nonzero(w)))


@pytest.mark.parametrize(("replicas", "aggregate"), [(3, False), (2, True)])
def test_custom_loop_gives_the_one_device_weights(replicas, aggregate):
    strategy = mirrored(replicas)
    with strategy.scope():
        kernel = tf.Variable(KERNEL)

    def step(x, y, w):
        with tf.GradientTape() as tape:
            if aggregate:
                per_step = losses.MeanSquaredError(reduction="none")(y, x @ kernel, w != 0)
                loss = aggregate_losses(per_step, w).total_loss
            else:
                loss = losses.MeanSquaredError()(y, x @ kernel, w)
        return tape.gradient(loss, kernel)

    run = tf.function(lambda batch: strategy.reduce("SUM", strategy.run(step, batch), None))
    dataset = tf.data.Dataset.from_tensor_slices((X, PADDED, W)).batch(6)
    for batch in strategy.experimental_distribute_dataset(dataset):
        kernel.assign_sub(0.1 * run(batch))
    count = np.size if aggregate else np.count_nonzero
    close(kernel, reference_kernel(lambda w: 2 * count(w)))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(line, policy):
    line.mixed_precision.set_global_policy(policy)
    model = linear(line, loss=losses.MeanSquaredError())
    data = {"x": X, "y": PADDED, "sample_weight": W, "verbose": 0}
    history = model.fit(**data, epochs=12).history["loss"]
    close(history[0], oracles.reduce((X @ KERNEL - Y) ** 2, W, "sum_by_nonzero_weights"), 2e-2)
    assert history[-1] < 0.8 * history[0]


@pytest.mark.parametrize("reduction", ["sum_by_nonzero_weights", "sum_over_batch_size"])
def test_masks_and_class_weights_in_training_and_validation(line, reduction):
    """Also pins the private mask attribute of both lines."""
    embedding = line.layers.Embedding(3, 2, embeddings_initializer="zeros", mask_zero=True)
    model = line.Sequential([line.Input((4,), dtype="int32"), embedding])
    loss = losses.SparseCategoricalCrossentropy(True, None, reduction, class_weight={0: 1, 1: 4})
    model.compile(line.optimizers.SGD(0.0), loss)
    data = np.array([[1, 2, 1, 0]]), np.array([[0, 0, 1, 9]])
    logs = model.fit(*data, validation_data=data, verbose=0).history
    close(logs["loss"] + logs["val_loss"], [2 * np.log(2)] * 2)


def test_each_output_has_its_own_class_weights(line):
    x = line.Input((2,))
    model = line.Model(x, [line.layers.Activation("linear", name=name)(x) for name in "ab"])
    heads = [losses.SparseCategoricalCrossentropy(True, class_weight=[1, w]) for w in (2, 5)]
    model.compile("sgd", heads)
    logs = model.evaluate(np.zeros((1, 2)), [np.ones(1, int)] * 2, verbose=0, return_dict=True)
    close([logs["a_loss"], logs["b_loss"]], np.log(2) * f32([2, 5]))


def test_each_replica_keeps_its_own_added_losses(line):
    """Keras 3 reads them after the loss's all-reduce, when another replica has had its turn."""

    class Penalty(line.layers.Layer):
        def call(self, x):
            self.add_loss(tf.reduce_mean(x))
            return x

    with mirrored(2).scope():
        dense = line.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = line.Sequential([line.Input((1,)), dense, Penalty()])
        model.compile(line.optimizers.SGD(1.0), losses.MeanSquaredError())
    model.fit(f32([[1], [5]]), f32([0, 0]), shuffle=False, verbose=0)
    close(model.get_weights()[0], [[-3]])


def test_a_model_whose_weights_are_nan_logs_nan(line):
    model = line.Sequential([line.Input((4,)), line.layers.Dense(1024)])
    model.set_weights([x * NAN for x in model.get_weights()])
    model.compile("sgd", losses.Hinge())
    history = model.fit(np.ones((70, 4)), np.ones((70, 1024)), epochs=3, verbose=0).history
    assert np.isnan(history["loss"]).all()
