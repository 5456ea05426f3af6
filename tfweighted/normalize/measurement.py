"""Turns the tensors of a batch into their readings.

Each tensor has kernels of its own, so that a template of hundreds compiles only what differs.
"""

import math
from typing import NamedTuple

import tensorflow as tf

from tfweighted import _context, _jit
from tfweighted._core import assertions
from tfweighted._core.gradients import Tensors, leaves
from tfweighted._core.moments import Moments
from tfweighted._core.tally import WeightedValues, Weighting
from tfweighted._core.tensors import dims, fits_float32, lossless_dtype, size
from tfweighted._core.types import Size
from tfweighted._core.weights import Names, align
from tfweighted._distribute import collectives, replicas
from tfweighted.normalize import monitor, scaling
from tfweighted.normalize.monitor import Reading
from tfweighted.normalize.scaling import Scaling
from tfweighted.normalize.state import FLOAT32_ROUNDING, FLOAT64_ROUNDING, State

NAMES = Names("weights", "value")
# Counting what is clipped takes a pass of its own, so a large batch is sampled down to about
# this many elements, and no fewer rows than this.
_SAMPLED_ELEMENTS, _SAMPLED_ROWS = 1 << 15, 64


class Leaf(NamedTuple):
    """One tensor of a batch with its weights, the shape of its features, and their scaling."""

    shape: tuple[int, ...]
    options: Scaling
    given: WeightedValues

    def measure(self, old: tf.Tensor, owner: object = None) -> tf.Tensor:
        """The packed reading, given the packed state so far. Unusable weights count as skipped."""
        constants = self.shape, self.options
        return _jit.run(
            _measure, *constants, old, *self.given, owner=owner, has_rows=pays_to_branch()
        )

    def count_bad_weights(self, owner: object = None) -> tf.Tensor:
        """How many of the weights are negative or not finite."""
        if self.given.weights is None:
            return tf.zeros([], tf.float64)
        return _jit.run(_count_bad_weights, *self.given, owner=owner)


class Measured(NamedTuple):
    """The packed reading of each tensor of some data, and how many of its weights were bad."""

    readings: Tensors
    # This is None if the data came without weights.
    bad_weights: tf.Tensor | None

    def of_all_replicas(self) -> "Measured":
        """Joins what each replica has measured."""
        gathered = collectives.all_gather(leaves(self), "Move `update` out of it.")
        bad_weights = None if self.bad_weights is None else tf.add_n(gathered.pop())
        return Measured([monitor.pool(shares) for shares in gathered], bad_weights)


def require_no_bad_weights(count: tf.Tensor | None) -> assertions.Checks:
    """The checks that an update must wait for. A `count` of None stands for no weights."""
    if count is None:
        return []
    message = "`weights` must be finite and not negative. Nothing was updated. Bad weights:"
    return assertions.require(tf.equal(count, 0), message, count)


def pays_to_branch() -> bool:
    """Whether a graph gets a branch for large batches, which each replica and part must trace."""
    return replicas.count() == 1 and not _context.is_split()


def _count_bad_weights(*tensors: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(~_is_usable(_weights(WeightedValues(*tensors))), tf.float64))


def _measure(
    features: tuple[int, ...], options: Scaling, old: tf.Tensor, *tensors: tf.Tensor
) -> tf.Tensor:
    given = WeightedValues(*tensors)
    value, weights = tf.stop_gradient(given.values), None
    rows = tf.reshape(value, [-1, *features])
    # The offered samples are those whose weight is not zero, whether or not they can be used.
    offered = length = tf.cast(tf.shape(rows)[0], tf.float64)
    if given.weights is not None:
        weights = _per_row(tf.stop_gradient(_weights(given)), value, len(features))
        offered = tf.reduce_sum(tf.cast(tf.not_equal(weights, 0), tf.float64), 0)
        weights = Weighting(mask=_is_usable(weights)).keep(weights)
    # A kernel for an unknown number of rows is for large batches.
    is_large = _jit.is_compiling() and dims(rows)[0] is None
    moments = (Moments._of_many if is_large else Moments.of)(rows, weights)
    is_narrow = value.dtype.is_floating and fits_float32(value.dtype)
    rounding = FLOAT32_ROUNDING if is_narrow else FLOAT64_ROUNDING
    state = State(
        moments,
        skipped=offered - moments.count,
        latest=moments.mean,
        rounding=rounding * tf.sign(moments.count),
    )
    clipped = tf.zeros([], tf.float64)
    if options.clip:
        stride = _stride(size(rows, 0), features) if is_large or dims(rows)[0] else 1
        sample = (x if x is None else x[::stride] for x in (rows, weights))
        clipped = offered * _clipped_share(options, State.unpack(old), *sample)
    reading = Reading(state, length, clipped)
    return tf.nest.map_structure(lambda x: tf.broadcast_to(x, features), reading).pack()


def _stride(rows: Size, features: tuple[int, ...]) -> Size:
    """The step between the rows that are sampled for the share of clipped values."""
    sampled_rows = max(_SAMPLED_ELEMENTS // math.prod(features), _SAMPLED_ROWS)
    # Rows often cycle through a power of two of environments, and an odd stride visits them all.
    return rows // sampled_rows // 2 * 2 + 1


def _clipped_share(
    options: Scaling, old: State, rows: tf.Tensor, weights: tf.Tensor | None
) -> tf.Tensor:
    """For each feature, the share of the present rows that the `old` statistics would clip."""
    dtype, weighting = lossless_dtype([rows.dtype]), Weighting(weights)
    low, high = (tf.cast(x, dtype) for x in scaling.bounds(options, old))
    rows, present = tf.cast(rows, dtype), weighting.present()
    outside = weighting.keep((rows < low) | (rows > high), False)
    count = tf.shape(rows)[0] if present is None else tf.reduce_sum(tf.cast(present, dtype), 0)
    share = tf.math.divide_no_nan(tf.reduce_sum(tf.cast(outside, dtype), 0), tf.cast(count, dtype))
    return tf.cast(tf.where(old.moments.count > 1, share, 0), tf.float64)


def _weights(given: WeightedValues) -> tf.Tensor:
    """The weights in float64, aligned, and with zero at ragged padding."""
    weighting = Weighting(given.weights, given.is_real).in_float64()
    return weighting.map(lambda x: align(x, given.values, NAMES)).masked_weights()


def _is_usable(weights: tf.Tensor) -> tf.Tensor:
    return (weights >= 0) & tf.math.is_finite(weights)


def _per_row(weights: tf.Tensor, value: tf.Tensor, feature_rank: int) -> tf.Tensor:
    """Flattens the batch axes of aligned weights as those of the value are flattened."""
    batch_rank = tf.rank(value) - feature_rank
    batch, own = tf.shape(value)[:batch_rank], tf.shape(weights)[batch_rank:]
    weights = tf.broadcast_to(weights, tf.concat([batch, own], 0))
    rows = tf.reshape(weights, tf.concat([[tf.reduce_prod(batch)], own], 0))
    return tf.ensure_shape(rows, [None] * (1 + feature_rank))
