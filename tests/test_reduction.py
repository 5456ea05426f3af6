from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tfweighted as tfw
from tests import modes, oracles
from tests.helpers import INF, NAN, close, cut, f32, nested, on_replicas, refused, with_gradient

rng = np.random.default_rng(0)
LOSSES = f32(rng.normal(size=(5, 3, 2)))
WEIGHTS = f32([[1, 0, 2], [0, 0, 0], [-1, 3, 0], [1, 1, 1], [0, 0, 0.5]])


def value_and_gradient(**options):
    function = with_gradient(lambda _, x, w: tfw.compute_weighted_loss(x, w, **options))
    return partial(function, None)


def expected(losses, weights, reduction):
    def value(x):
        return oracles.reduce(x, weights, reduction)

    return value(losses), oracles.gradient(value, losses)


@pytest.mark.parametrize("reduction", oracles.REDUCTIONS)
@modes.each(*modes.USER_MODES, modes.session, modes.eager_compiled)
def test_reductions(mode, reduction):
    spoiled = np.where(WEIGHTS[..., None] == 0, f32([NAN, INF]), LOSSES)
    actual = mode(value_and_gradient(reduction=reduction))(spoiled, WEIGHTS)
    close(actual, expected(LOSSES, WEIGHTS, reduction))


@pytest.mark.parametrize("reduction", oracles.REDUCTIONS)
def test_unknown_rank(reduction):
    actual = modes.unknown_rank(value_and_gradient(reduction=reduction))(LOSSES, WEIGHTS)
    close(actual, expected(LOSSES, WEIGHTS, reduction))


@pytest.mark.parametrize("reduction", [*oracles.MEANS, "sum"])
@pytest.mark.parametrize("sizes", [[4, 1], [1, 0, 4]], ids=str)
def test_replicas(reduction, sizes):
    shares = on_replicas(value_and_gradient(reduction=reduction), cut((LOSSES, WEIGHTS), sizes))
    values, gradients = zip(*shares, strict=True)
    close((sum(values), np.concatenate(gradients)), expected(LOSSES, WEIGHTS, reduction))


@pytest.mark.parametrize("reduction", oracles.MEANS)
@modes.each(*modes.USER_MODES, modes.dynamic)
def test_zero_denominator(mode, reduction):
    run = mode(value_and_gradient(reduction=reduction))
    close(run(LOSSES[:0], WEIGHTS[:0]), (0, LOSSES[:0]))
    close(run(LOSSES, 0 * WEIGHTS), (0, 0 * LOSSES))


def test_weights_go_with_the_leading_axis(mode):
    run = mode(partial(tfw.compute_weighted_loss, reduction="sum"))
    assert run(f32([[1, 2], [3, 4]]), f32([1, 0])) == 3


def test_a_nan_weight_gives_nan(any_mode):
    assert np.isnan(any_mode(tfw.compute_weighted_loss)(f32([1, 2]), f32([NAN, 1])))


def test_matches_compat_v1():
    weights = WEIGHTS[..., None]
    reference = tf.compat.v1.losses.compute_weighted_loss(LOSSES, weights)
    close(tfw.compute_weighted_loss(LOSSES, weights), reference)


def test_precision():
    assert tfw.compute_weighted_loss(tf.ones([70_000], tf.float16)).numpy() == np.float32(1)
    assert tfw.compute_weighted_loss(np.ones(2), 0.1).numpy() == 0.1
    assert tfw.compute_weighted_loss(np.ones(1), denominator=0.1).numpy() == 1 / 0.1
    assert tfw.compute_weighted_loss([1, 2]) == 1.5


def test_ragged():
    losses = tf.ragged.constant([[1.0, 2.0, 3.0], [6.0]])
    assert tfw.compute_weighted_loss(losses, reduction="sum_over_batch_size") == 3
    assert tfw.compute_weighted_loss(losses, tf.ragged.constant([[0, 1, 0], [1]])) == 4
    with pytest.raises(tf.errors.InvalidArgumentError, match="same row lengths"):
        tfw.compute_weighted_loss(losses, tf.ragged.constant([[1], [1, 1, 1]]))


@pytest.mark.parametrize(
    ("spelling", "meaning"),
    [
        ("mean", "sum_over_batch_size"),
        (None, "none"),
        (tf_keras.losses.Reduction.AUTO, "sum_over_batch_size"),
        (tf_keras.losses.Reduction.SUM, "sum"),
        (keras.losses.Huber().reduction, "sum_over_batch_size"),
    ],
)
def test_keras_spellings(spelling, meaning):
    assert tfw.Reduction(spelling) == meaning


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"`reduction` must be one of .*'sum'.*'median'"):
        tfw.compute_weighted_loss([1.0], reduction="median")
    with pytest.raises(ValueError, match="`denominator` must be a scalar"):
        tfw.compute_weighted_loss([1.0], denominator=[1, 2])
    with pytest.raises(ValueError, match="`denominator` must be None"):
        tfw.compute_weighted_loss([1.0], reduction="sum", denominator=2)


@pytest.mark.parametrize("bad", [-1, INF])
def test_a_denominator_that_is_no_count_is_refused(any_mode, bad):
    with pytest.raises(ValueError, match="`denominator` must be finite and not negative"):
        tfw.losses.MeanSquaredError()([0.0], [2.0], denominator=bad)

    def divided(losses, denominator):
        return tfw.compute_weighted_loss(losses, denominator=denominator)

    refused(any_mode, divided, f32([4]), f32(bad), match="`denominator` must be finite")


def test_a_sum_of_weights_may_be_negative():
    options = {"reduction": "mean_with_sample_weight", "denominator": -2}
    assert tfw.compute_weighted_loss([4.0], [-1], **options) == 2


def test_weights_that_cancel_do_not_hide_a_nan(mode):
    run = mode(partial(tfw.compute_weighted_loss, reduction="mean_with_sample_weight"))
    assert np.isnan(run(f32([NAN, 1]), f32([1, -1])))


def test_an_impossible_collective_names_the_remedy():
    shares = [(f32([1, 2, 3]),), (f32([6]),)]
    with pytest.raises(RuntimeError, match="`denominator=`"):
        on_replicas(nested(tfw.compute_weighted_loss), shares)
    for options, total in ({"denominator": 4}, 3), ({"reduction": "sum"}, 12):
        compiled = nested(partial(tfw.compute_weighted_loss, **options), jit_compile=True)
        assert sum(on_replicas(compiled, shares)) == total


def test_tallies_merge():
    assert tfw.Tally(1.0, None).merge(tfw.Tally(2.0, None)).result() == 3
    assert tfw.Tally(1.0, 0.0).result() == 0
    with pytest.raises(ValueError, match="same reduction"):
        tfw.Tally(1.0, None).merge(tfw.Tally(1.0, 1.0))
