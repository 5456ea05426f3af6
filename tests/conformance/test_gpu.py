"""What a CPU can read from the programs that a GPU would run."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.distribute import mirrored_run, mirrored_strategy
from tensorflow.python.framework import kernels

import tfweighted as tfw
from tests import registry
from tests.helpers import f32, with_gradient
from tests.metrics import registry as metric_registry
from tfweighted._distribute import collectives, replicas, variables


def traced(function, *data):
    specs = [tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in data]
    return tf.function(function, autograph=False).get_concrete_function(*specs).graph


def audit(function, *data):
    """Fails for an op that takes the data to the host, or a number that a TPU cannot hold."""
    for op in traced(function, *data).get_operations():
        if op.type in ("Sum", "Min", "Max") and op.inputs[0].dtype == tf.int32:
            # A shape is on the host anyway.
            assert op.inputs[0].shape.is_fully_defined(), op.name
        assert not (op.type == "PadV2" and op.inputs[0].dtype == tf.int64), op.name
        if op.type == "Const" and op.outputs[0].dtype == tf.float64:
            values = np.asarray(tf.get_static_value(op.outputs[0]))
            assert np.all(np.abs(values[np.isfinite(values)]) <= tf.float32.max), op.name


@registry.each_kind
def test_losses(entry):
    losses = [entry.make(reduction=x) for x in ("sum_by_nonzero_weights", "mean_per_example")]
    unreduced = entry.make(reduction="none")
    audit(lambda *x: [unreduced(*x), *(with_gradient(f)(*x) for f in losses)], *entry.data())


@metric_registry.each_class
def test_metrics(entry):
    audit(entry.make().update_state, *entry.data())


def test_sets_of_labels_the_head_and_the_normaliser():
    ids, scores = np.int32([[0, 1], [2, 2]]), f32(np.ones([2, 3]))
    audit(tfw.keras.RecallAtK(2).update_state, ids, scores)
    audit(lambda y, x: tfw.linear_cross_entropy(y[:, 0], x, tf.eye(3), y[:, 1]), ids, scores)
    audit(tfw.StreamingNormalize(scores[0]).update, scores)


def test_the_parts_for_reinforcement_learning(ours):
    values, weights = f32(np.ones([2, 3])), f32([1, 0])
    for function in tfw.Tally.of, tfw.global_mean, tfw.standardize:
        audit(function, values, weights)
    audit(tfw.ReturnScaler(2).__call__, values, values > 0)
    layer = ours.PopArt(3)
    layer.build(values.shape)
    audit(lambda x, w: [layer.update(x, w), layer(x)], values, weights)


def test_the_guard_of_a_saved_model_stays_on_its_device():
    def devices_of(op):
        return {x.device_type for x in kernels.get_registered_kernels_for_op(op.type).kernel}

    ops = traced(variables._device_name).get_operations()
    assert all(devices_of(op) & {"GPU", "DEFAULT"} for op in ops)


@pytest.fixture
def on_gpus():
    """Runs a function's trace as MirroredStrategy does under XLA on GPUs: without `merge_call`."""
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

    def trace(function):
        graphs = []

        def noting():
            graphs.append(tf.compat.v1.get_default_graph())
            assert tf.__internal__.distribute.strategy_supports_no_merge_call()
            function()

        compiled = tf.function(noting, jit_compile=True, autograph=False)
        with (
            mock.patch.object(mirrored_strategy, "_is_gpu_device", return_value=True),
            mock.patch.object(mirrored_run, "_is_gpu_device", return_value=True),
        ):
            traced(lambda: strategy.run(lambda: compiled()))
        return graphs[-2:]

    return strategy, trace


def test_a_step_touches_only_the_variables_of_its_own_device(on_gpus, line, ours):
    strategy, trace = on_gpus
    with strategy.scope():
        # The step counter of Keras 3's optimizers needs `merge_call`, with any model.
        dense = line.layers.Dense(1, trainable=line.__name__ == "tf_keras")
        layers = ours.StreamingNormalization(), dense
        model = ours.Sequential([line.Input([2]), *layers])
        model.compile("sgd", "mse", micro_batches=2)
        model.optimizer.build(model.trainable_variables)
    data = tf.ones([4, 2]), tf.ones([4, 1]), tf.ones([4])
    graphs = trace(lambda: model.train_step(data))
    for i, graph in enumerate(graphs):
        handles = [x for x in graph.external_captures if x.dtype == tf.resource]
        assert {x.device[-5:] for x in handles} == {f"CPU:{i}"}


def test_no_collective_is_in_a_loop_that_some_replicas_leave(on_gpus):
    def tally(x):
        return tfw.Tally(collectives.all_sum([tf.reduce_sum(x)], "")[0], None)

    for graph in on_gpus[1](lambda: tfw.accumulate_gradients(tally, tf.ones([1]), [], 3)):
        # One is in each part, also the empty ones, and one merges the tallies.
        assert [op.type for op in graph.get_operations()].count("CollectiveReduceV2") == 4


def test_both_classes_for_tpus_are_known():
    for cls in tf.distribute.TPUStrategy, tf.distribute.experimental.TPUStrategy:
        # Neither is constructed, since that would look for a TPU.
        assert replicas.is_tpu(mock.Mock(spec=cls))
