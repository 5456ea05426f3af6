"""Streams that break naive running statistics, against NumPy."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tfweighted as tfw
from tests import modes
from tests.helpers import INF, NAN, close, cut, f32, mirrored, on_replicas

pytestmark = pytest.mark.optimized_xla


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def holes(x):
    x[::7, 0], x[3::11, 1], x[5] = NAN, INF, -INF
    return x


def outlier_first(x):
    x[0] = 1e9
    return x


STREAMS = {
    "large mean": lambda n: f32(1e6 + normal(n, 3)),
    "small spread": lambda n: f32([0, 1, -5] + 1e-4 * normal(n, 3)),
    "huge values": lambda n: f32(1e30 * (3 + normal(n, 3))),
    "tiny values": lambda n: f32(1e-25 * (3 + normal(n, 3))),
    "sorted": lambda n: f32(np.sort(normal(n, 3) + 1, 0)),
    "drifting": lambda n: f32(normal(n, 3) + np.linspace(0, 1e4, n)[:, None]),
    "late step": lambda n: f32(normal(n, 3) + 1e5 * (np.arange(n) > 200)[:, None]),
    "outlier first": lambda n: f32(outlier_first(normal(n, 3))),
    "rare events": lambda n: f32(0.1 + (normal(n, 3) > 2)),
    "holes": lambda n: f32(holes(normal(n, 3) + 1)),
    "uint8 images": lambda n: np.uint8(np.clip(200 + 40 * normal(n, 2, 2, 1), 0, 255)),
    "timestamps": lambda n: np.int64(1.8e12 + 1e3 * normal(n, 3)),
    "float16": lambda n: np.float16(1000 + 100 * normal(n, 3)),
    "bfloat16": lambda n: (3 + normal(n, 3)).astype(tf.bfloat16.as_numpy_dtype),
    "float64": lambda n: 1e9 + normal(n, 3),
}


def reference(x, w=1.0):
    x = x.astype(float).astype(np.longdouble)  # NumPy's own sums drift along the first axis.
    w = np.where(np.isfinite(x), w, 0)
    x, count = np.where(w != 0, x, 0), np.count_nonzero(w, 0)
    mean = (w * x).sum(0) / w.sum(0)
    return count, mean, (w * (x - mean) ** 2).sum(0) / w.sum(0) * count / (count - 1)


def stats(normalize):
    return normalize.count, normalize.mean, normalize.variance


@pytest.mark.slow
@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize(
    ("mode", "batches", "rows"),
    # A graph compiles both sizes by itself, so it stands for XLA as well.
    [
        (modes.eager, 20, 50),
        (modes.eager, 1, 100_000),
        (modes.graph, 20, 50),
        (modes.graph, 1, 100_000),
    ],
)
def test_stream(mode, stream, batches, rows):
    x = STREAMS[stream](batches * rows)
    normalize = tfw.StreamingNormalize(x[0], clip=None)
    update = mode(normalize.update)
    for batch in np.split(x, batches):
        update(batch)
    count, mean, variance = reference(x)
    close(stats(normalize), (count, mean, variance))

    sample = x[np.isfinite(x.astype(float)).reshape(len(x), -1).all(1)][-50:]
    expected = ((sample.astype(float) - mean) / np.sqrt(variance)).astype(float)
    tolerance = 1e-2 if "float16" in stream else 1e-5
    np.testing.assert_allclose(
        f32(mode(normalize.transform)(sample)), expected, tolerance, tolerance
    )


@pytest.mark.parametrize("rows", [30, 50_021])
def test_constant_features(mode, rows):
    normalize = tfw.StreamingNormalize(np.zeros(3))
    x = np.tile(f32([0.1, 1e6 + 0.1, 0]), (rows, 1))
    update = mode(normalize.update)
    for _ in range(2):
        update(x, f32(np.linspace(0.1, 1, rows)))
    assert not np.any(normalize.variance)
    assert not np.any(normalize.transform(x[0]))


@pytest.mark.slow
@pytest.mark.parametrize("length", [5, 8_003])
def test_sequences_with_a_mask(any_mode, length):
    x = f32(1e3 + normal(6, length, 3))
    w = f32(np.abs(normal(6, length)) * (normal(length, 6).T < 0.5))
    normalize = tfw.StreamingNormalize(np.zeros(3))
    any_mode(normalize.update)(f32(np.where(w[..., None], x, NAN)), w)
    close(stats(normalize), reference(x.reshape(-1, 3), w.reshape(-1, 1).astype(float)))
    assert not np.any(normalize.skipped)


@pytest.mark.parametrize("count", [2**24, 2**31 - 1])
def test_long_runs(mode, count):
    normalize, doubling = tfw.StreamingNormalize(0.0), tfw.StreamingNormalize(0.0)
    doubling.update(1.0)
    for bit in reversed(f"{count:b}"):
        if bit == "1":
            normalize.merge(doubling)
        doubling.merge(doubling)
    mode(normalize.update)(f32(2))  # One value, without a batch axis.
    assert normalize.count == count + 1
    close(normalize.mean - 1, 1 / (count + 1))


@given(sizes=st.lists(st.integers(0, 5), min_size=2, max_size=3), padded=st.integers(0, 3))
def test_any_cut_gives_the_whole_batchs_statistics(sizes, padded):
    x = f32(1e3 + normal(sum(sizes), 2))
    w = np.linspace(0.5, 2, len(x)) * (np.repeat(range(len(sizes)), sizes) != padded)
    whole, in_turn = (tfw.StreamingNormalize(np.zeros(2)) for _ in range(2))
    with mirrored(len(sizes)).scope():
        together = tfw.StreamingNormalize(np.zeros(2))
    modes.eager(whole.update)(x, w)
    for share in cut((x, w), sizes):
        modes.eager(in_turn.update)(*share)
    on_replicas(together.update, cut((x, w), sizes), modes.eager)
    close((stats(in_turn), stats(together)), (stats(whole), stats(whole)), 1e-9)


def test_xla_sums_a_large_batch_in_float64_only_if_it_must():
    """The fallback would make every update ten times as slow if XLA ran it unconditionally."""
    compiled = tf.function(lambda x: tfw.Moments.of(x), jit_compile=True)
    program = compiled.experimental_get_compiler_ir(tf.zeros([3000, 50]))(stage="optimized_hlo")
    assert " conditional(" in program


@pytest.mark.parametrize("stream", ["large mean", "late step", "holes"])
def test_large_batches_of_unknown_size(stream):
    test_stream(modes.any_batch, stream, 3, 4001)


def test_large_rows_in_batches_of_any_size():
    x, w = f32(5 + normal(300, 600)), f32(np.arange(300) % 3)
    normalize = tfw.StreamingNormalize(x[0])
    update = modes.any_batch(normalize.update)
    for share in cut((x, w), [0, 1, 2, 2, 2, 293]):
        update(*share)
    close(stats(normalize), reference(x, w[:, None]))
