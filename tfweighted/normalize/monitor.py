"""What is known about the latest batch, which shows a fault long before the running statistics do.

It is no part of the stored state, so a restored normaliser has none until its next update.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tfweighted._core.gradients import Tensors
from tfweighted.normalize.state import ROWS, State

# A packed reading has the rows of its state, and then `rows` and `clipped`.
_OWN_ROWS = 2


class Reading(NamedTuple):
    """One batch of one tensor. Each field is a float64 tensor shaped like the features."""

    state: State
    # This counts the samples, whatever their weight.
    rows: tf.Tensor
    # This counts the samples that the statistics before the batch would clip.
    clipped: tf.Tensor

    @classmethod
    def unpack(cls, packed: tf.Tensor) -> "Reading":
        rows, clipped = tf.unstack(packed[len(ROWS) :], _OWN_ROWS)
        return cls(State.unpack(state_in(packed)), rows, clipped)

    def pack(self) -> tf.Tensor:
        return tf.stack(tf.nest.flatten(self))

    def pool(self, other: "Reading") -> "Reading":
        """Adds another share of the same batch."""
        state = self.state.pool(other.state)
        return Reading(state, self.rows + other.rows, self.clipped + other.clipped)


class Monitor:
    """Holds a variable for each tensor's packed `Reading`, where no checkpoint looks."""

    def __init__(self, shapes: Sequence[Sequence[int]]) -> None:
        with tf.init_scope():
            self.variables = [_variable([len(ROWS) + _OWN_ROWS, *shape]) for shape in shapes]


def state_in(reading: tf.Tensor) -> tf.Tensor:
    """The packed state within a packed reading."""
    return reading[: len(ROWS)]


def pool(shares: Tensors) -> tf.Tensor:
    """Joins the packed readings of the shares of one batch."""
    return functools.reduce(Reading.pool, map(Reading.unpack, shares)).pack()


def _variable(shape: Sequence[int]) -> tf.Variable:
    # Every replica writes the same value to its own copy, so none needs to wait for the others.
    return tf.Variable(
        tf.zeros(shape, tf.float64),
        trainable=False,
        name="latest_batch",
        synchronization=tf.VariableSynchronization.ON_READ,
        aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
    )
