"""The options of the pipeline, alone and together."""

import json

import numpy as np
import pytest
import tensorflow as tf

from tests import modes, oracles, registry
from tests.helpers import NAN, close, f32, with_gradient
from tfweighted import losses

CLASSIFIERS = [
    entry
    for entry in registry.LOSSES + registry.OWN_LOSSES
    if hasattr(entry.cls, "class_weight") and not entry.per_example
]
ELEMENTWISE = [e for e in registry.LOSSES if e.formula(*e.data()[:2], **e.options).ndim == 3]


def class_weights(entry, y, p):
    """A table with a zero in it, and the weight that it gives each label."""
    if entry.maker in (registry.bits, registry.bit_chances):
        return [0.5, 3], np.where(y == 1, 3, 0.5)
    table = [0.5, 3, 0]
    return table, (y if y.ndim == p.ndim else oracles.one_hot(y, p)) @ table


@registry.eagerly_and_each_kind_in(modes.graph, modes.xla, entries=CLASSIFIERS)
def test_class_weight(entry, mode):
    y, p, w = entry.data()
    table, factor = class_weights(entry, y, p)
    combined = factor * (w[..., None] if factor.ndim == 3 else w)
    for given in table, dict(enumerate(table)):
        actual = mode(with_gradient(entry.make(class_weight=given)))(y, p, w)
        close(actual, entry.expected(y, p, combined))


@pytest.mark.parametrize("entry", ELEMENTWISE, ids=str)
def test_weights_per_element(entry):
    y, p, _ = entry.data()
    w = f32(np.random.default_rng(0).integers(3, size=p.shape))
    actual = modes.eager(with_gradient(entry.make()))(y, f32(np.where(w, p, NAN)), w)
    close(actual, entry.expected(y, p, w))


def test_everything_combines(any_mode):
    y = f32([[0, 1, -1, NAN, 2, 1, 0, 2]])
    w = f32([[1, 2, 1, 1, 1, 0, 1, 0]])
    p = f32(np.random.default_rng(0).normal(size=(1, 8, 3)))
    options = {"ignore_class": -1, "ignore_nan": True, "class_weight": {1: 4, 2: 0}}
    loss = losses.SparseCategoricalCrossentropy(True, reduction="sum_over_batch_size", **options)

    def masked(y, p, w):
        p = tf.where(tf.range(8)[:, None] < 2, p, NAN)
        p._keras_mask = tf.constant([[True] * 6 + [False] * 2])
        return loss(y, p, w)

    def value(p):  # Two positions carry weight; two more have weight zero, and still count.
        return oracles.sparse(y[:, :2], p[:, :2], from_logits=True)[0] @ [1, 8] / 4

    close(any_mode(with_gradient(masked))(y, p, w), (value(p), oracles.gradient(value, p)))


def test_several_ignored_classes(any_mode):
    y, p = np.array([[0, 1, -100, 2]]), f32(np.random.default_rng(0).normal(size=(1, 4, 3)))
    loss = losses.SparseCategoricalCrossentropy(True, ignore_class=[-100, 0])

    def value(p):
        return oracles.sparse(y[:, 1::2], p[:, 1::2], from_logits=True).mean()

    close(any_mode(with_gradient(loss))(y, p), (value(p), oracles.gradient(value, p)))


@pytest.mark.parametrize("labels", [[2, 1], {1, 2}, range(1, 3), np.array([1, 2])], ids=repr)
def test_several_ignored_classes_in_each_form_of_label(labels):
    p, ln2 = [[0.5, 0.3, 0.2]] * 3, np.log(2)
    close(losses.CategoricalCrossentropy(ignore_class=labels)(np.eye(3), p), ln2)
    close(losses.MeanAbsoluteError(ignore_class=labels)([0, 1, 2], [3.0, NAN, NAN]), 3)
    close(losses.SparseDice(ignore_class=labels)([[0, 1, 2]], [p]), 1 / 3)
    config = json.loads(json.dumps(losses.serialize(losses.Huber(ignore_class=labels))))
    assert losses.deserialize(config).ignore_class == (1, 2)


@pytest.mark.parametrize("labels", [[1, 0.5], "1", np.array(1.0), [[1]]], ids=repr)
def test_ignored_classes_must_be_integers(labels):
    with pytest.raises(ValueError, match="`ignore_class` must be an integer, several"):
        losses.Huber(ignore_class=labels)


def test_ignore_class_in_each_form_of_label():
    p, ln2 = [[0.5, 0.5], [0.1, 0.9]], np.log(2)
    close(losses.BinaryCrossentropy(ignore_class=255)(np.uint8([[1, 0], [255, 255]]), p), ln2)
    close(losses.CategoricalCrossentropy(ignore_class=1)([[1, 0], [0, 1]], p), ln2)
    close(losses.SparseCategoricalCrossentropy(ignore_class=-1)(np.uint8([0]), p[:1]), ln2)
    close(losses.CTC(ignore_class=-1)([[-1, 1]], [p]), losses.CTC()([[1]], [p]))


def test_pos_weight(mode):
    y, p = map(f32, registry.bits(np.random.default_rng(0), (4, 3)))
    for pos_weight in 2.0, [1.0, 2.0, 5.0]:

        def reference(y, p, pos_weight=pos_weight):
            return tf.reduce_mean(tf.nn.weighted_cross_entropy_with_logits(y, p, f32(pos_weight)))

        loss = losses.BinaryCrossentropy(from_logits=True, pos_weight=pos_weight)
        close(mode(with_gradient(loss))(y, p), modes.eager(with_gradient(reference))(y, p))


def test_z_loss_and_log_variance():
    for cls, maker, formula, options in [
        (losses.SparseCategoricalCrossentropy, registry.ids, oracles.sparse, {"z_loss": 0.1}),
        (losses.GaussianNLL, registry.pairs, oracles.gaussian, {"log_variance": True}),
    ]:
        logits = {"from_logits": True} if maker is registry.ids else {}
        entry = registry.entry(cls, maker, formula, **options, **logits)
        close(
            modes.eager(with_gradient(entry.make()))(*entry.data()), entry.expected(*entry.data())
        )


def test_pixel_weights_act_inside_the_overlap(mode):
    y, p, w = registry.entry(None, registry.bit_chances, None).data()

    def value(p):
        return oracles.tversky(y, p, weights=w[..., None])[w.any(-1)].mean()

    actual = mode(with_gradient(losses.Dice()))(y, f32(np.where(w[..., None], p, NAN)), w)
    close(actual, (value(p), oracles.gradient(value, p)))


def test_ctc_skips_absent_frames(mode):
    y, p = np.array([[1, 2]]), f32(np.random.default_rng(0).normal(size=(1, 4, 3)))
    expected = 2 * oracles.ctc(y, p[:, [0, 2, 3]])[0]
    p[0, 1] = NAN
    close(mode(losses.CTC())(y, p, f32([[2, 0, 2, 2]])), expected)


def test_logits_that_are_ragged_only_in_name():
    logits = tf.ragged.constant([[[0.0, 0.0], [0.0, 0.0]], [[0.0, 0.0]]])
    loss = losses.SparseCategoricalCrossentropy(from_logits=True)
    close(loss(tf.ragged.constant([[0, 1], [1]]), logits), np.log(2))


def test_ragged_pixel_weights_stay_inside_the_overlap_at_length_one():
    y, p = (tf.ragged.constant([[row]], ragged_rank=1) for row in ([1.0, 0.0], [0.5, 0.5]))
    close(losses.Dice()(y, p, tf.ragged.constant([[3.0]])), 0.5)


def test_the_mean_over_several_axes_counts_what_is_present(mode):
    loss = losses.BinaryCrossentropy(axis=(1, 2), reduction="none")
    close(mode(loss)(np.ones((1, 2, 3)), np.full((1, 2, 3), 1 / np.e), f32([[2, 0]])), [2])


@pytest.mark.parametrize("features", [2, 3])
def test_padding_follows_a_ragged_axis_that_is_moved(features):
    # With as many features as steps, a mask on the wrong axis would still fit.
    chances = f32(np.linspace(0.1, 0.9, 3 * features)).reshape(3, features)
    p = tf.RaggedTensor.from_row_lengths(chances, [2, 1])
    y, w = tf.ones_like(p), tf.ragged.constant([[1.0, 2.0], [3.0]])
    loss = losses.BinaryCrossentropy(axis=1)
    close(loss(y, p), -np.log(chances).mean())
    close(loss(y, p, w), -(np.log(chances) * [[1], [2], [3]]).mean())
    with pytest.raises(tf.errors.InvalidArgumentError, match="ragged or masked along an axis"):
        losses.CosineSimilarity(axis=1)(y, p)


def test_weights_with_a_surplus_axis_follow_an_axis_that_is_moved():
    p, w = f32([[[0.1, 0.2], [0.3, 0.4]]]), f32([[[0, 1], [0, 0]]])
    close(losses.BinaryCrossentropy(axis=1)(np.ones_like(p), p, w[..., None]), -np.log(0.2))


@pytest.mark.parametrize("count", [1, 3, 9])
def test_any_number_of_quantiles(mode, count):
    quantiles, y, p = np.linspace(0.1, 0.9, count), f32([2, 5]), f32(np.full([2, count], 3))
    actual = mode(with_gradient(losses.Pinball(list(quantiles))))(y, p)
    slopes = np.stack([1 - quantiles, -quantiles]) / p.size
    close(actual, (np.sum(slopes * (p - y[:, None])), slopes))
