"""Users' own losses. The conformance suite runs two more through every guarantee."""

import copy
import pickle
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import modes, registry
from tests.helpers import NAN, close, events, f32, with_gradient
from tfweighted import losses


def loss_from(formula, compiled=False):
    class Custom(losses.WeightedLoss):
        jit_compile = compiled

        def call(self, y_true, y_pred):
            return formula(y_true, y_pred)

    return Custom()


either_way = pytest.mark.parametrize("compiled", [False, True])


class Scaled(losses.WeightedLoss):
    def __init__(self, scale, **options):
        super().__init__(**options)
        self.scale = scale

    def call(self, y_true, y_pred):
        return self.scale * tf.reduce_sum(tf.math.log(y_pred) - y_true, -1, keepdims=True)


def test_variables_of_the_loss_get_finite_gradients(any_mode):
    loss = Scaled(tf.Variable(2.0))
    loss.jit_compile = True

    def gradient(y, p, w):
        with tf.GradientTape() as tape:
            value = loss(y, p, w)
        return tape.gradient(value, loss.scale)

    close(any_mode(gradient)(f32([3, NAN]), f32([1, -1]), f32([1, 0])), -3)


@pytest.mark.parametrize("box", [float, lambda x: np.array(x, np.float32)])
def test_changed_attributes_take_effect(box):
    loss = Scaled(box(1))
    loss.jit_compile = True
    for step in range(30):
        loss.scale += step % 10 == 9  # In place, for the array.
        close(loss([-1.0], [1.0]), loss.scale)


SETTINGS = {"scale": 1.0}
SCALE = 1.0


def test_nothing_that_a_formula_reads_goes_stale(monkeypatch):
    class FromClass(losses.WeightedLoss):
        scale = 1.0

        def call(self, y_true, y_pred):
            return self.scale * y_pred

    def helper(x):
        return SCALE * x

    scale, seen = 1.0, []
    readers = [
        FromClass(),
        loss_from(lambda _, p: scale * p),
        loss_from(lambda _, p: helper(p)),
        loss_from(lambda _, p: SETTINGS["scale"] * p),
        loss_from(lambda _, p: seen.append(p) or scale * p),
    ]
    for scale in [1.0] * 6 + [2.0] * 6:
        FromClass.scale = scale
        monkeypatch.setitem(globals(), "SCALE", scale)
        monkeypatch.setitem(SETTINGS, "scale", scale)
        assert [loss([0.0], [1.0]) for loss in readers] == [scale] * 5
    assert len(seen) == 12
    noisy = loss_from(lambda _, p: np.random.rand() * p)
    assert len({float(noisy([0.0], [1.0])) for _ in range(9)}) == 9


def test_a_formula_runs_at_every_call(tmp_path):
    class Busy(losses.WeightedLoss):
        def call(self, y_true, y_pred):
            from tests.losses import test_subclassing as imported

            tf.summary.scalar(self.name, tf.reduce_sum(y_pred))
            return y_pred * imported.SCALE * tf.summary.experimental.get_step() * len(self.name)

    first, second = Busy(name="a"), Busy(name="bc")
    with tf.summary.create_file_writer(str(tmp_path)).as_default():
        for step in range(6):
            tf.summary.experimental.set_step(step)
            assert [first([0.0], [1.0]), second([0.0], [1.0])] == [step, 2 * step]
    tf.summary.experimental.set_step(None)
    assert {tag: len(rows) for tag, rows in events(tmp_path).items()} == {"a": 6, "bc": 6}


@either_way
def test_a_maximum_in_a_formula_keeps_a_nan(compiled):
    loss = loss_from(lambda y, p: tf.reduce_max(abs(p - y), -1), compiled)
    y, p = np.zeros((2, 64, 2048), np.float32)
    p[3, 5] = NAN
    assert np.isnan([loss(y, p) for _ in range(5)]).all()
    assert np.isnan(modes.graph(loss)(y, p))


def test_a_formula_that_asks_for_it_is_compiled_and_follows_its_attributes():
    calls = []

    class Compiled(losses.WeightedLoss):
        jit_compile = True

        def call(self, y_true, y_pred):
            calls.append(self.scale)
            return self.scale * y_pred

    loss = Compiled()
    for loss.scale in 2, 3:
        for _ in range(8):
            close(with_gradient(loss)([0.0], tf.ones([1])), (loss.scale, [loss.scale]))
        calls.clear()
        close(with_gradient(loss)([0.0], tf.ones([1])), (loss.scale, [loss.scale]))
        assert not calls


def test_a_subclass_of_a_built_in_loss_is_not_compiled():
    class Scheduled(losses.Huber):
        delta = property(lambda self: SETTINGS["scale"], lambda self, value: None)

    loss = Scheduled()
    with mock.patch.dict(SETTINGS):
        for SETTINGS["scale"] in [1, 1, 1, 1, 2]:
            close(loss([0.0], [5.0]), SETTINGS["scale"] * (5 - SETTINGS["scale"] / 2))
    assert losses.Huber.jit_compile


@pytest.mark.parametrize("cls", [losses.Dice, losses.CTC])
def test_overriding_a_loss_that_weighs_inside_its_formula_takes_effect(cls):
    class Doubled(cls):
        def call(self, y_true, y_pred):
            return 2 * super().call(y_true, y_pred)

    (entry,) = [entry for entry in registry.LOSSES if entry.cls is cls]
    close(Doubled()(*entry.data()), 2 * entry.value(*entry.data()))


@modes.each(modes.eager_compiled, modes.graph_compiled)
def test_a_bad_index_in_a_formula_is_never_clamped(mode):
    loss = loss_from(lambda y, p: tf.gather([1.0, 10.0], tf.cast(y, tf.int32)) * p, compiled=True)
    with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
        mode(loss)(f32([7]), f32([1]))


@either_way
def test_python_control_flow(any_mode, compiled):
    def formula(y_true, y_pred):
        if tf.size(y_true) > tf.cast(tf.reduce_sum(y_pred), tf.int32):
            return y_pred
        return 2 * y_pred

    close(any_mode(with_gradient(loss_from(formula, compiled)))(f32([0]), f32([3])), (6, [2]))


@pytest.mark.parametrize("mode", modes.KERNEL_MODES, ids=lambda mode: mode.__name__)
def test_ops_that_xla_lacks_and_assertions_still_work(mode):
    def through_text(y_true, y_pred):
        return y_pred * tf.strings.to_number(tf.strings.as_string(y_true))

    def asserting(y_true, y_pred):
        tf.debugging.assert_positive(y_pred, "my own check")
        return y_pred

    close(mode(with_gradient(loss_from(through_text, True)))(f32([2]), f32([3])), (6, [2]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="my own check"):
        mode(loss_from(asserting, True))(f32([0]), f32([-1]))


@either_way
def test_eager_only_formulas_keep_working(compiled):
    loss = loss_from(lambda y_true, y_pred: y_pred * y_true.numpy(), compiled)
    assert [float(loss([2.0], [x])) for x in range(20)] == list(range(0, 40, 2))


def test_a_reduced_formula_is_refused():
    with pytest.raises(ValueError, match="must return unreduced losses"):
        loss_from(lambda y_true, y_pred: tf.reduce_mean(y_pred))([1.0], [1.0])


def test_an_attribute_named_axis_is_the_users_own():
    loss = loss_from(lambda y_true, y_pred: y_pred * [1.0, 0.0])
    loss.axis = 0
    close(loss(np.zeros((2, 2)), [[1.0, 2.0], [7.0, 9.0]]), 2)


def test_the_reduction_can_be_changed():
    loss = losses.MeanAbsoluteError()
    loss.reduction = "none"
    close(loss([0, 0], [1.0, 2.0]), [1, 2])


def test_copies():
    loss = losses.Hinge(class_weight={0: 2}, reduction="mean_per_example")
    for twin in copy.deepcopy(loss), pickle.loads(pickle.dumps(loss)):
        assert twin.get_config() == loss.get_config()


@pytest.mark.parametrize(
    ("cls", "activation"),
    [(losses.BinaryCrossentropy, "sigmoid"), (losses.CategoricalCrossentropy, "softmax")],
)
def test_a_subclass_gets_probabilities_after_an_activation(line, mode, cls, activation):
    class Brier(cls):
        def call(self, y_true, y_pred):
            return tf.reduce_sum(tf.square(y_true - y_pred), -1)

    run = mode(lambda y, x: Brier()(y, line.activations.get(activation)(x)))
    close(run(f32([[1, 0]]), f32([[0, 0]])), 0.5)


@either_way
def test_a_formula_always_sees_its_lengths(compiled):
    by_width = loss_from(lambda _, p: p / np.float32(p.shape[-1]), compiled)
    by_length = loss_from(lambda _, p: p * (2 if p.shape[0] == 40 else 1), compiled)
    for rows in range(2, 42):
        x = tf.ones([rows, 2])
        close((by_width(x, x), by_length(x, x)), (0.5, 2 if rows == 40 else 1))


def test_state_on_a_function_takes_effect():
    def schedule():
        return schedule.value

    loss = loss_from(lambda _, p: schedule() * p)
    for schedule.value in range(8):
        close(loss([0.0], [1.0]), schedule.value)


@pytest.mark.parametrize(
    ("base", "activation", "labels"),
    [
        (losses.BinaryCrossentropy, "sigmoid", [[1, 0]]),
        (losses.BinaryFocalCrossentropy, "sigmoid", [[1, 0]]),
        (losses.CategoricalFocalCrossentropy, "softmax", [[1, 0]]),
        (losses.KLDivergence, "softmax", [[1, 0]]),
        (losses.SparseCategoricalCrossentropy, "softmax", [0]),
        (losses.SparseCategoricalFocalCrossentropy, "softmax", [0]),
    ],
)
@pytest.mark.usefixtures("strict_autograph")
def test_the_base_formula_keeps_a_saturated_gradient(mode, base, activation, labels):
    class Doubled(base):
        def call(self, y_true, y_pred):
            return 2 * super().call(y_true, y_pred)

    data, loss = (np.int32(labels), f32([[-100, 100]])), Doubled()
    actual = mode(with_gradient(lambda y, x: loss(y, keras.activations.get(activation)(x)) / 2))
    close(actual(*data), modes.eager(with_gradient(base(from_logits=True)))(*data))
