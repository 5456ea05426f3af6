"""`update` then `transform`, beside the usual running mean and variance."""

import contextlib
import functools
import io

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import tfweighted as tfw
from benchmarks.losses import dynamic
from benchmarks.timing import bind, eager, graph, race, xla

LARGE = [(16_384, 64), (3000, 700), (250_000, 17)]


def ours(features):
    normalize = tfw.StreamingNormalize(tf.zeros(features))

    def step(x):
        normalize.update(x)
        return normalize.transform(x)

    return step


def plain_tensorflow(features):
    count, mean, variance = (tf.Variable(x) for x in (1e-4, tf.zeros(features), tf.ones(features)))

    def step(x):
        batch_mean, batch_variance = tf.nn.moments(x, [0])
        rows = tf.cast(tf.shape(x)[0], tf.float32)
        total, delta = count + rows, batch_mean - mean
        m2 = variance * count + batch_variance * rows + tf.square(delta) * count * rows / total
        mean.assign_add(delta * rows / total)
        variance.assign(m2 / total)
        count.assign(total)
        return tf.clip_by_value((x - mean) / tf.sqrt(variance + 1e-8), -10, 10)

    return step


def plain_numpy(features):
    count, mean, variance = 1e-4, np.zeros(features), np.ones(features)

    def step(x):
        nonlocal count, mean, variance
        total, delta = count + len(x), x.mean(0) - mean
        variance = (variance * count + (x.var(0) + delta**2 * count / total) * len(x)) / total
        count, mean = total, mean + delta * len(x) / total
        return np.clip((x - mean) / np.sqrt(variance + 1e-8), -10, 10)

    return step


def steps(select):
    for group, mode, shapes, peer in [
        ("eager, small", eager, [(1, 8), (16, 17), (256, 24)], plain_tensorflow),
        ("graph, small", graph, [(32, 17)], plain_tensorflow),
        ("graph, 1M to 4M", graph, LARGE, plain_tensorflow),
        ("graph, batch unknown", dynamic, LARGE, plain_tensorflow),
        ("graph, batch unknown, small", dynamic, [(32, 17), (1000, 40)], plain_tensorflow),
        ("XLA, 1M to 4M", xla, LARGE, plain_tensorflow),
        ("beside NumPy", graph, LARGE, plain_numpy),
    ]:
        for shape in shapes:
            x = tf.random.normal(shape, 3, 2)
            other = (eager, x.numpy()) if peer is plain_numpy else (mode, x)
            peers = {"plain": bind(other[0], peer(shape[1:]), other[1])}
            step = bind(mode, ours(shape[1:]), x)
            yield race(
                f"normaliser, {group}", str(shape), step, peers, 9, 30 if mode is eager else 4
            )


def adapt_quietly(line, data, **options):
    with contextlib.redirect_stdout(io.StringIO()):
        line.layers.Normalization().adapt(data, **options)


def adapt(select):
    x = np.random.default_rng(0).normal(size=(400_000, 40)).astype(np.float32)
    dataset = tf.data.Dataset.from_tensor_slices
    for case, data in [
        ("array (400000, 40)", x),
        ("dataset, 500 batches of 32", dataset(x[:16_000]).batch(32).cache()),
        ("dataset, 100 batches of 4000", dataset(x).batch(4000).cache()),
    ]:
        # tf-keras would cut an array into batches of 32.
        size = {"batch_size": 20_000} if data is x else {}
        peers = {
            "keras": functools.partial(adapt_quietly, keras, data),
            "tf_keras": functools.partial(adapt_quietly, tf_keras, data, **size),
        }

        def step(data=data):
            tfw.StreamingNormalize(x[0]).adapt(data, verbose=False)

        yield race("normaliser, adapt", case, step, peers, 9)


def masked_formula(x, mask):
    weights = tf.cast(mask, x.dtype)
    count = tf.reduce_sum(weights)
    centred = x - tf.reduce_sum(x * weights) / count
    variance = tf.reduce_sum(tf.square(centred) * weights) / (count - 1)
    return centred / (tf.sqrt(variance) + 1e-8) * weights


def standardize(select):
    for group, mode, shapes in [
        ("eager", eager, [(16, 100), (1000, 1100)]),
        ("graph, 1M to 4M", graph, [(1000, 1100), (37, 100_000)]),
    ]:
        for shape in shapes:
            data = tf.random.normal(shape, 3, 2), tf.random.uniform(shape) < 0.7
            step, peers = (
                bind(mode, tfw.standardize, *data),
                {"plain": bind(mode, masked_formula, *data)},
            )
            yield race(f"standardize, {group}", str(shape), step, peers, 9, 30)


def monitoring(select):
    """`update` beside one that counts nothing as clipped, which is the only pass that it adds."""
    for mode, shape in (eager, (32, 17)), (graph, (32, 17)), (graph, (512, 64)), (graph, LARGE[0]):
        x = tf.random.normal(shape)
        step, peer = (
            bind(mode, tfw.StreamingNormalize(x[0], clip=clip).update, x) for clip in (10, None)
        )
        yield race(
            "normaliser, monitoring", f"{mode.__name__} {shape}", step, {"unclipped": peer}, 15, 30
        )


SUITES = {"standardize": standardize, "monitoring": monitoring, "normalize": steps, "adapt": adapt}
