"""Small inputs whose answers can be worked out on paper."""

from math import log

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import INF, NAN, close, f32, on_replicas, with_gradient
from tfweighted import losses


@pytest.mark.parametrize(
    ("errors", "weights", "reduction", "expected"),
    [
        ([2, 4, 9], [1, 1, 0], "sum_by_nonzero_weights", 3),
        ([2, 4, 9], [1, 1, 0], "sum_over_batch_size", 2),
        ([2, 4, 9], [1, 3, 0], "sum_by_nonzero_weights", 7),
        ([2, 4, 9], [1, 3, 0], "mean_with_sample_weight", 3.5),
        ([2, 4, 9], [1, -1, 0], "none", [2, -4, 0]),
        ([[1, 1], [4, 4]], [[1], [3]], "mean_with_sample_weight", 3.25),
        ([[1, 2], [3, 4]], [[1, 0], [1, 0]], "sum_by_nonzero_weights", 2),
        ([[1, 2], [3, 4]], [1, 0], "sum", 1.5),
        ([[1, 2, 3], [6, 9, 9]], [[1, 1, 1], [1, 0, 0]], "none", [2, 6]),
        (5, 2, "sum_by_nonzero_weights", 10),
    ],
)
def test_weights_and_reductions(mode, errors, weights, reduction, expected):
    loss, errors = losses.MeanAbsoluteError(reduction=reduction), f32(errors)
    close(mode(loss)(np.zeros_like(errors), errors, f32(weights)), expected)


@pytest.mark.parametrize(
    ("reduction", "expected"),
    [
        ("sum_by_nonzero_weights", 3),
        ("sum_over_batch_size", 3),
        ("mean_per_example", 4),
        ("sum", 8),
    ],
)
def test_ragged(reduction, expected):
    errors = tf.ragged.constant([[1.0, 2.0, 3.0], [6.0]])
    loss = losses.MeanAbsoluteError(reduction=reduction)
    close(loss(0 * errors, errors), expected)
    close(loss(0 * errors, errors.to_tensor(NAN, [2, 5])), expected)


@pytest.mark.parametrize("shares", [([1, 2, 3], [6]), ([2, 4], [])], ids=str)
def test_uneven_and_empty_replicas(shares):
    values = on_replicas(losses.MeanAbsoluteError(), [(0 * f32(x), f32(x)) for x in shares])
    close(sum(values), 3)


def test_class_weights_on_sequences(mode):
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, class_weight={0: 1, 1: 4})
    close(mode(loss)(np.array([[0, 0, 1]]), f32(np.zeros((1, 3, 2)))), 2 * log(2))


def test_smoothing_with_ids(mode):
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, label_smoothing=0.25)
    close(mode(loss)(np.array([0]), f32([[log(3), 0]])), 0.42501)


def test_nan_under_a_zero_weight(mode):
    run = mode(with_gradient(losses.MeanSquaredError()))
    close(run(f32([1, NAN]), f32([3, 0]), f32([1, 0])), (4, [4, 0]))


def test_forbidden_class(mode):
    run = mode(with_gradient(losses.CategoricalCrossentropy(from_logits=True)))
    close(run(f32([[1, 0, 0]]), f32([[0, 0, -INF]])), (log(2), [[-0.5, 0.5, 0]]))


def test_every_label_ignored(mode):
    run = mode(with_gradient(losses.SparseCategoricalCrossentropy(True, ignore_class=-1)))
    close(run(np.array([-1, -1]), f32([[1, 2], [3, 4]])), (0, np.zeros((2, 2))))


def test_half_precision_sums(mode):
    ones = np.ones(70_000, np.float16)
    close(mode(losses.MeanAbsoluteError())(0 * ones, ones), 1)


def test_quantile_loss(mode):
    run = mode(losses.Pinball(quantile=0.9, reduction="none"))
    close(run(f32([10, 10]), f32([8, 12])), [1.8, 0.2])


def test_distillation_from_a_saturated_softmax(line, mode):
    run = mode(with_gradient(lambda y, x: losses.KLDivergence()(y, line.activations.softmax(x))))
    close(run(f32([[0.5, 0.5]]), f32([[0, -20]])), (10 - log(2), [[0.5, -0.5]]))


def test_one_label_per_quantile(any_mode):
    run = any_mode(losses.Pinball([0.1, 0.9]))
    close(run(f32([[10, 20]]), f32([[8, 12]])), (0.2 + 7.2) / 2)
    close(run(f32([[10]]), f32([[8, 12]])), 0.2)
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="must end in 1 or 2"):
        run(f32([[10, 20, 30]]), f32([[8, 12]]))


@pytest.mark.parametrize("loss", [losses.Poisson(log_input=True), losses.Tweedie(log_input=True)])
def test_a_very_low_log_rate_keeps_its_gradient(mode, loss):
    _, gradient = mode(with_gradient(loss))(f32([1, 0]), f32([-40, -40]))
    assert gradient[0] <= -0.5
    assert 0 < gradient[1] < 1e-8


def test_the_name_of_giou():
    assert losses.GIoU().name == "giou"
