"""What can be read from the head's program, and measured of its precision, without a GPU."""

import math
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests import modes
from tfweighted._distribute import devices

pytestmark = pytest.mark.optimized_xla

STOCK = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def fused(labels, x, kernel):
    return tfw.linear_cross_entropy(labels, x, kernel, chunk_size=128)


def dense(labels, x, kernel):
    return STOCK(labels, x @ kernel)


def gradients_of(head, scale=1.0):
    def call(labels, *sources):
        with tf.GradientTape() as tape:
            tape.watch(sources)
            value = scale * head(labels, *sources)
        return tape.gradient(value, sources)

    return call


def products(tokens, width, classes, dtype):
    """The shapes and types of the operands and the result of each product, as XLA gets them."""
    specs = [tf.TensorSpec(x, dtype) for x in ([tokens, width], [width, classes])]
    step = tf.function(gradients_of(tfw.linear_cross_entropy), jit_compile=True, autograph=False)
    program = step.experimental_get_compiler_ir(tf.TensorSpec([tokens], tf.int32), *specs)("hlo")
    types = dict(re.findall(r"%([\w.-]+) = (\w+\[[\d,]*\])", program))
    dots = re.findall(r"%([\w.-]+) = \S+ dot\([^%]*%([\w.-]+), [^%]*%([\w.-]+)\)", program)
    return [[types[name] for name in each] for each in dots]


@pytest.mark.parametrize(("dtype", "name"), [(tf.bfloat16, "bf16"), (tf.float16, "f16")])
def test_half_precision_is_multiplied_as_it_is_and_summed_in_float32(dtype, name):
    found = {tuple(x.partition("[")[0] for x in each) for each in products(8, 4, 6, dtype)}
    assert found == {("f32", name, name)}


def test_an_accelerator_passes_over_the_kernel_seldom(monkeypatch):
    def passes():
        results = [result for result, *_ in products(8192, 2304, 256_000, tf.bfloat16)]
        sizes = {int(x) for x in re.findall(r"\[(\d+),256000\]", "".join(results))} - {2304}
        return math.ceil(8192 / max(sizes))

    assert passes() > 16
    monkeypatch.setattr(devices, "is_accelerator", lambda: True)
    assert passes() == 4


def test_the_device_is_that_of_the_scope_or_else_the_best(monkeypatch):
    def seen_in(scope):
        with tf.Graph().as_default(), tf.device(scope):
            return devices.is_accelerator()

    assert list(map(seen_in, ["", "CPU:0", "GPU:0"])) == [False, False, True]
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [kind])
    assert list(map(seen_in, ["", "CPU:0", "GPU:0"])) == [True, False, True]


@modes.each(modes.eager, modes.xla)
@pytest.mark.parametrize(("dtype", "scale"), [(tf.bfloat16, 1.0), (tf.float16, 1024.0)])
def test_gradients_are_no_further_from_float64_than_those_of_keras(mode, dtype, scale):
    rng = np.random.default_rng(0)
    labels = rng.integers(3000, size=1000)
    half = [
        rng.normal(0, deviation, shape).astype(dtype.as_numpy_dtype)
        for deviation, shape in ((1, (1000, 32)), (0.3, (32, 3000)))
    ]
    x, kernel = (each.astype(float) for each in half)
    slopes = np.exp(x @ kernel)
    slopes = (slopes / slopes.sum(1, keepdims=True) - np.eye(3000)[labels]) * scale / len(x)
    truths = slopes @ kernel.T, x.T @ slopes
    ours, theirs = (mode(gradients_of(head, scale))(labels, *half) for head in (fused, dense))
    for truth, *each in zip(truths, ours, theirs, strict=True):
        own, other = (np.linalg.norm(np.asarray(g, float) - truth) for g in each)
        assert own <= other
        assert own < 2**-8 * np.linalg.norm(truth)
