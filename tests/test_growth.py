"""Memory and programs grow with the job, and not with its padding or its history."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests import modes
from tests.helpers import close, f32
from tfweighted import losses
from tfweighted._jit import door

# Padded to its longest row, this would take 4 TB.
LENGTHS = np.array([1_000_000] + [1] * 1_000_000)
VALUES = f32(np.random.default_rng(0).normal(size=LENGTHS.sum()))
ROW_WEIGHTS = f32(np.arange(len(LENGTHS)) % 3 + (np.arange(len(LENGTHS)) == 0))
WEIGHTS = np.repeat(ROW_WEIGHTS, LENGTHS)


def ragged(flat):
    return tf.RaggedTensor.from_row_lengths(flat, LENGTHS)


def fed(metric):
    def result(*given):
        metric.reset_state()
        return metric(*given)

    return result


def updated(x, w):
    normalize = tfw.StreamingNormalize(0.0)
    normalize.update(x, w)
    return normalize.variance


@pytest.mark.parametrize("weights", [ROW_WEIGHTS, ragged(WEIGHTS)], ids=["rows", "ragged"])
def test_very_unequal_ragged_rows(weights):
    ids, logits = np.int32(VALUES > 0.5), np.stack([0 * VALUES, VALUES], -1)
    for function, flat in [
        (losses.MeanSquaredError(), (0 * VALUES, VALUES)),
        (losses.SparseCategoricalCrossentropy(True, reduction="sum"), (ids, logits)),
        (fed(tfw.keras.MeanAbsoluteError()), (0 * VALUES, VALUES)),
        (fed(tfw.keras.F1Score("macro")), (ids, logits)),
        (fed(tfw.keras.Mean()), (VALUES,)),
        (tfw.compute_weighted_loss, (VALUES**2,)),
        (updated, (VALUES,)),
    ]:
        close(function(*map(ragged, flat), weights), function(*flat, WEIGHTS), 1e-4)


def test_weights_must_match_the_ragged_rows(mode):
    x = tf.ragged.constant([[1.0], [2.0, 3.0], []])
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError)):
        mode(lambda w: losses.MeanSquaredError()(x, x, w))(f32([1, 2]))


def test_eager_logits_do_not_keep_their_kernel(line, ours):
    features = tf.ones([1, 4])
    logits, reference = ours.VocabularyHead(9)(features), weakref.ref(features)
    del features
    gc.collect()
    assert reference() is None
    assert not hasattr(logits, "projection")


def test_a_template_of_many_tensors_compiles_only_what_differs():
    modes.forget_kernels()
    normalize = tfw.StreamingNormalize({str(i): tf.zeros(1 + i % 2) for i in range(100)})
    for x in range(4):
        normalize.update({str(i): tf.fill([3, 1 + i % 2], 2.0 * x) for i in range(100)})
    close(normalize.mean["99"], [3, 3])
    assert max(len(call.slots()) for call, _ in door._kernels) == 4


def traced_step(micro_batches, outputs=1, **options):
    """A step on an embedding and a layer of 97 units, and its variables."""
    layers = [keras.layers.Embedding(50, 8), keras.layers.Dense(97, "tanh")]
    model, loss = keras.Sequential([keras.Input([3]), *layers]), losses.MeanSquaredError()

    def tallies(ids):
        y_pred = model(ids)
        return [loss.tally(0 * y_pred + i, y_pred, ids > i) for i in range(outputs)]

    def step(ids):
        return tfw.accumulate_gradients(tallies, ids, model.trainable_weights, micro_batches)[1][1]

    spec = tf.TensorSpec([None, 3], tf.int32)
    return tf.function(step, input_signature=[spec], autograph=False, **options)


def op_types(function):
    graph = function.get_concrete_function().graph.as_graph_def()
    return [x.op for x in (*graph.node, *(n for f in graph.library.function for n in f.node_def))]


def test_the_graph_does_not_grow_with_the_parts():
    assert len(op_types(traced_step(256))) == len(op_types(traced_step(2)))


def test_there_is_one_backward_pass_however_many_outputs():
    assert op_types(traced_step(2, outputs=5)).count("TanhGrad") == 1


def test_xla_holds_one_part_of_a_batch_of_unknown_size():
    compiled = traced_step(8, jit_compile=True).experimental_get_compiler_ir
    program = compiled(tf.zeros([64, 3], tf.int32))("optimized_hlo")
    assert "[8,3,97]" in program or "[24,97]" in program
    assert "[64,3,97]" not in program and "[192,97]" not in program


@pytest.mark.parametrize(
    "loss", [losses.MeanSquaredError(reduction="sum"), losses.CosineSimilarity()]
)
def test_a_trailing_one_does_not_join_rows_that_the_loss_compares_over(loss):
    y_true, y_pred = f32([[1, 0], [0, 3]]), f32([[[1], [1]], [[2], [2]]])
    close(loss(*map(tf.RaggedTensor.from_tensor, (y_true, y_pred))), loss(y_true, y_pred))
