"""Cross-entropies and divergences on rows of labels over a class axis."""

import math
from collections.abc import Sequence
from typing import Unpack

import tensorflow as tf

from tfweighted._batch.class_weights import per_class
from tfweighted._core import arguments
from tfweighted._core.extrema import at_least
from tfweighted._core.serialization import register
from tfweighted._core.tally import DEFAULT
from tfweighted._core.tensors import size
from tfweighted._core.types import DTypeLike
from tfweighted.losses import numerics
from tfweighted.losses.base import ClassLossOptions
from tfweighted.losses.families import CategoricalLoss


@register
class CategoricalCrossentropy(CategoricalLoss):
    """`-Σ y·ln(p)` over the class axis.

    A logit of -inf forbids its class, and label smoothing leaves that class out.

    Args:
        from_logits: whether the predictions are logits, and not probabilities.
        label_smoothing: from 0 to 1; spreads that share of each label evenly over the classes.
        axis: the class axis of the predictions.

    >>> loss = tfw.losses.CategoricalCrossentropy(from_logits=True)
    >>> print(f"{loss([[1, 0, 0]], [[0.0, 0.0, -float('inf')]]):.4f}")
    0.6931
    """

    _recovered_activation = "Softmax"

    def __init__(
        self,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: str | None = DEFAULT,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        **options: Unpack[ClassLossOptions],
    ) -> None:
        super().__init__(reduction, name, dtype, **options)
        self.from_logits = from_logits
        self.label_smoothing = arguments.fraction("label_smoothing", label_smoothing)
        self.axis = axis

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor, *, from_logits: bool = False) -> tf.Tensor:
        y_pred, from_logits = self._preferring_logits(y_pred, from_logits)
        costs = self._costs(numerics.log_probabilities(y_pred, from_logits, self._keras_epsilon))
        return numerics.smoothed(numerics.expectation(y_true, costs), costs, self.label_smoothing)

    def _costs(self, log_p: tf.Tensor) -> tf.Tensor:
        """What the loss would be for each class, were it the label."""
        return -log_p


@register
class CategoricalFocalCrossentropy(CategoricalCrossentropy):
    """`-Σ alpha·(1 - p)^gamma·y·ln(p)`.

    Args:
        alpha: scales the loss; a number, or one per class.
        gamma: how strongly easy examples are muted; 0 gives the plain cross-entropy.
        from_logits: whether the predictions are logits, and not probabilities.
        label_smoothing: from 0 to 1; spreads that share of each label evenly over the classes.
        axis: the class axis of the predictions.

    >>> print(f"{tfw.losses.CategoricalFocalCrossentropy()([[1, 0]], [[0.5, 0.5]]):.4f}")
    0.0433
    """

    def __init__(
        self,
        alpha: float | Sequence[float] = 0.25,
        gamma: float = 2.0,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: int = -1,
        reduction: str | None = DEFAULT,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        **options: Unpack[ClassLossOptions],
    ) -> None:
        super().__init__(from_logits, label_smoothing, axis, reduction, name, dtype, **options)
        self.alpha = arguments.floats("alpha", alpha, 0)
        self.gamma = arguments.non_negative("gamma", gamma)

    def _costs(self, log_p: tf.Tensor) -> tf.Tensor:
        # The infinite cost of a forbidden class is put in last, so that its gradient stays finite.
        forbidden = tf.equal(log_p, -math.inf)
        log_p = tf.where(forbidden, tf.zeros([], log_p.dtype), log_p)
        alpha = per_class("alpha", self.alpha, size(log_p, -1), log_p.dtype)
        costs = alpha * numerics.focal(-log_p, self.gamma)
        return tf.where(forbidden, tf.constant(math.inf, costs.dtype), costs)


@register
class KLDivergence(CategoricalLoss):
    """`Σ y·ln(y / p)` over the last axis. The labels are probabilities.

    Args:
        from_logits: whether the predictions are logits. Those behind a Keras softmax are used in
            any case, so that a confident student keeps its gradient.

    >>> print(f"{tfw.losses.KLDivergence()([[1.0, 0.0]], [[0.5, 0.5]]):.4f}")
    0.6931
    >>> print(f"{tfw.losses.KLDivergence(from_logits=True)([[0.5, 0.5]], [[0.0, -20.0]]):.3f}")
    9.307
    """

    _recovered_activation = "Softmax"

    def __init__(
        self,
        reduction: str | None = DEFAULT,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        *,
        from_logits: bool = False,
        **options: Unpack[ClassLossOptions],
    ) -> None:
        super().__init__(reduction, name, dtype, **options)
        self.from_logits = from_logits

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor, *, from_logits: bool = False) -> tf.Tensor:
        y_pred, from_logits = self._preferring_logits(y_pred, from_logits)
        y = at_least(y_true, self._keras_epsilon)
        if from_logits:
            return numerics.expectation(y_true, tf.math.log(y) - numerics.log_softmax(y_pred))
        p = at_least(numerics.probabilities(y_pred), self._keras_epsilon)
        return tf.reduce_sum(y_true * tf.math.log(y / p), -1)
