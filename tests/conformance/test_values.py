"""Every loss gives the reference's value and gradient, in every mode and on extreme input."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from tests import modes, oracles, registry
from tests.helpers import INF, NAN, close, f32, spoiled, with_gradient
from tests.registry import each_loss


@functools.cache
def step(entry, mode):
    """Value and gradient. The tests share it, and so its compilation."""
    return mode(with_gradient(entry.make()))


def finite(results):
    return all(np.isfinite(x).all() for x in results)


@each_loss
def test_value_and_gradient(entry, mode):
    close(step(entry, mode)(*entry.data()), entry.expected(*entry.data()))


@registry.each_kind
def test_unknown_dimensions(entry):
    close(step(entry, modes.dynamic)(*entry.data()), entry.expected(*entry.data()))


@each_loss
def test_garbage_at_weight_zero(entry, mode):
    y, p, w = entry.data()
    run = step(entry, mode)
    clean = run(y, p, w)
    assert not np.any(clean[1].numpy()[w == 0])
    for garbage in NAN, INF, -INF, 1e30:
        close(run(spoiled(y, w, garbage), spoiled(p, w, garbage), w), clean, 0)
    close(run(y, p * NAN, 0 * w), (0, 0 * p))

    # The same NaN at a present position must not be hidden.
    p[tuple(np.argwhere(w)[0])] = NAN
    assert np.isnan(run(y, p, w)[0])


@pytest.mark.slow
@registry.eagerly_and_each_kind_in(modes.graph, modes.xla)
def test_every_reduction(entry, mode):
    y, p, w = entry.data(seed=1)
    losses = [entry.make(reduction=reduction) for reduction in oracles.REDUCTIONS]
    run = mode(lambda *data: [with_gradient(loss)(*data) for loss in losses])
    # One random direction is as telling as the whole gradient, and far quicker.
    direction = np.random.default_rng(0).normal(size=p.shape)
    for reduction, (value, gradient) in zip(oracles.REDUCTIONS, run(y, p, w), strict=True):
        close(value, entry.value(y, p, w, reduction))
        slope = oracles.gradient(lambda t, r=reduction: entry.value(y, p + t * direction, w, r), 0)
        close(np.sum(gradient * direction), slope, 1e-4)
    # With nothing present, every value and gradient is zero.
    assert not any(np.any(x) for x in tf.nest.flatten(run(y, p * NAN, 0 * w)))


@registry.each(registry.reals, registry.bits, registry.rows, registry.ids, registry.transcripts)
def test_scores_of_ten_thousand(entry, mode):
    y, p, w = entry.data()
    assert finite(step(entry, mode)(y, 1e4 * np.sign(p), w))


@registry.each(registry.bits, registry.rows, registry.ids)
def test_infinite_logits_that_are_right_cost_nothing(entry, mode):
    y, p, w = entry.data()
    right = (oracles.one_hot(y, p) if y.ndim < p.ndim else y) == 1
    close(step(entry, mode)(y, f32(np.where(right, INF, -INF)), w), (0, 0 * p))


@registry.each(registry.bit_chances, registry.id_chances, registry.row_chances)
def test_probabilities_of_exactly_zero_and_one(entry, mode):
    y, p, w = entry.data()
    certain = f32(p == p.max(-1, keepdims=True))
    run = step(entry, mode)
    assert finite(run(y, certain, w))
    assert finite(run(y, 0 * certain, w))


@registry.each(registry.rows, registry.row_chances)
def test_label_rows_that_do_not_sum_to_one(entry, mode):
    y, p, w = entry.data()
    y[0] = 0
    y[2:] = y[2:] / 2 + 0.05
    close(step(entry, mode)(y, p, w), entry.expected(y, p, w), 2e-5)


@each_loss
def test_no_weights_and_a_scalar_weight(entry):
    y, p, _ = entry.data()
    close(entry.make()(y, p), entry.value(y, p, 1))
    close(entry.make()(y, p, 2.5), 2.5 * entry.value(y, p, 1))


@registry.each_kind
def test_labels_and_weights_of_unknown_rank(entry):
    y, p, w = entry.data()
    loss = modes.unknown_rank(lambda y, w: entry.make()(y, tf.constant(p), w))
    close(loss(y, w), entry.value(y, p, w))
