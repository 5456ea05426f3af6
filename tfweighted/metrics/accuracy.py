"""The weighted share of the positions whose label is predicted."""

import dataclasses
from typing import ClassVar, Unpack

import tensorflow as tf

from tfweighted._batch import Batch, Inputs
from tfweighted._batch.class_kinds import Binary, ClassIds, OneHot
from tfweighted._batch.sequence_kinds import IdSets
from tfweighted._core import arguments, assertions
from tfweighted._core.tally import Tally
from tfweighted._core.tensors import equal, size
from tfweighted._core.types import DTypeLike, TensorLike
from tfweighted.metrics import choices, sums
from tfweighted.metrics.base import MetricOptions, TallyMetric
from tfweighted.metrics.choices import Truth
from tfweighted.metrics.layouts import Layout
from tfweighted.metrics.scores import (
    ScoreFormat,
    check_from_logits,
    convert_for_comparison,
    resolve_format,
)


class BinaryAccuracy(TallyMetric):
    """The accuracy on binary labels. A soft label counts as the nearer class.

    Args:
        threshold: a prediction above it is positive.
        from_logits: whether the scores are logits, so that thresholds apply to their probabilities.
            False compares raw scores, as does None with a threshold other than 0.5. At 0.5, None
            follows the output's loss in an exact model, and elsewhere requires scores from 0 to 1.

    >>> float(tfw.keras.BinaryAccuracy(ignore_class=-1)([1, 0, -1], [0.9, 0.7, 0.2]))
    0.5
    """

    _direction = "up"
    _reading_kind = Binary()

    def __init__(
        self,
        name: str | None = "binary_accuracy",
        dtype: DTypeLike | None = None,
        threshold: float = 0.5,
        *,
        from_logits: bool | None = None,
        **options: Unpack[MetricOptions],
    ) -> None:
        self.threshold = arguments.finite("threshold", threshold)
        self.from_logits = check_from_logits(from_logits, "threshold", self.threshold)
        super().__init__(name, dtype, **options)

    def _resolve_score_format(self, layout: Layout, y_pred: TensorLike) -> ScoreFormat:
        return resolve_format(self.from_logits, self.threshold, y_pred)

    def _measure(self, batch: Batch, layout: Layout) -> Tally:
        y_true, weighting = batch.y_true, batch.weighting
        y_pred, (threshold,) = convert_for_comparison(batch, layout.score_format, [self.threshold])
        is_nan = tf.math.is_nan(y_true) | tf.math.is_nan(y_pred)
        return sums.mean(tf.equal(y_true > 0.5, y_pred > threshold), weighting, is_nan)


@dataclasses.dataclass(frozen=True)
class IsAmongBest:
    """1 where fewer than `k` classes outrank a class id, else 0; and NaN where a score is."""

    k: int
    lower_id_wins: bool

    def __call__(self, ids: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
        is_hit, is_nan = self.flags(ids[..., None], scores)
        return assertions.nan_where(is_nan, tf.cast(is_hit, scores.dtype))[..., 0]

    def flags(self, ids: tf.Tensor, scores: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """For `[..., 1]` ids, whether each is among the best, and whether its row holds a NaN."""
        ahead = choices.classes_ahead(ids, scores, self.lower_id_wins, tf.math.is_nan(scores))
        return ahead < self.k, tf.math.is_nan(ahead)


class _RankAccuracy(TallyMetric):
    """A label is predicted if fewer than `k` classes outrank it."""

    _direction = "up"
    _lower_id_wins: ClassVar[bool] = True
    k = 1

    @property
    def _token_formula(self) -> IsAmongBest | None:
        takes_scores = not getattr(self, "from_sorted_ids", False)
        is_sparse = isinstance(self._reading_kind, ClassIds)
        return IsAmongBest(self.k, self._lower_id_wins) if is_sparse and takes_scores else None

    def _measure(self, batch: Batch, layout: Layout) -> Tally:
        ids, weighting = Truth.of(batch)
        is_hit, is_nan = IsAmongBest(self.k, self._lower_id_wins).flags(ids, batch.y_pred)
        return sums.mean(is_hit, weighting, is_nan)


class CategoricalAccuracy(_RankAccuracy):
    """The accuracy of the highest score, on one-hot labels. A row of zeros is absent.

    >>> float(tfw.keras.CategoricalAccuracy()([[0, 1], [1, 0]], [[0.2, 0.8]] * 2, [3, 1]))
    0.75
    """

    _reading_kind = OneHot()

    def __init__(
        self,
        name: str | None = "categorical_accuracy",
        dtype: DTypeLike | None = None,
        **options: Unpack[MetricOptions],
    ) -> None:
        super().__init__(name, dtype, **options)


class SparseCategoricalAccuracy(_RankAccuracy):
    """The accuracy of the highest score, on class ids.

    >>> metric = tfw.keras.SparseCategoricalAccuracy(ignore_class=-100)
    >>> float(metric([[1, -100]], [[[0.2, 0.8], [0.5, 0.5]]]))
    1.0
    """

    _reading_kind = ClassIds()

    def __init__(
        self,
        name: str | None = "sparse_categorical_accuracy",
        dtype: DTypeLike | None = None,
        **options: Unpack[MetricOptions],
    ) -> None:
        super().__init__(name, dtype, **options)


class TopKCategoricalAccuracy(_RankAccuracy):
    """How often a one-hot label is among the best classes. As in scikit-learn, higher ids win ties.

    Args:
        k: how many classes count as predicted.

    >>> float(tfw.keras.TopKCategoricalAccuracy(2)([[0, 1, 0], [0, 0, 1]], [[3.0, 2.0, 1.0]] * 2))
    0.5
    """

    _reading_kind: ClassVar[OneHot | ClassIds] = OneHot()
    _lower_id_wins = False

    def __init__(
        self,
        k: int = 5,
        name: str | None = "top_k_categorical_accuracy",
        dtype: DTypeLike | None = None,
        **options: Unpack[MetricOptions],
    ) -> None:
        self.k = arguments.positive_integer("k", k)
        super().__init__(name, dtype, **options)


class SparseTopKCategoricalAccuracy(TopKCategoricalAccuracy):
    """`TopKCategoricalAccuracy` on class ids.

    Args:
        k: how many classes count as predicted.
        from_sorted_ids: whether `y_pred` holds class ids, the best first, and not scores.

    >>> float(tfw.keras.SparseTopKCategoricalAccuracy(2)([1, 2], [[3.0, 2.0, 1.0]] * 2))
    0.5
    """

    _reading_kind = ClassIds()

    def __init__(
        self,
        k: int = 5,
        name: str | None = "sparse_top_k_categorical_accuracy",
        dtype: DTypeLike | None = None,
        from_sorted_ids: bool = False,
        **options: Unpack[MetricOptions],
    ) -> None:
        self.from_sorted_ids = bool(from_sorted_ids)
        super().__init__(k, name, dtype, **options)

    def _lay_out(self, inputs: Inputs) -> Layout:
        # Float32 would round the ids of a large catalogue.
        return Layout(IdSets(), dtype=tf.float64) if self.from_sorted_ids else Layout(ClassIds())

    def _measure(self, batch: Batch, layout: Layout) -> Tally:
        if not self.from_sorted_ids:
            return super()._measure(batch, layout)
        count = size(batch.y_true, -1)
        message = "`y_true` must hold one class id for each row of `y_pred`. Received:"
        ids = assertions.after(
            assertions.require_shape(equal(count, 1), message, count), batch.y_true
        )
        is_label = tf.equal(batch.y_pred[..., : self.k], tf.cast(ids, tf.float64))
        return sums.mean(tf.reduce_any(is_label, -1, keepdims=True), batch.weighting)
