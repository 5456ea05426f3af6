"""Every loss, with inputs and a reference. One line here gets a loss every test and benchmark."""

import dataclasses
from collections.abc import Callable

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from scipy import special

from tests import modes, oracles
from tfweighted import losses

# Each maker takes a random generator and the shape of `y_pred`, and returns labels and scores.


def reals(rng, shape):
    return rng.normal(size=shape), rng.normal(size=shape)


def positives(rng, shape):
    return rng.uniform(0.2, 3, shape), rng.uniform(0.2, 3, shape)


def counts(rng, shape):
    return rng.poisson(2, shape).astype(float), rng.normal(size=shape)


def bits(rng, shape):
    return rng.integers(2, size=shape).astype(float), rng.normal(size=shape)


def bit_chances(rng, shape):
    return bits(rng, shape)[0], rng.uniform(0.05, 0.95, shape)


def ids(rng, shape):
    return rng.integers(shape[-1], size=shape[:-1]), rng.normal(size=shape)


def id_chances(rng, shape):
    y, logits = ids(rng, shape)
    return y, special.softmax(logits, -1)


def rows(rng, shape):
    y, logits = ids(rng, shape)
    return (y[..., None] == np.arange(shape[-1])).astype(float), logits


def row_chances(rng, shape):
    return id_chances(rng, shape)[1], id_chances(rng, shape)[1]


def soft_rows(rng, shape):
    return id_chances(rng, shape)[1], rng.normal(size=shape)


def pairs(rng, shape):
    return rng.normal(size=shape[:-1]), rng.uniform(0.2, 3, (*shape[:-1], 2))


def boxes(rng, shape):
    corners = rng.uniform(0.1, 1, (2, *shape[:-1], 2, 2)).cumsum(-2)
    return tuple(corners.reshape(2, *shape[:-1], 4))


def transcripts(rng, shape):
    batch, frames, classes = shape
    y = rng.integers(1, classes, (batch, (frames + 1) // 2))
    lengths = rng.integers(y.shape[1] + 1, size=(batch, 1))
    return y * (np.arange(y.shape[1]) < lengths), rng.normal(size=shape)


# These labels and predictions are out of range for some or all of the losses that use a maker.
BAD_VALUES = {
    (positives, "label"): [-1],
    (positives, "prediction"): [-1],
    (counts, "label"): [-1],
    (bits, "label"): [255],
    (bit_chances, "label"): [255],
    (bit_chances, "prediction"): [7],
    (ids, "label"): [-1, 999],
    (id_chances, "label"): [999],
    (id_chances, "prediction"): [7],
    (row_chances, "prediction"): [7, -1],
    (transcripts, "label"): [999],
}


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    cls: Callable
    maker: Callable
    formula: Callable
    options: dict
    # Scores whole examples, so that weights per position mean something else.
    per_example: bool

    def __str__(self):
        return "-".join([self.cls.__name__, *self.options])

    def make(self, **options):
        return self.cls(**self.options, **options)

    def data(self, shape=(4, 3, 3), seed=0, dtype=np.float32):
        """Labels, predictions, and weights of which about a third are zero."""
        rng = np.random.default_rng(seed)
        y, p = self.maker(rng, shape)
        w = rng.uniform(0.5, 2, shape[:1] if self.per_example else shape[:-1])
        w[rng.random(w.shape) < 0.3] = 0
        w[1:2] = 0
        return y.astype(dtype if y.dtype == float else np.int32), p.astype(dtype), w.astype(dtype)

    def value(self, y, p, w, reduction="sum_by_nonzero_weights"):
        values = self.formula(y.astype(float), p.astype(float), **self.options)
        if reduction in ("sum", "none") and values.ndim == p.ndim:
            values = values.mean(-1)
        return oracles.reduce(values, w, reduction)

    def expected(self, y, p, w, reduction="sum_by_nonzero_weights"):
        """The reference's value and gradient."""

        def value(p):
            return self.value(y, p, w, reduction)

        return value(p), oracles.gradient(value, p)


def entry(cls, maker, formula, per_example=False, **options):
    return Entry(cls, maker, formula, options, per_example)


class CubedError(losses.WeightedLoss):
    """Stands for users' own losses, with one value per element."""

    def call(self, y_true, y_pred):
        return abs(y_pred - y_true) ** 3


class Distance(losses.WeightedLoss):
    """Stands for users' own losses, with one value per position and a kink at zero error."""

    def call(self, y_true, y_pred):
        return tf.norm(y_pred - y_true, axis=-1)


class Listwise(losses.WeightedLoss):
    """Stands for users' own losses that pool an axis under the mask."""

    def call(self, y_true, y_pred, mask):
        log_p = tf.nn.log_softmax(tf.where(mask, y_pred, -1e9))
        return -tf.reduce_sum(tf.where(mask, y_true * log_p, 0), -1)


class Brier(losses.WeightedLoss):
    """Stands for users' own losses on class ids, and for those that ask to be compiled."""

    label_kind = "class_ids"
    jit_compile = True

    def call(self, y_true, y_pred):
        labels = tf.one_hot(y_true, tf.shape(y_pred)[-1], dtype=y_pred.dtype)
        return tf.reduce_sum(tf.square(y_pred - labels), -1)


def Function(**options):
    """Stands for functions that were written for Keras."""
    return losses.from_function(tf_keras.losses.mean_squared_error, **options)


def Sum(name=None, **options):
    return losses.Sum([losses.Huber(**options), losses.LogCosh(**options)], [1, 0.5], name)


L, o = losses, oracles
LOSSES = [
    entry(L.MeanAbsoluteError, reals, lambda y, p: abs(p - y)),
    entry(L.MeanSquaredError, reals, lambda y, p: (p - y) ** 2),
    entry(L.MeanAbsolutePercentageError, positives, lambda y, p: 100 * abs(p / y - 1)),
    entry(L.MeanSquaredLogarithmicError, positives, lambda y, p: (np.log1p(p) - np.log1p(y)) ** 2),
    entry(L.Huber, reals, o.huber, delta=0.7),
    entry(L.LogCosh, reals, lambda y, p: np.log(np.cosh(p - y))),
    entry(L.Pinball, pairs, o.pinball, quantile=(0.1, 0.8)),
    entry(L.Poisson, positives, lambda y, p: p - y * np.log(p)),
    entry(L.Poisson, counts, lambda y, p, log_input: np.exp(p) - y * p, log_input=True),
    entry(L.Tweedie, positives, o.tweedie, power=1.3),
    entry(L.Tweedie, counts, o.tweedie, log_input=True, power=1.6),
    entry(L.GaussianNLL, pairs, o.gaussian),
    entry(L.CosineSimilarity, reals, o.cosine),
    entry(L.GIoU, boxes, o.giou),
    entry(L.LogLoss, bit_chances, o.log_loss),
    entry(L.BinaryCrossentropy, bits, o.binary, from_logits=True),
    entry(L.BinaryCrossentropy, bit_chances, o.binary, label_smoothing=0.1),
    entry(L.BinaryFocalCrossentropy, bits, o.binary, from_logits=True, gamma=2.0),
    entry(L.CategoricalCrossentropy, rows, o.categorical, from_logits=True),
    entry(L.CategoricalCrossentropy, row_chances, o.categorical, label_smoothing=0.1),
    entry(
        L.CategoricalFocalCrossentropy, rows, o.categorical, from_logits=True, alpha=0.3, gamma=2
    ),
    entry(L.KLDivergence, row_chances, lambda y, p: special.rel_entr(y, p).sum(-1)),
    entry(
        L.KLDivergence,
        soft_rows,
        lambda y, p, from_logits: special.rel_entr(y, special.softmax(p, -1)).sum(-1),
        from_logits=True,
    ),
    entry(L.SparseCategoricalCrossentropy, ids, o.sparse, from_logits=True),
    entry(L.SparseCategoricalCrossentropy, id_chances, o.sparse, label_smoothing=0.1),
    entry(
        L.SparseCategoricalFocalCrossentropy, ids, o.sparse, from_logits=True, alpha=0.3, gamma=1.5
    ),
    entry(L.CategoricalGeneralizedCrossEntropy, id_chances, o.generalized, q=0.7),
    entry(L.Hinge, bits, o.hinge),
    entry(L.SquaredHinge, bits, lambda y, p: o.hinge(y, p) ** 2),
    entry(L.CategoricalHinge, rows, o.categorical_hinge),
    entry(L.Contrastive, bit_chances, o.contrastive, margin=0.6),
    entry(L.Dice, bit_chances, o.tversky, per_example=True),
    entry(L.Tversky, bit_chances, o.tversky, per_example=True, alpha=0.3, beta=0.7),
    entry(L.SparseDice, ids, o.sparse_tversky, per_example=True, from_logits=True),
    entry(L.SparseTversky, id_chances, o.sparse_tversky, per_example=True, alpha=0.3, smooth=1.0),
    entry(Sum, reals, lambda y, p: o.huber(y, p) + 0.5 * np.log(np.cosh(p - y))),
    entry(L.CTC, transcripts, o.ctc, per_example=True),
]
OWN_LOSSES = [
    entry(CubedError, reals, lambda y, p: abs(p - y) ** 3),
    entry(Distance, reals, lambda y, p: np.linalg.norm(p - y, axis=-1)),
    entry(Listwise, soft_rows, o.listwise),
    entry(Brier, ids, lambda y, p: ((p - o.one_hot(y, p)) ** 2).sum(-1)),
    entry(Function, reals, lambda y, p: ((p - y) ** 2).mean(-1)),
]

each_loss = pytest.mark.parametrize("entry", LOSSES + OWN_LOSSES, ids=str)


def each(*makers):
    """Runs a test for each built-in loss whose data comes from one of the makers."""
    return pytest.mark.parametrize("entry", [x for x in LOSSES if x.maker in makers], ids=str)


# One loss for each way through the pipeline. The code before and after a formula is shared, so
# these stand for the rest where a test of that code is slow.
_ONE_OF_EACH_KIND = {
    "Huber-delta",
    "Pinball-quantile",
    "BinaryCrossentropy-from_logits",
    "CategoricalCrossentropy-from_logits",
    "SparseCategoricalCrossentropy-from_logits",
    "Dice",
    "CTC",
    "Distance",
}
KINDS = [entry for entry in LOSSES + OWN_LOSSES if str(entry) in _ONE_OF_EACH_KIND]
each_kind = pytest.mark.parametrize("entry", KINDS, ids=str)


def eagerly_and_each_kind_in(*other_modes, entries=LOSSES + OWN_LOSSES):
    """Runs a test eagerly for each loss, and in the other modes for one loss of each kind."""
    cases = [(entry, modes.eager) for entry in entries]
    cases += [(entry, mode) for entry in entries if entry in KINDS for mode in other_modes]
    return pytest.mark.parametrize(
        ("entry", "mode"), cases, ids=lambda x: getattr(x, "__name__", str(x))
    )
