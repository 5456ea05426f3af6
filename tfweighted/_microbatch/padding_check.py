"""Finds out whether code reads the padding that is going to be cut away from it."""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfweighted._compat import patches, tf_internals
from tfweighted._compat.keras_objects import Variable
from tfweighted._core import assertions
from tfweighted._core.gradients import Tensors
from tfweighted._core.slicing import Data
from tfweighted._core.types import Size
from tfweighted._distribute import collectives, variables
from tfweighted._microbatch import partitioning, rollback
from tfweighted._microbatch.padding import Padding
from tfweighted._microbatch.partitioning import MicroBatch
from tfweighted._microbatch.tracing import TracedFunction

# This leaves room for a GPU's TensorFloat-32 products, and ten times as much for half precision.
_TOLERANCE = 4e-3
_MESSAGE = (
    "A row gives another result once its padding is cut off, so `padding_mask` cannot be exact. "
    "Some layer reads the padding, or a position beyond the mask counts. Give attention, pooling "
    "and recurrent layers a mask, and those positions weight zero. Relative difference:"
)


class PaddingCheck:
    """Counts the batches in which each sequence has been trimmed, and checks ever fewer of them.

    One check is not enough, because zero padding has no effect while the biases are still zero.
    """

    def __init__(self) -> None:
        self._passed: tf.Variable | None = None

    @tf_internals.as_written
    def run(
        self,
        measure: Callable[[MicroBatch], Tensors],
        data: Data,
        padding: Padding,
        is_half: bool,
        present: tf.Tensor | None = None,
        state_variables: Sequence[Variable] = (),
    ) -> tf.Tensor:
        """Checks the shortest row, if a sequence's count is 0 or a power of two.

        It runs with its padding and without, and this raises if the results differ. XLA drops
        that assertion, so the result also says whether they did.

        Args:
            measure: maps a micro-batch to tensors, which have any sequence as their second axis.
            data: the batch.
            padding: its sequences.
            is_half: whether `measure` may compute in half precision.
            present: the rows to choose from; by default, all.
            state_variables: those that `measure` is known to change.
        """
        passed = self._variable(len(padding.widths))
        row, exists = _shortest_row(padding, present)
        # A spare row stands in where the batch is empty.
        lengths = tf.gather(tf.pad(padding.lengths, [[0, 0], [0, 1]]), row[0], axis=1)
        widths = tf.unstack(tf.maximum(lengths, 1), len(padding.widths))
        if tf_internals.in_xla_context():
            widths = partitioning.get_largest_truncated_widths(padding)
        trims = exists & tf.reduce_all(lengths <= widths) & (tf.stack(widths) < padding.widths)

        def both_ways(function: Callable[[MicroBatch], Tensors]) -> tf.Tensor:
            def at(chosen: Sequence[Size]) -> Tensors:
                return function(MicroBatch.from_indices(data, row, padding, chosen))

            with patches.DROPOUT.redirect(lambda call, layer, inputs, *_, **__: inputs):
                full, again, trimmed = at(padding.widths), at(padding.widths), at(widths)
            compare = functools.partial(_difference, tf.reduce_min(lengths))
            differences = map(compare, full, again, trimmed)
            difference = tf.reduce_max([0.0, *differences])
            differs = difference > _TOLERANCE * (10 if is_half else 1)
            return assertions.after(assertions.require(~differs, _MESSAGE, difference), differs)

        def measure_and_restore(micro_batch: MicroBatch) -> Tensors:
            with rollback.record_writes(state_variables) as snapshot:
                results = measure(micro_batch)
            snapshot.restore()
            return results

        counts = variables.read_own(passed)
        is_zero_or_power_of_two = tf.equal(tf.bitwise.bitwise_and(counts, counts - 1), 0)
        is_due = tf.reduce_any(trims & is_zero_or_power_of_two)
        if tf.executing_eagerly():
            # `measure` may run a collective, so all replicas call it if any is due.
            (due,) = collectives.all_sum([tf.cast(is_due, tf.float32)], "")
            is_due = is_due or (due > 0 and exists)
            differs = both_ways(measure_and_restore) if is_due else tf.constant(False)
        else:
            traced = TracedFunction(measure, drops_writes=True)
            differs = tf.cond(is_due, lambda: both_ways(traced), lambda: False)
        passed.assign_add(tf.cast(trims & ~differs, tf.int64))
        return differs

    def _variable(self, sequences: int) -> tf.Variable:
        if self._passed is None or self._passed.shape != [sequences]:
            self._passed = variables.create_per_replica(tf.int64, [sequences])
        return self._passed


def _shortest_row(padding: Padding, present: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
    """A vector with the index of the shortest row that has tokens, and whether there is one."""
    usable = tf.reduce_all(padding.lengths > 0, 0) & (True if present is None else present)
    totals = tf.where(
        usable, tf.reduce_sum(tf.cast(padding.lengths, tf.float32), 0), tf.float32.max
    )
    index = tf.argmin(tf.pad(totals, [[0, 1]], constant_values=tf.float32.max), 0, tf.int32)
    return index[None], tf.reduce_any(usable)


def _difference(length: tf.Tensor, *results: tf.Tensor) -> tf.Tensor:
    """How far the trimmed result is from the full one. It is 0 for one that is drawn at random."""
    full, again, trimmed = (tf.cast(x, tf.float32) for x in results)
    is_repeatable = tf.reduce_all(tf.equal(full, again) | tf.math.is_nan(full))
    if full.shape.rank > 1:
        columns = tf.shape(trimmed)[1]
        is_real = tf.range(columns) < tf.where(columns < tf.shape(full)[1], length, columns)
        is_real = tf.reshape(is_real, [1, -1] + [1] * (full.shape.rank - 2))
        full = tf.slice(full, tf.zeros_like(tf.shape(full)), tf.shape(trimmed))
        full, trimmed = (tf.where(is_real, x, 0) for x in (full, trimmed))
    # A NaN or inf is left out of the comparison, since the loss itself is going to show it.
    full, trimmed = (tf.where(tf.math.is_finite(full - trimmed), x, 0) for x in (full, trimmed))
    scale = tf.maximum(tf.reduce_max(tf.abs([full, trimmed])), 1e-6)
    return tf.where(is_repeatable, tf.reduce_max(tf.abs(full - trimmed)) / scale, 0)
