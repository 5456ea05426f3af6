"""The area under the ROC or the precision-recall curve, from a histogram of the scores."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Unpack

import tensorflow as tf

from tfweighted._batch import Batch, Inputs
from tfweighted._batch.class_kinds import ClassIds
from tfweighted._batch.class_weights import per_class
from tfweighted._core import arguments
from tfweighted._core.tensors import size
from tfweighted._core.types import DTypeLike, TensorLike
from tfweighted.metrics import bins, choices, layouts, sums
from tfweighted.metrics.base import Metric, MetricOptions, Shape
from tfweighted.metrics.layouts import Layout
from tfweighted.metrics.scores import (
    PROBABILITIES,
    SIGMOID,
    SOFTMAX,
    ScoreFormat,
    check_from_logits,
    resolve_format,
)

# Each method puts this share of a bin's own positives ahead of its negatives.
_SHARE_AHEAD = {"interpolation": 0.5, "minoring": 0.0, "majoring": 1.0}


class Confusion(NamedTuple):
    """The weighted counts at each of several thresholds."""

    true_positives: tf.Tensor
    false_positives: tf.Tensor
    true_negatives: tf.Tensor
    false_negatives: tf.Tensor


class AUC(Metric):
    """The area under the ROC curve, or the average precision, in constant memory.

    The scores go into bins that are narrow in the logit, so rare positives need no tuning.

    Args:
        num_thresholds: replaces those bins by Keras's evenly spaced thresholds.
        curve: "ROC" or "PR".
        summation_method: "interpolation"; or "minoring" or "majoring", for a bound on what the
            order within the bins could make of the area.
        thresholds: replaces the bins by these thresholds on the probability.
        multi_label: whether to average the areas of the classes, leaving out those that have none.
            Otherwise all classes are pooled into one curve; the ids of two give that of class 1.
        num_labels: the number of classes under `multi_label`. By default, the first batch shows it.
        label_weights: one weight for each class: for its area under `multi_label`, and otherwise
            for its elements.
        from_logits: whether the predictions are logits: of a softmax beside class ids, and
            otherwise of a sigmoid. None follows the output's loss in an exact model, including its
            activation, and elsewhere means False.

    >>> float(tfw.keras.AUC()([0, 1, 0, 1], [1e-5, 2e-5, 3e-5, 4e-5]))
    0.75
    """

    _direction = "up"

    def __init__(
        self,
        num_thresholds: int | None = None,
        curve: Literal["ROC", "PR"] = "ROC",
        summation_method: Literal["interpolation", "minoring", "majoring"] = "interpolation",
        name: str | None = None,
        dtype: DTypeLike | None = None,
        thresholds: Sequence[float] | None = None,
        multi_label: bool = False,
        num_labels: int | None = None,
        label_weights: Sequence[float] | None = None,
        from_logits: bool | None = None,
        **options: Unpack[MetricOptions],
    ) -> None:
        self.curve, self.summation_method = str(curve).upper(), str(summation_method).lower()
        arguments.check(self.curve in ("ROC", "PR"), "curve", curve, "'ROC' or 'PR'")
        valid, expected = self.summation_method in _SHARE_AHEAD, f"one of {list(_SHARE_AHEAD)}"
        arguments.check(valid, "summation_method", summation_method, expected)
        if num_thresholds is not None:
            num_thresholds = arguments.positive_integer("num_thresholds", num_thresholds)
            arguments.check(num_thresholds > 1, "num_thresholds", num_thresholds, "2 or more")
        if num_labels is not None:
            arguments.check(multi_label, "num_labels", num_labels, "None without `multi_label`")
            num_labels = arguments.positive_integer("num_labels", num_labels)
        self.num_thresholds, self.num_labels = num_thresholds, num_labels
        self.thresholds = _optional_floats("thresholds", thresholds, high=1)
        self.label_weights = _optional_floats("label_weights", label_weights)
        self.multi_label, self.from_logits = bool(multi_label), check_from_logits(from_logits)
        self._columns = num_labels if multi_label else 1
        if multi_label and self.label_weights is not None:
            self._columns = len(self.label_weights)
            valid = num_labels in (None, self._columns)
            arguments.check(valid, "label_weights", label_weights, "one for each of `num_labels`")
        super().__init__(name, dtype, **options)

    def _confusion_above(self, probabilities: tf.Tensor) -> Confusion:
        """The counts of all classes together, with each probability's bin as a threshold."""
        assert self._columns
        (histogram,) = self._storage().read()
        negatives, positives = tf.unstack(tf.reduce_sum(histogram, -1))
        first = self._bins(self._columns).of_threshold(probabilities, bool(self.from_logits))

        def above(counts: tf.Tensor) -> tf.Tensor:
            return tf.gather(tf.cumsum(counts, reverse=True), first)

        def below(counts: tf.Tensor) -> tf.Tensor:
            return tf.gather(tf.cumsum(counts, exclusive=True), first)

        return Confusion(above(positives), above(negatives), below(negatives), below(positives))

    def _bins(self, columns: int) -> bins.Bins:
        if self.thresholds is not None:
            return bins.Given(tuple(sorted(self.thresholds)))
        return bins.Even(self.num_thresholds - 1) if self.num_thresholds else bins.by_logit(columns)

    def _state_shape(self, columns: int) -> Shape:
        # The negatives come before the positives, and the bins ascend.
        return 2, self._bins(columns).count, columns

    def _lay_out(self, inputs: Inputs) -> Layout:
        layout = layouts.of_scores(inputs, self._label_options)
        columns = (self._columns or layout.columns) if self.multi_label else None
        return layout._replace(columns=columns)

    def _resolve_score_format(self, layout: Layout, y_pred: TensorLike) -> ScoreFormat:
        if self.from_logits:
            return SOFTMAX if isinstance(layout.kind, ClassIds) else SIGMOID
        score_format = resolve_format(self.from_logits, None, y_pred)
        return score_format if score_format.is_logits else PROBABILITIES

    def _measure(self, batch: Batch, layout: Layout) -> tf.Tensor:
        weighting, is_logit, scores = batch.weighting, layout.score_format.is_logits, batch.y_pred
        has_ids, columns = isinstance(layout.kind, ClassIds), layout.columns or 1
        if not is_logit:
            scores = choices.probabilities(batch, "For logits, pass `from_logits=True`.")
        elif layout.score_format.name == "softmax":
            axis = layout.score_format.axis
            scores = _swap_with_last(_logits_against_rest(_swap_with_last(scores, axis)), axis)
        truth, is_nan = choices.indicators(batch._replace(y_pred=scores))
        if self.label_weights is not None and not self.multi_label:
            factors = per_class("label_weights", self.label_weights, size(scores, -1), scores.dtype)
            weighting = weighting.scaled(factors[*[None] * (scores.shape.rank - 1)])

        if has_ids and not self.multi_label:
            # Two classes make one binary problem, and pooling it with its mirror would distort it.
            is_second = tf.equal(tf.range(size(scores, -1)), 1)
            is_counted = is_second | tf.not_equal(size(scores, -1), 2)
            weighting = weighting.masked(is_counted[*[None] * (scores.shape.rank - 1)])

        histogram = self._bins(columns)
        if is_logit and not self.from_logits and isinstance(histogram, bins.ByLogit):
            # Other updates of this state may bring probabilities, whose bins have another scale.
            scores = bins.rescale_like_probabilities(scores)
        cells = tf.cast(truth, tf.int32) * histogram.count + histogram.of(scores, is_logit)
        if columns > 1:
            cells = cells * columns + tf.range(columns)
        weighting = weighting.spoiled_where_present(is_nan)
        counts = sums.by_id(cells, weighting, 2 * histogram.count * columns)
        return tf.reshape(counts, self._state_shape(columns))

    def _score(self, *state: tf.Tensor) -> tf.Tensor:
        negatives, positives = tf.unstack(state[0])
        all_negatives, all_positives = tf.reduce_sum(negatives, 0), tf.reduce_sum(positives, 0)
        if self.curve == "ROC":
            ahead = tf.cumsum(positives, exclusive=True, reverse=True)
            ahead += _SHARE_AHEAD[self.summation_method] * positives
            areas, whole = tf.reduce_sum(negatives * ahead, 0), all_positives * all_negatives
        else:
            areas = tf.reduce_sum(positives * self._precisions(negatives, positives), 0)
            whole = all_positives
        weights = tf.cast(tf.not_equal(whole, 0), tf.float64)
        if self.label_weights is not None and self.multi_label:
            weights *= tf.constant(self.label_weights, tf.float64)
        return sums.average(tf.math.divide_no_nan(areas, whole), weights)

    def _precisions(self, negatives: tf.Tensor, positives: tf.Tensor) -> tf.Tensor:
        """The precision at which each bin's positives are recalled."""
        sizes = negatives + positives
        hits, predicted = (tf.cumsum(x, exclusive=True, reverse=True) for x in (positives, sizes))
        at_end = tf.math.divide_no_nan(hits + positives, predicted + sizes)
        if self.summation_method != "interpolation":
            pick = tf.minimum if self.summation_method == "minoring" else tf.maximum
            return pick(tf.math.divide_no_nan(hits, predicted), at_end)
        if self.thresholds is None and self.num_thresholds is None:
            # A narrow bin is a tie, and scikit-learn's average precision takes a tie at its end.
            return at_end
        # Through a wide bin, hits and predictions grow evenly (Davis and Goadrich, 2006), and the
        # result is the mean of their ratio along the way.
        slope = tf.math.divide_no_nan(positives, sizes)
        growth = tf.math.log1p(tf.math.divide_no_nan(sizes, predicted))
        return slope + tf.math.divide_no_nan((hits - slope * predicted) * growth, sizes)


def _optional_floats(
    name: str, values: Sequence[float] | None, high: float = float("inf")
) -> tuple[float, ...] | None:
    if values is None:
        return None
    checked = arguments.floats(name, values, 0, high)
    if not isinstance(checked, tuple) or not checked:
        raise arguments.error(name, values, "a list of one or more numbers")
    return checked


def _swap_with_last(x: tf.Tensor, axis: int) -> tf.Tensor:
    """Swaps `axis` with the last axis of `x`."""
    order = list(range(x.shape.rank))
    order[axis], order[-1] = order[-1], order[axis]
    return x if axis == -1 else tf.transpose(x, order)


def _logits_against_rest(logits: tf.Tensor) -> tf.Tensor:
    """The logit of each class's softmax probability, which ranks it among other rows."""
    log_p = tf.nn.log_softmax(logits)
    is_best = choices.among_best(logits, 1)
    # Only the best class's probability can round to 1, so its complement is summed from the rest.
    rest = tf.reduce_sum(tf.where(is_best, tf.zeros([], log_p.dtype), tf.exp(log_p)), -1, True)
    return log_p - tf.math.log(tf.where(is_best, rest, 1 - tf.exp(log_p)))
