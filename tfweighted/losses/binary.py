"""Cross-entropies in which each element is a yes-or-no question."""

from collections.abc import Sequence
from typing import Unpack

import tensorflow as tf

from tfweighted._batch import shapes
from tfweighted._batch.class_weights import per_class
from tfweighted._core import arguments, keras_settings
from tfweighted._core.extrema import at_least, clip
from tfweighted._core.serialization import register
from tfweighted._core.tally import DEFAULT
from tfweighted._core.tensors import size
from tfweighted._core.types import Axes, DTypeLike
from tfweighted.losses import numerics
from tfweighted.losses.base import ClassLossOptions
from tfweighted.losses.families import BinaryLoss


@register
class LogLoss(BinaryLoss):
    """`-y·ln(p + ε) - (1 - y)·ln(1 - p + ε)` on probabilities, as in `tf.compat.v1.losses`.

    Args:
        epsilon: ε, which keeps the logarithms finite.

    >>> print(f"{tfw.losses.LogLoss()([1, 0], [0.5, 0.5]):.4f}")
    0.6931
    """

    def __init__(
        self,
        reduction: str | None = DEFAULT,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        *,
        epsilon: float = keras_settings.DEFAULT_EPSILON,
        **options: Unpack[ClassLossOptions],
    ) -> None:
        super().__init__(reduction, name, dtype, **options)
        self.epsilon = arguments.non_negative("epsilon", epsilon)

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        p = numerics.probabilities(y_pred, "use `BinaryCrossentropy(from_logits=True)`")
        # The floor also stops a graph from folding ε into the 1, where it would round away.
        log_yes, log_no = (tf.math.log(at_least(x, 0) + self.epsilon) for x in (p, 1 - p))
        return -y_true * log_yes - (1 - y_true) * log_no


class _SigmoidCrossentropy(BinaryLoss):
    """What the plain and the focal binary cross-entropy share."""

    _recovered_activation = "Sigmoid"
    label_smoothing: float

    def _targets(self, y_true: tf.Tensor) -> tf.Tensor:
        smoothing = self.label_smoothing
        return y_true * (1 - smoothing) + 0.5 * smoothing if smoothing else y_true

    def _crossentropy(
        self, yes: tf.Tensor, no: tf.Tensor, y_pred: tf.Tensor, from_logits: bool
    ) -> tf.Tensor:
        """`-yes·ln(p) - no·ln(1 - p)`."""
        if from_logits:
            slope = tf.where(y_pred >= 0, no, -yes)
            return numerics.times(slope, y_pred) + (yes + no) * numerics.softplus_tail(y_pred)
        p = clip(numerics.probabilities(y_pred), self._keras_epsilon, 1 - self._keras_epsilon)
        return -yes * tf.math.log(p) - no * tf.math.log(1 - p)


@register
class BinaryCrossentropy(_SigmoidCrossentropy):
    """`-pos_weight·y·ln(p) - (1 - y)·ln(1 - p)`.

    Args:
        from_logits: whether the predictions are logits, and not probabilities.
        label_smoothing: from 0 to 1; moves each label that far towards 0.5.
        axis: the axis that `"sum"` and `"none"` average first, as in Keras.
        pos_weight: a number, or one per entry of `axis`. Unlike `class_weight`, it is part of
            the formula, and so never enters a denominator.

    >>> loss = tfw.losses.BinaryCrossentropy(from_logits=True)
    >>> print(f"{loss([1, 0], [float('inf'), 0.0]):.4f}")
    0.3466
    """

    def __init__(
        self,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: Axes = -1,
        reduction: str | None = DEFAULT,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        *,
        pos_weight: float | Sequence[float] | None = None,
        **options: Unpack[ClassLossOptions],
    ) -> None:
        super().__init__(reduction, name, dtype, **options)
        self.from_logits = from_logits
        self.label_smoothing = arguments.fraction("label_smoothing", label_smoothing)
        self.axis = shapes.as_axes(axis)
        self.pos_weight = (
            None if pos_weight is None else arguments.floats("pos_weight", pos_weight, 0)
        )

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor, *, from_logits: bool = False) -> tf.Tensor:
        y_pred, from_logits = self._preferring_logits(y_pred, from_logits)
        yes = y = self._targets(y_true)
        if self.pos_weight is not None:
            yes = y * per_class("pos_weight", self.pos_weight, size(y_pred, -1), y_pred.dtype)
        return self._crossentropy(yes, 1 - y, y_pred, from_logits)


@register
class BinaryFocalCrossentropy(_SigmoidCrossentropy):
    """Binary cross-entropy times `(1 - p_true) ** gamma`, which mutes easy examples.

    Args:
        apply_class_balancing: whether to scale positives by `alpha`, and negatives by `1 - alpha`.
        alpha: a number, or one per entry of `axis`.
        gamma: how strongly easy examples are muted; 0 gives the plain cross-entropy.
        from_logits: whether the predictions are logits, and not probabilities.
        label_smoothing: from 0 to 1; moves each label that far towards 0.5.
        axis: the axis that `"sum"` and `"none"` average first, as in Keras.

    >>> print(f"{tfw.losses.BinaryFocalCrossentropy()([1], [0.5]):.4f}")
    0.1733
    """

    def __init__(
        self,
        apply_class_balancing: bool = False,
        alpha: float | Sequence[float] = 0.25,
        gamma: float = 2.0,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        axis: Axes = -1,
        reduction: str | None = DEFAULT,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        **options: Unpack[ClassLossOptions],
    ) -> None:
        super().__init__(reduction, name, dtype, **options)
        self.apply_class_balancing = apply_class_balancing
        self.alpha = arguments.floats("alpha", alpha, 0, 1)
        self.gamma = arguments.non_negative("gamma", gamma)
        self.from_logits = from_logits
        self.label_smoothing = arguments.fraction("label_smoothing", label_smoothing)
        self.axis = shapes.as_axes(axis)

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor, *, from_logits: bool = False) -> tf.Tensor:
        y_pred, from_logits = self._preferring_logits(y_pred, from_logits)
        y = self._targets(y_true)
        p = tf.sigmoid(y_pred) if from_logits else y_pred
        focus = numerics.power(y * (1 - p) + (1 - y) * p, self.gamma)
        if self.apply_class_balancing:
            alpha = per_class("alpha", self.alpha, size(y_pred, -1), y_pred.dtype)
            focus *= y * alpha + (1 - y) * (1 - alpha)
        return focus * self._crossentropy(y, 1 - y, y_pred, from_logits)
