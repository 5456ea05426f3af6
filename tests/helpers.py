"""What many tests share: gradients, replicas, expected errors and event files."""

import collections
import contextlib
import functools
import pathlib
import re
import socket

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import modes

ROOT = pathlib.Path(__file__).parent.parent
NAN, INF = float("nan"), float("inf")
IS_NEWEST_KERAS = tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16)
newest_keras = pytest.mark.skipif(
    not IS_NEWEST_KERAS, reason="An older Keras lacks this, or gets it wrong, and is no oracle."
)


def f32(x):
    return np.array(x, np.float32)


def close(actual, expected, tolerance=1e-5):
    """Compares nests of arrays, shapes included. NaN is never close."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = tuple(actual[key] for key in expected), tuple(expected.values())
    if isinstance(expected, tuple):
        for a, e in zip(actual, expected, strict=True):
            close(a, e, tolerance)
        return
    if isinstance(actual, tf.IndexedSlices):
        actual = tf.convert_to_tensor(actual)
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape
    scale = min(1, np.abs(expected).max(initial=0)) or 1
    np.testing.assert_allclose(actual, expected, tolerance, tolerance * scale, equal_nan=False)


def spoiled(x, w, garbage):
    """A copy of `x` that holds garbage wherever the weight is zero."""
    x = x.copy()
    x[w == 0] = garbage if x.dtype.kind == "f" else -7777
    return x


def with_gradient(loss):
    """Turns `loss(y_true, y_pred, ...)` into a function for its value and gradient."""

    def call(y_true, y_pred, *args):
        with tf.GradientTape() as tape:
            tape.watch(y_pred)
            value = loss(y_true, y_pred, *args)
        return value, tf.convert_to_tensor(tape.gradient(value, y_pred))

    return call


def refused(mode, function, *args, match):
    """Asserts that bad values raise, or give NaN under XLA."""
    if mode is modes.xla:
        assert np.isnan(mode(function)(*args)).any()
    else:
        with pytest.raises(tf.errors.InvalidArgumentError, match=match):
            mode(function)(*args)


@functools.cache
def mirrored(replicas):
    # The default collectives abort once a process has used two group sizes.
    devices = [f"CPU:{i}" for i in range(replicas)]
    return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())


def on_replicas(function, shares, mode=modes.graph):
    """Runs `function(*share)` on one replica per share, and returns each one's result."""
    strategy = mirrored(len(shares))
    args = strategy.experimental_distribute_values_from_function(
        lambda context: [tf.constant(x) for x in shares[context.replica_id_in_sync_group]]
    )
    return strategy.experimental_local_results(mode(lambda: strategy.run(function, args))())


def nested(function, **options):
    """Hides a `tf.function` from `strategy.run`, which would unwrap it."""
    inner = tf.function(function, **options)
    return lambda *args: inner(*args)


def cut(arrays, sizes):
    """Cuts arrays into consecutive shares of the given sizes."""
    return list(zip(*(np.split(x, np.cumsum(sizes)[:-1]) for x in arrays), strict=True))


def events(directory):
    """Reads real event files into {tag: [(step, plugin, value), ...]}."""
    found = collections.defaultdict(list)
    for record in tf.data.TFRecordDataset([str(x) for x in directory.rglob("events.*")]):
        event = tf.compat.v1.Event.FromString(record.numpy())
        for value in event.summary.value:
            plugin = value.metadata.plugin_data.plugin_name
            found[value.tag].append((event.step, plugin, tf.make_ndarray(value.tensor)))
    return dict(found)


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


def code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
