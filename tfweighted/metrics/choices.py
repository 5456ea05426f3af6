"""Which class a row of labels names, and where scores rank it."""

import math
from typing import NamedTuple

import tensorflow as tf

from tfweighted._batch import Batch
from tfweighted._batch.class_kinds import SLACK
from tfweighted._core import assertions
from tfweighted._core.tally import Weighting
from tfweighted._core.tensors import size
from tfweighted.metrics import reductions


class Truth(NamedTuple):
    """One int32 class id for each position, and its weighting. Both end in an axis of 1."""

    ids: tf.Tensor
    weighting: Weighting

    @classmethod
    def of(cls, batch: Batch) -> "Truth":
        """Takes class ids as they are, and a one-hot or soft row as its likeliest class."""
        if batch.y_true.dtype.is_integer:
            return cls(batch.y_true[..., None], batch.weighting)
        # A row of zeros names no class, so it is absent. NaN in a row shows in its sum.
        mass = tf.reduce_sum(batch.y_true, -1, keepdims=True)
        weighting = batch.weighting.masked(tf.not_equal(mass, 0))
        return cls(
            reductions.argmax(batch.y_true), weighting.spoiled_where_present(tf.math.is_nan(mass))
        )


def probabilities(batch: Batch, remedy: str) -> tf.Tensor:
    """The predictions, checked to be probabilities where they are present."""
    message = f"`y_pred` must hold probabilities. {remedy}"
    return assertions.bounded(batch.weighting.keep(batch.y_pred), -SLACK, 1 + SLACK, message)


def indicators(batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
    """For each score, whether its class is a label, and whether it or its label is NaN."""
    is_nan = tf.math.is_nan(batch.y_pred)
    if batch.y_true.dtype.is_integer:
        return is_class(batch.y_true[..., None], batch.y_pred), is_nan
    return batch.y_true > 0.5, is_nan | tf.math.is_nan(batch.y_true)


def classes_ahead(
    ids: tf.Tensor, scores: tf.Tensor, lower_id_wins: bool = True, is_nan: tf.Tensor | None = None
) -> tf.Tensor:
    """How many classes outrank each of the `[..., 1]` ids, or NaN where `is_nan` marks its row.

    Counting them is several times as quick as sorting.
    """
    own, classes = tf.gather(scores, ids, batch_dims=ids.shape.rank - 1), _classes_of(scores)
    wins_tie = classes < ids if lower_id_wins else classes > ids
    ahead = (scores > own) | (tf.equal(scores, own) & wins_tie)
    return reductions.count(ahead, [scores.shape.rank - 1], is_nan)


def among_best(scores: tf.Tensor, k: int) -> tf.Tensor:
    """Which classes are the `k` best of their row. Ties go to lower ids."""
    if k == 1:
        return is_class(reductions.argmax(scores), scores)
    scores = comparable(scores)
    values, ids = tf.math.top_k(scores, k)
    is_early = _classes_of(scores) <= ids[..., -1:]
    return (scores > values[..., -1:]) | (tf.equal(scores, values[..., -1:]) & is_early)


def is_class(ids: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
    """The `[..., 1]` ids as one-hot rows of bools, in the shape of `scores`."""
    return tf.equal(ids, _classes_of(scores))


def comparable(scores: tf.Tensor) -> tf.Tensor:
    """The scores with -inf for NaN and 0 for -0, so that every engine ranks them alike.

    XLA sorts NaN first and -0 after 0, and TensorFlow's own kernel does neither.
    """
    zero, lowest = (tf.constant(x, scores.dtype) for x in (0, -math.inf))
    return tf.where(tf.math.is_nan(scores), lowest, tf.where(tf.equal(scores, 0), zero, scores))


def _classes_of(scores: tf.Tensor) -> tf.Tensor:
    return tf.range(size(scores, -1))
