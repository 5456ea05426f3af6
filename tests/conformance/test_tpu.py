"""The two strongest checks for TPUStrategy that a CPU can make."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.framework import kernels

import tfweighted as tfw
from tests import modes, oracles, registry
from tests.helpers import NAN, close, f32, with_gradient
from tests.metrics import registry as metric_registry
from tests.registry import each_loss
from tfweighted._distribute import replicas

# Rewritten by the TPU compiler, or inlined before it runs.
STRUCTURAL = {"TPUReplicatedInput", "TPUReplicatedOutput", "TPUReplicateMetadata", "Placeholder"}
STRUCTURAL |= {"TPUCompilationResult", "CrossReplicaSum", "NoOp", "Const", "Assert"}
SUMMABLE = {tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.int32, tf.uint32}


class TpuReplica(tf.distribute.ReplicaContext):
    """One of two replicas, which sums as TPUStrategy does."""

    num_replicas_in_sync = 2

    @property
    def replica_id_in_sync_group(self):
        # No replica of a TPU knows its number while it is being traced.
        return xla.replica_id()

    def all_reduce(self, reduce_op, value, options=None):
        return tf.compat.v1.tpu.cross_replica_sum(value)


def audit(build, *data):
    """Traces `build()(*data)` for a TPU, checks its ops, and counts its all-reduces."""
    tf.function(tf.identity, jit_compile=True)(1.0)  # XLA registers its kernels on first use.

    def trace(*inputs):
        def replica(*inputs):
            with TpuReplica(tf.distribute.get_strategy(), 0):
                return tf.nest.flatten(function(*inputs))

        return tf.compat.v1.tpu.replicate(replica, [inputs, inputs])

    function = build()
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in data]
    graph = tf.function(trace, autograph=False).get_concrete_function(*specs).graph
    definition = graph.as_graph_def()
    nodes = [*definition.node, *(n for f in definition.library.function for n in f.node_def)]
    for op in {node.op for node in nodes} - STRUCTURAL:
        devices = {k.device_type for k in kernels.get_registered_kernels_for_op(op).kernel}
        assert "XLA_CPU_JIT" in devices, op
    ops = graph.get_operations()
    assert all(
        x.shape.rank is not None for op in ops if op.type not in STRUCTURAL for x in op.outputs
    )
    sums = [op.inputs[0] for op in ops if op.type == "CrossReplicaSum"]
    assert all(x.dtype in SUMMABLE and x.shape.is_fully_defined() for x in sums)
    return len(sums)


def padded(function, *data, rows=3):
    """Runs under XLA as a TPU runs a short last batch: padded, with its true size on the side."""

    def spoil(x):
        x = x.copy()
        x[rows:] = NAN if x.dtype.kind == "f" else 99
        return x

    def run(rows, *inputs):
        short = [xla.set_dynamic_dimension_size(x, 0, rows) for x in inputs]
        for x, full in zip(short, inputs, strict=True):
            x.set_shape([None, *full.shape[1:]])
        return function(*short)

    return tf.function(run, jit_compile=True, autograph=False)(tf.constant(rows), *map(spoil, data))


@each_loss
def test_a_loss_traces_for_tpu_with_one_all_reduce(entry):
    assert audit(lambda: with_gradient(entry.make()), *entry.data()) == 1


@pytest.mark.slow
@each_loss
def test_a_loss_on_a_padded_batch(entry):
    y, p, w = entry.data((5, 3, 3))
    close(padded(with_gradient(entry.make()), y, p, w), entry.expected(y[:3], p[:3], w[:3]))


@registry.each_kind
def test_the_other_denominators_on_a_padded_batch(entry):
    y, p, w = entry.data((5, 3, 3))
    losses = [entry.make(reduction=reduction) for reduction in oracles.MEANS]

    def step(y, p, w):
        return [loss(y, p, w) for loss in losses[1:]], losses[0](y, p)

    others, unweighted = padded(step, y, p, w)
    y, p, w = y[:3], p[:3], w[:3]
    close(others, [entry.value(y, p, w, reduction) for reduction in oracles.MEANS[1:]])
    close(unweighted, entry.value(y, p, 1))


X, W = f32(np.random.default_rng(0).normal(size=(5, 2))), f32([1, 0, 2, 1, 1])


def aggregate(x, w):
    return tfw.aggregate_losses(x, w, regularization_loss=1.0).total_loss


def test_aggregate_losses():
    assert audit(lambda: aggregate, X, W) == 1
    close(padded(aggregate, X, W), 1 + np.mean(X[:3] * W[:3, None]))


@pytest.mark.parametrize("weighted", [False, True])
def test_the_normaliser(weighted):
    def build():
        normalize = tfw.StreamingNormalize(X[0])

        def step(x, w):
            normalize.update(x, w != 0 if weighted else None)
            return normalize.transform(x)

        return step

    assert audit(build, X, W) == 1
    seen = X[[0, 2]] if weighted else X[:3]
    close(padded(build(), X, W), (X[:3] - seen.mean(0)) / seen.std(0, ddof=1))


@pytest.mark.parametrize("function", [tfw.global_mean, tfw.standardize])
def test_statistics_of_one_batch(function):
    def squares(x, w):
        return tf.reduce_sum(function(x, w) ** 2)

    step = with_gradient(lambda w, x: squares(x, w))
    assert (audit(lambda: squares, X, W), audit(lambda: step, W, X)) == (1, 2)
    close(padded(step, W, X), step(W[:3], tf.constant(X[:3])))


def test_the_return_scaler():
    def build():
        two_replicas = mock.Mock(num_replicas_in_sync=2)
        with mock.patch.object(tf.distribute, "get_strategy", return_value=two_replicas):
            return tfw.ReturnScaler(len(X))

    # One all-reduce gathers the steps, and one merges the statistics. Its batches are never short.
    assert audit(build, X, X > 0) == 2
    close(modes.xla(tfw.ReturnScaler(len(X)))(X, X > 0), tfw.ReturnScaler(len(X))(X, X > 0))


def test_popart(ours):
    def build():
        layer = ours.PopArt(2)
        layer.build(X.shape)
        layer.kernel.assign(tf.eye(2))

        def step(x, w):
            layer.update(x, w != 0)
            return layer(x), layer.normalizer.mean

        return step

    assert audit(build, X, W) == 1
    close(tuple(padded(build(), X, W)), (X[:3], X[[0, 2]].mean(0)))


def test_a_tally_of_finished_values():
    def mean(x, w):
        return tfw.Tally.of(x, w).result()

    assert audit(lambda: mean, X, W) == 0
    close(padded(mean, X, W), np.mean(X[[0, 2]] * W[[0, 2], None]))


def test_in_batch_negatives(monkeypatch):
    def with_ids(queries, keys, w, ids):
        return tfw.in_batch_softmax(queries, keys, w, key_ids=ids)

    step, data = with_gradient(with_ids), (X, X, W, np.int64([1, 1, 2, 3, 4]))
    close(padded(step, *data), modes.eager(step)(*(x[:3] for x in data)))
    monkeypatch.setattr(replicas, "is_tpu", lambda strategy: True)
    # These are for the ids, the keys, their biases, the denominator and the keys' gradient.
    assert audit(lambda: step, *data) == 5
    with (
        pytest.raises(ValueError, match="On a TPU, `queries` must have a fixed number of rows"),
        TpuReplica(tf.distribute.get_strategy(), 0),
    ):
        modes.any_batch(step)(*data)


def test_the_fused_head():
    (entry,) = [e for e in registry.LOSSES if str(e) == "SparseCategoricalCrossentropy-from_logits"]
    y, p, w = entry.data((5, 3, 3))
    step = with_gradient(lambda y, p, w: tfw.linear_cross_entropy(y, p, tf.eye(3), w))
    assert audit(lambda: step, y, p, w) == 1
    close(padded(step, y, p, w), entry.expected(y[:3], p[:3], w[:3]))


@metric_registry.each_class
def test_a_metric_traces_for_tpu_and_skips_its_padding(entry):
    metric, data = entry.make(), entry.data(shape=(5, 3))
    # A state that takes its shape from the first batch must exist before XLA sees it.
    metric.update_state(*data)
    metric.reset_state()

    def update(*inputs):
        metric.update_state(*inputs)
        return metric.result()

    close(padded(update, *data), entry.expected(*(x[:3] for x in data)))
    if not metric._merge:
        assert audit(lambda: update, *data) == 0
