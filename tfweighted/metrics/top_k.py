"""Precision and recall of the k best classes, on label ids."""

from typing import ClassVar, Unpack

import tensorflow as tf

from tfweighted._batch import Batch
from tfweighted._batch.sequence_kinds import NO_LABEL, IdSets
from tfweighted._core import arguments, assertions
from tfweighted._core.arguments import Labels
from tfweighted._core.tally import Tally
from tfweighted._core.tensors import dims, size
from tfweighted._core.types import DTypeLike
from tfweighted.metrics import choices, sums
from tfweighted.metrics.base import IgnoreNan, TallyMetric
from tfweighted.metrics.layouts import Layout


class _AtK(TallyMetric):
    """The weighted number of labels that are among the best classes, over that of `_counted`."""

    _direction = "up"
    _reading_kind = IdSets()
    _stem: ClassVar[str]

    def __init__(
        self,
        k: int,
        class_id: int | None = None,
        ignore_class: Labels = None,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        **options: Unpack[IgnoreNan],
    ) -> None:
        self.k = arguments.positive_integer("k", k)
        self.class_id = arguments.optional_id("class_id", class_id)
        suffix = "" if class_id is None else f"_class_{class_id}"
        name = name or f"{self._stem}_at_{k}{suffix}"
        super().__init__(name, dtype, ignore_class=ignore_class, **options)

    def _measure(self, batch: Batch, layout: Layout) -> Tally:
        num_classes = size(batch.y_pred, -1)
        checks = assertions.require_shape(
            max(self.k, (self.class_id or 0) + 1) <= num_classes,
            f"`k` and `class_id` must fit the classes. Received: {self.k}, {self.class_id} for",
            num_classes,
        )
        labels, scores = (assertions.after(checks, x) for x in (batch.y_true, batch.y_pred))
        labels = _without_repeats(labels)
        if self.class_id is not None:
            labels = tf.where(tf.equal(labels, self.class_id), labels, NO_LABEL)
        hits = sums.mean(_among_best(labels, scores, self.k), batch.weighting).total
        counted = sums.mean(self._counted(labels, scores), batch.weighting).total
        return Tally(hits, counted)

    def _counted(self, labels: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
        """A bool for each thing that the denominator may count, on the last axis."""
        raise NotImplementedError


class PrecisionAtK(_AtK):
    """The weighted share of the `k` best classes that are labels, as in `tf.compat.v1.metrics`.

    `y_true` holds one id per position, or a last axis of several: dense, ragged or sparse.

    Args:
        k: how many classes count as predicted.
        class_id: looks at this class alone.
        ignore_class: ids that pad dense labels. A position whose only id is one is absent.

    >>> float(tfw.keras.PrecisionAtK(2)(tf.ragged.constant([[0, 2, 3]]), [[4.0, 3.0, 2.0, 1.0]]))
    0.5
    """

    _stem = "precision"

    def _counted(self, labels: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
        if self.class_id is None:
            return tf.ones_like(scores[..., : self.k], tf.bool)
        ids = self.class_id + tf.zeros_like(scores[..., :1], tf.int64)
        return _among_best(ids, scores, self.k)


class RecallAtK(_AtK):
    """The weighted share of the labels that are among the `k` best classes.

    It takes labels as `PrecisionAtK` does. An id outside the classes counts as missed.

    Args:
        k: how many classes count as predicted.
        class_id: looks at this class alone.

    >>> float(tfw.keras.RecallAtK(2, ignore_class=-1)([[0, 2, -1]], [[4.0, 3.0, 2.0, 1.0]]))
    0.5
    """

    _stem = "recall"

    def _counted(self, labels: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
        return tf.not_equal(labels, NO_LABEL)


def _without_repeats(labels: tf.Tensor) -> tf.Tensor:
    """Replaces each further copy of an id in its row by `NO_LABEL`. The order may change."""
    if dims(labels)[-1] == 1:
        return labels
    # The extra column gives the sort something to work on, even if no example has a label.
    column = tf.fill(tf.concat([tf.shape(labels)[:-1], [1]], 0), tf.constant(NO_LABEL, tf.int64))
    labels = tf.sort(tf.concat([column, labels], -1))
    repeated = tf.equal(labels[..., 1:], labels[..., :-1])
    return tf.where(repeated, tf.constant(NO_LABEL, tf.int64), labels[..., 1:])


def _among_best(ids: tf.Tensor, scores: tf.Tensor, k: int) -> tf.Tensor:
    """Which of the `[..., labels]` ids are among the `k` best classes. Ties go to lower ids.

    A score of NaN stands for a class that the row does not have, which is never among them.
    """
    exists = (ids >= 0) & (ids < tf.cast(size(scores, -1), tf.int64))
    ids = tf.cast(tf.where(exists, ids, 0), tf.int32)
    exists &= ~tf.math.is_nan(tf.gather(scores, ids, batch_dims=ids.shape.rank - 1))
    if dims(ids)[-1] == 1:
        return exists & (choices.classes_ahead(ids, scores) < k)
    best = tf.math.top_k(choices.comparable(scores), k).indices
    return exists & tf.reduce_any(tf.equal(ids[..., None], best[..., None, :]), -1)
