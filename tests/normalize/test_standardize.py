"""`Tally.of`, `global_mean` and `standardize`, against NumPy in float64."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tfweighted as tfw
from tests import modes, oracles
from tests.helpers import NAN, close, cut, f32, on_replicas, refused, spoiled

rng = np.random.default_rng(0)
X, UPSTREAM = f32(rng.normal(2, 3, size=(2, 5, 3)))
W = f32([[1, 2, 0], [0, 0, 0], [3, 1, 1], [1, 0, 0], [2, 2, 0]])
GARBLED = spoiled(X, W, NAN)


def mean(x, w):
    return np.sum(w * x.astype(float)) / w.sum()


def standardized(x, w):
    count, centred = np.count_nonzero(w), x.astype(float) - mean(x, w)
    return (w != 0) * centred / np.sqrt(mean(centred**2, w) * count / (count - 1))


each_function = pytest.mark.parametrize(
    ("function", "reference"),
    [(tfw.global_mean, mean), (tfw.standardize, standardized)],
    ids=["global_mean", "standardize"],
)


def with_gradient(function):
    def call(x, w, upstream):
        with tf.GradientTape() as tape:
            tape.watch(x)
            result = function(x, w)
            objective = tf.reduce_sum(result**2 * upstream)
        return result + 0 * upstream, tape.gradient(objective, x)

    return call


def expected(reference):
    gradient = oracles.gradient(lambda x: np.sum(reference(x, W) ** 2 * UPSTREAM), X)
    return reference(X, W) + 0 * UPSTREAM, gradient


@each_function
def test_value_and_gradient(any_mode, function, reference):
    close(any_mode(with_gradient(function))(GARBLED, W, UPSTREAM), expected(reference))


def on_shares(function, sizes, mode):
    shares = on_replicas(with_gradient(function), cut((GARBLED, W, UPSTREAM), sizes), mode)
    return tuple(tf.concat(each, 0) for each in zip(*shares, strict=True))


@each_function
@settings(max_examples=5)
@given(st.lists(st.integers(0, 5), min_size=2, max_size=2))
def test_any_shares(function, reference, edges):
    close(on_shares(function, np.diff([0, *sorted(edges), 5]), modes.eager), expected(reference))


@each_function
def test_replicas_in_a_graph(function, reference):
    close(on_shares(function, [1, 0, 4], modes.graph), expected(reference))


def test_replicas_on_paper():
    shares = [(f32([1, 2, 3]), f32([1, 1, 1])), (f32([6, NAN, NAN]), f32([1, 0, 0]))]
    close(on_replicas(tfw.standardize, shares), ([-0.926, -0.463, 0], [1.389, 0, 0]), 1e-3)
    close(on_replicas(tfw.global_mean, shares), (3, 3))


@pytest.mark.parametrize("reduction", [x for x in oracles.REDUCTIONS if x != "none"])
def test_tallies_of_parts_merge(reduction):
    first, second = (tfw.Tally.of(*x, reduction) for x in cut((GARBLED, W), [2, 3]))
    close(first.merge(second).result(), tfw.compute_weighted_loss(X, W, reduction=reduction))


def test_masks_and_ragged_rows():
    masked, present = tf.constant(GARBLED), f32(W != 0)
    masked._keras_mask = tf.constant(W != 0)
    ragged = tf.ragged.boolean_mask(X, W != 0)
    for given_values in masked, ragged:
        close(tfw.global_mean(given_values), mean(X, present))
        close(tfw.Tally.of(given_values).result(), mean(X, present))
    close(tfw.standardize(masked), standardized(X, present))
    close(tfw.standardize(GARBLED, W != 0), standardized(X, present))
    close(tfw.standardize(ragged).to_tensor(), standardized(X, present))
    close(tfw.standardize(ragged, W).to_tensor(), standardized(X, W))


@pytest.mark.parametrize(
    "x",
    [f32(1e6 + X), np.int64(1.8e12 + 100 * X.astype(float)), np.float16(X), 1e9 + X.astype(float)],
    ids=lambda x: x.dtype.name,
)
def test_types_and_large_means(x):
    result = tfw.standardize(x, W)
    assert result.dtype == (x.dtype if x.dtype.kind == "f" else tf.float32)
    close(result, standardized(x, W), 1e-3 if x.dtype == np.float16 else 1e-5)


@pytest.mark.parametrize("w", [0 * W, f32(W == 3), W], ids=["none", "one", "constant"])
def test_without_a_spread(mode, w):
    result, gradient = mode(with_gradient(tfw.standardize))(0.1 + 0 * X, w, UPSTREAM)
    close((result, gradient), (0 * X, 0 * X), 1e-6)


def test_a_nan_that_is_present_shows(mode):
    assert np.isnan(mode(tfw.standardize)(GARBLED, 1 + 0 * W)).all()


def test_refusals(mode):
    refused(mode, tfw.standardize, X, -W, match="not negative")
    with pytest.raises(ValueError, match="`reduction` must be one that sums"):
        tfw.Tally.of(X, reduction="none")
    with pytest.raises(ValueError, match="`standardize` needs the whole batch"):
        tfw.accumulate_gradients(lambda x: tfw.Tally.of(tfw.standardize(x)), X, [], 2)


@modes.each(modes.eager, modes.graph)
@pytest.mark.parametrize("first", [0, 1e3, NAN], ids=["usual", "unlike", "absent"])
def test_a_large_batch_whatever_its_first_elements(mode, first):
    x = f32(1e4 + np.random.default_rng(1).normal(size=(400, 400)))
    x[:40, :40] += first
    w = f32(~np.isnan(x)) * f32(1 + np.arange(400) % 2)
    result, gradient = mode(with_gradient(tfw.standardize))(x, w, w)
    close(result, standardized(np.nan_to_num(x), w), 1e-4)
    # The weighted squares add up to a constant.
    close(gradient + 1, np.ones_like(x), 1e-4)
