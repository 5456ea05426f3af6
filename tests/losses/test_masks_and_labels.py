"""Users' formulas that take the mask, or labels of another kind."""

import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests import modes, oracles, registry
from tests.helpers import NAN, close, f32, refused, with_gradient
from tests.registry import Listwise
from tfweighted import losses

PARTLY_ABSENT = "depends on masked positions.*`mask`"


def loss_from(formula, kind, **options):
    return type("Own", (losses.WeightedLoss,), {"label_kind": kind, "call": formula})(**options)


def test_a_listwise_loss_skips_an_ignored_item(any_mode):
    y, p = f32([[1, 0, -1]]), f32([[2, 1, 5]])
    slope = 1 / (1 + np.e)
    close(any_mode(with_gradient(Listwise(ignore_class=-1)))(y, p), (0.31326, [[-slope, slope, 0]]))


def test_pooling_a_partly_absent_axis_needs_the_mask(any_mode):
    run = registry.Distance(ignore_nan=True)
    refused(any_mode, run, f32([[0, 0], [NAN, 1]]), f32([[3, 4], [1, 1]]), match=PARTLY_ABSENT)
    close(any_mode(run)(f32([[0, 0], [NAN, NAN]]), f32([[3, 4], [1, NAN]])), 5)


def test_a_built_in_loss_over_vectors_drops_a_partly_ignored_position():
    close(losses.CosineSimilarity(ignore_nan=True)([[1, 0], [NAN, 1]], [[1.0, 0], [1, 0]]), -1)


@pytest.mark.parametrize("reduction", oracles.REDUCTIONS)
def test_every_way_to_mark_an_item_absent(reduction):
    y, p = f32([[1, 0, 0], [0, 1, 0], [0, 0, 0]]), f32([[2, 1, 5], [0, 3, 1], [1, 1, 1]])
    lengths, weights = [2, 3, 0], f32([2, 3, 4])
    mask = np.arange(3) < np.c_[lengths]
    scores = oracles.listwise(y[:2], p[:2], mask[:2])
    expected = oracles.reduce(
        [*scores, 0], [2, 3, 0], reduction.replace("over_batch_size", "by_nonzero_weights")
    )
    loss, spoiled = Listwise(reduction, ignore_nan=True), f32(np.where(mask, p, NAN))
    masked = tf.constant(spoiled)
    masked._keras_mask = mask
    close(loss(y, masked, weights), expected)
    close(loss(np.where(mask, y, NAN), spoiled, weights), expected)
    close(loss(*(tf.RaggedTensor.from_tensor(x, lengths) for x in (y, p)), weights), expected)
    # tf-keras multiplies the mask into the weights.
    close(loss(y, masked, weights[:, None] * mask), expected)


def test_weights_that_differ_within_a_pooled_position_are_refused(mode):
    data = f32([[1, 0, 0]]), f32([[2, 1, 5]])
    refused(
        mode, Listwise(), *data, f32([[1, 2, 0]]), match="`sample_weight` or `class_weight` varies"
    )
    close(mode(Listwise())(*data, f32([[2, 2, 0]])), 2 * 0.31326)


def test_an_own_dice_scores_the_pixels_that_are_not_void(mode):
    def dice(self, y_true, y_pred, mask):
        y, p = (tf.where(mask, x, 0) for x in (y_true, y_pred))
        sizes = tf.reduce_sum(y + p, [1, 2], keepdims=True)
        return 1 - 2 * tf.reduce_sum(y * p, [1, 2], keepdims=True) / sizes

    y, p = f32([[[1, 0], [1, 255]]]), f32([[[0.8, 0.1], [0.6, 0.9]]])

    def value(p):
        return oracles.tversky(y, p, weights=y != 255)[0]

    run = mode(with_gradient(loss_from(dice, "elements", ignore_class=255)))
    close(run(y, p), (value(p), oracles.gradient(value, p)))


def test_class_ids_come_checked(mode):
    def margin(self, y_true, y_pred):
        assert (y_true.dtype, y_true.shape) == (tf.int32, [2])
        return -tf.gather(y_pred, y_true, batch_dims=1)

    loss, p = loss_from(margin, "class_ids", class_weight={3: 2}), f32(np.arange(8).reshape(2, 4))
    close(mode(loss)(f32([[1], [3]]), p), -(1 + 2 * 7) / 2)
    refused(mode, loss, np.array([1, 4]), p, match="out of range")
    assert loss.get_config()["class_weight"] == {"3": 2}


@pytest.mark.parametrize("kind", ["class_ids", "one_hot"])
def test_a_formula_with_the_mask_takes_rows_with_different_classes(kind):
    def crossentropy(self, y_true, y_pred, mask):
        y = tf.one_hot(y_true, 3) if kind == "class_ids" else y_true
        return Listwise.call(self, y, y_pred, mask)

    rows = tf.ragged.constant([[1, 0], [0, 0, 1]])
    loss = loss_from(crossentropy, kind, class_weight=[2, 1, 1])
    scores = tf.ragged.constant([[0.0, 0.0], [0.0, 0.0, 0.0]])
    close(loss([0, 2] if kind == "class_ids" else rows, scores), (2 * np.log(2) + np.log(3)) / 2)
    if kind == "class_ids":
        with pytest.raises(tf.errors.InvalidArgumentError, match="beyond its ragged row"):
            loss([2, 2], scores)


def censored(self, y_true, y_pred):
    time, seen = y_true[:, :1], y_true[:, 1:]
    return y_pred * time - seen * tf.math.log(y_pred)


def test_labels_of_their_own_shape(any_mode):
    y, p = f32([[2, 1], [3, 0], [NAN, 1], [NAN, NAN]]), f32([[1], [2], [NAN], [-1]])
    run = any_mode(with_gradient(loss_from(censored, "custom", ignore_nan=True)))
    close(run(y, p, f32([1, 1, 1, 0])), (4, [[0.5], [1.5], [0], [0]]))


@modes.each(*modes.USER_MODES, modes.dynamic, modes.session)
def test_a_nest_of_labels(mode):
    def formula(self, y_true, y_pred):
        picked = tf.gather(y_pred, y_true["action"], batch_dims=2)
        low, high = y_true["range"]
        return picked * y_true["advantage"] * (high - low)[:, None]

    def call(action, p, advantage, high, w):
        labels = {"action": action, "advantage": advantage, "range": (0 * high, high)}
        return loss_from(formula, "custom")(labels, p, w)

    action, advantage = np.array([[1, -7], [99, 99]]), f32([[3, NAN], [NAN, NAN]])
    p, high, w = f32(np.ones((2, 2, 2))), f32([4, NAN]), f32([[1, 0], [0, 0]])
    value, gradient = mode(with_gradient(call))(action, p, advantage, high, w)
    close((value, np.sum(gradient), gradient[0, 0]), (12, 12, [0, 12]))


def test_a_list_of_numbers_is_one_tensor_and_a_list_of_arrays_a_nest():
    close(loss_from(censored, "custom")([[2.0, 1], [3, 0]], [[1.0], [2.0]]), 4)
    pair = loss_from(lambda _, y, p: y[0] * y[1] * p, "custom", reduction="none")
    close(pair([f32([1, 2]), f32([3, 4])], [1.0, 1.0]), [3, 8])
    tfw.testing.check_loss(pair, (f32([1, 2]), f32([3, 4])), [1.0, 1.0])


@modes.each(modes.eager, modes.dynamic)
def test_labels_must_share_the_leading_axes(mode):
    run = mode(loss_from(lambda _, y, p: p * tf.reduce_sum(y), "custom"))
    for shape, what in ((3, 3), "batch axis"), ((2, 4), "result of the formula"):
        with pytest.raises(
            (ValueError, tf.errors.InvalidArgumentError), match=f"must share.*{what}"
        ):
            run(f32(np.ones(shape)), f32(np.ones((2, 3))))


def test_a_formula_that_reduces_the_batch_axis_is_refused_at_run_time():
    loss = loss_from(lambda _, y, p: tf.reduce_mean(p, 0), "elements")
    with pytest.raises(tf.errors.InvalidArgumentError, match="must return unreduced losses"):
        modes.any_batch(loss)(*f32(np.ones((2, 4, 3))))


@modes.each(modes.graph, modes.any_batch, modes.xla)
def test_len_works_in_a_graph(mode):
    def by_row(self, y_true, y_pred):
        return y_pred + tf.cast(tf.range(len(y_true)), y_pred.dtype)[:, None]

    loss = loss_from(by_row, "elements")
    close(mode(loss)(*f32(np.zeros((2, 3)))), 1)


def test_a_subclass_of_a_built_in_loss_may_choose_another_kind():
    class Censored(losses.BinaryCrossentropy):
        label_kind, call = "custom", censored

    close(Censored()([[2.0, 1.0]], [[1.0]]), 2)


def test_bad_kinds():
    with pytest.raises(ValueError, match=r"`label_kind` must be one of .*'class_ids'.*'ids'"):
        loss_from(censored, "ids")
    with pytest.raises(ValueError, match="`class_weight` must be None unless `label_kind`"):
        loss_from(censored, "custom", class_weight=[1, 2])


def test_the_names_of_a_users_attributes_are_free():
    class Busy(losses.WeightedLoss):
        def __init__(self, class_weight=3):
            super().__init__()
            self.class_weight = self._options = self._inputs = self._tally = self._fill = (
                class_weight
            )

        def call(self, y_true, y_pred):
            return self.class_weight * y_pred

    assert Busy()([0.0], [1.0]) == 3
    assert Busy.from_config(Busy(4).get_config())([0.0], [1.0]) == 4


def test_an_exact_model_hands_a_nest_of_labels_to_its_loss(line, ours):
    loss = loss_from(lambda _, y, p: tf.abs(p - y["target"]) * y["scale"], "custom")
    x, labels = (
        f32([[1], [2], [6]]),
        {"target": f32([[0], [0], [NAN]]), "scale": f32([[1], [3], [1]])},
    )
    model = ours.Sequential([line.Input((1,)), line.layers.Activation("linear")])
    model.compile("sgd", loss, micro_batches=2)
    close(model.fit(x, labels, sample_weight=f32([1, 1, 0]), verbose=0).history["loss"], [3.5])
    model.compile("sgd", loss, metrics=["mae"])
    with pytest.raises(ValueError, match=r"`y_true` must be .* Received a dict"):
        model.evaluate(x, labels, verbose=0)


def test_an_ignored_label_that_the_type_cannot_hold_is_no_other():
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=2**32)
    close(loss(np.int32([0]), [[0.0, 0.0]]), np.log(2))
