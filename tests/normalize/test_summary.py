import pytest
import tensorflow as tf

import tfweighted as tfw
from tests import modes
from tests.helpers import NAN, events, f32, mirrored, on_replicas

each_mode = pytest.mark.parametrize("mode", [modes.eager, modes.graph], ids=["eager", "graph"])


@pytest.fixture
def written(tmp_path):
    """Makes a writer the default, and returns a function that reads what it got."""
    writer = tf.summary.create_file_writer(str(tmp_path))

    def read():
        writer.flush()
        return events(tmp_path)

    with writer.as_default():
        yield read


@each_mode
def test_scalars_appear_once_they_are_known(mode, written):
    normalize = tfw.StreamingNormalize(0.0, name="reward")

    def report(step):
        with tf.name_scope("caller"):
            normalize.summary(step)

    report = mode(report)
    for step, batch in enumerate([[], [1], [3, NAN, 5]]):
        normalize.update(f32(batch))
        report(tf.constant(step, tf.int64))
    assert {tag: {step: x for step, _, x in rows} for tag, rows in written().items()} == {
        "reward/count": {0: 0, 1: 1, 2: 3},
        "reward/skipped": {0: 0, 1: 0, 2: 1},
        "reward/mean": {1: 1, 2: 3},
        "reward/value": {1: 1, 2: 4},
        "reward/stddev": {2: 2},
        "reward/shift": {2: 0.5},
        "reward/spread": {2: pytest.approx(0.5**0.5)},
        "reward/clipped": {1: 0, 2: 0},
        "reward/missing": {1: 0, 2: pytest.approx(1 / 3)},
        "reward/present": {1: 1, 2: 1},
    }


@each_mode
def test_histograms_hold_the_features_that_have_data(mode, written):
    normalize = tfw.StreamingNormalize({"joint angles": [0.0] * 3})
    normalize.update({"joint angles": [[1, 5, NAN], [3, NAN, NAN]]})
    mode(normalize.summary)(7)
    found = written()
    for name, features, top in ("mean", 2, 5), ("stddev", 1, 2**0.5):
        ((step, plugin, buckets),) = found[f"normalize/joint_angles/{name}"]
        assert (step, plugin, buckets[:, 2].sum()) == (7, "histograms", features)
        assert buckets[:, 1].max() == pytest.approx(top)
    assert found["normalize/joint_angles/value"][0][2] == 3.5


@each_mode
def test_record_if(mode, written):
    normalize = tfw.StreamingNormalize(0.0)
    normalize.update([1.0, 2.0])

    def report(step):
        with tf.summary.record_if(step % 2 == 0):
            normalize.summary(step)

    for step in range(3):
        mode(report)(tf.constant(step, tf.int64))
    assert [[row[0] for row in rows] for rows in written().values()] == [[0, 2]] * 10


@each_mode
def test_replicas_write_once(mode, written):
    with mirrored(3).scope():
        normalize = tfw.StreamingNormalize(0.0)

    def step(x):
        normalize.update(x)
        normalize.summary(1)

    on_replicas(step, [(f32([1]),), (f32([2]),), (f32([6]),)], mode)
    found = written()
    assert [len(rows) for rows in found.values()] == [1] * 10
    assert found["normalize/value"][0][2] == 3


def test_update_writes_nothing_and_the_default_step_is_used(written):
    normalize = tfw.StreamingNormalize(0.0)
    normalize.update(1.0)
    assert not written()
    tf.summary.experimental.set_step(5)
    normalize.summary()
    tf.summary.experimental.set_step(None)
    assert written()["normalize/count"][0][0] == 5
