"""The summaries of the latest batch show a fault that the running statistics hide."""

import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests import modes
from tests.helpers import NAN, close, cut, events, f32, mirrored, on_replicas

SIGNS = "shift", "spread", "clipped", "missing", "present"


def summarised(normalize, folder, **options):
    with tf.summary.create_file_writer(str(folder)).as_default():
        normalize.summary(0, **options)
    return {tag.partition("/")[2]: rows[0][2] for tag, rows in events(folder).items()}


FAULTS = {
    "dead": (lambda x: 0 * x, "spread", 0),
    "shifted": (lambda x: x + 5, "shift", 3.2),
    "clipped": (lambda x: np.where(np.arange(len(x)) % 4, x, 1000), "clipped", 0.25),
    "missing": (lambda x: np.where(np.arange(len(x)) % 2, x, NAN), "missing", 0.5),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_last_steps(fault, tmp_path):
    spoil, sign, value = FAULTS[fault]
    normalize, rng = tfw.StreamingNormalize(tf.zeros(4)), np.random.default_rng(0)
    with tf.summary.create_file_writer(str(tmp_path)).as_default():
        for step in range(60):
            x = rng.normal(size=(256, 4))
            x[:, 2] = spoil(x[:, 2]) if step >= 57 else x[:, 2]
            normalize.update(f32(x))
            if step >= 50:
                normalize.summary(step)
    curve = np.array([x for *_, x in events(tmp_path)[f"normalize/{sign}"]])
    assert np.abs(curve[:-3] - (sign == "spread")).max() < 0.2
    assert curve[-1] == pytest.approx(value, rel=0.05)


OLD = f32(np.random.default_rng(0).normal(size=(50, 2)))
NEW, W = f32([[1, 30], [2, NAN], [4, -1], [NAN, NAN], [3, 0]]), f32([1, 1, 1, 0, 1])


@pytest.mark.parametrize(
    ("mode", "sizes"), [(modes.eager, [5]), (modes.xla, [5]), (modes.graph, [2, 0, 3])]
)
def test_each_feature_under_any_cut(mode, sizes, tmp_path):
    with (mirrored(3) if len(sizes) > 1 else tf.distribute.get_strategy()).scope():
        normalize = tfw.StreamingNormalize(OLD[0])
    normalize.update(OLD)
    if len(sizes) > 1:
        on_replicas(normalize.update, cut((NEW, W), sizes), mode)
    else:
        mode(normalize.update)(NEW, W)
    found, batch = summarised(normalize, tmp_path, feature_names=["x", "y pos"]), NEW[W != 0]
    mean, stddev = np.nanmean([*OLD, *batch], 0), np.nanstd([*OLD, *batch], 0, ddof=1)
    shift, spread = (np.nanmean(batch, 0) - mean) / stddev, np.nanstd(batch, 0, ddof=1) / stddev
    actual = [[found[f"{sign}/{name}"] for name in ("x", "y_pos")] for sign in SIGNS]
    close(actual, [shift, spread, [0, 0.25], [0, 0.25], [0.8, 0.8]])


@modes.each(modes.eager, modes.any_batch)
def test_a_large_batch_is_sampled(mode, tmp_path):
    normalize, rng = tfw.StreamingNormalize(0.0, clip=1), np.random.default_rng(0)
    normalize.update([-1, 0, 1])
    mode(normalize.update)(f32(rng.uniform(-2, 2, 300_000)))
    close(summarised(normalize, tmp_path)["clipped"], 0.5, 0.01)


def test_a_frozen_normaliser_shows_drift_and_a_reset_one_nothing(tmp_path):
    normalize = tfw.StreamingNormalize(0.0)
    normalize.update([-1, 0, 1])
    normalize.freeze()
    normalize.update([7, 7])
    close(summarised(normalize, tmp_path / "frozen")["shift"], 7)
    normalize.reset()
    assert not set(SIGNS) & set(summarised(normalize, tmp_path / "reset"))


def test_names_for_some_entries(tmp_path):
    normalize = tfw.StreamingNormalize({"xy": OLD[0], "z": 0.0})
    normalize.adapt({"xy": OLD, "z": OLD[:, 0]}, verbose=False)
    for names, match in ({"xy": ["x"]}, "2 different names"), (["x", "y"], "must be a dict"):
        with pytest.raises(ValueError, match=match):
            summarised(normalize, tmp_path, feature_names=names)
    assert not events(tmp_path)
    found = summarised(normalize, tmp_path, feature_names={"xy": ["x", "y"]})
    close([found["xy/spread/y"], found["z/spread"]], [1, 1])


def test_a_function_that_was_traced_before_can_be_saved(line, ours, tmp_path):
    """Pins the private hook by which a SavedModel gets the latest batch's variables."""
    module = tf.Module()
    module.normalize, module.layer = tfw.StreamingNormalize(0.0), ours.StreamingNormalization(None)

    @tf.function(input_signature=[tf.TensorSpec([3])], autograph=False)
    def step(x):
        module.normalize.update(x)
        return module.layer(x, training=True)

    tf.saved_model.save(module, str(tmp_path), step.get_concrete_function())
    (result,) = (
        tf.saved_model.load(str(tmp_path)).signatures["serving_default"](x=f32([1, 2, 3])).values()
    )
    close(result, [-1, 0, 1])
