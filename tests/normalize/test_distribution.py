import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests import modes
from tests.helpers import close, f32, mirrored, nested, on_replicas

SHARES = [(f32([0, 2]),), (f32([10]),)]


def in_scope(replicas, **options):
    with mirrored(replicas).scope():
        return tfw.StreamingNormalize(0.0, **options)


def copies(normalize, replicas):
    local = mirrored(replicas).experimental_local_results
    return [[local(x)[i].numpy().tolist() for x in normalize.variables] for i in range(replicas)]


@pytest.mark.parametrize("mode", [modes.eager, modes.graph, modes.graph_compiled])
@pytest.mark.parametrize("shares", [SHARES, [*SHARES, (f32([]),)]], ids=["2", "3"])
def test_replicas_end_with_the_same_exact_state(mode, shares):
    normalize = in_scope(len(shares), decay=0.5)

    def step(x):
        normalize.update(x)
        return normalize.transform(x)

    results = on_replicas(step, shares, mode)
    close(np.concatenate(results), f32([-4, -2, 6]) / np.sqrt(28))
    close((normalize.count, normalize.mean, normalize.variance), (3, 4, 28), 1e-12)
    first, *others = copies(normalize, len(shares))
    assert all(other == first for other in others)


def test_updates_outside_run_count_once():
    normalize = in_scope(2)
    normalize.update([1.0])
    with mirrored(2).scope():
        normalize.update([3.0])
    first, second = copies(normalize, 2)
    assert (first, normalize.count) == (second, 2)


def test_one_device_strategy():
    strategy = tf.distribute.OneDeviceStrategy("CPU:1")
    with strategy.scope():
        normalize = tfw.StreamingNormalize(0.0)
    tf.function(lambda: strategy.run(normalize.update, [f32([1, 3])]))()
    assert normalize.mean == 2


def test_variables_from_outside_the_scope_are_refused():
    normalize = tfw.StreamingNormalize(0.0)
    with pytest.raises(RuntimeError, match=r"inside `strategy.scope\(\)`"):
        on_replicas(normalize.update, SHARES)
    assert normalize.count == 0


def test_a_nested_function_is_refused():
    with pytest.raises(RuntimeError, match="Move `update` out"):
        on_replicas(nested(in_scope(2).update), SHARES)


def test_bad_weights_on_one_replica_stop_all():
    normalize = in_scope(2)
    with pytest.raises(tf.errors.InvalidArgumentError, match="`weights` must be finite"):
        on_replicas(normalize.update, [(f32([1]), f32([1])), (f32([1]), f32([-1]))])
    assert not np.any(np.hstack(tf.nest.flatten(copies(normalize, 2))))


def test_an_update_from_a_saved_model_runs_alone_or_raises(tmp_path):
    """Also pins the private hook that tells a trace it is being saved."""
    module = tf.Module()
    module.normalize = tfw.StreamingNormalize(0.0)
    module.update = tf.function(module.normalize.update, [tf.TensorSpec([None])])
    module.transform = tf.function(module.normalize.transform, [tf.TensorSpec([None])])
    module.update(f32([1]))
    tf.saved_model.save(module, str(tmp_path))

    alone = tf.saved_model.load(str(tmp_path))
    alone.update(f32([3, 5]))
    close(alone.transform(f32([7])), [2])
    with mirrored(2).scope():
        distributed = tf.saved_model.load(str(tmp_path))
    for restored in alone, distributed:
        with pytest.raises(tf.errors.InvalidArgumentError, match="cannot merge replicas"):
            on_replicas(lambda x, restored=restored: restored.update(x), SHARES)


@pytest.mark.parametrize(("written", "read"), [(3, 1), (1, 3)])
def test_checkpoints_move_between_replica_counts(tmp_path, written, read):
    source, target = (
        tfw.StreamingNormalize(0.0) if n == 1 else in_scope(n) for n in (written, read)
    )
    source.update([1.0, 3.0])
    source.freeze()
    path = tf.train.Checkpoint(normalize=source).save(str(tmp_path / "checkpoint"))
    tf.train.Checkpoint(normalize=target).restore(path).assert_consumed()
    assert copies(target, read) == copies(source, written)[:1] * read
    assert target.frozen
