"""Joins the replicas' rows into the global batch.

Each replica writes its rows among zeros, and those tensors are summed. TensorFlow's own
`all_gather` keeps the graph alive for good, and on a TPU it multiplies by a mask, so that one
replica's NaN or infinity would reach the rows of all the others.
"""

from typing import NamedTuple

import tensorflow as tf

from tfweighted._core.tensors import dims, size
from tfweighted._core.types import Size
from tfweighted._distribute import collectives, replicas


class Placement(NamedTuple):
    """Where this replica's rows stand in the global batch.

    Attributes:
        positions: the index of each of those rows.
        total: the number of rows of all replicas.
    """

    positions: tf.Tensor
    total: Size

    @classmethod
    def of_equal_shares(cls, rows: int) -> "Placement":
        """For replicas that all have this number of rows."""
        start = tf.cast(replicas.index(), tf.int32) * rows
        return cls(start + tf.range(rows), rows * replicas.count())

    @classmethod
    def of(cls, share: tf.Tensor, name: str) -> "Placement":
        """Asks the others for their numbers of rows. `name` is that of the argument, for errors."""
        rows = size(share, 0)
        if replicas.is_tpu(replicas.current_strategy()):
            if not isinstance(rows, int):
                raise ValueError(
                    f"On a TPU, `{name}` must have a fixed number of rows. Batch with "
                    "`drop_remainder=True`, or fill the last batch up with rows of weight zero. "
                    f"Received: {name}.shape={share.shape}"
                )
            return cls.of_equal_shares(rows)
        (each,) = collectives.all_gather([tf.cast(rows, tf.float64)])
        counts = tf.stack(each)
        start = tf.cumsum(counts, exclusive=True)[replicas.index()]
        return cls(tf.cast(start, tf.int32) + tf.range(rows), tf.cast(sum(each), tf.int32))

    def joined(self, share: tf.Tensor) -> tf.Tensor:
        """The rows of all replicas, of floats or int64. Floats have a gradient."""
        if share.dtype == tf.int64:
            # Neither a TPU nor every GPU sums such integers, and float32 holds a quarter of one.
            quarters = tf.cast(tf.bitcast(share, tf.uint16), tf.float32)
            return tf.bitcast(tf.cast(self.joined(quarters), tf.uint16), tf.int64)
        shape = [self.total, *(size(share, axis) for axis in range(1, share.shape.rank))]
        placed = tf.scatter_nd(self.positions[:, None], share, shape)
        return collectives.all_sum_of_any_shape(tf.ensure_shape(placed, [None, *dims(share)[1:]]))
