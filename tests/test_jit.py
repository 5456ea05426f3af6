"""When code is compiled, and that this never shows. The conformance suite does so for each loss."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorflow.python.framework import config

import tfweighted as tfw
from tests import modes, registry
from tests.helpers import INF, NAN, close, f32, with_gradient
from tfweighted._compat import tf_internals
from tfweighted._jit import door, engines
from tfweighted._jit.engines import Engine

pytestmark = pytest.mark.optimized_xla


@pytest.fixture
def built(monkeypatch):
    """The engine of each kernel that gets built."""
    found, kernel_class = [], door.Kernel

    def spy(function, slots, engine):
        kernel = kernel_class(function, slots, engine)
        found.append(engine)
        return kernel

    modes.forget_kernels()
    monkeypatch.setattr(door, "Kernel", spy)
    return found


@pytest.fixture
def determinism():
    tf.config.experimental.enable_op_determinism()
    yield
    config.disable_op_determinism()


def test_new_lengths_share_one_graph(built):
    loss = tfw.losses.MeanAbsoluteError()
    for n in range(2, 60):
        close(loss(tf.zeros([2, n]), tf.fill([2, n], float(n))), n)
    assert built == [Engine.GRAPH]


def test_changing_options_ration_the_compilations(built):
    loss = tfw.losses.Huber()
    for step in range(200):
        loss.delta = 1 + step // 5
        close(loss([0.0], [100.0]), loss.delta * (100 - loss.delta / 2))
    assert len(built) <= 3


def test_a_new_object_for_every_call_is_compiled_too(built):
    for _ in range(4):
        close(tfw.losses.Huber()([0.0], [1.0]), 0.5)
    assert built == [Engine.XLA]


def test_the_history_of_other_models_holds_none_back(built):
    for rows in range(2, 8):
        loss, x = tfw.losses.MeanAbsoluteError(), tf.ones([rows])
        for _ in range(4):
            loss(x, x)
    assert built == [Engine.XLA] * 6


def test_only_its_shapes_decide_whether_a_graph_compiles(built):
    def trace(shape):
        step = tf.function(with_gradient(tfw.losses.MeanAbsoluteError()), autograph=False)
        step.get_concrete_function(*[tf.TensorSpec(shape)] * 2)

    for shape in [8, 8], [None, 8], [8, None, door.LARGE]:
        trace(shape)
    assert not built
    for n in range(9):
        trace([2 + n, door.LARGE])
    assert built == [Engine.XLA] * 9


def test_without_xla_a_graph_is_the_fast_path(built, monkeypatch):
    assert engines.has_xla()
    with monkeypatch.context() as broken:
        # XLA cannot compile this op.
        broken.setattr(tf, "exp", tf.strings.as_string)
        assert not engines.has_xla.__wrapped__()
    monkeypatch.setattr(engines, "has_xla", lambda: False)
    loss = tfw.losses.Huber()
    assert [float(loss([0.0], [1.0])) for _ in range(30)] == [0.5] * 30
    assert built == [Engine.GRAPH]


def test_a_fault_in_the_library_is_not_taken_for_a_reason_to_fall_back(monkeypatch):
    monkeypatch.setattr(door, "Kernel", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        modes.eager_compiled(tfw.losses.Huber())(f32([0]), f32([1]))


def test_functions_run_eagerly_turns_kernels_off(built):
    tf.config.run_functions_eagerly(True)
    try:
        for _ in range(5):
            tfw.losses.Huber()([0.0], [1.0])
    finally:
        tf.config.run_functions_eagerly(False)
    assert not built


def test_op_determinism_gives_the_same_bits_and_compiles_nothing(built, determinism):
    y, p = map(tf.constant, f32(np.random.default_rng(0).normal(size=(2, 300, 500))))
    step, normalize = with_gradient(tfw.losses.LogCosh()), tfw.StreamingNormalize(p[0])

    def everything():
        normalize.reset()
        normalize.update(p)
        return *step(y, p), normalize.transform(p)

    assert len({tuple(x.numpy().tobytes() for x in everything()) for _ in range(5)}) == 1
    graph = tf.function(everything, autograph=False).get_concrete_function().graph
    assert not any(f.attr["_XlaMustCompile"].b for f in graph.as_graph_def().library.function)
    assert not built


@pytest.mark.parametrize(("dtype", "reduction"), [(np.float16, "sum"), (np.float32, "none")])
@modes.each(modes.graph, modes.graph_compiled, modes.eager_compiled)
def test_a_gradient_has_the_options_of_its_own_call(mode, dtype, reduction):
    class Scaled(tfw.losses.WeightedLoss):
        jit_compile = True

        def call(self, y_true, y_pred):
            return self.k * y_pred

    own, smoothed = Scaled(reduction), tfw.losses.BinaryCrossentropy(True, reduction=reduction)

    def twice(loss, name, *values):
        def call(y, p):
            return sum(setattr(loss, name, value) or loss(y, p) for value in values)

        return mode(with_gradient(call))(np.ones(1, dtype), np.zeros(1, dtype))[1]

    close(twice(own, "k", 1, 10), [11])
    close(twice(smoothed, "label_smoothing", 0.0, 0.5), [-0.5 - 0.25])


def test_a_kernel_does_not_follow_the_object_that_earned_it():
    y, p = tf.zeros([1]), tf.fill([1], 3.0)

    def second_derivative(loss):
        return with_gradient(lambda y, p: with_gradient(loss)(y, p)[1])(y, p)[1]

    first = tfw.losses.Huber(1)
    for _ in range(5):
        second_derivative(first)
    first.delta = 5
    close(second_derivative(tfw.losses.Huber(1)), [0])
    close(second_derivative(first), [1])


@contextlib.contextmanager
def epsilon_of(line, value):
    line.set_epsilon(value)
    try:
        yield
    finally:
        line.set_epsilon(1e-7)


@pytest.mark.parametrize("line", [keras.config, tf_keras.backend], ids=["keras3", "tf_keras"])
def test_kerass_epsilon_is_honoured(line):
    y, p = f32([[1, 0]]), f32([[0, 1]])
    names = ["BinaryCrossentropy", "CategoricalCrossentropy", "Poisson", "KLDivergence"]
    names += ["MeanAbsolutePercentageError", "MeanSquaredLogarithmicError"]
    losses = [getattr(tfw.losses, name)() for name in names]
    before = [[loss(y, p) for _ in range(4)][-1] for loss in losses]
    with epsilon_of(keras.config, 1e-3):
        expected = [getattr(keras.losses, name)()(y, p) for name in names]
    with epsilon_of(line, 1e-3):
        after = [loss(y, p) for loss in losses]
    # Keras's own KLDivergence differs by the ε·ln ε of a zero label.
    close(after, expected, 2e-3)
    assert not np.isclose(after, before, 1e-5).any()


@pytest.mark.parametrize("factor", [INF, NAN])
def test_an_upstream_gradient_that_is_not_finite_stays_out_of_absent_positions(any_mode, factor):
    def scaled(y, p, w, factor):
        return factor * tfw.losses.MeanSquaredError()(y, p, w)

    _, gradient = any_mode(with_gradient(scaled))(
        *f32([[0, 0, 0], [1, 0, 1], [1, 1, 0]]), f32(factor)
    )
    np.testing.assert_equal(gradient.numpy(), [factor, NAN, 0])


def test_nothing_is_stored_before_a_compiled_check_raises():
    metric = tfw.keras.LossMetric(tfw.losses.LogLoss())
    with pytest.raises(tf.errors.InvalidArgumentError, match="probabilities"):
        modes.graph(metric.update_state)(
            np.ones(150_000, np.float32), np.full(150_000, 7, np.float32)
        )
    assert metric.result() == 0


@pytest.mark.parametrize("entry", registry.KINDS[:2], ids=str)
def test_a_tape_outside_the_graph_gets_the_gradient_of_the_weights(entry):
    y, p, w = map(tf.constant, entry.data())
    step = with_gradient(entry.make())

    def slope(mode):
        value = mode(lambda p, w: step(y, p, w)[0])
        return with_gradient(value)(p, w)[1]

    close(slope(modes.graph_compiled), slope(modes.eager))


def test_other_ways_to_differentiate(any_mode):
    def derivatives(y, p):
        loss = tfw.losses.MeanSquaredError()
        with tf.autodiff.ForwardAccumulator(p, tf.ones_like(p)) as forward:
            with tf.GradientTape(persistent=True) as tape:
                tape.watch(p)
                value = loss(y, p)
                scaled = value * [1.0, 3.0]
            gradient = tape.gradient(value, p)
        return forward.jvp(value), forward.jvp(gradient), tape.jacobian(scaled, p)

    close(any_mode(derivatives)(f32([0, 0]), f32([1, 2])), (3, [1, 1], [[1, 2], [3, 6]]))


def test_a_training_step_can_be_saved(tmp_path):
    y, p = tf.zeros([2, door.LARGE]), tf.fill([2, door.LARGE], 0.5)
    module, step = tf.Module(), with_gradient(tfw.losses.BinaryCrossentropy())
    module.step = tf.function(lambda y, p: step(y, p), [tf.TensorSpec(y.shape)] * 2)
    tf.saved_model.save(module, str(tmp_path))
    expected = np.log(2), np.full(p.shape, 1 / door.LARGE)
    close(tf.saved_model.load(str(tmp_path)).step(y, p), expected)


def test_the_private_tape_hooks():
    x, y = tf.constant(1.0), tf.constant(2.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        assert [tf_internals.is_watched(z) for z in (x, 2 * x, y)] == [True, True, False]
        tf_internals.record_gradient([y], [x], lambda upstream: [7 * upstream])
    assert not tf_internals.is_watched(x)
    assert tape.gradient(y, x) == 7


def test_an_unknown_batch_of_large_examples_is_compiled_on_demand(built, tmp_path):
    specs, module = [tf.TensorSpec([None, 600])] * 2, tf.Module()
    step = with_gradient(tfw.losses.MeanAbsoluteError())
    tf.function(step, specs, jit_compile=True).get_concrete_function()
    module.step = tf.function(lambda y, p: step(y, p), specs)
    tf.saved_model.save(module, str(tmp_path))
    assert not built  # Also pins the private hooks that tell these two cases.

    traced = tf.function(step, specs)
    for n in 2, 3, 3, 1, 0, 0, 2:
        close(traced(tf.zeros([n, 600]), tf.ones([n, 600]))[0], min(n, 1))
    assert built == [Engine.XLA_ON_DEMAND]
    with pytest.raises(tf.errors.InvalidArgumentError, match="`y_true` must have the shape"):
        traced(tf.zeros([1, 600]), tf.ones([2, 600]))
