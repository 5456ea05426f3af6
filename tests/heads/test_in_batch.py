"""`in_batch_softmax` against the dense formula in float64."""

import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tfweighted as tfw
from tests import modes, oracles
from tests.helpers import NAN, close, cut, f32, on_replicas, refused, spoiled
from tests.training.stepping import EAGER, Way, compiled, each_way, step
from tfweighted.heads import chunks

rng = np.random.default_rng(0)
Q, K = f32(rng.normal(size=(2, 7, 3)))
W, IDS, LOG_Q = f32([1, 2, 0, 1, 3, 0, 1]), np.array([4, 9, 4, 4, 2, 1, 9]), f32(rng.normal(size=7))
T = f32(0.7)


def reference(q, k, t, w=W, ids=None, log_q=0 * LOG_Q, symmetric=False, reduction=None):
    kept = w != 0
    logits = q[kept].astype(float) @ k[kept].T / t - log_q[kept]
    if ids is not None:
        logits[(ids[kept] == ids[kept, None]) & ~np.eye(kept.sum(), dtype=bool)] = -np.inf
    values = np.zeros(len(w))
    if kept.any():
        axes = [1, 0] if symmetric else [1]
        values[kept] = np.mean([-scipy.special.log_softmax(logits, x).diagonal() for x in axes], 0)
    return oracles.reduce(values, w, reduction or "sum_by_nonzero_weights")


def expected(*args, **options):
    def of(i):
        return lambda x: np.sum(reference(*(Q, K, T)[:i], x, *(Q, K, T)[i + 1 :], *args, **options))

    gradients = (oracles.gradient(of(i), x) for i, x in enumerate((Q, K, T)))
    return reference(Q, K, T, *args, **options), *gradients


def with_gradients(**options):
    def call(q, k, w, ids=None, log_q=None):
        t = tf.constant(T)
        with tf.GradientTape() as tape:
            tape.watch([q, k, t])
            value = tfw.in_batch_softmax(
                q, k, w, temperature=t, key_ids=ids, log_q=log_q, **options
            )
        return value, *tape.gradient(value, [q, k, t])

    return call


OPTIONS = W, IDS, LOG_Q
GARBLED = spoiled(Q, W, NAN), spoiled(K, W, NAN), W, IDS, spoiled(LOG_Q, W, NAN)


@modes.each(*modes.USER_MODES, modes.dynamic, modes.eager_compiled)
def test_all_options(mode):
    close(mode(with_gradients(symmetric=True))(*GARBLED), expected(*OPTIONS, True))


@pytest.mark.parametrize("reduction", oracles.REDUCTIONS)
def test_reductions_in_several_chunks(reduction, monkeypatch):
    monkeypatch.setattr(chunks, "ON_CPUS", chunks.Budget(1, 2))
    actual = modes.eager(with_gradients(reduction=reduction))(*GARBLED[:3])
    close(actual, expected(reduction=reduction))


def joined(shares):
    values, for_queries, for_keys, for_temperature = zip(*shares, strict=True)
    return sum(values), tf.concat(for_queries, 0), tf.concat(for_keys, 0), sum(for_temperature)


@settings(max_examples=6)
@given(st.lists(st.integers(0, 7), min_size=2, max_size=2), st.booleans())
def test_any_shares(edges, symmetric):
    shares = cut(GARBLED, np.diff([0, *sorted(edges), 7]))
    actual = on_replicas(with_gradients(symmetric=symmetric), shares, modes.eager)
    close(joined(actual), expected(*OPTIONS, symmetric))


def test_ids_keep_all_their_bits_between_replicas():
    shares = cut((*GARBLED[:3], IDS - 2**62), [3, 4])
    close(joined(on_replicas(with_gradients(), shares, modes.eager)), expected(W, IDS))


@pytest.mark.parametrize("masked", [0, 1])
def test_a_keras_mask_of_either_tower(masked):
    towers = [tf.constant(x) for x in GARBLED[:2]]
    towers[masked]._keras_mask = tf.constant(W != 0)
    close(tfw.in_batch_softmax(*towers), reference(Q, K, 1, f32(W != 0)))


def test_uneven_replicas_in_a_graph():
    actual = on_replicas(with_gradients(), cut(GARBLED, [2, 0, 5]))
    close(joined(actual), expected(*OPTIONS))


@pytest.mark.parametrize("w", [0 * W, f32(np.arange(7) == 3), W[:0]], ids=["none", "one", "empty"])
def test_too_few_rows_to_compare(w):
    q, k = Q[: len(w)], K[: len(w)]
    close(modes.eager(with_gradients())(q, k, w), (0, 0 * q, 0 * k, 0))


def test_input_as_users_have_it():
    half = np.float16(Q), np.float16(K)
    actual = tfw.in_batch_softmax(*half, W[:, None] != 0, key_ids=IDS[:, None], temperature=2)
    close(actual, reference(*half, 2, f32(W != 0), IDS))
    close(tfw.in_batch_softmax(Q.tolist(), K), reference(Q, K, 1, 1 + 0 * W))


def test_a_nan_in_a_present_key_shows(mode):
    assert np.isnan(mode(tfw.in_batch_softmax)(Q, spoiled(K, np.arange(7), NAN), W))


def two_towers(line):
    class Contrast(line.layers.Layer):
        def call(self, x):
            self.add_loss(tfw.in_batch_softmax(x[:, :2], x[:, 2:], symmetric=True))
            return x

    return lambda: line.Sequential([line.Input([3]), line.layers.Dense(4), Contrast()])


@pytest.mark.slow
@each_way(Way(1, 1, "xla"), Way(3, 1), Way(2, 1, "eager"))
def test_an_added_loss_in_an_exact_model(line, way):
    y, kept = np.zeros([7, 4]), W != 0
    stock = compiled(line, two_towers(line), None, tfw.losses.MeanSquaredError())
    actual = step(compiled(line, two_towers(line), way), GARBLED[0], y, W)
    close(actual, step(stock, Q[kept], y[kept], W[kept]))


def test_micro_batches_are_refused(line):
    model = compiled(line, two_towers(line), EAGER._replace(micro_batches=2))
    with pytest.raises(ValueError, match="`in_batch_softmax` needs the whole batch") as error:
        step(model, Q, np.zeros([7, 4]))
    # Recomputing towers with dropout draws other masks, which gives a wrong gradient.
    assert "recompute_grad" not in str(error.value)


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({"keys": K[1:]}, "one shape"),
        ({"keys": K[None]}, "one shape"),
        ({"sample_weight": Q}, "weights can not be broadcast"),
        ({"temperature": 0}, "`temperature` must be positive"),
        ({"temperature": [1, 2]}, "`temperature` must be a scalar"),
        ({"key_ids": LOG_Q}, "`key_ids` must be integers"),
        ({"log_q": LOG_Q[1:]}, "`log_q` must have one entry"),
    ],
)
def test_bad_arguments(changes, match):
    with pytest.raises(ValueError, match=match):
        tfw.in_batch_softmax(**{"queries": Q, "keys": K} | changes)


def test_a_temperature_that_has_turned_negative(mode):
    refused(mode, lambda t: tfw.in_batch_softmax(Q, K, temperature=t), -T, match="be positive")
