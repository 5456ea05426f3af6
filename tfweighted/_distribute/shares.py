"""Values that differ by replica. A replica's part of one is its share."""

from collections.abc import Callable

import tensorflow as tf

from tfweighted._core.types import DenseOrRagged, Nest
from tfweighted._distribute.replicas import Strategy


def distribute[Value](strategy: Strategy, share: Callable[[int, int], Value]) -> Value:
    """Gives replica `i` of `n` the value `share(i, n)`."""
    return strategy.experimental_distribute_values_from_function(
        lambda context: share(context.replica_id_in_sync_group, context.num_replicas_in_sync)
    )


def is_distributed(data: object) -> bool:
    """Whether `data` is a dataset that yields one share per replica."""
    return isinstance(data, tf.distribute.DistributedDataset)


def local[Value](value: Value) -> list[Value]:
    """The shares of a distributed nest that this process holds."""
    leaves = [
        x.values if isinstance(x, tf.distribute.DistributedValues) else [x]
        for x in tf.nest.flatten(value)
    ]
    return [tf.nest.pack_sequence_as(value, share) for share in zip(*leaves, strict=True)]


def placeholder(spec: Nest[tf.TypeSpec]) -> Nest[DenseOrRagged]:
    """Symbolic tensors with the shapes of one share, given the spec of any dataset's elements."""
    first = tf.function(lambda x: local(x)[0], autograph=False)
    return first.get_concrete_function(spec).structured_outputs
