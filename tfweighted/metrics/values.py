"""Metrics of finished values: their mean, and the count of those where a condition holds."""

from collections.abc import Callable
from typing import Unpack

import tensorflow as tf

from tfweighted._batch import LabelKind, LabelOptions
from tfweighted._batch.custom_kinds import any_onto
from tfweighted._compat import keras_tensors
from tfweighted._core import arguments, assertions
from tfweighted._core.gradients import Tensors
from tfweighted._core.tally import Reduction, Tally, WeightedValues, Weighting
from tfweighted._core.tensors import at_rank, convert, dims, lossless_dtype
from tfweighted._core.types import DenseOrRagged, DTypeLike, TensorLike
from tfweighted._core.weights import Names
from tfweighted.metrics import sums
from tfweighted.metrics.base import MetricOptions, TallyMetric

type Condition = Callable[[DenseOrRagged, DenseOrRagged], DenseOrRagged]

_NAMES = Names("sample_weight", "values")


class Mean(TallyMetric):
    """The weighted mean of finished values. `ignore_class` and `ignore_nan` apply to them.

    >>> float(tfw.keras.Mean()([1.0, 4.0, float("nan")], sample_weight=[2, 1, 0]))
    2.0
    """

    def __init__(
        self,
        name: str | None = "mean",
        dtype: DTypeLike | None = None,
        **options: Unpack[MetricOptions],
    ) -> None:
        super().__init__(name, dtype, **options)

    @tf.autograph.experimental.do_not_convert
    def update_state(
        self, values: TensorLike, sample_weight: TensorLike | None = None
    ) -> tf.Operation | None:
        """Adds values of any shape.

        Args:
            values: dense or ragged. Their Keras mask, if they have one, is honoured.
            sample_weight: matched to their leading axes.
        """
        converted, mask = convert(values, "values", tf.float64), keras_tensors.mask_of(values)
        given = WeightedValues.read(converted, sample_weight, _NAMES, mask=mask)
        return self._measure_and_add(_mean, self._label_options, *given)


class ConditionCount(TallyMetric):
    """The summed weight of the positions where a condition holds.

    Args:
        condition: maps `y_true` and `y_pred` to a bool tensor. Without it, pass that tensor to
            `update_state`. To be saved, it must be registered with Keras.

    >>> misses = tfw.keras.ConditionCount(lambda y_true, y_pred: abs(y_pred - y_true) > 1)
    >>> float(misses(tf.zeros([3]), tf.constant([0.5, 2.0, 3.0]), sample_weight=[1, 4, 0]))
    4.0
    """

    def __init__(
        self,
        condition: Condition | None = None,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        **options: Unpack[MetricOptions],
    ) -> None:
        self.condition = condition
        super().__init__(name or self._default_name(), dtype, **options)

    @tf.autograph.experimental.do_not_convert
    def update_state(
        self,
        y_true: TensorLike,
        y_pred: TensorLike | None = None,
        sample_weight: TensorLike | None = None,
    ) -> tf.Operation | None:
        """Adds the positions where the condition holds, or without one, where `y_true` does."""
        labels = holds = convert(y_true, "y_true")
        if self.condition is None:
            expected = "given to compare `y_true` with `y_pred`; pass weights as `sample_weight=`"
            arguments.check(y_pred is None, "condition", None, expected)
        else:
            holds = _evaluate(self.condition, labels, convert(y_pred, "y_pred"))
        arguments.check(holds.dtype == tf.bool, "condition", holds.dtype, "bool")
        if not self.ignore_nan and self.ignore_class is None:
            labels = None
        elif isinstance(labels, tf.RaggedTensor):
            labels = labels.to_tensor()
        mask = keras_tensors.mask_of(y_pred)
        # Ragged flags must keep their rows, to line up with the padded labels.
        sees_rows = labels is not None
        given = WeightedValues.read(holds, sample_weight, _NAMES, sees_rows, mask)
        return self._measure_and_add(_count, self._label_options, labels, *given)

    def _score(self, *state: tf.Tensor) -> tf.Tensor:
        return state[0]


def _mean(options: LabelOptions, *given: tf.Tensor) -> Tensors:
    values, weighting = _weigh(WeightedValues(*given))
    if (ignored := LabelKind().ignored(values, options)) is not None:
        weighting = weighting.masked(~ignored)
    return list(_tally(values, weighting))


def _count(options: LabelOptions, labels: tf.Tensor | None, *given: tf.Tensor) -> Tensors:
    values, weighting = _weigh(WeightedValues(*given))
    if labels is not None:
        wide = tf.cast(labels, lossless_dtype([labels.dtype]))
        if (ignored := LabelKind().ignored(wide, options)) is not None:
            weighting = weighting.masked(~any_onto(ignored, values))
    return [_tally(values > 0, weighting).total, tf.zeros([], tf.float64)]


def _tally(values: tf.Tensor, weighting: Weighting) -> Tally:
    if values.shape.rank is not None:
        return sums.mean(values, weighting)
    wide = tf.cast(values, tf.float64)
    return weighting.in_float64().tally(wide, Reduction.MEAN_WITH_SAMPLE_WEIGHT)


def _weigh(given: WeightedValues) -> tuple[tf.Tensor, Weighting]:
    dtype = lossless_dtype(x.dtype for x in (given.values, given.weights) if x is not None)
    return given._replace(values=tf.cast(given.values, dtype)).weigh(_NAMES)


def _evaluate(condition: Condition, y_true: DenseOrRagged, y_pred: DenseOrRagged) -> DenseOrRagged:
    """Applies a condition without letting its arguments broadcast against each other."""
    if not all(isinstance(x, tf.Tensor) and x.shape.rank is not None for x in (y_true, y_pred)):
        return condition(y_true, y_pred)
    longer, shorter = sorted((dims(y_true), dims(y_pred)), key=len, reverse=True)
    if len(longer) == len(shorter) + 1 and longer[-1] == 1:
        y_true = at_rank(y_true, y_pred.shape.rank)
    holds = condition(y_true, y_pred)
    if holds.shape.is_fully_defined() and holds.shape in (y_true.shape, y_pred.shape):
        return holds

    def has_leading_axes_of(x: tf.Tensor) -> tf.Tensor:
        padded = tf.concat([tf.shape(x), tf.ones([tf.rank(holds)], tf.int32)], 0)
        return tf.reduce_all(tf.equal(padded[: tf.rank(holds)], tf.shape(holds)))

    checks = assertions.require_shape(
        has_leading_axes_of(y_true) | has_leading_axes_of(y_pred),
        "`condition` must return one bool per position, but its arguments have broadcast. Shapes "
        "of the result, `y_true` and `y_pred`:",
        *map(tf.shape, (holds, y_true, y_pred)),
    )
    return assertions.after(checks, holds)
