"""The metrics of a loss, of a condition, and of sets of ids."""

import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests import modes
from tests.helpers import NAN, close, f32
from tfweighted import losses

rng = np.random.default_rng(0)
SCORES, IDS = f32(rng.normal(size=(7, 2, 5))), rng.integers(5, size=(7, 2))


def is_best(y_true, y_pred):
    return tf.argmax(y_pred, -1) == tf.cast(y_true, tf.int64)


def test_long_epochs_do_not_stall(ours):
    metric = ours.ConditionCount(dtype="float64")
    metric.update_state([True], sample_weight=2**24)
    assert metric([True, False]) == 2**24 + 1


def test_a_summed_loss(ours):
    metric = ours.LossMetric(losses.MeanAbsoluteError(reduction="sum"))
    metric.update_state([0], [1.0])
    assert metric([0], [2.0]) == 3


ROWS = [[0, 1], [], [2, 2, 4], [1], [7, 3], [0, 1, 2, 3], [-1, 1]]


@pytest.mark.parametrize("class_id", [None, 1])
@pytest.mark.parametrize("name", ["Precision", "Recall"])
def test_top_k_matches_compat_v1(ours, name, class_id):
    scores, weights = SCORES[:, 0], f32([1, 2, 3, 0.5, 1, 0, 2])
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        labels = tf.ragged.constant(ROWS, tf.int64).to_sparse()
        reference = getattr(tf.compat.v1.metrics, f"{name.lower()}_at_k")
        _, update = reference(labels, scores, 3, class_id=class_id, weights=weights)
        session.run(tf.compat.v1.local_variables_initializer())
        expected = session.run(update)
    ragged = tf.ragged.constant(ROWS)
    for labels in ragged, ragged.to_sparse(), ragged.to_tensor(-9):
        metric = getattr(ours, f"{name}AtK")(3, class_id, ignore_class=-9)
        modes.graph(lambda *data, m=metric: m.update_state(*data) and None)(labels, scores, weights)
        close(metric.result(), expected)


def test_bad_arguments(ours):
    for mistake, match in [
        (lambda: ours.LossMetric("mse"), "`loss` must be"),
        (lambda: ours.RecallAtK(0), "`k` must be"),
        (lambda: ours.RecallAtK(6)(IDS, SCORES), "must fit the classes"),
        (lambda: ours.RecallAtK(1, class_id=5)(IDS, SCORES), "must fit the classes"),
        (lambda: ours.RecallAtK(1)(IDS[:1], SCORES), "`y_true` must have the shape"),
        (lambda: ours.ConditionCount()([True], [1.0]), "`condition` must be given"),
        (lambda: ours.ConditionCount(tf.add)([1], [1]), "`condition` must be bool"),
    ]:
        with pytest.raises(ValueError, match=match):
            mistake()


def test_a_condition_never_broadcasts(ours, mode):
    equal = ours.ConditionCount(lambda y_true, y_pred: y_true == y_pred)
    for shapes in ((3,), (3, 1)), ((3, 1), (3,)):
        mode(lambda *data: equal.update_state(*data) and None)(*map(np.ones, shapes))
    assert equal.result() == 6
    best = ours.ConditionCount(is_best)
    with pytest.raises((tf.errors.InvalidArgumentError, ValueError), match=r"broadcast|mismatch"):
        mode(lambda *data: best.update_state(*data) and None)(IDS[:, :1], SCORES[:, 0])


def test_padded_positions_do_not_lower_the_precision(ours):
    close(ours.PrecisionAtK(1, ignore_class=-1)([[0, -1]], [[[1.0, 0.0], [0.0, 1.0]]]), 1)


def test_float_ids_must_be_whole_where_present(ours):
    close(ours.RecallAtK(1)([0.0, NAN], np.eye(2), [1, 0]), 1)
    with pytest.raises(tf.errors.InvalidArgumentError, match="whole class ids"):
        ours.RecallAtK(1)([0.7, 1.0], np.eye(2))


@pytest.mark.parametrize("name", ["PrecisionAtK", "RecallAtK"])
@pytest.mark.parametrize("class_id", [None, 1])
@modes.each(modes.eager, modes.dynamic, modes.xla)
def test_one_id_counts_like_a_set_of_one(mode, name, class_id):
    """The scores have ties, and zeros of both signs, which XLA sorts in its own way."""
    scores, ids = f32(np.round(SCORES)), IDS * 2 - 1
    written, one, twice = (getattr(tfw.keras, name)(2, class_id) for _ in range(3))
    modes.eager(written.update_state)(ids, scores)
    mode(one.update_state)(ids, scores)
    mode(twice.update_state)(np.stack([ids, ids], -1), scores)
    close((one.result(), twice.result()), (written.result(), written.result()))


@pytest.mark.parametrize("labels", [[0, 0], [[0, 2], [0, 0]]], ids=["one id", "several"])
def test_the_padding_of_ragged_scores_is_never_among_the_best(ours, labels):
    scores = tf.ragged.constant([[-1.0, -2.0], [-1.0, -2.0, -3.0]])
    # Among several ids, the first row also names a class that it does not have.
    for k in 1, 3:
        close(ours.RecallAtK(k)(labels, scores), 1 if labels == [0, 0] else 2 / 3)


def test_a_sum_with_further_labels_to_ignore(ours):
    loss = losses.MeanAbsoluteError(ignore_class=7) + 2 * losses.MeanSquaredError(reduction="sum")
    metric = ours.LossMetric(loss, ignore_nan=True)
    metric.update_state([1.0], [9.0])
    metric.reset_state()
    close(metric([0.0, NAN, 7.0], [3.0, 1.0, 8.0]), 3 + 2 * (9 + 1))
    assert not loss.losses[0].ignore_nan


def test_a_loss_with_its_own_tally():
    class Doubled(losses.MeanAbsoluteError):
        def tally(self, y_true, y_pred, sample_weight=None):
            return super().tally(y_true, np.multiply(y_pred, 2), sample_weight)

    metric = tfw.keras.LossMetric(Doubled())
    assert [metric([0.0], [1.0]) for _ in range(4)] == [2] * 4
