"""Where to split examples that are sorted by length, to leave the least padding."""

import math

import tensorflow as tf

from tfweighted._core import slicing
from tfweighted._core.types import Size

# The search has about this many candidates, so its time does not grow with the batch.
_CANDIDATE_COUNT = 64
# A soft maximum of lengths times this is off by less than a tenth of a token.
_SHARPNESS = 64.0


def find_boundaries(lengths: tf.Tensor, widths: list[Size], count: int) -> tf.Tensor:
    """Returns the start of each micro-batch, and then the batch size. Some may be empty.

    None has more tokens than the largest of `count` equal ones at full width would.

    Args:
        lengths: `[sequences, examples]`.
        widths: the full width of each sequence.
        count: the number of micro-batches.
    """
    batch_size, segments = tf.shape(lengths)[1], count * max(_CANDIDATE_COUNT // count, 1)
    # The boundaries of an equal split are candidates, so some choice is within the limit.
    stride = segments // count
    starts, stops = slicing.bounds(batch_size, tf.range(count)[:, None], count)
    inner = slicing.bounds(stops - starts, tf.range(stride), stride).start
    candidates = tf.concat([tf.reshape(starts + inner, [-1]), [batch_size]], 0)
    if stride == 1 or count == 1:
        return candidates[::stride]

    token_counts = _count_tokens_between(candidates, lengths, segments)
    limit = tf.cast(candidates[stride], tf.float32) * tf.cast(tf.add_n(widths), tf.float32)
    token_counts = tf.where(token_counts <= limit, token_counts, math.inf)

    # `least[j]` is the fewest tokens before candidate j, in the micro-batches so far.
    least, previous = token_counts[0], []
    for _ in range(1, count):
        totals = least[:, None] + token_counts
        least = tf.reduce_min(totals, 0)
        previous.append(tf.argmin(totals, 0, tf.int32))
    chosen = [tf.constant(segments)]
    for each in reversed(previous):
        chosen.append(each[chosen[-1]])
    return tf.gather(candidates, tf.stack([0, *reversed(chosen)]))


def _count_tokens_between(candidates: tf.Tensor, lengths: tf.Tensor, segments: int) -> tf.Tensor:
    """Returns the tokens between each pair of candidates, and inf where that runs backwards."""
    segment = tf.searchsorted(candidates[1:], tf.range(candidates[-1]), side="right")
    longest = tf.math.unsorted_segment_max(
        tf.cast(tf.transpose(lengths), tf.float32), segment, segments
    )
    # The segment that ends at candidate j has the index j.
    longest = tf.pad(tf.maximum(tf.transpose(longest), 0), [[0, 0], [1, 0]])
    start, stop = tf.range(segments + 1)[:, None], tf.range(segments + 1)
    # TensorFlow has no cumulative maximum, so a soft one is rounded.
    scaled = tf.where(start < stop, _SHARPNESS * longest[:, None], 0)
    widths = tf.floor(tf.math.cumulative_logsumexp(scaled, -1) / _SHARPNESS + 0.5)
    sizes = tf.cast(candidates - candidates[:, None], tf.float32)
    return tf.where(start <= stop, sizes * tf.reduce_sum(widths, 0), math.inf)
