"""State that is changed from several places at once, or kept by something else."""

import contextlib
from concurrent import futures

import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests import modes
from tests.helpers import close, f32, mirrored
from tfweighted._jit import engines


def feed(update, rows=600):
    def step(x):
        update(tf.cast(x, tf.float32))
        return x

    list(tf.data.Dataset.range(rows).map(step, num_parallel_calls=8).batch(rows))


@pytest.mark.parametrize("has_xla", [True, False])
def test_threads_lose_nothing(has_xla, monkeypatch):
    monkeypatch.setattr(engines, "has_xla", lambda: has_xla)
    modes.forget_kernels()
    normalize, other = tfw.StreamingNormalize(0.0), tfw.StreamingNormalize(0.0)
    other.update(4.0)
    changes = [
        lambda: normalize.update(1.0),
        lambda: normalize.merge(other),
        lambda: normalize.adapt([7.0], verbose=False),
    ]
    with futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda change: change(), changes * 50))
    close((normalize.count, normalize.mean), (150, 4))


@pytest.mark.parametrize("has_xla", [True, False])
@pytest.mark.parametrize("replicas", [0, 2])
def test_parallel_graphs_lose_nothing(replicas, has_xla, monkeypatch):
    """Also pins that XLA locks a variable while a kernel runs."""
    monkeypatch.setattr(engines, "has_xla", lambda: has_xla)
    modes.forget_kernels()
    with mirrored(replicas).scope() if replicas else contextlib.nullcontext():
        normalize = tfw.StreamingNormalize(0.0)
    with futures.ThreadPoolExecutor(1) as pool:
        fed = pool.submit(feed, normalize.update)
        for x in range(600, 700):
            normalize.update(float(x))
        fed.result()
    for copy in mirrored(2).experimental_local_results(normalize.variables):
        close(max(copy, key=tf.size)[:3], [700, 700, 349.5])


@pytest.mark.parametrize("rows", [2, None])
def test_one_function_in_many_threads_loses_nothing(rows):
    normalize = tfw.StreamingNormalize(tf.zeros(600))
    update = tf.function(normalize.update, [tf.TensorSpec([rows, 600])])
    update(tf.ones([2, 600]))
    with futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(update, [tf.ones([2, 600])] * 499))
    close(normalize.count, [1000] * 600)


def test_a_saved_model_serves_parallel_updates(tmp_path):
    module = tf.Module()
    with mirrored(2).scope():
        module.normalize = tfw.StreamingNormalize(0.0)
    module.update = tf.function(module.normalize.update, [tf.TensorSpec([])])
    module.count = tf.function(lambda: module.normalize.count, [])
    tf.saved_model.save(module, str(tmp_path))
    restored = tf.saved_model.load(str(tmp_path))
    feed(restored.update)
    assert restored.count() == 600


def test_variables_on_another_device(any_mode):
    with tf.device("CPU:1"):
        normalize = tfw.StreamingNormalize(0.0)
    if any_mode.__name__ == "xla":  # A compiled function has one device.
        with tf.device("CPU:1"):
            any_mode(normalize.update)(f32([1, 3]))
    else:
        any_mode(normalize.update)(f32([1, 3]))
    close((normalize.count, normalize.mean), (2, 2))


def test_a_stateless_call_leaves_the_layer_alone():
    layer = tfw.keras.StreamingNormalization()
    layer.build((None, 1))
    _, (state, _) = layer.stateless_call([], layer.variables, f32([[1], [3]]), training=True)
    close((state[0], layer.normalizer.count), ([2], [0]))


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5"])
def test_keras_files_keep_a_module_that_a_layer_holds(line, suffix, tmp_path):
    """Also pins the private hooks that make Keras look at it."""

    class Holder(line.layers.Layer):
        def __init__(self, key="m/s", **kwargs):
            super().__init__(**kwargs)
            self.key, self.normalize = key, tfw.StreamingNormalize({key: [0.0]})

        def call(self, x):
            return self.normalize.transform({self.key: x})[self.key]

    model, loaded, unlike = (
        line.Sequential([line.Input([1]), Holder(key)]) for key in ("m/s", "m/s", "height")
    )
    model.layers[0].normalize.update({"m/s": [[1.0], [3.0], [5.0]]})
    model.layers[0].normalize.freeze()
    path = str(tmp_path / f"model{suffix}")
    if suffix == ".keras":
        model.save(path)
        loaded = line.models.load_model(path, {"Holder": Holder})
    else:
        model.save_weights(path)
        loaded.load_weights(path)
    close(loaded(np.full([1, 1], 7)), [[2]])
    assert loaded.layers[0].normalize.frozen
    with pytest.raises(ValueError, match="must hold the variables"):
        unlike.load_weights(path)


def test_a_legacy_hdf5_file_keeps_a_module_that_a_layer_holds(line, tmp_path):
    class Holder(line.layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.normalize = tfw.StreamingNormalize([0.0])

        def call(self, x):
            return self.normalize.transform(x)

    holder = Holder()
    model = line.Sequential([line.Input([1]), line.Sequential([line.Input([1]), holder])])
    holder.normalize.update([[1.0], [3.0], [5.0]])
    holder.normalize.freeze()
    model.save(path := str(tmp_path / "model.h5"))
    loaded = line.models.load_model(path, {"Holder": Holder})
    close(loaded(np.full([1, 1], 7)), [[2]])
    assert loaded.layers[0].layers[0].normalize.frozen
