"""The mean errors of predicted numbers."""

from typing import Unpack

import tensorflow as tf

from tfweighted._batch import Batch, Inputs, LabelKind
from tfweighted._core.tally import Tally
from tfweighted._core.tensors import lossless_dtype
from tfweighted._core.types import DTypeLike
from tfweighted.metrics import sums
from tfweighted.metrics.base import Metric, MetricOptions, TallyMetric
from tfweighted.metrics.layouts import Layout


class OnNumbers(Metric):
    """A metric that computes in float64 if an input or its own `dtype` has more than float32."""

    _reading_dtype = tf.float64

    def _lay_out(self, inputs: Inputs) -> Layout:
        dtypes = inputs.y_true.dtype, inputs.y_pred.dtype, tf.as_dtype(self.dtype)
        return Layout(LabelKind(), dtype=lossless_dtype(dtypes))


class MeanAbsoluteError(OnNumbers, TallyMetric):
    """The weighted mean of `|y_pred - y_true|` over all elements.

    >>> float(tfw.keras.MeanAbsoluteError()([[0, 0, 0]], [[1.0, 3.0, 9.0]], [[1, 1, 0]]))
    2.0
    """

    _direction = "down"

    def __init__(
        self,
        name: str | None = "mean_absolute_error",
        dtype: DTypeLike | None = None,
        **options: Unpack[MetricOptions],
    ) -> None:
        super().__init__(name, dtype, **options)

    def _measure(self, batch: Batch, layout: Layout) -> Tally:
        return sums.mean(tf.abs(batch.y_pred - batch.y_true), batch.weighting)


class MeanSquaredError(OnNumbers, TallyMetric):
    """The weighted mean of `(y_pred - y_true)²` over all elements.

    >>> float(tfw.keras.MeanSquaredError(ignore_nan=True)([0.0, float("nan")], [3.0, 1.0]))
    9.0
    """

    _direction = "down"

    def __init__(
        self,
        name: str | None = "mean_squared_error",
        dtype: DTypeLike | None = None,
        **options: Unpack[MetricOptions],
    ) -> None:
        super().__init__(name, dtype, **options)

    def _measure(self, batch: Batch, layout: Layout) -> Tally:
        return sums.mean(tf.square(batch.y_pred - batch.y_true), batch.weighting)


class RootMeanSquaredError(MeanSquaredError):
    """The square root of the `MeanSquaredError` of all batches together.

    >>> float(tfw.keras.RootMeanSquaredError()([0, 0], [1.0, 7.0]))
    5.0
    """

    def __init__(
        self,
        name: str | None = "root_mean_squared_error",
        dtype: DTypeLike | None = None,
        **options: Unpack[MetricOptions],
    ) -> None:
        super().__init__(name, dtype, **options)

    def _score(self, *state: tf.Tensor) -> tf.Tensor:
        return tf.sqrt(super()._score(*state))
