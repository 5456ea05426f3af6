"""`fit` and `evaluate` against a float64 whole-batch reference."""

import numpy as np
import pytest
import tensorflow as tf

from tests import two_heads
from tests.helpers import close, f32, mirrored
from tfweighted import losses


def check_fit(model, validates=False):
    data = two_heads.dataset()
    options = {"validation_data": data if validates else None, "shuffle": False, "verbose": 0}
    history = model.fit(data, epochs=2, **options).history
    parameters, training, validation = two_heads.reference(epochs=2)
    close(two_heads.parameters_of(model), parameters)
    expected = training | {f"val_{name}": x for name, x in validation.items() if validates}
    close({name: values[-1] for name, values in history.items()}, expected)


def test_one_replica_and_one_part(line):
    check_fit(two_heads.build(line), validates=True)


def test_replicas_and_micro_batches(line):
    """The last batch leaves a replica empty, and the others a part."""
    with mirrored(2).scope():
        model = two_heads.build(line, micro_batches=2)
    check_fit(model)


@pytest.mark.parametrize(("option", "micro_batches"), [("jit_compile", 2), ("run_eagerly", 7)])
def test_other_modes(line, option, micro_batches):
    check_fit(two_heads.build(line, micro_batches=micro_batches, **{option: True}))


def test_one_device_strategy(line):
    with tf.distribute.OneDeviceStrategy("CPU:1").scope():
        model = two_heads.build(line)
    check_fit(model)


def test_evaluate_at_any_batch_size(line):
    model = two_heads.build(line)
    model.get_layer("normalize").adapt(two_heads.SENSORS, verbose=False)
    rows = list(range(two_heads.ROWS))
    expected = two_heads.logs(two_heads.terms(two_heads.START, rows, rows))
    x, y, w = two_heads.DATA
    for batch_size in 1, 3, 20:
        close(model.evaluate(x, y, batch_size, 0, w), list(expected.values()))


@pytest.mark.parametrize("option", ["global_clipnorm", "clipnorm", "clipvalue"])
def test_clipping_acts_on_the_global_gradient(line, ours, option):
    with mirrored(2).scope():
        dense = line.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = ours.Sequential([line.Input((1,)), dense])
        model.compile(line.optimizers.SGD(1.0, **{option: 2.0}), losses.MeanAbsoluteError())
    # The replicas' gradients are 10 and -4. Clipped first, they would cancel.
    model.fit(f32([[15], [15], [-12]]), f32([-1, -1, -1]), shuffle=False, verbose=0)
    close(model.get_weights()[0], [[-2]])


@pytest.mark.parametrize(("replicas", "micro_batches"), [(1, 1), (2, 2)])
def test_loss_scaling(line, ours, replicas, micro_batches):
    line.mixed_precision.set_global_policy("mixed_float16")
    with mirrored(replicas).scope():
        dense = line.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = ours.Sequential([line.Input((1,)), dense])
        model.compile(line.optimizers.SGD(1e8), "mae", micro_batches=micro_batches)
    # A gradient of 1e-8 is zero in float16 unless the loss is scaled.
    model.fit(np.ones((6, 1)), np.ones(6), sample_weight=np.full(6, 1e-8), verbose=0)
    close(model.get_weights()[0], [[1]], 1e-2)
    # An overflow on the last replica alone must stop the whole step.
    before = model.get_weights()[0]
    weights = np.array([0, 0, 0, 0, 0, 1e9])
    model.fit(np.ones((6, 1)), np.zeros(6), sample_weight=weights, shuffle=False, verbose=0)
    assert model.get_weights()[0] == before


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_two_rows_on_paper(line, ours, micro_batches):
    """Errors of [1, 1, 1] and [5] have the mean 2, not 3."""
    model = ours.Sequential([line.Input((3, 1)), line.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(line.optimizers.SGD(0.0), losses.MeanAbsoluteError(), micro_batches=micro_batches)
    x, y, w = np.ones((2, 3, 1)), f32([[1, 1, 1], [5, 0, 0]]), f32([[1, 1, 1], [1, 0, 0]])
    close(model.train_on_batch(x, y, w), 2)
    for batch_size in 1, 2:
        close(model.fit(x, y, batch_size, sample_weight=w, verbose=0).history["loss"], [2])


def test_a_summed_loss_is_summed_over_the_epoch(line, ours):
    with mirrored(2).scope():
        model = ours.Sequential([line.Input((1,)), line.layers.Activation("linear")])
        model.compile("sgd", losses.MeanAbsoluteError(reduction="sum"))
    close(model.evaluate(f32([[1], [2], [4], [8]]), np.zeros(4), batch_size=3, verbose=0), 15)


def test_empty_micro_batches_do_not_reach_batch_normalization(line, ours):
    with mirrored(2).scope():
        model = ours.Sequential([line.Input((2,)), line.layers.BatchNormalization()])
        model.compile("sgd", "mse", micro_batches=2)
    model.fit(np.ones((6, 2)), np.ones((6, 2)), batch_size=4, verbose=0)
    assert all(np.isfinite(x).all() for x in model.get_weights())
