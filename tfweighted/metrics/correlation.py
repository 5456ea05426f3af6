"""R² and Pearson's correlation, from `Moments`, which lose no digits on data far from zero."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Unpack

import numpy as np
import tensorflow as tf

from tfweighted._batch import Batch, Inputs, shapes
from tfweighted._core import arguments
from tfweighted._core.extrema import clip
from tfweighted._core.moments import Moments
from tfweighted._core.tally import Weighting
from tfweighted._core.tensors import dims
from tfweighted._core.types import DTypeLike
from tfweighted.metrics import layouts, sums
from tfweighted.metrics.base import MetricOptions, Shape
from tfweighted.metrics.layouts import Layout
from tfweighted.metrics.regression import OnNumbers
from tfweighted.metrics.storage import Merge

_AGGREGATIONS = (None, "uniform_average", "variance_weighted_average")
_FIELDS = len(Moments._fields)


class R2Score(OnNumbers):
    """The coefficient of determination of each output, which is an entry of the last axis.

    As in scikit-learn, an output with constant labels scores 1 if it is met exactly, and else 0.

    Args:
        class_aggregation: "uniform_average" or "variance_weighted_average" over the outputs that
            have had a label, or None for one result for each.
        num_regressors: if not 0, gives the adjusted score for so many, once the present positions
            outnumber them by two.

    >>> float(tfw.keras.R2Score()([1e9, 1e9 + 2, 1e9 + 4], [1e9 + 1, 1e9 + 2, 1e9 + 3]))
    0.75
    """

    _direction = "up"
    _columns = None

    def __init__(
        self,
        class_aggregation: Literal["uniform_average", "variance_weighted_average"]
        | None = "uniform_average",
        num_regressors: int = 0,
        name: str | None = "r2_score",
        dtype: DTypeLike | None = None,
        **options: Unpack[MetricOptions],
    ) -> None:
        valid = class_aggregation in _AGGREGATIONS
        arguments.check(valid, "class_aggregation", class_aggregation, f"one of {_AGGREGATIONS}")
        self.class_aggregation = class_aggregation
        if num_regressors:
            num_regressors = arguments.positive_integer("num_regressors", num_regressors)
        self.num_regressors = num_regressors
        super().__init__(name, dtype, **options)

    @property
    def _merge(self) -> Merge:
        return _merge_fits

    def _state_shape(self, columns: int) -> Shape:
        # After the labels' moments comes the weighted sum of the squared errors.
        return _FIELDS + 1, columns

    def _lay_out(self, inputs: Inputs) -> Layout:
        return layouts.by_output(super()._lay_out(inputs), inputs, self._columns)

    def _measure(self, batch: Batch, layout: Layout) -> tf.Tensor:
        y_true, y_pred, weighting = batch.y_true, batch.y_pred, batch.weighting
        axes = range(y_pred.shape.rank - 1)
        labels = _Centered.of(y_true, weighting, axes).moments
        if self.num_regressors:
            present = Weighting(mask=weighting.present())
            labels = labels._replace(count=sums.weight(y_pred, present, axes))
        errors = sums.total(tf.square(y_pred - y_true), weighting, axes)
        return _packed([*labels, errors], layout.columns or 1)

    def _score(self, *state: tf.Tensor) -> tf.Tensor:
        *moments, errors = tf.unstack(state[0])
        labels = Moments(*moments)
        has_labels = tf.not_equal(labels.weight, 0)
        if_constant = tf.cast(has_labels & tf.equal(errors, 0), tf.float64)
        scores = tf.where(tf.equal(labels.m2, 0), if_constant, 1 - errors / labels.m2)
        if self.num_regressors:
            freedom = labels.count - self.num_regressors - 1
            scores = tf.where(freedom > 0, 1 - (1 - scores) * (labels.count - 1) / freedom, scores)
        if self.class_aggregation is None:
            return scores
        uniform = sums.average(scores, has_labels)
        if self.class_aggregation == "uniform_average":
            return uniform
        return tf.where(tf.reduce_any(labels.m2 > 0), sums.average(scores, labels.m2), uniform)


class PearsonCorrelation(OnNumbers):
    """Pearson's correlation between labels and predictions. It is 0 if either is constant.

    Args:
        axis: None correlates all elements of all batches. 0 does so for each output, which is an
            entry of the last axis, and averages. Any other correlates along that axis within each
            example, and averages, as Keras does.

    >>> metric = tfw.keras.PearsonCorrelation()
    >>> metric.update_state([1, 2], [2.0, 1.0])
    >>> print(f"{metric([3, 4], [4.0, 3.0]):.2f}")
    0.60
    """

    _direction = "up"

    def __init__(
        self,
        name: str | None = "pearson_correlation",
        dtype: DTypeLike | None = None,
        axis: int | None = None,
        **options: Unpack[MetricOptions],
    ) -> None:
        arguments.check(axis is None or isinstance(axis, int), "axis", axis, "an axis, or None")
        self.axis = axis
        self._columns = None if axis == 0 else 1
        super().__init__(name, dtype, **options)

    @property
    def _is_within_examples(self) -> bool:
        return self.axis not in (None, 0)

    @property
    def _merge(self) -> Merge | None:
        return None if self._is_within_examples else _merge_pairs

    def _state_shape(self, columns: int) -> Shape:
        # Correlations within examples make a tally. Otherwise the moments of both are followed by
        # the weighted sum of the products of their deviations.
        return (2,) if self._is_within_examples else (2 * _FIELDS + 1, columns)

    def _lay_out(self, inputs: Inputs) -> Layout:
        layout, rank = super()._lay_out(inputs), inputs.y_pred.shape.rank
        if self.axis is not None and self._is_within_examples:
            (axis,) = shapes.checked_axes(self.axis, rank, several=False)
            valid = axis % rank > 0 and dims(inputs.y_pred)[axis] != 1
            arguments.check(valid, "axis", axis, "None to correlate one output over all examples")
        return layouts.by_output(layout, inputs, self._columns) if self.axis == 0 else layout

    def _measure(self, batch: Batch, layout: Layout) -> tf.Tensor:
        weighting, rank = batch.weighting, batch.y_pred.shape.rank
        axes: Sequence[int]
        if self.axis is None:
            axes = range(rank)
        elif self.axis == 0:
            axes = range(rank - 1)
        else:
            axes = [self.axis % rank]
        x, y = (_Centered.of(each, weighting, axes) for each in (batch.y_true, batch.y_pred))
        products = sums.total(x.deviations * y.deviations, weighting, axes)
        products -= x.moments.weight * x.offset * y.offset
        if not self._is_within_examples:
            return _packed([*x.moments, *y.moments, products], layout.columns or 1)
        # An example's weight is the mean of those of its present elements.
        count = sums.weight(batch.y_pred, Weighting(mask=weighting.present()), axes)
        examples = Weighting(tf.math.divide_no_nan(x.moments.weight, count))
        return tf.stack(sums.mean(_correlation(x.moments, y.moments, products), examples))

    def _score(self, *state: tf.Tensor) -> tf.Tensor:
        if self._is_within_examples:
            return tf.math.divide_no_nan(*tf.unstack(state[0]))
        x, y, products = _unpack_pair(state[0])
        return sums.average(_correlation(x, y, products), tf.not_equal(x.weight, 0))


class _Centered(NamedTuple):
    """Values less a number near their mean. The moments' count is left at zero."""

    moments: Moments
    deviations: tf.Tensor
    # This is the mean of the deviations, which is not zero because the centre was rounded.
    offset: tf.Tensor

    @classmethod
    def of(cls, values: tf.Tensor, weighting: Weighting, axes: Sequence[int]) -> "_Centered":
        weight = sums.weight(values, weighting, axes)

        def mean_of(x: tf.Tensor) -> tf.Tensor:
            return tf.math.divide_no_nan(sums.total(x, weighting, axes), weight)

        center = tf.cast(mean_of(values), values.dtype)
        deviations = values - center
        offset, squares = mean_of(deviations), sums.total(tf.square(deviations), weighting, axes)
        mean, m2 = tf.cast(center, tf.float64) + offset, squares - weight * tf.square(offset)
        # Constant values must have no spread at all, and one mean in every batch.
        epsilon = np.finfo(values.dtype.name).eps.item()
        is_constant = tf.abs(m2) <= 16 * epsilon * tf.abs(squares)
        mean = tf.where(is_constant, tf.cast(tf.cast(mean, values.dtype), tf.float64), mean)
        m2 = tf.where(is_constant, tf.zeros([], tf.float64), m2)
        return cls(Moments(tf.zeros_like(weight), weight, mean, m2), deviations, offset)


def _packed(rows: Sequence[tf.Tensor], columns: int) -> tf.Tensor:
    return tf.stack([tf.broadcast_to(tf.reshape(row, [-1]), [columns]) for row in rows])


def _correlation(x: Moments, y: Moments, products: tf.Tensor) -> tf.Tensor:
    return clip(tf.math.divide_no_nan(products, tf.sqrt(x.m2) * tf.sqrt(y.m2)), -1, 1)


def _unpack_pair(state: tf.Tensor) -> tuple[Moments, Moments, tf.Tensor]:
    *rows, products = tf.unstack(state)
    return Moments(*rows[:_FIELDS]), Moments(*rows[_FIELDS:]), products


def _merge_fits(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """Merges two states of `R2Score`."""
    *ours, our_errors = tf.unstack(first)
    *theirs, their_errors = tf.unstack(second)
    return tf.stack([*Moments(*ours).merge(Moments(*theirs)), our_errors + their_errors])


def _merge_pairs(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """Merges two states of `PearsonCorrelation`, by Chan's formula for a covariance."""
    x, y, products = _unpack_pair(first)
    new_x, new_y, new_products = _unpack_pair(second)
    share = tf.math.divide_no_nan(new_x.weight, x.weight + new_x.weight)
    between = (new_x.mean - x.mean) * x.weight * (new_y.mean - y.mean) * share
    return tf.stack([*x.merge(new_x), *y.merge(new_y), products + new_products + between])
