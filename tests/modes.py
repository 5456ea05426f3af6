"""The ways to run a function. Each takes one, and returns one that takes arrays."""

import functools
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from tfweighted._jit import door, history
from tfweighted._jit.engines import Engine


def each(*modes):
    """Runs a test once for each of the modes, which it takes as `mode`."""
    return pytest.mark.parametrize("mode", modes, ids=lambda mode: mode.__name__)


def forget_kernels():
    door._kernels.clear()
    history._by_owner.clear()


def _mode(wrap):
    @functools.wraps(wrap)
    def apply(function):
        wrapped = wrap(function)

        def call(*args):
            return wrapped(*(tf.constant(x) if isinstance(x, np.ndarray) else x for x in args))

        return call

    return apply


def _with_shapes(function, shape):
    """A graph whose inputs have the static shapes that `shape` makes of the real ones."""

    @functools.cache
    def traced(*specs):
        return tf.function(function, input_signature=specs, autograph=False)

    return lambda *args: traced(*(tf.TensorSpec(shape(x.shape), x.dtype) for x in args))(*args)


def _any_batch(shape):
    return [None, *shape[1:]][: len(shape)]


def _earning(function, *engines):
    """Runs `function` as if its eager calls had earned a kernel of one of the `engines` alone."""

    kernels = {}

    def call(*args):
        with (
            mock.patch.object(
                history.Repeats, "earns_kernel", lambda self, _: self.engine in engines
            ),
            mock.patch.object(door, "_kernels", kernels),
        ):
            return function(*args)

    return call


@_mode
def eager(function):
    """What the first eager call runs."""
    return _earning(function)


@_mode
def graph(function):
    return tf.function(function, autograph=False)


@_mode
def xla(function):
    return tf.function(function, jit_compile=True, autograph=False)


@_mode
def any_batch(function):
    """A graph that does not know the batch size, as in `fit`."""
    return _with_shapes(function, _any_batch)


@_mode
def dynamic(function):
    """A graph that knows its inputs' ranks, and none of their dimensions."""
    return _with_shapes(function, lambda shape: [None] * len(shape))


def unknown_rank(function, jit_compile=False):
    def call(*args):
        args = [tf.constant(x) for x in args]
        specs = [tf.TensorSpec(None, x.dtype) for x in args]
        return tf.function(function, input_signature=specs, jit_compile=jit_compile)(*args)

    return call


def session(function):
    """A `tf.Graph` of TensorFlow 1, which is fed batches of any size."""

    @functools.cache
    def built(*specs):
        with tf.Graph().as_default():
            inputs = [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs]
            return tf.compat.v1.Session(), inputs, function(*inputs)

    def call(*args):
        runner, inputs, outputs = built(
            *(tf.TensorSpec(_any_batch(x.shape), x.dtype) for x in args)
        )
        return runner.run(outputs, dict(zip(inputs, args, strict=True)))

    return call


@_mode
def eager_traced(function):
    """What eager calls run once their lengths have kept changing."""
    return _earning(function, Engine.GRAPH)


@_mode
def eager_compiled(function):
    """What eager calls run once their shapes have repeated."""
    return _earning(function, Engine.XLA)


@_mode
def graph_compiled(function):
    """What graphs run on large inputs."""
    return mock.patch.object(door, "LARGE", 0)(tf.function(function, autograph=False).__call__)


@_mode
def on_demand(function):
    """What graphs run on large examples in a batch of unknown size."""
    return mock.patch.object(door, "LARGE_EXAMPLE", 0)(_with_shapes(function, _any_batch))


USER_MODES = [eager, graph, xla]
KERNEL_MODES = [eager_traced, eager_compiled, graph_compiled, on_demand]
