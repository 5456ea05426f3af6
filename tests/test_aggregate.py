from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests import modes
from tests.helpers import NAN, close, cut, f32, mirrored, nested, on_replicas

LOSSES = f32([[1, 3], [NAN, 4], [5, 7], [2, 2]])
WEIGHTS = f32([[1, 1], [0, 2], [1, 0], [3, 3]])
MEAN = (2 + 4 + 2.5 + 6) / 4


def total_and_gradient(losses, weights, **options):
    with tf.GradientTape() as tape:
        tape.watch(losses)
        total = tfw.aggregate_losses(losses, weights, **options).total_loss
    return total, tape.gradient(total, losses)


def test_averages_later_axes_and_drops_nan_at_weight_zero(any_mode):
    close(any_mode(total_and_gradient)(LOSSES, WEIGHTS), (MEAN, WEIGHTS / 8))


def test_unknown_rank():
    close(modes.unknown_rank(total_and_gradient)(LOSSES, WEIGHTS), (MEAN, WEIGHTS / 8))


@pytest.mark.parametrize("size", [8, 8.0, np.int64(8), tf.constant(8)], ids=repr)
def test_global_batch_size(mode, size):
    run = mode(lambda x, w: total_and_gradient(x, w, global_batch_size=size))
    close(run(LOSSES, WEIGHTS), (MEAN / 2, WEIGHTS / 16))


@pytest.mark.parametrize("sizes", [[3, 1], [0, 4], [1, 0, 3]], ids=str)
@pytest.mark.parametrize("size", [None, 4])
def test_replicas(sizes, size):
    def step(losses, weights):
        options = {"regularization_loss": [1.0, tf.ones([2])], "global_batch_size": size}
        return total_and_gradient(losses, weights, **options)

    values, gradients = zip(*on_replicas(step, cut((LOSSES, WEIGHTS), sizes)), strict=True)
    close((sum(values), np.concatenate(gradients)), (MEAN + 3, WEIGHTS / 8))


# Each reduction's derivative for LOSSES. The first axis has 2, 1, 1 and 2 nonzero weights.
GRADIENTS = {
    "sum_by_nonzero_weights": WEIGHTS / 6,
    "mean_with_sample_weight": WEIGHTS / 11,
    "sum_over_batch_size": WEIGHTS / 8,
    "mean_per_example": WEIGHTS / f32([[2], [1], [1], [2]]) / 4,
    "sum": WEIGHTS,
}
each_reduction = pytest.mark.parametrize("reduction", GRADIENTS)


def compute_expected(reduction):
    return np.nansum(LOSSES * GRADIENTS[reduction]), GRADIENTS[reduction]


@each_reduction
def test_reduction_value_and_gradient(any_mode, reduction):
    run = any_mode(lambda x, w: total_and_gradient(x, w, reduction=reduction))
    close(run(LOSSES, WEIGHTS), compute_expected(reduction))


@pytest.mark.parametrize("reduction", [x for x in GRADIENTS if x != "sum_over_batch_size"])
def test_reduction_is_independent_of_padding(reduction):
    losses, weights = np.pad(LOSSES, (0, 3), constant_values=NAN), np.pad(WEIGHTS, (0, 3))
    expected, _ = compute_expected(reduction)
    close(tfw.aggregate_losses(losses, weights, reduction=reduction).weighted, expected)
    ragged = (tf.ragged.boolean_mask(x, weights != 0) for x in (losses, weights))
    close(tfw.aggregate_losses(*ragged, reduction=tfw.Reduction(reduction)).weighted, expected)


def test_default_reduction_counts_padding():
    padded = [[2.0, 2.0, 0.0, 0.0]], [[1, 1, 0, 0]]
    assert tfw.aggregate_losses(*padded, reduction=None).total_loss == 1
    assert tfw.aggregate_losses(*padded, reduction="sum_by_nonzero_weights").total_loss == 2


@each_reduction
@pytest.mark.parametrize("sizes", [[3, 1], [1, 0, 3]], ids=str)
def test_reduction_on_replicas(reduction, sizes):
    def run_step(losses, weights):
        return total_and_gradient(losses, weights, regularization_loss=3.0, reduction=reduction)

    values, gradients = zip(*on_replicas(run_step, cut((LOSSES, WEIGHTS), sizes)), strict=True)
    close((sum(values) - 3, np.concatenate(gradients)), compute_expected(reduction))


@each_reduction
@pytest.mark.parametrize("denominator", [None, 5])
def test_reduction_in_micro_batches(mode, reduction, denominator):
    scale = tf.Variable(2.0)
    denominator = None if reduction == "sum" else denominator

    def compute_loss(batch):
        return tfw.aggregate_losses(scale * batch[0], batch[1], denominator, 3.0, reduction)[0]

    def run_step(*batch):
        value, (gradient,) = tfw.accumulate_gradients(compute_loss, batch, [scale], micro_batches=3)
        return value, gradient

    expected, _ = compute_expected(reduction)
    if denominator:
        expected = (4 * expected if reduction == "mean_per_example" else 29) / denominator
    close(mode(run_step)(np.nan_to_num(LOSSES), WEIGHTS), (2 * expected + 3, expected))


def test_global_batch_size_is_the_denominator_of_a_reduction():
    def run_step(losses, weights):
        options = {"global_batch_size": 6, "reduction": "sum_by_nonzero_weights"}
        return total_and_gradient(losses, weights, **options)

    results = on_replicas(nested(run_step), cut((LOSSES, WEIGHTS), [3, 1]))
    values, gradients = zip(*results, strict=True)
    close((sum(values), np.concatenate(gradients)), compute_expected("sum_by_nonzero_weights"))
    assert tfw.aggregate_losses([NAN], [0], 0, reduction="sum_by_nonzero_weights").weighted == 0


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"reduction": "none"}, "scalar result.*reduction='none'"),
        ({"reduction": "median"}, "reduction='median'"),
        ({"reduction": "sum", "global_batch_size": 2}, "`global_batch_size` must be None"),
        ({"reduction": "mean_per_example", "global_batch_size": -1}, "global_batch_size=-1"),
    ],
)
def test_invalid_reduction_raises(options, match):
    with pytest.raises(ValueError, match=match):
        tfw.aggregate_losses([1.0], **options)


def test_parts_that_are_not_given():
    assert tfw.aggregate_losses() == (None, None, None)
    assert tfw.aggregate_losses(regularization_loss=2.0) == (2, None, 2)
    assert tfw.aggregate_losses([1.0], regularization_loss=[]) == (1, 1, 0)


def test_mixed_types_and_ragged_rows():
    penalties = [tf.constant(1, tf.float16), tf.constant(2.0)]
    total = tfw.aggregate_losses(np.ones(2), regularization_loss=penalties).total_loss
    assert (total.dtype, total) == (tf.float64, 4)
    assert tfw.aggregate_losses(tf.ragged.constant([[1.0, 2.0, 3.0], [6.0]])).weighted == 4


def test_scalar_loss():
    with mock.patch("absl.logging.warning") as warning:
        assert tfw.aggregate_losses(3.0).total_loss == 3
    assert "scalar" in str(warning.call_args)
    with pytest.raises(ValueError, match="reduction='none'"):
        mirrored(2).run(lambda: tfw.aggregate_losses(3.0))


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"sample_weight.shape=\(3,\)"):
        tfw.aggregate_losses([1.0, 2.0], [1, 1, 1])
    with pytest.raises(ValueError, match="`global_batch_size` must be positive"):
        tfw.aggregate_losses([1.0], global_batch_size=0)
    with pytest.raises(RuntimeError, match="`global_batch_size=`"):
        on_replicas(nested(tfw.aggregate_losses), [(f32([1]),)] * 2)
