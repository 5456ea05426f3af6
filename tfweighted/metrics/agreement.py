"""Metrics of the confusion matrix. Only `ConfusionMatrix` itself stores all of it."""

from collections.abc import Sequence
from typing import Literal, Unpack

import tensorflow as tf

from tfweighted._batch import Batch, Inputs
from tfweighted._batch.class_kinds import Binary
from tfweighted._core import arguments
from tfweighted._core.arguments import Labels
from tfweighted._core.tensors import dims
from tfweighted._core.types import DTypeLike, TensorLike
from tfweighted.metrics import sums
from tfweighted.metrics.base import Metric, MetricOptions, Shape
from tfweighted.metrics.layouts import Layout
from tfweighted.metrics.pairs import ClassCounts, Form, Pairs
from tfweighted.metrics.scores import RAW, ScoreFormat, check_from_logits, resolve_format


class PairOptions(MetricOptions, total=False):
    """The keyword arguments that a metric hands on to `OnPairs`."""

    sparse_y_true: bool | None
    sparse_y_pred: bool | None
    axis: int
    threshold: float | None
    from_logits: bool | None


class OnPairs(Metric):
    """A metric of one true and one predicted class for each position. The state is `ClassCounts`.

    Labels are class ids, one-hot rows or binary. Predictions are scores, class ids, or for two
    classes one score.

    Args:
        num_classes: by default, the first batch's scores show it. Without scores it is 2.
        sparse_y_true: whether the labels are class ids. By default, their shape tells.
        sparse_y_pred: the same for the predictions.
        axis: the class axis of those that have one.
        threshold: a single output above it predicts class 1. By default it is 0.5.
        from_logits: whether the scores are logits, so that thresholds apply to their probabilities.
            False compares raw scores, as does None with a threshold other than 0.5. At 0.5, None
            follows the output's loss in an exact model, and elsewhere requires scores from 0 to 1.
    """

    # This is set by a batch whose last axis could only have been a sequence of positions.
    _had_sequences = False

    def __init__(
        self,
        num_classes: int | None = None,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        *,
        sparse_y_true: bool | None = None,
        sparse_y_pred: bool | None = None,
        axis: int = -1,
        threshold: float | None = None,
        from_logits: bool | None = None,
        **options: Unpack[MetricOptions],
    ) -> None:
        if num_classes is not None:
            num_classes = arguments.positive_integer("num_classes", num_classes)
            arguments.check(num_classes > 1, "num_classes", num_classes, "2 or more")
        self.num_classes = self._columns = num_classes
        self.sparse_y_true = None if sparse_y_true is None else bool(sparse_y_true)
        self.sparse_y_pred = None if sparse_y_pred is None else bool(sparse_y_pred)
        self.axis = axis
        self.threshold = None if threshold is None else arguments.finite("threshold", threshold)
        self.from_logits = check_from_logits(from_logits, "threshold", self.threshold)
        super().__init__(name, dtype, **options)

    def _state_shape(self, columns: int) -> Shape:
        return len(ClassCounts._fields), columns

    def _lay_out(self, inputs: Inputs) -> Layout:
        form = Form(self._columns, self.sparse_y_true, self.sparse_y_pred, self.axis)
        if form.sparse_y_true is None and len(dims(inputs.y_pred)) > 1:
            has_one_shape = inputs.y_true.shape.is_compatible_with(inputs.y_pred.shape)
            if has_one_shape and self._had_sequences:
                # A sequence that happens to be as long as the classes is still a sequence.
                form = form._replace(sparse_y_true=True)
            elif dims(inputs.y_pred)[-1] != 1 and form.lay_out(inputs).predicts_ids:
                self._had_sequences = inputs.y_true.shape.rank == inputs.y_pred.shape.rank
        return form.lay_out(inputs)

    def _resolve_score_format(self, layout: Layout, y_pred: TensorLike) -> ScoreFormat:
        has_threshold = isinstance(layout.kind, Binary)
        return resolve_format(self.from_logits, self.threshold, y_pred) if has_threshold else RAW

    def _measure(self, batch: Batch, layout: Layout) -> tf.Tensor:
        assert layout.columns
        return self._count(Pairs.of(batch, layout, self.threshold), layout.columns)

    def _count(self, pairs: Pairs, num_classes: int) -> tf.Tensor:
        return tf.stack(pairs.counts(num_classes))


class ConfusionMatrix(OnPairs):
    """The summed weight of each pair of classes. Rows are labels, and columns are predictions.

    The result is float64 by default, which keeps large counts exact.

    Args:
        num_classes: by default, the first batch shows it.

    >>> tfw.keras.ConfusionMatrix(2)([0, 1, 1], [0, 0, 1], [1, 2, 0.5]).numpy().tolist()
    [[1.0, 0.0], [2.0, 0.5]]
    """

    def __init__(
        self,
        num_classes: int | None = None,
        name: str | None = "confusion_matrix",
        dtype: DTypeLike | None = "float64",
        **options: Unpack[PairOptions],
    ) -> None:
        super().__init__(num_classes, name, dtype, **options)

    def _state_shape(self, columns: int) -> Shape:
        return columns, columns

    def _count(self, pairs: Pairs, num_classes: int) -> tf.Tensor:
        return pairs.matrix(num_classes)

    def _score(self, *state: tf.Tensor) -> tf.Tensor:
        return state[0]


class MeanIoU(OnPairs):
    """The intersection over the union, averaged over the classes that are labels or predictions.

    Args:
        num_classes: by default, the first batch shows it.
        sparse_y_true: whether the labels are class ids. By default, the shapes tell.
        sparse_y_pred: the same for the predictions.
        axis: the class axis of those that have one.

    >>> metric = tfw.keras.MeanIoU(3, ignore_class=255)
    >>> print(f"{metric([[0, 1, 1, 255]], [[0, 0, 1, 2]], sample_weight=0.5):.2f}")
    0.50
    """

    _direction = "up"

    def __init__(
        self,
        num_classes: int | None = None,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        ignore_class: Labels = None,
        sparse_y_true: bool | None = None,
        sparse_y_pred: bool | None = None,
        axis: int = -1,
        *,
        threshold: float | None = None,
        from_logits: bool | None = None,
        ignore_nan: bool = False,
    ) -> None:
        super().__init__(
            num_classes,
            name,
            dtype,
            sparse_y_true=sparse_y_true,
            sparse_y_pred=sparse_y_pred,
            axis=axis,
            threshold=threshold,
            from_logits=from_logits,
            ignore_class=ignore_class,
            ignore_nan=ignore_nan,
        )

    def _score(self, *state: tf.Tensor) -> tf.Tensor:
        counts = ClassCounts(*tf.unstack(state[0]))
        unions = counts.support + counts.predicted - counts.hits
        return sums.average(tf.math.divide_no_nan(counts.hits, unions), counts.occurs())


class IoU(MeanIoU):
    """`MeanIoU` over some of the classes.

    Args:
        num_classes: the number of all classes.
        target_class_ids: the classes to average over.

    >>> float(tfw.keras.IoU(2, [1])([0, 1, 1], [0.2, 0.4, 0.9]))
    0.5
    """

    def __init__(
        self,
        num_classes: int,
        target_class_ids: Sequence[int],
        name: str | None = None,
        dtype: DTypeLike | None = None,
        ignore_class: Labels = None,
        sparse_y_true: bool | None = None,
        sparse_y_pred: bool | None = None,
        axis: int = -1,
        *,
        threshold: float | None = None,
        from_logits: bool | None = None,
        ignore_nan: bool = False,
    ) -> None:
        classes = range(arguments.positive_integer("num_classes", num_classes))
        ids = arguments.as_tuple(arguments.labels("target_class_ids", target_class_ids))
        valid = ids and all(i in classes for i in ids)
        arguments.check(valid, "target_class_ids", target_class_ids, f"ids below {num_classes}")
        self.target_class_ids = ids
        super().__init__(
            num_classes,
            name,
            dtype,
            ignore_class,
            sparse_y_true,
            sparse_y_pred,
            axis,
            threshold=threshold,
            from_logits=from_logits,
            ignore_nan=ignore_nan,
        )

    def _score(self, *state: tf.Tensor) -> tf.Tensor:
        return super()._score(tf.gather(state[0], list(self.target_class_ids), axis=-1))


class MatthewsCorrelation(OnPairs):
    """The Matthews correlation coefficient, for two classes or more.

    Args:
        num_classes: by default, the first batch shows it.

    >>> print(f"{tfw.keras.MatthewsCorrelation()([1, 1, 0, 0], [0.9, 0.8, 0.7, 0.1]):.4f}")
    0.5774
    """

    _direction = "up"

    def __init__(
        self,
        num_classes: int | None = None,
        name: str | None = "matthews_correlation",
        dtype: DTypeLike | None = None,
        **options: Unpack[PairOptions],
    ) -> None:
        super().__init__(num_classes, name, dtype, **options)

    def _score(self, *state: tf.Tensor) -> tf.Tensor:
        counts = ClassCounts(*tf.unstack(state[0]))
        truth, predicted = _shares(counts.support), _shares(counts.predicted)
        accuracy = tf.math.divide_no_nan(tf.reduce_sum(counts.hits), tf.reduce_sum(counts.support))
        covariance = accuracy - tf.reduce_sum(truth * predicted)
        true_variance = tf.reduce_sum(truth * (1 - truth))
        predicted_variance = tf.reduce_sum(predicted * (1 - predicted))
        return tf.math.divide_no_nan(covariance, tf.sqrt(true_variance * predicted_variance))


class CohenKappa(OnPairs):
    """Cohen's kappa: how much of the disagreement that chance would give is avoided.

    Args:
        num_classes: by default, the first batch shows it.
        weightage: what a miss costs. None is 1 for any; "linear" is the distance between the two
            class ids, and "quadratic" its square.

    >>> print(f"{tfw.keras.CohenKappa(3, weightage='quadratic')([0, 1, 2], [0, 2, 2]):.2f}")
    0.80
    """

    _direction = "up"

    def __init__(
        self,
        num_classes: int | None = None,
        name: str | None = "cohen_kappa",
        dtype: DTypeLike | None = None,
        *,
        weightage: Literal["linear", "quadratic"] | None = None,
        **options: Unpack[PairOptions],
    ) -> None:
        valid = weightage in (None, "linear", "quadratic")
        arguments.check(valid, "weightage", weightage, "None, 'linear' or 'quadratic'")
        self.weightage = weightage
        super().__init__(num_classes, name, dtype, **options)

    def _count(self, pairs: Pairs, num_classes: int) -> tf.Tensor:
        # The first row is the weight of each distance between a label and its prediction.
        rows = tf.abs(pairs.truth - pairs.predicted), pairs.predicted, pairs.truth
        return tf.stack([sums.by_id(ids, pairs.weighting, num_classes) for ids in rows])

    def _score(self, *state: tf.Tensor) -> tf.Tensor:
        distances, predicted, truth = map(_shares, tf.unstack(state[0]))
        ids = tf.range(truth.shape[0], dtype=tf.float64)
        if self.weightage == "quadratic":
            center = tf.reduce_sum(ids * predicted)
            cost, by_chance = tf.square(ids), tf.square(ids - center) * (truth + predicted)
        elif self.weightage == "linear":
            # A miss costs 1 for each boundary between neighbouring classes that it crosses.
            true_below, predicted_below = tf.cumsum(truth), tf.cumsum(predicted)
            true_above = tf.cumsum(truth, exclusive=True, reverse=True)
            predicted_above = tf.cumsum(predicted, exclusive=True, reverse=True)
            cost, by_chance = ids, true_below * predicted_above + predicted_below * true_above
        else:
            cost, by_chance = tf.sign(ids), truth * (1 - predicted)
        observed, expected = tf.reduce_sum(cost * distances), tf.reduce_sum(by_chance)
        return tf.math.divide_no_nan(expected - observed, expected)


def _shares(counts: tf.Tensor) -> tf.Tensor:
    return tf.math.divide_no_nan(counts, tf.reduce_sum(counts))
