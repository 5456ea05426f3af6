"""A small model with most of what `fit` must handle, and its float64 NumPy twin."""

import functools

import numpy as np
import tensorflow as tf

import tfweighted as tfw
from tests import oracles
from tests.helpers import NAN, f32

rng = np.random.default_rng(0)
ROWS, BATCH, RATE = 11, 5, 0.3
IDS, KINDS = rng.integers(5, size=(ROWS, 4)), rng.integers(3, size=(ROWS, 4))
WEIGHTS = f32(rng.uniform(0.5, 2, (ROWS, 4)) * (np.arange(4) < rng.integers(5, size=(ROWS, 1))))
VALUES = f32(np.where(WEIGHTS[..., None], rng.normal(size=(ROWS, 4, 2)), NAN))
SENSORS = f32(rng.normal(50, 5, (ROWS, 4, 2)))
SHAPES = [(5, 2), (2, 2), (2, 3)]
START = rng.normal(size=20)
DATA = (IDS, SENSORS), (VALUES, KINDS), (WEIGHTS, f32(WEIGHTS < 1.5))


def dataset():
    return tf.data.Dataset.from_tensor_slices(DATA).batch(BATCH)


def unflatten(parameters):
    return [x.reshape(s) for x, s in zip(np.split(parameters, [10, 14]), SHAPES, strict=True)]


def parameters_of(model):
    layers = (model.get_layer(name) for name in ("embedding", "value", "kind"))
    return np.concatenate([layer.get_weights()[0] for layer in layers], axis=None)


def build(line, optimizer=None, **options):
    """Sparse gradients, a normaliser, two weighted heads, a regulariser and an added loss."""

    class Mix(line.layers.Layer):
        def call(self, inputs):
            hidden = tf.tanh(inputs[0] + inputs[1])
            self.add_loss(0.1 * tf.reduce_mean(tf.square(hidden)))
            return hidden

    ours = getattr(tfw, line.__name__)
    inputs = line.Input((4,), dtype="int64"), line.Input((4, 2))
    embedded = line.layers.Embedding(5, 2, name="embedding")(inputs[0])
    hidden = Mix()([embedded, ours.StreamingNormalization(name="normalize")(inputs[1])])
    penalty = line.regularizers.L2(0.01)
    value = line.layers.Dense(2, use_bias=False, kernel_regularizer=penalty, name="value")(hidden)
    kind = line.layers.Dense(3, use_bias=False, name="kind")(hidden)
    model = ours.Model(inputs, (value, kind))
    for name, weights in zip(("embedding", "value", "kind"), unflatten(START), strict=True):
        model.get_layer(name).set_weights([weights])
    losses = [tfw.losses.MeanSquaredError(), tfw.losses.SparseCategoricalCrossentropy(True)]
    model.compile(optimizer or line.optimizers.SGD(RATE), losses, loss_weights=[1, 0.5], **options)
    return model


def terms(parameters, rows, seen):
    """The (sum, count) of each term on `rows`, once the normaliser has had the rows `seen`."""
    table, value, kind = unflatten(parameters)
    history = SENSORS[seen].astype(float).reshape(-1, 2)
    hidden = np.tanh(table[IDS[rows]] + (SENSORS[rows] - history.mean(0)) / history.std(0, ddof=1))
    first, second = (w[rows] for w in DATA[2])
    errors = (hidden @ value - VALUES[rows]) ** 2
    surprise = oracles.sparse(KINDS[rows], hidden @ kind, from_logits=True)
    added = 0.1 * np.mean(hidden**2) + 0.01 * np.sum(value**2)
    return np.array(
        [
            [oracles.reduce(errors, first, "sum"), 2 * np.count_nonzero(first)],
            [oracles.reduce(surprise, second, "sum"), np.count_nonzero(second)],
            [added * len(rows), len(rows)],
        ]
    )


def logs(terms):
    value, kind, added = terms[:, 0] / np.maximum(terms[:, 1], 1)
    return {"loss": value + 0.5 * kind + added, "value_loss": value, "kind_loss": kind}


@functools.cache
def reference(epochs):
    """Whole-batch SGD. Returns the parameters, the last epoch's logs and its validation logs."""
    parameters, seen, everything = START, [], list(range(ROWS))
    for _ in range(epochs):
        epoch = 0
        for start in range(0, ROWS, BATCH):
            rows = everything[start : start + BATCH]
            seen = seen + rows
            epoch += terms(parameters, rows, seen)
            step = oracles.gradient(lambda p: logs(terms(p, rows, seen))["loss"], parameters)  # noqa: B023
            parameters = parameters - RATE * step
    return parameters, logs(epoch), logs(terms(parameters, everything, seen))
