"""Input as users have it gives the result of clean input."""

import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests import modes
from tests.helpers import close, with_gradient
from tests.registry import each_loss


@each_loss
@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16], ids=lambda dtype: dtype.name)
def test_half_precision_is_computed_in_float32(entry, dtype):
    y, p, w = entry.data(dtype=dtype.as_numpy_dtype)
    value, gradient = modes.eager(with_gradient(entry.make()))(y, p, w)
    assert (value.dtype, gradient.dtype) == (tf.float32, dtype)
    close(value, entry.value(y, p, w))
    close(gradient, entry.expected(y, p, w)[1], 1e-2)


@each_loss
def test_float64_stays_float64(entry):
    y, p, w = entry.data(dtype=np.float64)
    value = entry.make()(y.tolist(), p, w.tolist())
    assert value.dtype == tf.float64
    close(value, entry.value(y, p, w), 1e-6)  # Keras's ε of 1e-7 is part of some formulas.
    close(value, entry.make()(y, p, w), 1e-14)
    assert entry.make(dtype="float64")(*entry.data()).dtype == tf.float64


@each_loss
def test_containers_and_weight_types(entry):
    y, p, w = entry.data()
    loss, mask = entry.make(), w != 0
    close(loss(y.tolist(), p.tolist(), w.tolist()), entry.value(y, p, w))
    close(loss(tf.Variable(y), tf.Variable(p), tf.Variable(w)), entry.value(y, p, w))
    for weights in mask, mask.tolist(), mask.astype(np.uint8), mask.astype(float), mask[..., None]:
        close(loss(y, p, weights), entry.value(y, p, mask))


@each_loss
def test_label_types(entry):
    y, p, w = entry.data()
    whole = [np.uint8, np.int64, np.float16] if np.all(y == y.astype(np.uint8)) else []
    binary = [bool] if np.all(y == y.astype(bool)) else []
    for dtype in [np.float64, *whole, *binary]:
        close(entry.make()(y.astype(dtype), p, w), entry.value(y, p, w))
    if entry.cls.__name__ != "CTC":
        close(entry.make()(y[..., None], p, w), entry.value(y, p, w))


def test_a_loss_scale_saves_gradients_that_float16_cannot_hold(any_mode):
    def gradient(y, p, w):
        with tf.GradientTape() as tape:
            tape.watch(p)
            scaled = 2.0**30 * tfw.losses.MeanAbsoluteError()(y, p, w)
        return tape.gradient(scaled, p)

    data = np.zeros(2), np.ones(2, np.float16), np.full(2, 2.0**-30)
    close(any_mode(gradient)(*data), [0.5, 0.5])
