"""Where XLA is the default, a failed check still raises, and nothing is trained on."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import tfweighted as tfw
from tests.helpers import close, f32
from tests.training.stepping import EAGER, GRAPH, XLA, Way, compiled, each_way, step, weights_of
from tfweighted import losses
from tfweighted._compat import tf_internals
from tfweighted._microbatch import xla

X = f32(np.random.default_rng(0).normal(size=(4, 2)))
CASES = {
    "ids": (3, losses.SparseCategoricalCrossentropy, 3, "out of range"),
    "bits": (1, losses.BinaryCrossentropy, 255, "labels from 0 to 1"),
}


def network(line, ours, units):
    layers = ours.StreamingNormalization, line.layers.BatchNormalization
    return lambda: line.Sequential(
        [line.Input([2]), *(x() for x in layers), line.layers.Dense(units)]
    )


@pytest.mark.parametrize(
    ("case", "way"),
    [("ids", XLA), ("bits", XLA), ("ids", Way(1, 2, "eager")), ("ids", Way(1, 2, "xla"))],
    ids=str,
)
def test_an_exact_model_raises_and_takes_no_step(line, ours, case, way):
    units, cls, bad, words = CASES[case]
    model = compiled(line, network(line, ours, units), way, cls(True), metrics=["accuracy"])
    model.train_on_batch(X, np.array([0, 1, 1, 0]))
    before = weights_of(model)
    with pytest.raises(tf.errors.InvalidArgumentError, match=words):
        model.train_on_batch(X, np.array([0, 1, 1, bad]))
    close(weights_of(model), before, 0)
    assert model.optimizer.iterations.numpy() == 1
    assert np.isfinite(model.train_on_batch(X, np.array([0, 1, 1, 0]))).all()


@pytest.mark.parametrize("case", CASES)
def test_a_stock_model_never_trains_on_a_substitute(line, case):
    units, cls, bad, _ = CASES[case]
    model = line.Sequential([line.Input([2]), line.layers.Dense(units)])
    model.compile("sgd", cls(True), jit_compile=True)
    logs, weights = step(model, X, np.array([0, 1, 1, bad]))
    assert np.isnan(logs["loss"])
    assert all(np.isnan(x).any() for x in weights)


def build_xla_detector(keras_module):
    """Returns a model whose outputs are 1 where XLA computes them, and 0 elsewhere."""

    class IsCompiled(keras_module.layers.Layer):
        def call(self, x):
            # XLA casts NaN to the integer 0, and TensorFlow's own kernel does not.
            is_compiled = tf.equal(tf.cast(tf.sqrt(-1 - tf.abs(tf.stop_gradient(x))), tf.int32), 0)
            return 0 * x + tf.cast(is_compiled, x.dtype)

    layers = keras_module.layers
    return keras_module.Sequential(
        [keras_module.Input([2]), layers.Dense(2), layers.Dropout(0.5), IsCompiled()]
    )


@each_way(GRAPH, XLA, Way(1, 2, "xla"), Way(2, 1, "xla"), Way(2, 2, "xla"))
def test_xla_runs_with_masked_examples_and_on_replicas(line, way):
    model = compiled(line, lambda: build_xla_detector(line), way)
    assert model.jit_compile == (way.mode == "xla")
    for weights in f32([1, 1, 1, 1]), f32([1, 1, 1, 0]):
        assert step(model, X, 0 * X, weights)[0]["loss"] == (way.mode == "xla")
        assert model.evaluate(X, 0 * X, 4, 0, weights) == (way.mode == "xla")


def test_number_of_compiled_sizes_is_bounded(line):
    model, x = compiled(line, lambda: build_xla_detector(line), XLA), np.ones([16, 2], np.float32)

    def is_compiled(valid_count):
        return bool(model.test_on_batch(x, 0 * x, f32(np.arange(16) < valid_count)))

    sizes = [3, 0, 3, *range(15, 0, -1), 16]
    for _ in range(2):
        assert {size for size in sizes if is_compiled(size)} == {3, *range(9, 17)}


def build_two_outputs(keras_module):
    token_ids = keras_module.Input([3], dtype="int32")
    hidden = keras_module.layers.Embedding(5, 2)(token_ids)
    return keras_module.Model(
        token_ids, [keras_module.layers.Dense(2, name=x)(hidden) for x in "ab"]
    )


@each_way(XLA, Way(2, 1, "xla"), pytest.param(Way(2, 2, "xla"), marks=pytest.mark.slow))
def test_compiled_and_uncompiled_sizes_give_same_updates(line, way, monkeypatch):
    monkeypatch.setattr(xla, "MAX_COMPILED_SIZES", 1)
    rng = np.random.default_rng(0)
    token_ids, y = rng.integers(5, size=(8, 3)), f32(rng.normal(size=(8, 3, 2)))
    options = {"loss": ["mse", losses.Huber(reduction="sum_over_batch_size")], "optimizer": "adam"}
    model, reference = (
        compiled(line, lambda: build_two_outputs(line), x, **options) for x in (way, EAGER)
    )
    for valid_count in 8, 7, 2, 5, 0:
        weights = f32(np.arange(8) < valid_count)[:, None] * f32([1, 2, 0])
        data = token_ids, [y, -y], [weights, weights]
        close(step(model, *data), step(reference, *data), 1e-4)


def test_variable_on_another_device_disables_xla_for_that_replica(line):
    offset = tf.Variable(1.0)

    class Shift(line.layers.Layer):
        def call(self, x):
            return x + offset

    model = compiled(line, lambda: line.Sequential([line.Input([2]), Shift()]), Way(2, 1, "xla"))
    close(model.evaluate(X, X, verbose=0), 1)


def test_ragged_labels_where_keras_picks_xla_by_itself():
    devices = [*tf.config.list_physical_devices(), tf.config.PhysicalDevice("GPU:0", "GPU")]
    model = tfw.keras.Sequential([keras.Input([2]), keras.layers.Identity()])
    with mock.patch.object(tf.config, "list_physical_devices", return_value=devices):
        model.compile("sgd", "mae")
    assert model.jit_compile
    data = tf.data.Dataset.from_tensors(
        (f32([[1, 9], [2, 6]]), tf.ragged.constant([[0.0], [0.0, 0.0]]))
    )
    close(model.fit(data, verbose=0).history["loss"], [3])


@pytest.mark.parametrize("is_inlined", [False, True])
def test_fallback_stays_out_of_optimized_graph(is_inlined):
    trace = tf.function if is_inlined else tf_internals.trace_without_inlining
    step_fn = tf.function(lambda x: trace(lambda: tf.sin(x))(), autograph=False)
    context.enable_run_metadata()
    try:
        step_fn(tf.constant(1.0))
        graphs = context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
    op_types = {node.op for graph in graphs[0].partition_graphs for node in graph.node}
    assert ("Sin" in op_types) == is_inlined
