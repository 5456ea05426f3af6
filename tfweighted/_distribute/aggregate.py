"""Per-example and regularisation losses, scaled for a custom `tf.distribute` loop."""

import numbers
from typing import NamedTuple

import tensorflow as tf
from absl import logging

from tfweighted import _context
from tfweighted._core import arguments, assertions
from tfweighted._core.tally import Reduction, Tally, WeightedValues
from tfweighted._core.tensors import convert, widest
from tfweighted._core.types import Nest, TensorLike
from tfweighted._core.weights import Names, count_per_example, sum_per_example
from tfweighted._distribute import replicas
from tfweighted._distribute.reduction import PendingTally, reduce

_NAMES = Names("sample_weight", "per_example_loss")


class AggregatedLosses(NamedTuple):
    """This replica's share of each loss. A part that was not given is None.

    Attributes:
        total_loss: the sum of the other two.
        weighted: the per-example losses, weighted and reduced.
        regularization: the sum of the regularisation losses, over the number of replicas.

    >>> total, weighted, regularization = tfw.aggregate_losses([1.0, 3.0])
    >>> float(total), float(weighted), regularization
    (2.0, 2.0, None)
    """

    total_loss: tf.Tensor | None
    weighted: tf.Tensor | None
    regularization: tf.Tensor | None


@tf.autograph.experimental.do_not_convert
def aggregate_losses(
    per_example_loss: TensorLike | None = None,
    sample_weight: TensorLike | None = None,
    global_batch_size: TensorLike | None = None,
    regularization_loss: Nest[TensorLike] | None = None,
    reduction: str | None = None,
) -> AggregatedLosses:
    """Scales losses so that they, and their gradients, sum over the replicas to the whole.

    Args:
        per_example_loss: `[B]` or `[B, T, ...]`.
        sample_weight: matched to the leading axes. A NaN or inf at weight zero is dropped.
        global_batch_size: what to divide by. By default, the true total over the replicas. With a
            `reduction`, it is that reduction's global denominator, such as the token count.
        regularization_loss: a scalar, a tensor, or a list such as `model.losses`.
        reduction: None is TF-Agents' formula: it averages the axes after the first, zero weights
            included, and then the examples. Otherwise a `Reduction` with a scalar result, or its
            name. `"sum_by_nonzero_weights"` is independent of padding.

    >>> losses = tfw.aggregate_losses([2.0, 4.0], [1, 0], regularization_loss=[0.25, 0.25])
    >>> [float(x) for x in losses]
    [1.5, 1.0, 0.5]
    >>> padded = [[2.0, 2.0, 0.0, 0.0]], [[1, 1, 0, 0]]
    >>> float(tfw.aggregate_losses(*padded, reduction="sum_by_nonzero_weights").total_loss)
    2.0
    """
    reduction_type = None if reduction is None else Reduction.of(reduction)
    expected = "None or a reduction with a scalar result. For 'none', use `compute_weighted_loss`"
    arguments.check(reduction_type is not Reduction.NONE, "reduction", reduction, expected)
    weighted = regularization = None
    if per_example_loss is not None:
        weighted = _reduce_losses(
            per_example_loss, sample_weight, global_batch_size, reduction_type
        )
    if regularization_loss is not None:
        dtype = tf.float32 if weighted is None else weighted.dtype
        # An exact step takes each loss whole, and weighs the replicas itself.
        shares = 1 if _context.get_forward_context() else replicas.count()
        regularization = sum_losses(regularization_loss, dtype) / shares
    if weighted is None or regularization is None:
        total = regularization if weighted is None else weighted
    else:
        total = tf.cast(weighted, regularization.dtype) + regularization
    return AggregatedLosses(total, weighted, regularization)


def sum_losses(losses: Nest[TensorLike], dtype: tf.DType = tf.float32) -> tf.Tensor:
    """Sums a nest of losses of any shapes and types, in `dtype` or wider."""
    tensors = [convert(x, "regularization_loss", dtype) for x in tf.nest.flatten(losses)]
    dtype = widest([dtype, *(x.dtype for x in tensors)])
    sums = [tf.reduce_sum(tf.cast(x, dtype)) for x in tensors]
    return tf.add_n(sums) if sums else tf.zeros([], dtype)


def _reduce_losses(
    losses: TensorLike,
    weights: TensorLike | None,
    batch_size: TensorLike | None,
    reduction: Reduction | None,
) -> tf.Tensor:
    # A batch of padding alone has a denominator of 0 under a `reduction`.
    if reduction is None and isinstance(batch_size, numbers.Real):
        arguments.check(float(batch_size) > 0, "global_batch_size", batch_size, "positive")
    given = WeightedValues.read(losses, weights, _NAMES, reduction is None or reduction.sees_rows)
    rank, distributed = given.values.shape.rank, replicas.current_strategy() is not None
    if rank == 0:
        problem = (
            "`per_example_loss` is a scalar, so it has been reduced already. Pass one loss per "
            "example: build the loss with `reduction='none'`, or drop the `tf.reduce_mean`."
        )
        if distributed:
            raise ValueError(problem)
        logging.warning("%s It counts as one example.", problem)
    elif rank is None and distributed:
        message = "`per_example_loss` must not be a scalar."
        checks = assertions.require_shape(tf.rank(given.values) > 0, message)
        given = given._replace(values=assertions.after(checks, given.values))
    if reduction is None:
        pending = PendingTally(_tally, given, owner=_tally)
        return reduce(pending, Reduction.SUM_OVER_BATCH_SIZE, batch_size, "global_batch_size")
    pending = PendingTally(_compute_tally, (reduction, *given), owner=_compute_tally)
    return reduce(pending, reduction, batch_size, "global_batch_size")


def _compute_tally(reduction: Reduction, *tensors: tf.Tensor) -> Tally:
    """Returns the tally under `reduction` of the fields of a `WeightedValues`."""
    losses, weighting = WeightedValues(*tensors).weigh(_NAMES)
    return weighting.tally(losses, reduction)


def _tally(*tensors: tf.Tensor) -> Tally:
    """The sum of the examples' means, and the number of examples."""
    losses, weighting = WeightedValues(*tensors).weigh(_NAMES)
    weighted, shape = weighting.apply(weighting.sum_shared_rows(losses)), tf.shape(losses)
    if weighting.mask is None:
        total = Tally(tf.reduce_sum(weighted), tf.reduce_prod(shape[1:])).result()
    else:
        lengths = count_per_example(weighting.mask, losses)
        total = tf.reduce_sum(tf.math.divide_no_nan(sum_per_example(weighted), lengths))
    return Tally(total, tf.cast(tf.reduce_prod(shape[:1]), losses.dtype))
