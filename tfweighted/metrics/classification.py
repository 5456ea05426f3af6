"""Precision, recall and F-scores, from three weighted counts for each class."""

import functools
import math
from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple, Unpack

import tensorflow as tf

from tfweighted._batch import Batch, Inputs
from tfweighted._batch.class_kinds import ClassIds
from tfweighted._core import arguments, assertions
from tfweighted._core.arguments import Labels
from tfweighted._core.tensors import dims, size
from tfweighted._core.types import DTypeLike, TensorLike
from tfweighted.metrics import choices, layouts, reductions, sums
from tfweighted.metrics.base import Metric, MetricOptions, Shape
from tfweighted.metrics.layouts import Layout
from tfweighted.metrics.pairs import ClassCounts, Pairs
from tfweighted.metrics.scores import (
    DEFAULT_THRESHOLD,
    RAW,
    ScoreFormat,
    check_from_logits,
    convert_for_comparison,
    resolve_format,
)

type Average = Literal["micro", "macro", "weighted"] | None


class _Rule(NamedTuple):
    """When a class counts as predicted: above a threshold, among the best of its row, or both."""

    thresholds: tuple[float, ...] | None
    top_k: int | None = None
    class_id: int | None = None


class _Ratio(Metric):
    """A ratio of `ClassCounts`, averaged as in scikit-learn.

    The state is `[4, thresholds, classes]`. After the counts comes a row that is not zero for the
    columns of one-hot or multi-hot labels, which a macro average takes in even if they never occur.
    """

    _direction = "up"
    # The ratio itself reads these counts. A micro average needs no others.
    _needed_counts: ClassVar[tuple[str, ...]] = ClassCounts._fields
    # Without thresholds or `top_k`, one-hot rows predict their best class, or those above 0.5.
    _rows_predict_best: ClassVar[bool]
    average: Average
    from_logits: bool | None

    def _set_average(self, average: Average) -> None:
        valid = average in ("micro", "macro", "weighted", None)
        arguments.check(valid, "average", average, "'micro', 'macro', 'weighted' or None")
        self.average = average
        self._columns = 1 if average == "micro" else None

    def _rule(self) -> _Rule:
        raise NotImplementedError

    def _ratio(self, counts: ClassCounts) -> tf.Tensor:
        raise NotImplementedError

    def _state_shape(self, columns: int) -> Shape:
        thresholds = self._rule().thresholds
        return len(ClassCounts._fields) + 1, len(thresholds) if thresholds else 1, columns

    def _lay_out(self, inputs: Inputs) -> Layout:
        rule = self._rule()
        ranks_rows = rule.top_k is not None or rule.class_id is not None
        layout = layouts.of_scores(inputs, self._label_options, ranks_rows)
        expected = "None for a single output. To rank one list, pass it as a row: `y_pred[None]`"
        arguments.check(not (rule.top_k and layout.is_single_column), "top_k", rule.top_k, expected)
        columns = None if self.average == "micro" else self._columns or layout.columns
        return layout._replace(columns=columns)

    def _get_thresholds(self, layout: Layout) -> tuple[float, ...] | None:
        """Returns the thresholds for `layout`, or None if only the ranks of the scores matter."""
        rule = self._rule()
        if rule.thresholds is not None or rule.top_k is not None:
            return rule.thresholds
        predicts_best = self._rows_predict_best and not layout.is_single_column
        return None if predicts_best or isinstance(layout.kind, ClassIds) else (DEFAULT_THRESHOLD,)

    def _resolve_score_format(self, layout: Layout, y_pred: TensorLike) -> ScoreFormat:
        if (thresholds := self._get_thresholds(layout)) is None:
            return RAW
        has_class_ids = isinstance(layout.kind, ClassIds)
        return resolve_format(self.from_logits, thresholds, y_pred, has_class_ids)

    def _measure(self, batch: Batch, layout: Layout) -> tf.Tensor:
        rule = self._rule()._replace(thresholds=self._get_thresholds(layout))
        has_ids = isinstance(layout.kind, ClassIds)
        classes = size(batch.y_pred, -1)
        fewest_classes = max(rule.top_k or 0, 0 if rule.class_id is None else rule.class_id + 1)
        checks = assertions.require_shape(
            fewest_classes <= classes,
            "`top_k` and `class_id` must fit the classes. Received:",
            f"{rule.top_k}, {rule.class_id} for",
            classes,
        )
        batch = batch._replace(y_pred=assertions.after(checks, batch.y_pred))
        if rule.thresholds is not None or rule.top_k is not None:
            counts = self._count_flags(batch, rule, layout.score_format)
        elif has_ids:
            counts = self._pooled(Pairs.of_scores(batch).counts(classes), rule)
        else:
            counts = self._pooled(_count_best_of_rows(batch), rule)
        # The last row marks the classes as columns of the labels, once any position has counted.
        is_listed = 0.0 if has_ids else tf.reduce_sum(tf.abs(counts))
        return tf.concat([counts, tf.zeros_like(counts[:1]) + is_listed], 0)

    def _pooled(self, by_class: ClassCounts, rule: _Rule) -> tf.Tensor:
        """The state's counts, from those of every class."""
        counts = tf.stack(by_class)[:, None]
        if rule.class_id is not None:
            # The NaN of any class must show.
            is_nan = tf.math.is_nan(tf.reduce_sum(counts))
            return assertions.nan_where(is_nan, counts[..., rule.class_id, None])
        return tf.reduce_sum(counts, -1, keepdims=True) if self.average == "micro" else counts

    def _count_flags(self, batch: Batch, rule: _Rule, score_format: ScoreFormat) -> tf.Tensor:
        """The counts where each class of each position is a yes or no of its own."""
        weighting, hint = batch.weighting, " Class ids need scores `[..., classes]`."
        scores, thresholds = convert_for_comparison(
            batch, score_format, rule.thresholds or (), hint
        )
        truth, is_nan = choices.indicators(batch._replace(y_pred=scores))
        # The thresholds get a last axis, after the classes.
        conditions = []
        if rule.top_k:
            conditions.append(choices.among_best(_rankable(batch), rule.top_k)[..., None])
        if thresholds:
            conditions.append(scores[..., None] > tf.constant(thresholds, scores.dtype))
        predicted = functools.reduce(tf.logical_and, conditions)
        if rule.class_id is not None:
            is_nan = tf.reduce_any(weighting.keep(is_nan, False), -1, keepdims=True)
            predicted = predicted[..., rule.class_id, None, :]
            truth = truth[..., rule.class_id, None]
            weighting = weighting.map(functools.partial(_column, class_id=rule.class_id))
        truth, weighting = truth[..., None], weighting.map(lambda x: x[..., None])

        is_micro, rank = self.average == "micro", scores.shape.rank
        axes = range(rank if is_micro else rank - 1)
        hits = sums.count(predicted & truth, weighting, axes, is_nan[..., None])
        counts = [hits]
        for name, flags in ("predicted", predicted), ("support", truth):
            is_needed = name in self._needed_counts or not is_micro
            count = sums.count(flags, weighting, axes) if is_needed else 0
            # The sum broadcasts the support, which is the same at every threshold.
            counts.append(tf.zeros_like(hits) + count)
        classes_by_thresholds = tf.squeeze(tf.stack(counts), list(range(1, rank)))
        return tf.transpose(classes_by_thresholds, [0, 2, 1])

    def _score(self, *state: tf.Tensor) -> tf.Tensor:
        *rows, is_listed = tf.unstack(state[0])
        counts = ClassCounts(*rows)
        scores = self._ratio(counts)
        if self.average == "micro":
            scores = scores[:, 0]
        elif self.average == "macro":
            scores = sums.average(scores, counts.occurs() | tf.not_equal(is_listed, 0))
        elif self.average == "weighted":
            scores = sums.average(scores, counts.support)
        return scores[0] if scores.shape[0] == 1 else scores


class Precision(_Ratio):
    """The weighted share of the predictions that are right.

    Class ids without `thresholds` or `top_k` predict their best class. Other labels predict each
    class whose score is above 0.5.

    Args:
        thresholds: a score above it is a prediction. A list gives one result for each.
        top_k: only this many of a row's best classes are predictions.
        class_id: looks at this class alone.
        average: "micro" pools all classes, as Keras does; "macro" averages their results;
            "weighted" does so by each class's summed weight; None gives one result for each.
        from_logits: whether the scores are logits, so that thresholds apply to their probabilities.
            False compares raw scores, as does None with a threshold other than 0.5. At 0.5, None
            follows the output's loss in an exact model, and elsewhere requires scores from 0 to 1.

    >>> float(tfw.keras.Precision()([1, 0, 0], [0.9, 0.8, 0.7], sample_weight=[3, 1, 0]))
    0.75
    """

    _needed_counts: ClassVar[tuple[str, ...]] = ("hits", "predicted")
    _rows_predict_best = False

    def __init__(
        self,
        thresholds: float | Sequence[float] | None = None,
        top_k: int | None = None,
        class_id: int | None = None,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        *,
        average: Average = "micro",
        from_logits: bool | None = None,
        **options: Unpack[MetricOptions],
    ) -> None:
        self.thresholds = None if thresholds is None else arguments.floats("thresholds", thresholds)
        arguments.check(self.thresholds != (), "thresholds", thresholds, "one or more numbers")
        self.from_logits = check_from_logits(from_logits, "thresholds", self.thresholds)
        self.top_k = None if top_k is None else arguments.positive_integer("top_k", top_k)
        self.class_id = arguments.optional_id("class_id", class_id)
        self._set_average(average)
        valid = class_id is None or average == "micro"
        arguments.check(valid, "average", average, "left out beside `class_id`")
        super().__init__(name, dtype, **options)

    def _rule(self) -> _Rule:
        given = self.thresholds
        thresholds = (given,) if isinstance(given, float | int) else given
        return _Rule(thresholds, self.top_k, self.class_id)

    def _ratio(self, counts: ClassCounts) -> tf.Tensor:
        return tf.math.divide_no_nan(counts.hits, counts.predicted)


class Recall(Precision):
    """The weighted share of the labels that are predicted. The arguments are those of `Precision`.

    >>> metric = tfw.keras.Recall(average=None)
    >>> metric([[0, 1, 1]], [[[2.0, 1.0], [1.0, 2.0], [2.0, 1.0]]]).numpy().tolist()
    [1.0, 0.5]
    """

    _needed_counts = ("hits", "support")

    def _ratio(self, counts: ClassCounts) -> tf.Tensor:
        return tf.math.divide_no_nan(counts.hits, counts.support)


class FBetaScore(_Ratio):
    """The weighted harmonic mean of precision and recall.

    Args:
        average: None gives one result for each class; "micro" pools the classes; "macro" averages
            their results; "weighted" does so by each class's summed weight.
        beta: how many times as much recall matters as precision.
        threshold: a score above it is a prediction. Without it, a row predicts its best class, and
            a single output is positive above 0.5.
        from_logits: whether the scores are logits, so that thresholds apply to their probabilities.
            False compares raw scores, as does None with a threshold other than 0.5. At 0.5, None
            follows the output's loss in an exact model, and elsewhere requires scores from 0 to 1.

    >>> print(f"{tfw.keras.FBetaScore('micro', beta=2)([1, 1, 0], [0.9, 0.2, 0.1]):.4f}")
    0.5556
    """

    _rows_predict_best = True

    def __init__(
        self,
        average: Average = None,
        beta: float = 1.0,
        threshold: float | None = None,
        name: str | None = "fbeta_score",
        dtype: DTypeLike | None = None,
        *,
        from_logits: bool | None = None,
        **options: Unpack[MetricOptions],
    ) -> None:
        self._set_average(average)
        self.beta = arguments.non_negative("beta", beta)
        self.threshold = None if threshold is None else arguments.finite("threshold", threshold)
        self.from_logits = check_from_logits(from_logits, "threshold", self.threshold)
        super().__init__(name, dtype, **options)

    def _rule(self) -> _Rule:
        return _Rule(None if self.threshold is None else (self.threshold,))

    def _ratio(self, counts: ClassCounts) -> tf.Tensor:
        factor = self.beta**2
        sizes = factor * counts.support + counts.predicted
        return tf.math.divide_no_nan((1 + factor) * counts.hits, sizes)


class F1Score(FBetaScore):
    """`FBetaScore` with `beta=1`.

    >>> metric = tfw.keras.F1Score("macro", ignore_class=-1)
    >>> print(f"{metric([[0, 1, 1, -1]], [[[2.0, 1.0], [1.0, 2.0], [2.0, 1.0], [0.0, 0.0]]]):.4f}")
    0.6667
    """

    def __init__(
        self,
        average: Average = None,
        threshold: float | None = None,
        name: str | None = "f1_score",
        dtype: DTypeLike | None = None,
        *,
        from_logits: bool | None = None,
        ignore_class: Labels = None,
        ignore_nan: bool = False,
    ) -> None:
        super().__init__(
            average,
            1.0,
            threshold,
            name,
            dtype,
            from_logits=from_logits,
            ignore_class=ignore_class,
            ignore_nan=ignore_nan,
        )


def _count_best_of_rows(batch: Batch) -> ClassCounts:
    """The counts where each one-hot or multi-hot row predicts its best class."""
    scores, weighting, rank = _rankable(batch), batch.weighting, batch.y_pred.shape.rank
    best, classes = reductions.argmax(scores), size(scores, -1)

    def at_best(x: tf.Tensor) -> tf.Tensor:
        if dims(x)[-1] == 1:
            return x
        return tf.gather(tf.broadcast_to(x, tf.shape(scores)), best, batch_dims=rank - 1)

    chosen = weighting.map(at_best)
    hits = sums.by_id(best, chosen.masked(at_best(batch.y_true) > 0.5), classes)
    truth, is_nan = choices.indicators(batch)
    support = sums.count(truth, weighting, range(rank - 1), is_nan)
    return ClassCounts(hits, sums.by_id(best, chosen, classes), tf.reshape(support, [-1]))


def _rankable(batch: Batch) -> tf.Tensor:
    """The scores, such that an absent class cannot take the place of one that is present."""
    is_partial = batch.weighting.varies_over([-1])
    return batch.weighting.keep(batch.y_pred, -math.inf) if is_partial else batch.y_pred


def _column(weights: tf.Tensor, class_id: int) -> tf.Tensor:
    """One class of aligned weights, which may have one entry for all classes."""
    return tf.gather(weights, [tf.minimum(class_id, size(weights, -1) - 1)], axis=-1)
