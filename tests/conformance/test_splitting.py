"""The central promise: any cut of a batch gives the whole batch's value and gradient."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tfweighted as tfw
from tests import modes, oracles
from tests.helpers import close, cut, nested, on_replicas, with_gradient
from tests.registry import each_kind, each_loss

any_cut = given(
    sizes=st.lists(st.integers(0, 4), min_size=2, max_size=3),
    padded=st.sets(st.integers(0, 2), max_size=2),
    reduction=st.sampled_from([*oracles.MEANS, "sum"]),
    seed=st.integers(0, 100),
)
# An empty share, an all-padding share and a real one.
worst_cut = example(sizes=[0, 2, 3], padded={1}, reduction="sum_by_nonzero_weights", seed=0)


def batch(entry, sizes, padded, seed):
    y, p, w = entry.data((sum(sizes), 3, 3), seed)
    w[np.isin(np.repeat(range(len(sizes)), sizes), list(padded))] = 0
    return y, p, w


@each_loss
@settings(max_examples=3)
@worst_cut
@any_cut
def test_replicas(entry, sizes, padded, reduction, seed):
    data, loss = batch(entry, sizes, padded, seed), entry.make(reduction=reduction)
    shares = on_replicas(with_gradient(loss), cut(data, sizes), modes.eager)
    values, gradients = zip(*shares, strict=True)
    close((sum(values), np.concatenate(gradients)), modes.eager(with_gradient(loss))(*data))
    if sum(sizes):
        close(sum(values), entry.value(*data, reduction))


@pytest.mark.slow
@each_loss
def test_the_check_that_users_have(entry):
    modes.eager(tfw.testing.check_loss)(entry.make(), *entry.data())


@each_kind
@settings(max_examples=5)
@worst_cut
@any_cut
def test_tallies(entry, sizes, padded, reduction, seed):
    data, loss = batch(entry, sizes, padded, seed), entry.make(reduction=reduction)

    def merged(*data):
        shares = zip(*(tf.split(x, sizes) for x in data), strict=True)
        return functools.reduce(tfw.Tally.merge, (loss.tally(*x) for x in shares)).result()

    close(modes.eager(with_gradient(merged))(*data), modes.eager(with_gradient(loss))(*data))


@each_kind
def test_replicas_in_a_graph(entry):
    data = batch(entry, [0, 2, 3], {1}, seed=0)
    shares = on_replicas(with_gradient(entry.make()), cut(data, [0, 2, 3]))
    values, gradients = zip(*shares, strict=True)
    close((sum(values), np.concatenate(gradients)), entry.expected(*data))


@each_kind
def test_a_given_denominator_needs_no_collective(entry):
    data, loss = entry.data(), entry.make()
    denominator = float(loss.tally(*data).denominator)
    step = nested(with_gradient(functools.partial(loss, denominator=denominator)))
    values, gradients = zip(*on_replicas(step, cut(data, [3, 1])), strict=True)
    close((sum(values), np.concatenate(gradients)), entry.expected(*data))
