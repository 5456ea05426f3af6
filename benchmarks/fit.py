"""Epochs of `fit` beside stock Keras with its own loss, and the memory of micro-batches."""

import functools

import keras
import tensorflow as tf
import tf_keras

import tfweighted as tfw
from benchmarks import memory
from benchmarks.timing import Row, fitting, race, two_replicas


def epoch(line, models, losses, shape, steps, depth=1, **options):
    batch, length, width, classes = shape
    hidden = [line.layers.Dense(width, "relu") for _ in range(depth)]
    model = models.Sequential([line.Input((length, width)), *hidden, line.layers.Dense(classes)])
    model.compile("adam", losses.SparseCategoricalCrossentropy(from_logits=True), **options)
    x = tf.random.normal([batch, length, width])
    y = tf.random.uniform([batch, length], 0, classes, tf.int32)
    weights = tf.cast(tf.random.uniform([batch, length]) > 0.3, tf.float32)
    data = tf.data.Dataset.from_tensors((x, y, weights)).repeat(steps)
    return fitting(model, data)


def speed(select):
    for name, strategy in (
        ("one replica", tf.distribute.get_strategy()),
        ("two replicas", two_replicas()),
    ):
        for line in keras, tf_keras:
            for shape, steps in ((32, 8, 32, 10), 100), ((64, 64, 128, 500), 8):
                with strategy.scope():
                    ours = epoch(line, getattr(tfw, line.__name__), tfw.losses, shape, steps)
                    stock = {line.__name__: epoch(line, line, line.losses, shape, steps)}
                yield race(f"fit, {name}", f"{line.__name__} {shape}", ours, stock, 9)


def make_regression(keras_module, is_exact, shape, step_count, masked_count=0, **options):
    """Returns an epoch of a small network on examples that have one weight each."""
    batch_size, width = shape
    hidden = [keras_module.layers.Dense(width, "relu") for _ in range(3)]
    model = keras_module.Sequential(
        [keras_module.Input([width]), *hidden, keras_module.layers.Dense(1)]
    )
    model = tfw.exact(model) if is_exact else model
    model.compile("adam", "mse", metrics=["mae"], **options)
    weights = tf.cast(tf.range(batch_size) >= masked_count, tf.float32)
    batch = tf.random.normal(shape), tf.random.normal([batch_size, 1]), weights
    return fitting(model, tf.data.Dataset.from_tensors(batch).repeat(step_count))


def measure_xla(select):
    for keras_module in keras, tf_keras:
        for shape, step_count in ((64, 64), 200), ((512, 512), 20):
            make = functools.partial(
                make_regression, keras_module, shape=shape, step_count=step_count, jit_compile=True
            )
            case, exact = f"{keras_module.__name__} {shape}", make(True)
            yield race("fit, XLA", case, exact, {keras_module.__name__: make(False)}, 9)
            yield race(
                "fit, XLA, one masked example",
                case,
                make(True, masked_count=1),
                {"none masked": exact},
                9,
            )


def measure_first_step(select):
    """Times a new model up to the end of its first step, with tracing and compilation."""
    for keras_module in keras, tf_keras:
        for name, jit_compile in ("graph", False), ("XLA", True):

            def run_first_step(is_exact, keras_module=keras_module, jit_compile=jit_compile):
                make_regression(keras_module, is_exact, (64, 64), 1, jit_compile=jit_compile)()

            exact, built_in = (functools.partial(run_first_step, x) for x in (True, False))
            yield race(
                f"first step, {name}",
                keras_module.__name__,
                exact,
                {keras_module.__name__: built_in},
                5,
            )


def _deep_step(micro_batches):
    return epoch(
        keras, tfw.keras, tfw.losses, (128, 512, 256, 10), 1, 8, micro_batches=micro_batches
    )


def micro_batches(select):
    whole = memory.extra_peak(_deep_step(1))
    for n in 4, 16:
        peak = memory.extra_peak(_deep_step(n))
        detail = f"{peak:.0f} MiB, whole batch {whole:.0f} MiB"
        yield Row("fit, memory", f"micro_batches={n}", [whole / peak], detail)


SUITES = {
    "fit": speed,
    "fit_xla": measure_xla,
    "first_step": measure_first_step,
    "micro_batches": micro_batches,
}
