"""Exchanges values between the replicas."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from tfweighted._compat import patches, tf_internals
from tfweighted._core.gradients import Tensors, attach
from tfweighted._core.tensors import widest
from tfweighted._core.types import Gradient
from tfweighted._distribute import replicas

_MOVE_OUT = "Move this call out of it."


class NoCollectiveError(RuntimeError):
    """The replicas cannot exchange values from here."""


def all_sum(tensors: Tensors, remedy: str) -> Tensors:
    """Sums float tensors of static shape over the replicas, in one all-reduce without gradient."""
    if replicas.count() == 1:
        return tensors
    dtype = widest(x.dtype for x in tensors)
    packed = tf.concat([tf.reshape(tf.cast(x, dtype), [-1]) for x in tensors], 0)
    with _meeting(remedy) as context:
        packed = context.all_reduce("SUM", tf.stop_gradient(packed))
    parts = tf.split(packed, [x.shape.num_elements() for x in tensors])
    return [tf.cast(tf.reshape(p, x.shape), x.dtype) for p, x in zip(parts, tensors, strict=True)]


def all_sum_with_gradient(tensors: Tensors, remedy: str = _MOVE_OUT) -> Tensors:
    """`all_sum`, with the gradient of the sum of all replicas' objectives."""

    def backward(*upstream: tf.Tensor | None) -> Tensors:
        # Every replica must join the same all-reduce, whichever results it has used.
        pairs = zip(tensors, upstream, strict=True)
        dense = [tf.zeros_like(x) if g is None else tf.convert_to_tensor(g) for x, g in pairs]
        return all_sum_with_gradient(dense, remedy)

    return attach(all_sum([tf.stop_gradient(x) for x in tensors], remedy), list(tensors), backward)


def all_gather(
    tensors: Tensors, remedy: str = _MOVE_OUT, sum_up: Callable[[Tensors, str], Tensors] = all_sum
) -> list[Tensors]:
    """Returns each replica's version of each finite tensor, in one all-reduce.

    Every replica gets the same bits in the same order, so what they derive is identical too.
    """
    mine = tf.one_hot(replicas.index(), replicas.count(), dtype=tf.float64)
    slots = [tf.tensordot(tf.cast(mine, x.dtype), x, axes=0) for x in tensors]
    return [tf.unstack(x) for x in sum_up(slots, remedy)]


def all_sum_of_any_shape(x: tf.Tensor) -> tf.Tensor:
    """Sums one float tensor, whose shape a graph need not know. This has a gradient."""
    with _meeting(_MOVE_OUT) as context:
        return tf.ensure_shape(context.all_reduce("SUM", x), x.shape)


def sum_on_first(gradients: Sequence[Gradient]) -> list[Gradient]:
    """Gives the first replica the global gradients, and the others zeros (NaN on overflow)."""
    given = [g for g in gradients if g is not None]
    sums = iter(tf.distribute.get_replica_context().all_reduce("SUM", given))
    first = tf.equal(replicas.index(), 0)
    return [
        g if g is None else tf.scalar_mul(tf.cast(first, g.dtype), next(sums)) for g in gradients
    ]


def meet_in_python() -> bool:
    """Whether the replicas' traces wait for each other at a collective, or else raise."""
    return tf_internals.uses_merge_call() and not replicas.is_tpu(replicas.current_strategy())


def only_if(condition: bool | tf.Tensor, action: Callable[[], object]) -> None:
    """Runs an action that may need all replicas, under a condition that all of them agree on."""
    if isinstance(condition, bool) or tf.executing_eagerly():
        if condition:
            action()
        return

    def branch(condition: tf.Tensor, run: Callable[[], object]) -> None:
        def run_and_drop_result() -> None:
            run()

        tf.cond(condition, run_and_drop_result, lambda: None)

    def on_all(strategy: replicas.Strategy, conditions: tf.Tensor, actions: object) -> None:
        # Replicas cannot meet inside a branch of their own, but they can start inside a common one.
        start = functools.partial(strategy.extended.call_for_each_replica, _call, (actions,))
        branch(strategy.experimental_local_results(conditions)[0], start)

    if tf.distribute.has_strategy() and tf_internals.uses_merge_call():
        with patches.preserve_added_losses():
            tf.distribute.get_replica_context().merge_call(on_all, (condition, action))
    else:
        branch(condition, action)


def once_per_worker[Result](
    strategy: replicas.Strategy, collective: Callable[[Result], Result], value: Result
) -> Result:
    """Runs a collective to which one replica per worker gives `value`, and the rest zeros."""
    per_worker = len(strategy.extended.worker_devices)

    def give(value: Result) -> Result:
        first = tf.equal(replicas.index() % per_worker, 0)
        return collective(tf.nest.map_structure(lambda x: x * tf.cast(first, x.dtype), value))

    return strategy.experimental_local_results(strategy.run(give, (value,)))[0]


@contextlib.contextmanager
def _meeting(remedy: str) -> Iterator[tf.distribute.ReplicaContext]:
    try:
        with patches.preserve_added_losses():
            yield tf.distribute.get_replica_context()
    except RuntimeError as error:
        if not is_nested_collective(error):
            raise
        raise NoCollectiveError(
            "The replicas cannot exchange values inside a `tf.function`, `tf.cond` or "
            f"`tf.while_loop` that is nested in `strategy.run`. {remedy}"
        ) from None


def _call(action: Callable[[], object]) -> None:
    action()


def is_nested_collective(error: RuntimeError) -> bool:
    """Whether an error says that the replicas cannot meet in a function, branch or loop."""
    return isinstance(error, NoCollectiveError) or "merge_call" in str(error)
