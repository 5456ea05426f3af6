"""Sums of losses whose terms differ in kind and reduction, in every place that takes a loss."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import special

import tfweighted as tfw
from tests import modes, oracles, registry
from tests.helpers import close, cut, f32, mirrored, nested, on_replicas, refused, with_gradient
from tests.processes import python
from tfweighted import losses

Y, P, W = registry.entry(None, registry.ids, None).data((5, 4, 3))


def terms():
    """A mean over tokens, a smoothed ratio over the batch, and a user's own plain sum."""
    own = registry.Brier(reduction="sum")
    own.jit_compile = False
    dice = losses.SparseDice(True, smooth=2.0, whole_batch=True)
    return losses.SparseCategoricalCrossentropy(True), dice, own


def loss():
    crossentropy, dice, own = terms()
    return crossentropy + np.float32(0.5) * dice - own / 10


def term_values(p):
    hot, chances = oracles.one_hot(Y, p), special.softmax(p, -1)
    dice = oracles.tversky(hot[None], chances[None], weights=W[..., None], smooth=2.0)
    crossentropy = oracles.reduce(
        oracles.sparse(Y, p, from_logits=True), W, "sum_by_nonzero_weights"
    )
    return np.array([crossentropy, dice[0], oracles.reduce(((p - hot) ** 2).sum(-1), W, "sum")])


def value(p):
    return term_values(p) @ [1, 0.5, -0.1]


EXPECTED = value(P.astype(float)), oracles.gradient(value, P)


@modes.each(*modes.USER_MODES, modes.eager_compiled, modes.session)
def test_value_and_gradient(mode):
    close(mode(with_gradient(loss()))(Y, P, W), EXPECTED)


def test_replicas_take_one_all_reduce(monkeypatch):
    calls, all_reduce = [], tf.distribute.ReplicaContext.all_reduce
    monkeypatch.setattr(
        tf.distribute.ReplicaContext, "all_reduce", lambda *x: calls.append(1) or all_reduce(*x)
    )
    values, gradients = zip(
        *on_replicas(with_gradient(loss()), cut((Y, P, W), [4, 0, 1])), strict=True
    )
    close((sum(values), np.concatenate(gradients)), EXPECTED)
    assert len(calls) == 3


def test_a_denominator_for_each_term():
    both = losses.Huber() + 2 * losses.Huber(reduction="sum")
    data = P, 2 * P, W
    denominator = [x if x is None else float(x) for x in both.tally(*data).denominator]
    step = nested(lambda *share: both(*share, denominator=denominator))
    close(sum(on_replicas(step, cut(data, [4, 1]))), both(*data))
    with pytest.raises(ValueError, match="one entry for each term"):
        both(*data, denominator=3)


@modes.each(modes.eager, modes.graph)
def test_accumulation(mode):
    logits, summed = tf.Variable(P), loss()

    def tally(part):
        rows, y, w = part
        return summed.tally(y, tf.gather(logits, rows), w)

    result, (gradient,) = mode(lambda *data: tfw.accumulate_gradients(tally, data, [logits], 2))(
        np.arange(5), Y, W
    )
    close((result, gradient), EXPECTED)


def test_tallies_leave_a_graph_and_merge():
    first, second = (modes.graph(loss().tally)(*share) for share in cut((Y, P, W), [2, 3]))
    close(first.merge(second).result(), EXPECTED[0])
    with pytest.raises(ValueError, match="tally of the same loss"):
        first.merge((2 * loss()).tally(Y, P, W))
    tfw.testing.check_loss(loss(), Y, P, W)


def test_as_a_metric(ours):
    for summed, expected in (loss(), EXPECTED[0]), (terms()[1], term_values(P)[1]):
        metric = ours.LossMetric(summed)
        for share in cut((Y, P, W), [2, 0, 3]):
            metric.update_state(*share)
        close(metric.result(), expected)


def offsets(line, models, summed, **options):
    """A model whose one weight is added to the logits."""
    dense = line.layers.Dense(3, kernel_initializer="identity", name="out")
    model = models.Sequential([line.Input((4, 3)), dense])
    model.compile(line.optimizers.SGD(1.0), summed, **options)
    return model


@pytest.mark.parametrize("exact", [False, True])
def test_a_step_of_fit(line, ours, exact):
    with mirrored(2 if exact else 1).scope():
        model = (
            offsets(line, ours, loss(), micro_batches=2) if exact else offsets(line, line, loss())
        )
    logs = model.fit(P, Y, sample_weight=W, shuffle=False, verbose=0).history
    close(model.get_weights()[1], -EXPECTED[1].sum((0, 1)))
    names = ["sparse_categorical_crossentropy_loss", "sparse_dice_loss", "brier_loss"]
    each = dict(zip(names, term_values(P)[:, None], strict=True)) if exact else {}
    close(logs, {"loss": [EXPECTED[0]]} | each)


def test_the_logs_of_several_outputs(line, ours):
    x = line.Input((1,))
    model = ours.Model(
        x, [line.layers.Rescaling(k, name=name)(x) for k, name in [(1, "a"), (2, "b")]]
    )
    summed = losses.Huber(9) + 3 * losses.Huber(1)
    model.compile("sgd", [summed, "mae"], loss_weights=[2, 1])
    logs = model.evaluate(f32([[2], [4]]), [np.zeros(2)] * 2, 1, 0, return_dict=True)
    expected = {"a_loss": 12.5, "a_huber_loss": 5, "a_huber_loss_1": 2.5, "b_loss": 6}
    close(logs, {"loss": 31} | expected)


LOAD = """
import sys
import tfweighted
from tests.losses.test_sums import P, W, Y, registry
model = __import__(sys.argv[1]).models.load_model(sys.argv[2], {"Brier": registry.Brier})
print(*model.evaluate(P, Y, 2, 0, W, return_dict=True).values())
"""


def test_a_file_loads_in_a_new_process(line, ours, tmp_path):
    crossentropy, dice, _ = terms()
    summed = crossentropy + 0.5 * dice - 0.1 * registry.Brier(reduction="sum")
    offsets(line, ours, summed, weighted_metrics=[ours.LossMetric(summed)]).save(
        tmp_path / "a.keras"
    )
    found = f32(python("-c", LOAD, line.__name__, tmp_path / "a.keras").split())
    close(np.sort(found), np.sort([EXPECTED[0], EXPECTED[0], *term_values(P)]))


def test_the_operators():
    a, b = losses.MeanAbsoluteError(), losses.MeanSquaredError()
    summed = sum([a, -(a + 2 * b) * 3])
    assert (summed.losses, summed.coefficients) == ((a, a, b), (1, -3, -6))
    close(summed([0.0], [2.0]), -28)
    assert summed(np.zeros(1), np.ones(1)).dtype == tf.float64
    assert (0.1 * a)(np.zeros(1), np.ones(1)) == 0.1


def test_a_term_that_overrides_the_call_keeps_its_meaning():
    class Shifted(losses.MeanAbsoluteError):
        def __call__(self, y_true, y_pred, sample_weight=None):
            return super().__call__(y_true, y_pred, sample_weight) + 10

    summed = Shifted() + losses.MeanSquaredError()
    close(summed([0.0], [2.0]), 16)
    with pytest.raises(ValueError, match="override `__call__`"):
        summed.tally([0.0], [2.0])


def test_a_bad_value_for_a_later_term_raises_on_every_path(any_mode):
    summed = losses.MeanSquaredError() + losses.LogLoss()
    refused(
        any_mode,
        lambda *data: summed.tally(*data).result(),
        f32([1]),
        f32([7]),
        match="probabilities",
    )


def test_what_cannot_be_added(line):
    huber, unreduced = losses.Huber(), losses.Huber(reduction="none")
    shapes_differ = terms()[0], losses.SparseDice(True)
    for term in shapes_differ:
        term.reduction = "none"
    for mistake, match in [
        (lambda: huber + unreduced, "cannot be added to a reduced one"),
        (lambda: huber + line.losses.Huber(), r"tfweighted\.losses\.get"),
        (lambda: huber + 1, "`losses` must be"),
        (lambda: huber * huber, "`coefficient` must be a number"),
        (lambda: huber * tf.Variable(1.0), "`coefficient` must be a number"),
        (lambda: huber / 0, "`divisor` must be"),
        (lambda: losses.Sum([huber], [1, 2]), "`coefficients` must be"),
        (lambda: setattr(2 * huber, "reduction", "sum"), "set on the terms"),
        (lambda: setattr(2 * huber, "ignore_class", -1), "set on the terms"),
        (lambda: sum(shapes_differ)(Y, P), "losses of one shape"),
    ]:
        with pytest.raises(ValueError, match=match):
            mistake()


def test_a_plain_tally_does_not_merge_with_that_of_a_sum():
    plain, total = losses.Huber(), losses.Huber() + losses.Huber()
    with pytest.raises(ValueError, match="a tally of the same loss"):
        plain.tally([0.0], [1.0]).merge(total.tally([0.0], [1.0]))
