"""Where the calling code runs: under which strategy, and as which replica."""

import tensorflow as tf

type Strategy = tf.distribute.Strategy


def count() -> int:
    """The number of replicas that run the calling code: 1 outside `strategy.run`."""
    context = tf.distribute.get_replica_context()
    return 1 if context is None else context.num_replicas_in_sync


def index() -> int | tf.Tensor:
    """The calling replica's position among all replicas of all workers."""
    return 0 if count() == 1 else tf.distribute.get_replica_context().replica_id_in_sync_group


def current_strategy() -> Strategy | None:
    """The strategy whose `scope` or `run` the caller is in."""
    return tf.distribute.get_strategy() if tf.distribute.has_strategy() else None


def is_tpu(strategy: Strategy | None) -> bool:
    """Whether the strategy is one for TPUs. Neither of the two classes derives from the other."""
    return isinstance(strategy, tf.distribute.TPUStrategy | tf.distribute.experimental.TPUStrategy)


def is_asynchronous(strategy: Strategy | None) -> bool:
    """Whether the strategy's workers each go at their own pace."""
    return isinstance(strategy, tf.distribute.experimental.ParameterServerStrategy)


def spans_workers(strategy: Strategy | None) -> bool:
    """Whether some of the strategy's replicas are in other processes."""
    return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy) and (
        strategy.num_replicas_in_sync > len(strategy.extended.worker_devices)
    )


def is_chief(strategy: Strategy) -> bool:
    """Whether this process is the one that writes files for all workers."""
    if not spans_workers(strategy):
        return True
    cluster = strategy.cluster_resolver
    leader = "chief" if "chief" in cluster.cluster_spec().jobs else "worker"
    return (cluster.task_type, cluster.task_id) == (leader, 0)
