"""`ReturnScaler`, against a loop in NumPy."""

import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests import modes
from tests.helpers import INF, NAN, close, cut, f32, mirrored, on_replicas

rng = np.random.default_rng(0)
REWARDS, DONE, MASK = f32(rng.normal(1, 2, (4, 6))), *(rng.random((2, 4, 6)) < [[[0.3]], [[0.8]]])


def reference(rewards=REWARDS, mask=MASK, clip=1.5):
    """The scaled rewards, and the returns at the end."""
    returns, seen, scaled = np.zeros(len(rewards)), [], []
    for reward, done, happens in zip(rewards.T, DONE.T, mask.T, strict=True):
        counts = np.isfinite(reward)
        returns = np.where(happens, 0.9 * returns + np.where(counts, reward, 0), returns)
        seen += list(returns[happens & counts])
        deviation = np.std(seen, ddof=1) if len(seen) > 1 else 1
        scaled.append(np.where(happens, np.clip(reward / deviation, -clip, clip), 0))
        returns[done & happens] = 0
    return np.transpose(scaled), returns


def scaler_for(num_envs=4):
    return tfw.ReturnScaler(num_envs, gamma=0.9, clip=1.5)


@modes.each(*modes.USER_MODES, modes.dynamic, modes.eager_compiled)
def test_rollouts_equal_single_steps(mode):
    scaler, garbled = scaler_for(), np.where(MASK, REWARDS, f32(NAN))
    call, data = mode(scaler.__call__), (garbled, DONE, MASK)
    steps = [call(*(x[:, t] for x in data))[:, None] for t in range(2)]
    scaled = tf.concat([*steps, call(*(x[:, 2:] for x in data))], 1)
    close((scaled, scaler.returns), reference())
    close(scaler.normalizer.count, MASK.sum())


@modes.each(modes.eager, modes.graph)
def test_replicas_share_statistics_and_keep_their_environments(mode):
    with mirrored(2).scope():
        scaler = scaler_for(2)
    data = REWARDS, DONE, MASK
    first = on_replicas(scaler.__call__, cut([x[:, :3] for x in data], [2, 2]), mode)
    # Outside `run`, the rows are those of all replicas.
    scaled = tf.concat([tf.concat(first, 0), scaler(*(x[:, 3:] for x in data))], 1)
    close((scaled, scaler.returns), reference())


def test_a_checkpoint_resumes_mid_episode(tmp_path):
    scaler, resumed, everywhere = scaler_for(), scaler_for(), np.ones_like(MASK)
    first = scaler(REWARDS[:, :3].tolist(), np.uint8(DONE[:, :3]))
    path = tf.train.Checkpoint(scaler).write(str(tmp_path / "scaler"))
    tf.train.Checkpoint(resumed).read(path).assert_consumed()
    scaled = tf.concat([first, resumed(REWARDS[:, 3:], DONE[:, 3:])], 1)
    close((scaled, resumed.returns), reference(mask=everywhere))


def test_a_reward_that_is_not_finite_poisons_nothing():
    scaler, rewards = scaler_for(), REWARDS.copy()
    rewards[0, 1], rewards[2, 3] = NAN, INF
    scaled, returns = reference(rewards, np.ones_like(MASK))
    np.testing.assert_allclose(scaler(rewards, DONE), scaled, 1e-5)
    close((scaler.returns, scaler.normalizer.skipped), (returns, 2))


def test_without_a_spread_it_only_clips():
    close(tfw.ReturnScaler(3)([0.1] * 3, [0] * 3), [0.1] * 3)
    close(tfw.ReturnScaler(1)([50], [0]), [10])
    close(tfw.ReturnScaler(2)(np.zeros([2, 0]), np.zeros([2, 0])), np.zeros([2, 0]))


def test_frozen():
    scaler = scaler_for()
    scaler(REWARDS, DONE)
    before = scaler.returns, scaler.normalizer.stddev
    scaler.freeze()
    close(scaler(REWARDS, ~DONE), np.clip(REWARDS / before[1].numpy(), -1.5, 1.5))
    close((scaler.returns, scaler.normalizer.stddev), before, 0)


def test_bad_input_changes_nothing():
    scaler = scaler_for()
    for mistake, match in [
        (lambda: tfw.ReturnScaler(2, gamma=1.1), "`gamma` must be from 0 to 1"),
        (lambda: tfw.ReturnScaler(0), "`num_envs` must be"),
        (lambda: scaler(REWARDS.T, DONE.T), "N = 4, as `num_envs` says"),
        (lambda: scaler(REWARDS, DONE[:, 0]), "`done` must have the shape"),
        (lambda: scaler(REWARDS, DONE, MASK[:, :1]), "`mask` must have the shape"),
    ]:
        with pytest.raises(ValueError, match=match):
            mistake()
    with pytest.raises(tf.errors.InvalidArgumentError, match="`done` must have the shape"):
        modes.dynamic(scaler.__call__)(REWARDS, DONE[:, :1])
    close((scaler.returns, scaler.normalizer.count), ([0] * 4, 0))
