"""No fast path changes an answer: not a value, a gradient, a NaN or an error.

Each loss gets clean input, and input with one fault at a present position. The first eager call
runs the code as written, and every other way to run it must give the same.
"""

import math

import numpy as np
import pytest
import tensorflow as tf

from tests import modes, registry
from tests.helpers import NAN, close, with_gradient
from tests.registry import each_loss
from tfweighted._jit import door
from tfweighted.losses import pipeline

pytestmark = pytest.mark.optimized_xla

# The first is below every threshold. The second is above XLA's own, and just at the library's.
SMALL, LARGE = (4, 3, 3), (32, 8, 512)


def with_faults(entry, shape):
    """Yields the name of each fault, and data that has it."""
    width = entry.data((1, 1, shape[-1]))[1].shape[-1]
    data = entry.data((shape[0], shape[1] * shape[2] // width, width))
    yield "none", data
    position = tuple(np.argwhere(data[2])[0])
    for i, name in enumerate(["label", "prediction", "weight"]):
        values = [NAN] if data[i].dtype.kind == "f" else []
        for value in [*values, *registry.BAD_VALUES.get((entry.maker, name), [])]:
            spoiled = [x.copy() for x in data]
            spoiled[i][(*position, 0, 0, 0)[: data[i].ndim]] = value
            yield f"{name} {value}", spoiled


def outcome(step, data):
    try:
        return step(*data)
    except tf.errors.InvalidArgumentError as error:
        return error


def require_same(actual, expected, mode, fault):
    if not isinstance(expected, Exception):
        assert not isinstance(actual, Exception), (mode, fault, actual)
        for ours, written in zip(actual, expected, strict=True):
            assert np.array_equal(np.isnan(ours), np.isnan(written)), (mode, fault)
            close(np.nan_to_num(ours), np.nan_to_num(written), 1e-4)
    elif mode == "xla":
        assert np.isnan(actual[0]), fault
    else:
        assert isinstance(actual, Exception), (mode, fault)
        assert expected.message.partition(" Received")[0] in actual.message, (mode, fault)


def compare(entry, shape, ways):
    step = with_gradient(entry.make())
    written, steps = modes.eager(step), {name: way(step) for name, way in ways.items()}
    for fault, data in with_faults(entry, shape):
        expected = outcome(written, data)
        if "nan" in fault:
            assert isinstance(expected, Exception) or np.isnan(expected[0]), fault
        for name, run in steps.items():
            require_same(outcome(run, data), expected, name, fault)


def repeatedly(step):
    """Real eager calls, with nothing patched. A fault meets the kernel that clean data earned."""
    modes.forget_kernels()

    def call(*data):
        first, *later = (outcome(step, [tf.constant(x) for x in data]) for _ in range(3))
        for result in later:
            require_same(result, first, "eager", "a later call")
        return later[-1]

    return call


@each_loss
def test_small_inputs(entry):
    compare(entry, SMALL, {way.__name__: way for way in (modes.session, modes.eager_traced)})


@pytest.mark.slow
@each_loss
def test_large_inputs(entry, monkeypatch):
    assert math.prod(LARGE) == door.LARGE
    build, kernels = door._build, []
    monkeypatch.setattr(door, "_build", lambda *args: kernels.append(build(*args)) or kernels[-1])
    ways = [repeatedly, modes.xla]
    # A graph's kernel holds the same program as an eager one. Only the code around it differs.
    ways += [modes.graph, modes.any_batch] if entry in registry.KINDS else []
    compare(entry, LARGE, {way.__name__: way for way in ways})

    # A built-in loss must not fall back to the slow path, which would be right but silent.
    if entry in registry.LOSSES:
        assert len(kernels) == len(ways)
        assert all(kernels)
        _, data = next(with_faults(entry, LARGE))
        monkeypatch.setattr(pipeline, "_apply_formula", None)
        assert np.isfinite(with_gradient(entry.make())(*map(tf.constant, data))[0])
