"""A position that is absent cannot affect the result, whatever it holds."""

import numpy as np
import tensorflow as tf

from tests import modes, registry
from tests.helpers import NAN, close, spoiled, with_gradient
from tests.registry import each_loss


@registry.eagerly_and_each_kind_in(modes.xla, modes.dynamic)
def test_empty_batch(entry, mode):
    y, p, w = (x[:0] for x in entry.data())
    close(mode(with_gradient(entry.make()))(y, p, w), (0, p))


@each_loss
def test_a_statically_empty_batch_survives_the_graph_optimizer(entry):
    y, p, w = (x[:0] for x in entry.data())
    close(modes.graph(with_gradient(entry.make()))(y, p, w), (0, p))


@each_loss
def test_keras_mask(entry):
    y, p, w = entry.data()
    masked = tf.constant(spoiled(p, w, NAN))
    for reduction, form in ("sum_by_nonzero_weights", tf.constant), ("mean", np.asarray):
        masked._keras_mask = form(w != 0)
        close(entry.make(reduction=reduction)(y, masked), entry.value(y, p, w != 0))


@each_loss
def test_ignore_nan(entry):
    y, p, w = entry.data()
    if entry.cls.__name__ == "CTC":  # A NaN label is padding there, and its example stays.
        close(entry.make(ignore_nan=True)(np.where(y, y, NAN), p), entry.value(y, p, 1))
        return
    labels, loss = spoiled(y.astype(np.float32), w, NAN), entry.make(ignore_nan=True)
    actual = with_gradient(loss)(labels, tf.constant(spoiled(p, w, NAN)))
    close(actual, entry.expected(y, p, w != 0))


@registry.eagerly_and_each_kind_in(modes.graph)
def test_ragged_equals_each_example_alone(entry, mode):
    y, p, _ = entry.data(shape=(3, 5, 3))
    lengths = [5, 3, 4]
    label_lengths = [3, 1, 2] if entry.cls.__name__ == "CTC" else lengths
    loss = entry.make(reduction="mean_per_example")
    rows = zip(y, label_lengths, p, lengths, strict=True)
    alone = [entry.value(y[None, :m], p[None, :n], 1) for y, m, p, n in rows]
    ragged = tf.RaggedTensor.from_tensor(y, label_lengths), tf.RaggedTensor.from_tensor(p, lengths)
    close(mode(loss)(*ragged), np.mean(alone))
