"""Splits a replica's batch into micro-batches, which are sorted and truncated if it is padded."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfweighted._compat import tf_internals
from tfweighted._core import slicing
from tfweighted._core.slicing import Data
from tfweighted._core.types import Size
from tfweighted._microbatch import boundaries
from tfweighted._microbatch.padding import Padding, Truncation

# For XLA, which compiles each shape, a width is rounded up to one of these eighths of the full one.
_EIGHTHS = (8, 5, 3, 2, 1)


class MicroBatch(NamedTuple):
    """Some examples of a batch.

    Attributes:
        data: their tensors.
        truncations: one for each sequence that `padding_mask` names.
        is_first: true for one micro-batch of each replica.
    """

    data: Data
    truncations: Sequence[Truncation] = ()
    is_first: bool | tf.Tensor = True

    @classmethod
    def from_indices(
        cls,
        data: Data,
        indices: tf.Tensor,
        padding: Padding | None,
        widths: Sequence[Size] | None,
        is_first: bool | tf.Tensor = True,
    ) -> "MicroBatch":
        """Gathers examples, and truncates them to `widths`, or else to their longest."""
        examples = slicing.take(data, indices)
        if padding is None:
            return cls(examples, (), is_first)
        if widths is None:
            lengths = tf.cast(tf.gather(padding.lengths, indices, axis=1), tf.int64)
            # Not every layer accepts a sequence of length 0.
            max_lengths = tf.cast(tf.maximum(tf.reduce_max(lengths, 1), 1), tf.int32)
            widths = tf.unstack(max_lengths, len(padding.widths))
        return cls(
            padding.truncate(examples, widths), padding.get_truncations(indices, widths), is_first
        )


class Segment(NamedTuple):
    """Consecutive micro-batches up to the index `stop`, which one loop runs.

    A `batch_size` or `widths` of None is chosen for each micro-batch at run time.
    """

    stop: Size
    batch_size: Size | None = None
    widths: Sequence[Size] | None = None


class SegmentGroup(NamedTuple):
    """The segments of one micro-batch size, and whether any micro-batch has that size."""

    is_needed: bool | tf.Tensor
    segments: list[Segment]


class Partition:
    """The micro-batches of one replica's batch. The first exists even if the batch is empty.

    Args:
        data: the batch.
        count: the maximum number of micro-batches.
        padding: if it is given, examples are sorted by length and truncated.
        rounds_shapes: whether to use equal sizes and few widths. Under a caller's XLA that is
            always so, and each shape is also static, in a segment of its own.
    """

    def __init__(
        self, data: Data, count: int, padding: Padding | None = None, rounds_shapes: bool = False
    ) -> None:
        self.unsplit, self.count, self._padding = MicroBatch(data), count, padding
        self.is_split = count > 1 or padding is not None
        self._has_static_shapes = tf_internals.in_xla_context()
        self._order = self._boundaries = self._levels = None
        if not self.is_split:
            return
        self._batch_size = slicing.rows(data)
        if padding and (rounds_shapes or self._has_static_shapes):
            levels = _compute_width_levels(padding)
            self._order = tf.argsort(levels, stable=True)
            starts = slicing.bounds(self._batch_size, tf.range(count), count).start
            # A micro-batch's first example is its widest. The extra entry is for the empty ones.
            levels = tf.pad(tf.gather(levels, self._order), [[0, 1]])
            is_empty = starts >= self._batch_size
            self._levels = tf.where(is_empty, len(_EIGHTHS) - 1, tf.gather(levels, starts))
        elif padding:
            token_counts = tf.reduce_sum(tf.cast(padding.lengths, tf.float32), 0)
            self._order = tf.argsort(-token_counts, stable=True)
            lengths = tf.gather(padding.lengths, self._order, axis=1)
            starts = tf.unique(boundaries.find_boundaries(lengths, padding.widths, count)).y
            # The empty micro-batches come last.
            self._boundaries = tf.concat([starts, tf.fill([count], self._batch_size)], 0)

    @functools.cached_property
    def first(self) -> MicroBatch:
        """The first micro-batch."""
        if not self.is_split:
            return self.unsplit
        return self.get_micro_batch(0, self.groups[0].segments[0])

    @functools.cached_property
    def groups(self) -> list[SegmentGroup]:
        """One group for each size that a micro-batch may have."""
        batch_size = self._batch_size
        has_known_sizes = self._has_static_shapes or isinstance(batch_size, int)
        if self._boundaries is not None or not has_known_sizes:
            return [SegmentGroup(True, [Segment(self.count_non_empty())])]
        size, larger_count = batch_size // self.count, batch_size % self.count
        larger = larger_count > 0, Segment(larger_count, size + 1)
        has_smaller = (size > 0) | (batch_size < 1)
        if not isinstance(size, int):
            # XLA also lowers the branch that it is going to drop, and not all ops take empty input.
            size = tf.maximum(size, tf.minimum(batch_size, 1))
        smaller = has_smaller, Segment(self.count_non_empty(), size)
        return [
            SegmentGroup(is_needed, list(self._split_by_width(segment)))
            for is_needed, segment in (larger, smaller)
            if is_needed is not False
        ]

    def count_non_empty(self) -> Size:
        """Returns the number of micro-batches that have examples, and at least 1."""
        if self._boundaries is not None:
            is_start = self._boundaries[1:] < self._batch_size
            return 1 + tf.math.count_nonzero(is_start, dtype=tf.int32)
        if isinstance(self._batch_size, int):
            return max(min(self._batch_size, self.count), 1)
        return tf.clip_by_value(self._batch_size, 1, self.count)

    def get_micro_batch(self, index: Size, segment: Segment) -> MicroBatch:
        """Returns the micro-batch at `index`, in the shape of its segment."""
        if self._boundaries is None:
            start, stop = slicing.bounds(self._batch_size, index, self.count)
        else:
            start, stop = self._boundaries[index], self._boundaries[index + 1]
        indices = start + tf.range(
            stop - start if segment.batch_size is None else segment.batch_size
        )
        if self._order is not None:
            indices = tf.gather(self._order, indices)
            # Sparse tensors keep the order of their examples, and so must all others.
            indices = indices if self._has_static_shapes else tf.sort(indices)
        widths = segment.widths
        if widths is None and self._padding and self._levels is not None:
            widths = _round_widths(self._padding, tf.gather(_EIGHTHS, self._levels[index]))
        is_first = tf.equal(index, 0)
        return MicroBatch.from_indices(self.unsplit.data, indices, self._padding, widths, is_first)

    def get_inline_micro_batch(self, index: int) -> MicroBatch:
        """Returns the micro-batch at `index` for a caller that runs it outside any segment."""
        widths = self._padding.widths if self._padding and self._has_static_shapes else None
        return self.get_micro_batch(index, Segment(index + 1, widths=widths))

    def _split_by_width(self, segment: Segment) -> Iterator[Segment]:
        if self._padding is None or not self._has_static_shapes:
            yield segment
            return
        for level, eighths in enumerate(_EIGHTHS):
            stop = tf.math.count_nonzero(self._levels <= level, dtype=tf.int32)  # type: ignore[operator]
            widths = _round_widths(self._padding, eighths)
            yield segment._replace(stop=tf.minimum(stop, segment.stop), widths=widths)


def get_largest_truncated_widths(padding: Padding) -> list[Size]:
    """Returns the largest rounded widths below the full ones."""
    return _round_widths(padding, _EIGHTHS[1])


def _round_widths(padding: Padding, eighths: Size) -> list[Size]:
    return [(width * eighths + 7) // 8 for width in padding.widths]


def _compute_width_levels(padding: Padding) -> tf.Tensor:
    """Returns for each example the index into `_EIGHTHS` of the smallest widths that hold it."""
    fits = (
        tf.reduce_all(padding.lengths <= tf.stack(_round_widths(padding, x))[:, None], 0)
        for x in _EIGHTHS[1:]
    )
    return tf.add_n([tf.cast(x, tf.int32) for x in fits])
