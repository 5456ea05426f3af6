"""Keeps what is absent away from metrics and functions that the library did not write."""

from collections.abc import Callable

import tensorflow as tf

from tfweighted._batch import Batch, LabelOptions
from tfweighted._batch.custom_kinds import Custom
from tfweighted._core import assertions
from tfweighted._core.tally import Weighting
from tfweighted._core.tensors import at_rank, compute_dtype, op_for_session
from tfweighted._core.types import DTypeLike
from tfweighted._core.weights import Names, align
from tfweighted.losses import formula
from tfweighted.metrics import sums
from tfweighted.metrics.base import TallyMetric

_NAMES = Names("sample_weight", "y_pred")


def cleaned(y_true: tf.Tensor, y_pred: tf.Tensor, weights: tf.Tensor) -> Batch:
    """The batch with harmless values wherever its weight is zero."""
    weights = align(tf.cast(weights, compute_dtype(y_pred.dtype)), y_pred, _NAMES)
    return Custom().clean(Batch(y_true, y_pred, Weighting(weights)), LabelOptions())


def pooled(weights: tf.Tensor, rank: int, name: str) -> tf.Tensor:
    """Averages aligned weights over the axes from `rank` on, which the metric `name` consumes."""
    axes = list(range(rank, weights.shape.rank))
    if not Weighting(weights).varies_over(axes):
        return at_rank(weights, rank)
    present = tf.not_equal(weights, 0)
    is_partial = tf.reduce_any(present, axes) & ~tf.reduce_all(present, axes)
    checks = assertions.require(
        ~tf.reduce_any(is_partial),
        f"The metric {name!r} pools positions of which some have no target. Use a tfweighted "
        "metric, or a function that returns one value for each element or position.",
    )
    return assertions.nan_where(assertions.after(checks, is_partial), tf.reduce_mean(weights, axes))


class FunctionMetric(TallyMetric):
    """The weighted mean of what a function gives for each element, each position or each batch.

    Args:
        fn: maps `y_true` and `y_pred` to those values.
    """

    def __init__(
        self,
        fn: Callable[[tf.Tensor, tf.Tensor], tf.Tensor],
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.fn = fn
        super().__init__(name, dtype)

    @tf.autograph.experimental.do_not_convert
    def update_state(
        self, y_true: tf.Tensor, y_pred: tf.Tensor, sample_weight: tf.Tensor | None = None
    ) -> tf.Operation | None:
        """Adds a batch of tensors, as a step has them."""
        weights = None
        if sample_weight is not None:
            batch = cleaned(y_true, y_pred, sample_weight)
            y_true, y_pred, weights = batch.y_true, batch.y_pred, batch.weighting.weights
        values = formula.invoke(self.fn, y_true, y_pred)
        values = tf.cast(getattr(values, "flat_values", values), tf.float64)
        if values.shape.rank is None:
            values = tf.reduce_mean(values)
        if weights is not None:
            weights = pooled(weights, min(values.shape.rank, weights.shape.rank), self.name)
        if values.shape.rank == 0:
            # One value for a batch counts once for each of its rows.
            values = tf.fill(tf.shape(y_pred)[:1], values)
        if weights is not None:
            weights = align(weights, values, Names("sample_weight", "values"))
        tally = sums.mean(values, Weighting(weights))
        return op_for_session(self._storage().add(list(tally)))
