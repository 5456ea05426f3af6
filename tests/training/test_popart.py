import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests import modes
from tests.helpers import NAN, close, cut, f32, mirrored, on_replicas

rng = np.random.default_rng(0)
X = f32(rng.normal(size=(8, 3)))
Y = f32(X[:, :2] * [1000, 0.01] + [5000, -3])
GAPS = f32(np.where([[0, 0], [1, 0], [0, 1], [1, 1]] * 2, NAN, Y))


def test_updates_keep_the_outputs(mode, ours):
    layer = ours.PopArt(2)
    before, update = layer(X), mode(layer.update)
    for targets in GAPS[:1], GAPS[1:], GAPS[:0]:
        update(targets)
    # The outputs are sums of terms as large as the targets.
    np.testing.assert_allclose(layer(X), before, atol=2e-3)
    expected = np.nanmean(GAPS, 0, float), np.nanstd(GAPS, 0, float, ddof=1)
    close((layer.normalizer.mean, layer.normalizer.stddev), expected)


@modes.each(modes.eager, modes.graph)
def test_replicas(mode, ours):
    alone = ours.PopArt(2, decay=0.5)
    alone.build(X.shape)
    with mirrored(3).scope():
        layer = ours.PopArt(2, decay=0.5)
        layer.build(X.shape)
    layer.set_weights(alone.get_weights())
    weights = f32(np.arange(8) % 3)
    alone.update(GAPS, weights)
    on_replicas(layer.update, cut((GAPS, weights), [3, 0, 5]), mode)
    np.testing.assert_allclose(on_replicas(layer, [(X,)] * 3, mode), [alone(X)] * 3, atol=2e-3)
    close(tuple(layer.get_weights()), tuple(alone.get_weights()))


def test_learns_targets_of_any_scale_and_is_saved(line, ours, tmp_path):
    layer = ours.PopArt(2)
    layer.update(Y)

    class Model(ours.Sequential):
        def train_step(self, data):
            layer.update(data[1])
            return super().train_step(data)

        def compute_loss(self, x, y, y_pred, sample_weight):
            normalized = (layer.normalizer.transform(x, keep_missing=True) for x in (y, y_pred))
            return tfw.losses.MeanSquaredError(ignore_nan=True)(*normalized)

    model = Model([line.Input([3]), layer])
    model.compile(line.optimizers.Adam(0.3), micro_batches=2)
    data = tf.data.Dataset.from_tensors((X, Y)).repeat(300)
    model.fit(data, verbose=0, shuffle=False)
    close(model(X) / Y, np.ones_like(Y), 1e-3)

    line.Sequential([line.Input([3]), layer]).save(tmp_path / "model.keras")
    loaded = line.models.load_model(tmp_path / "model.keras")
    close((loaded(X), loaded.layers[0].normalizer.count), (model(X), [301 * 8] * 2))


def test_mixed_precision_keeps_the_units(line, ours):
    line.mixed_precision.set_global_policy("mixed_bfloat16")
    layer = ours.PopArt(2)
    layer.update(Y)
    close(layer(0 * X), 0 * Y + Y.mean(0))


def test_an_update_within_the_step_is_refused(ours):
    layer = ours.PopArt(2)
    with pytest.raises(RuntimeError, match="Call it before"):
        tfw.accumulate_gradients(layer.update, Y, [])


@pytest.mark.parametrize("convert", [tfw.exact, lambda model: model], ids=["exact", "stock"])
def test_averaged_weights_are_refused(line, ours, convert):
    with mirrored(2).scope():
        model = convert(line.Sequential([line.Input([3]), ours.PopArt(2)]))
        model.compile(line.optimizers.SGD(use_ema=True), "mse", run_eagerly=True)
    with pytest.raises(ValueError, match="`use_ema` must be False beside `PopArt`"):
        model.train_on_batch(X, Y)


def test_averaged_weights_are_refused_in_a_custom_loop(line, ours):
    layer, other = ours.PopArt(2), line.layers.Dense(2)
    layer(other(X))
    line.optimizers.Adam(use_ema=True).build(other.trainable_weights)
    with pytest.raises(ValueError, match="`use_ema` must be False beside `PopArt`"):
        line.optimizers.Adam(use_ema=True).apply_gradients([(tf.ones([2]), layer.bias)])
