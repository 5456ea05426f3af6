"""Metrics that are made of a loss."""

import functools
from collections.abc import Callable
from typing import Unpack

import tensorflow as tf

from tfweighted._batch import LabelOptions
from tfweighted._core import arguments
from tfweighted._core.arguments import Labels
from tfweighted._core.gradients import Tensors
from tfweighted._core.tally import Reduction, Tally
from tfweighted._core.tensors import op_for_session
from tfweighted._core.terms import AnyTally, CompoundTally, Term, terms_of
from tfweighted._core.types import DTypeLike, TensorLike
from tfweighted.heads import projection
from tfweighted.losses import SparseCategoricalCrossentropy, Sum, WeightedLoss
from tfweighted.losses.sparse import LogitsCrossentropy
from tfweighted.metrics.base import IgnoreNan, MetricOptions, Shape, TallyMetric


class _OfLoss(TallyMetric):
    """The state is the tally of a loss. A `Sum` has one for each of its terms."""

    _direction = "down"
    _measured_loss: Callable[[], WeightedLoss]

    @tf.autograph.experimental.do_not_convert
    def update_state(
        self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike | None = None
    ) -> tf.Operation | None:
        """Adds a batch, which the loss reads."""
        if projection.of_logits(y_pred) and self._token_formula:
            return super().update_state(y_true, y_pred, sample_weight)
        loss, shape = self._measured_loss(), self._state_shape(1)
        if type(loss).tally is not WeightedLoss.tally:
            # A user's own `tally` runs as written.
            measured = _packed(shape, loss.tally, y_true, y_pred, sample_weight)
            return op_for_session(self._storage().add(measured))
        function, given, _ = loss._plan_tally(y_true, y_pred, sample_weight)
        return self._measure_and_add(_packed, shape, function, *given)


class LossMetric(_OfLoss):
    """A tfweighted loss as its true value over the epoch, whatever the batch size.

    Args:
        loss: the loss. What it ignores is absent, and so is what this metric ignores.

    >>> metric = tfw.keras.LossMetric(tfw.losses.MeanAbsoluteError())
    >>> metric.update_state([0, 0, 0], [1.0, 1.0, 1.0])
    >>> metric.update_state([0], [5.0])
    >>> float(metric.result())
    2.0
    """

    def __init__(
        self,
        loss: WeightedLoss,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        **options: Unpack[MetricOptions],
    ) -> None:
        valid = isinstance(loss, WeightedLoss) and loss.weighted_reduction is not Reduction.NONE
        arguments.check(valid, "loss", loss, "one of `tfweighted.losses`, with a scalar result")
        self.loss = loss
        super().__init__(name or loss.name, dtype, **options)

    def _measured_loss(self) -> WeightedLoss:
        ignores = self.ignore_nan or self.ignore_class is not None
        return self.loss._also_ignoring(self._label_options) if ignores else self.loss

    def _state_shape(self, columns: int) -> Shape:
        return (len(self.loss.losses),) if isinstance(self.loss, Sum) else ()

    def _score(self, *state: tf.Tensor) -> tf.Tensor:
        totals, denominators = (tf.unstack(tf.reshape(x, [-1])) for x in state)
        addends, terms = self.loss._addends(), []
        for (coefficient, loss), total, denominator in zip(
            addends, totals, denominators, strict=True
        ):
            tally = Tally(total, denominator if loss.weighted_reduction.divides else None)
            terms.append(Term(coefficient, tally, loss._denominator_smooth or 0.0))
        return CompoundTally(tuple(terms)).result()

    def _identity(self) -> object:
        losses = [
            (coefficient, type(loss), loss._current_options() | {"name": None})
            for coefficient, loss in self.loss._addends()
        ]
        return self._label_options, losses


class Perplexity(_OfLoss):
    """The exponential of the weighted mean cross-entropy per token, for class ids.

    Args:
        from_logits: whether the predictions are logits, and not probabilities.

    >>> metric = tfw.keras.Perplexity(from_logits=True, ignore_class=-1)
    >>> print(f"{metric([[0, 3, -1]], tf.zeros([1, 3, 4])):.2f}")
    4.00
    """

    def __init__(
        self,
        from_logits: bool = False,
        ignore_class: Labels = None,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        **options: Unpack[IgnoreNan],
    ) -> None:
        self.from_logits = from_logits
        super().__init__(name or self._default_name(), dtype, ignore_class=ignore_class, **options)

    def _measured_loss(self) -> WeightedLoss:
        return _crossentropy(self.from_logits, self._label_options)

    @property
    def _token_formula(self) -> LogitsCrossentropy | None:
        return LogitsCrossentropy() if self.from_logits else None

    def _score(self, *state: tf.Tensor) -> tf.Tensor:
        return tf.exp(super()._score(*state))


@functools.lru_cache(maxsize=64)
def _crossentropy(from_logits: bool, options: LabelOptions) -> WeightedLoss:
    reduction = Reduction.MEAN_WITH_SAMPLE_WEIGHT
    return SparseCategoricalCrossentropy(from_logits, None, reduction)._also_ignoring(options)


def _packed(shape: Shape, tally_of: Callable[..., AnyTally], *given: tf.Tensor) -> Tensors:
    """The totals and the denominators of the terms. A plain sum has a denominator of 0."""
    tallies = [term.tally for term in terms_of(tally_of(*given))]
    wide = [[tf.cast(0 if x is None else x, tf.float64) for x in tally] for tally in tallies]
    return [tf.reshape(tf.stack(column), shape) for column in zip(*wide, strict=True)]
