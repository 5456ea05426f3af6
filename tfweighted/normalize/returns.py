"""Scales rewards by the deviation of their discounted returns."""

from typing import NamedTuple

import tensorflow as tf

from tfweighted import _jit
from tfweighted._compat.patches import HeldByLayers
from tfweighted._core import arguments, assertions
from tfweighted._core.moments import Moments
from tfweighted._core.tally import Weighting
from tfweighted._core.tensors import convert, equal, size
from tfweighted._core.types import TensorLike
from tfweighted._distribute import variables
from tfweighted._distribute.placement import Placement
from tfweighted._distribute.reduction import needs_all_reduce
from tfweighted.normalize import scaling
from tfweighted.normalize.scaling import Missing, Scaling
from tfweighted.normalize.state import FLOAT32_ROUNDING, State
from tfweighted.normalize.streaming import StreamingNormalize, add_variable

_REMEDY = "Call the `ReturnScaler` on the whole rollout, directly in the step."


class _Steps(NamedTuple):
    """Float64 tensors of one shape. They travel packed along a last axis, in one collective."""

    rewards: tf.Tensor
    done: tf.Tensor
    exists: tf.Tensor

    @classmethod
    def unpack(cls, packed: tf.Tensor) -> "_Steps":
        return cls(*tf.unstack(packed, len(cls._fields), axis=-1))


class _Returns(NamedTuple):
    """The discounted returns at a step, before and after the episodes that end there restart."""

    reached: tf.Tensor
    carried: tf.Tensor


class ReturnScaler(HeldByLayers, tf.Module):
    """Divides rewards by the running deviation of their discounted returns, without centring them.

    Args:
        num_envs: the number of environments of each replica.
        gamma: the discount, from 0 to 1.
        clip: the largest magnitude of a result, or None or 0 for no limit.
        name: the prefix of the summaries.

    Attributes:
        normalizer: the `StreamingNormalize` that has the returns' statistics, and their `summary`.

    >>> scaler = tfw.ReturnScaler(num_envs=3, gamma=0.9)
    >>> scaler([2.0, 4.0, 6.0], done=[False, False, True]).numpy().tolist()
    [1.0, 2.0, 3.0]
    >>> scaler.returns.numpy().tolist()
    [2.0, 4.0, 0.0]
    """

    def __init__(
        self, num_envs: int, gamma: float = 0.99, clip: float | None = 10, name: str = "returns"
    ) -> None:
        tf.Module.__init__(self, name)
        self.num_envs = arguments.positive_integer("num_envs", num_envs)
        self.gamma = arguments.fraction("gamma", gamma)
        self.normalizer = StreamingNormalize(0.0, center=False, clip=clip, name=name)
        # Each replica holds the returns of all, so that a checkpoint has them.
        rows = self.num_envs * tf.distribute.get_strategy().num_replicas_in_sync
        with self.name_scope:
            self._returns = add_variable("returns", [rows])

    @property
    def returns(self) -> tf.Tensor:
        """The discounted return of each environment's episode so far, on all replicas."""
        return tf.convert_to_tensor(self._returns)

    @tf.autograph.experimental.do_not_convert
    def __call__(
        self, rewards: TensorLike, done: TensorLike, mask: TensorLike | None = None
    ) -> tf.Tensor:
        """Takes in one step or several, and returns their scaled rewards.

        Args:
            rewards: `[N]`, or `[N, T]`, which equals T calls. Inside `strategy.run`, N is
                `num_envs`; outside, it counts those of all replicas. A reward that is not finite
                adds nothing to its return or to the statistics.
            done: of that shape, true where an episode ends with this reward.
            mask: of that shape, false at steps that did not happen. Those come out as 0.
        """
        is_shared = needs_all_reduce("ReturnScaler", _REMEDY)
        given = convert(rewards, "rewards", tf.float64)
        rows = self.num_envs if is_shared else self._returns.shape[0]
        steps = _packed_steps(rows, given, done, mask)
        placement = Placement.of_equal_shares(self.num_envs) if is_shared else None
        all_steps = placement.joined(steps) if placement else steps
        normalizer = self.normalizer
        options = self.gamma, normalizer._scaling()
        state = *normalizer._read(), normalizer.frozen, self.returns
        scaled, returns, last = _jit.run(_scale, *options, *state, all_steps, owner=self)
        if placement:
            scaled, returns = (tf.gather(x, placement.positions) for x in (scaled, returns))
        normalizer.update(returns, weights=_Steps.unpack(steps).exists)
        variables.assign(self._returns, last)
        is_own_type = hasattr(rewards, "dtype") and given.dtype.is_floating
        result = tf.reshape(scaled, tf.shape(given))
        return tf.cast(result, given.dtype if is_own_type else tf.float32)

    def freeze(self) -> None:
        """Keeps the statistics and the returns as they are, as for evaluation."""
        self.normalizer.freeze()

    def unfreeze(self) -> None:
        """Undoes `freeze`."""
        self.normalizer.unfreeze()

    def _stored(self) -> dict[str, tf.Variable]:
        return {"returns": self._returns}


def _packed_steps(
    rows: int, rewards: tf.Tensor, done: TensorLike, mask: TensorLike | None
) -> tf.Tensor:
    """Checks the shapes of the arguments, and packs them as `_Steps` into one `[N, T, 3]`."""
    is_dense = isinstance(rewards, tf.Tensor) and rewards.shape.rank in (1, 2)
    checks = [
        *assertions.require_shape(
            is_dense and equal(size(rewards, 0), rows),
            f"`rewards` must be dense, and `[N]` or `[N, T]` with N = {rows}, as `num_envs` says. "
            f"Received: rewards.shape={rewards.shape}",
        )
    ]
    columns = [rewards]
    for name, given in ("done", done), ("mask", tf.ones_like(rewards) if mask is None else mask):
        flags = convert(given, name)
        agree: bool | tf.Tensor = flags.shape.rank == rewards.shape.rank
        for axis in range(rewards.shape.rank if agree else 0):
            agree &= equal(size(flags, axis), size(rewards, axis))
        message = f"`{name}` must have the shape of `rewards`, {rewards.shape}. Received:"
        checks += assertions.require_shape(agree, message, str(flags.shape))
        columns.append(tf.cast(flags, tf.bool))
    wide = [tf.cast(assertions.after(checks, x), tf.float64) for x in columns]
    return tf.stop_gradient(tf.stack([x if x.shape.rank == 2 else x[:, None] for x in wide], -1))


def _scale(
    gamma: float,
    options: Scaling,
    packed: tf.Tensor,
    is_frozen: tf.Tensor,
    old_returns: tf.Tensor,
    steps: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The scaled rewards, the return at each step, and the returns to go on from."""
    # An absent step in front lets a rollout be empty.
    rewards, done, exists = _Steps.unpack(tf.pad(steps, [[0, 0], [1, 0], [0, 0]]))
    done, exists, is_finite = done > 0, exists > 0, tf.math.is_finite(rewards)

    def discount(before: _Returns, step: tuple[tf.Tensor, ...]) -> _Returns:
        reward, ends, happens = step
        reached = tf.where(happens, gamma * before.carried + reward, before.carried)
        return _Returns(reached, tf.where(ends & happens, tf.zeros_like(reached), reached))

    finite_rewards = Weighting(mask=is_finite).keep(rewards)
    by_step = tuple(map(tf.transpose, (finite_rewards, done, exists)))
    reached, carried = tf.scan(discount, by_step, _Returns(old_returns, old_returns))
    # A reward that is not finite stands in for its return, so that the statistics skip it.
    returns = tf.where(is_finite, tf.transpose(reached), rewards)

    # Each step is scaled by the statistics up to and including it, as T single calls would be.
    old = State.unpack(packed)
    of_each_step = Moments.of(returns, tf.cast(exists & ~is_frozen, tf.float64))
    so_far = tf.scan(Moments.merge, of_each_step, old.moments)
    # The rewards may have been rounded to float32, which is no spread.
    states = State.of(so_far, tf.constant(FLOAT32_ROUNDING, tf.float64)).pack()
    rewards = Weighting(mask=exists).keep(rewards)
    scaled = scaling.transform(options, Missing.KEEP, False, "rewards", states, rewards)
    return scaled[:, 1:], returns[:, 1:], tf.where(is_frozen, old_returns, carried[-1])
