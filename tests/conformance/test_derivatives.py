"""Second derivatives are right, and so are the gradients of labels and weights."""

import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests import modes, oracles, registry
from tests.helpers import close, on_replicas, with_gradient
from tfweighted._jit import door


@registry.eagerly_and_each_kind_in(modes.eager_compiled, modes.graph_compiled)
def test_second_derivative(entry, mode):
    y, p, w = entry.data(dtype=np.float64)
    first = with_gradient(entry.make())
    written = modes.eager(first)
    direction = np.random.default_rng(0).normal(size=p.shape)

    def second(y, p, w):
        with tf.GradientTape() as tape:
            tape.watch(p)
            slope = tf.reduce_sum(first(y, p, w)[1] * direction)
        return tape.gradient(slope, p, unconnected_gradients="zero")

    ahead, behind = (written(y, p + t * direction, w)[1] for t in (1e-6, -1e-6))
    close(mode(second)(y, p, w), np.round((ahead - behind) / 2e-6, 8))


def gradients(y, p, w):
    with tf.GradientTape() as tape:
        tape.watch([y, p, w])
        value = tfw.losses.MeanSquaredError(reduction="mean_with_sample_weight")(y, p, w)
    return tape.gradient(value, (y, p, w))


def expected_gradients(y, p, w):
    def value(y, p, w):
        return oracles.reduce((p - y) ** 2, w, "mean_with_sample_weight")

    return (
        oracles.gradient(lambda y: value(y, p, w), y),
        oracles.gradient(lambda p: value(y, p, w), p),
        oracles.gradient(lambda w: value(y, p, w), w),
    )


def test_labels_and_weights_have_gradients(any_mode):
    data = tuple(np.random.default_rng(0).uniform(1, 2, (3, 4, 2)))
    close(any_mode(gradients)(*data), expected_gradients(*data))


def test_trained_weights_on_replicas():
    data = np.random.default_rng(0).uniform(1, 2, (3, 4, 2))
    shares = on_replicas(gradients, [data[:, :3], data[:, 3:]])
    close(tuple(np.concatenate(shares, 1)), expected_gradients(*data))


def test_one_tensor_as_both_labels_and_weights(any_mode):
    x, p = np.random.default_rng(0).uniform(1, 2, (2, 4, 2))
    labels, _, weights = expected_gradients(x, p, x)
    close(any_mode(lambda x, p: gradients(x, p, x)[0])(x, p), labels + weights)


def in_branch(function, x):
    return tf.cond(x[0, 0] < 100, lambda: function(x), lambda: 0.0)


def in_loop(function, x):
    return tf.while_loop(lambda i, _: i < 1, lambda i, y: (i + 1, y + function(x)), (0, 0.0))[1]


@pytest.mark.parametrize("control", [in_branch, in_loop])
@pytest.mark.parametrize("head", [False, True])
@pytest.mark.usefixtures("strict_autograph")
def test_from_outside_control_flow_with_captured_constants(head, control, monkeypatch, tmp_path):
    monkeypatch.setattr(door, "LARGE", 0)
    random = np.random.default_rng(0)
    # Too large to be copied into the graph.
    ids = tf.constant(random.integers(0, 50, 200))
    x, kernel = (tf.constant(random.normal(size=s), tf.float32) for s in [(200, 4), (4, 50)])
    loss = tfw.losses.SparseCategoricalCrossentropy(from_logits=True)

    def ours(x):
        return tfw.linear_cross_entropy(ids, x, kernel) if head else loss(ids, x @ kernel)

    def slope(function):
        return with_gradient(lambda _, x: function(x))(ids, x)[1]

    expected = slope(lambda x: tf.compat.v1.losses.sparse_softmax_cross_entropy(ids, x @ kernel))
    module = tf.Module()
    module.value = tf.function(lambda x: control(ours, x), autograph=False)
    close(slope(module.value), expected)
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    close(loaded.value(x), ours(x))
    if not head:  # It needs a custom gradient, which TensorFlow cannot restore in control flow.
        close(slope(loaded.value), expected)
