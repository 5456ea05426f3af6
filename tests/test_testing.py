"""`check_loss` finds each kind of fault. The conformance suite runs it on exact losses."""

import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests.helpers import f32

Y, P = f32(np.random.default_rng(0).uniform(size=(2, 5, 4)))
W = f32(np.arange(4) < [[4], [2], [0], [3], [1]])


class Centred(tfw.losses.WeightedLoss):
    def call(self, y_true, y_pred):
        return tf.square(y_pred - tf.reduce_mean(y_pred, 0))


class CentredGradient(tfw.losses.WeightedLoss):
    def call(self, y_true, y_pred):
        mean = tf.reduce_mean(y_pred, 0)
        return y_pred + y_true * (mean - tf.stop_gradient(mean))


class BlindSoftmax(tfw.losses.WeightedLoss):
    def call(self, y_true, y_pred):
        return -y_true * tf.nn.log_softmax(y_pred)


class DividesByLength(tfw.losses.WeightedLoss):
    def call(self, y_true, y_pred):
        return tf.square(y_pred - y_true) / y_pred.shape[1]


class LosesTheMask(tfw.losses.MeanSquaredError):
    def __call__(self, y_true, y_pred, sample_weight=None):
        return super().__call__(y_true, y_pred + 0, sample_weight)


@pytest.mark.parametrize(
    ("loss", "match"),
    [
        (Centred(), "depends on masked positions"),
        (CentredGradient(), "gradient depends on how the batch is cut"),
        (BlindSoftmax(), "depends on masked positions"),
        (DividesByLength(), "value depends on the amount of padding"),
        (LosesTheMask(), "a Keras mask is lost"),
    ],
)
def test_faults_of_own_losses(loss, match):
    with pytest.raises(AssertionError, match=match):
        tfw.testing.check_loss(loss, Y, P, W)


def test_check_loss_reports_dependence_on_split():
    with pytest.raises(AssertionError, match=r"value depends on how the batch is cut .* by 0\.\d+"):
        tfw.testing.check_loss(Centred(), Y, P)


def test_a_stock_loss(line):
    with pytest.raises(AssertionError, match=r"what absent positions hold \(nan\)"):
        tfw.testing.check_loss(line.losses.MeanSquaredError(reduction="sum"), Y, P)


def test_a_reduction_that_counts_padding_passes():
    tfw.testing.check_loss(tfw.losses.Huber(reduction="sum_over_batch_size"), Y.tolist(), P, 2.0)


def test_bad_input():
    loss = tfw.losses.Huber()
    with pytest.raises(ValueError, match="two or more rows"):
        tfw.testing.check_loss(loss, Y[:1], P[:1])
    with pytest.raises(ValueError, match="`y_pred` must be dense"):
        tfw.testing.check_loss(loss, Y, tf.RaggedTensor.from_tensor(P))
    with pytest.raises(AssertionError, match="not finite"):
        tfw.testing.check_loss(loss, Y, P * np.nan)


def test_channels_first():
    ids, logits = (
        np.int32(3 * Y[..., None].repeat(4, -1)),
        np.random.default_rng(0).normal(size=(5, 4, 4, 4)),
    )
    weights = W[..., None].repeat(4, -1)
    tfw.testing.check_loss(tfw.losses.SparseDice(True, axis=1), ids, logits, weights)
