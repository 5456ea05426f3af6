"""Extreme input that only some losses can meet."""

import numpy as np
import pytest
import tensorflow as tf

from tests import modes, oracles, registry
from tests.helpers import INF, close, f32, with_gradient
from tfweighted import losses

pytestmark = pytest.mark.optimized_xla


def finite(results):
    return all(np.isfinite(x).all() for x in results)


@registry.eagerly_and_each_kind_in(
    modes.graph,
    modes.xla,
    entries=[
        entry
        for entry in registry.LOSSES
        # An empty class would be one more score of `SparseDice`.
        if entry.maker in (registry.rows, registry.soft_rows, registry.ids, registry.transcripts)
        and entry.cls is not losses.SparseDice
    ],
)
def test_a_forbidden_class_is_as_if_it_did_not_exist(entry, mode):
    y, p, w = entry.data()
    smoothing = {"label_smoothing": 0.2} if "label_smoothing" in entry.make().get_config() else {}
    run = with_gradient(entry.make(**smoothing))

    def extended(x, value):
        return np.pad(x, [(0, 0), (0, 0), (0, 1)], constant_values=value)

    value, gradient = modes.eager(run)(y, p, w)
    y = extended(y, 0) if y.ndim == p.ndim else y
    close(mode(run)(y, extended(p, -INF), w), (value, extended(gradient, 0)))


def test_confidently_wrong_logits_keep_their_gradient(mode):
    run = mode(with_gradient(losses.BinaryCrossentropy(from_logits=True, reduction="none")))
    close(run(f32([0, 1, 1]), f32([1e4, -1e4, 0])), ([1e4, 1e4, np.log(2)], [1, -1, -0.5]))
    run = mode(with_gradient(losses.CategoricalFocalCrossentropy(1.0, from_logits=True)))
    close(run(f32([[1, 0]]), f32([[0, 1e4]])), (1e4, [[-1, 1]]))


@pytest.mark.parametrize("mode", [modes.eager, modes.graph], ids=lambda mode: mode.__name__)
@pytest.mark.parametrize(
    ("loss", "activation", "labels"),
    [
        (losses.BinaryCrossentropy, "sigmoid", [[1.0, 1.0]]),
        (losses.CategoricalCrossentropy, "softmax", [[1.0, 0.0]]),
        (losses.SparseCategoricalCrossentropy, "softmax", [0]),
    ],
)
def test_a_saturated_activation_keeps_its_gradient(line, mode, loss, activation, labels):
    def through(y, logits):
        return loss()(y, line.layers.Activation(activation)(logits))

    data = np.array(labels), f32([[-100, 100]])
    close(mode(with_gradient(through))(*data), mode(with_gradient(loss(from_logits=True)))(*data))


@pytest.mark.parametrize("mode", [modes.eager, modes.graph], ids=lambda mode: mode.__name__)
def test_logits_are_recovered_only_from_the_matching_activation(line, mode):
    y, logits = registry.rows(np.random.default_rng(0), (2, 3, 3))
    for loss, activation in [
        (losses.BinaryCrossentropy(), line.activations.softmax),
        (losses.CategoricalCrossentropy(), line.activations.sigmoid),
        (losses.CategoricalCrossentropy(axis=1), line.activations.softmax),
        (losses.CategoricalCrossentropy(axis=1), lambda x: line.activations.softmax(x, axis=1)),
    ]:
        actual = mode(lambda x, loss=loss, activation=activation: loss(y, activation(x)))(logits)
        close(actual, loss(y, activation(tf.constant(logits)).numpy()))


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16], ids=lambda dtype: dtype.name)
def test_large_class_ids_with_half_precision(mode, dtype):
    logits = np.zeros((1, 50_300), dtype.as_numpy_dtype)
    logits[0, 50_257] = 64
    loss = losses.SparseCategoricalCrossentropy(from_logits=True)
    close(mode(loss)(np.array([50_257]), logits), 0)
    with pytest.raises(ValueError, match="Pass integer labels"):
        mode(loss)(np.array([50_257], dtype.as_numpy_dtype), logits)


@pytest.mark.parametrize("power", [-1, 0, 1, 1.5, 2, 3])
def test_tweedie_powers(power):
    y, p = np.array([0.5 * (power >= 2), 1, 3.0]), np.array([0.5, 2, 3.5])

    def value(p):
        return oracles.tweedie(y, p, power).mean()

    actual = modes.eager(with_gradient(losses.Tweedie(power)))(y, p)
    close(actual, (value(p), oracles.gradient(value, p)))


def test_a_collapsed_variance_can_recover():
    value, gradient = modes.eager(with_gradient(losses.GaussianNLL()))(f32([1]), f32([[0, 0]]))
    close(value, oracles.gaussian(1, np.array([0, 1e-6])))
    assert gradient[0, 1] < 0


@pytest.mark.parametrize("loss", [losses.CosineSimilarity(), losses.GIoU(), losses.Dice()])
def test_zero_vectors_and_empty_boxes(mode, loss):
    zeros = np.zeros((2, 4), np.float32)
    assert finite(mode(with_gradient(loss))(zeros, zeros))
    assert finite(mode(with_gradient(loss))(zeros + 1, zeros))


def test_hinge_labels_do_not_depend_on_the_rest_of_the_batch():
    close(losses.Hinge(reduction="none")([0, -1], [0.5, 0.5]), [1.5, 1.5])


@pytest.mark.parametrize("power", [-1, 1, 1.01, 1.5, 1.99, 2, 3])
def test_tweedie_keeps_its_digits_near_the_label(mode, power):
    y, p = f32([1e5, 1000, 0.01]), f32([1e5, 1100, 0.009])
    values, slopes = mode(with_gradient(losses.Tweedie(power, "none")))(y, p)
    y, p = y.astype(float), p.astype(float)
    assert values[0] == 0
    np.testing.assert_allclose(values[1:], oracles.tweedie(y, p, power)[1:], 1e-5)
    np.testing.assert_allclose(slopes[1:], (2 * (p - y) / p**power)[1:], 1e-5)


def test_a_log_variance_far_below_its_floor_is_raised_to_it(mode):
    loss = with_gradient(losses.GaussianNLL(log_variance=True))
    close(mode(loss)(f32([0]), f32([[0, -1e9]])), (0.5 * np.log(2 * np.pi * 1e-6), [[0, 0.5]]))
