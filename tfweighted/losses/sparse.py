"""Cross-entropies on class ids."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol, TypedDict, Unpack, cast

import tensorflow as tf

from tfweighted._batch.class_weights import ClassWeight, per_class
from tfweighted._compat.keras_tensors import mask_of
from tfweighted._core import arguments, assertions
from tfweighted._core.arguments import Labels
from tfweighted._core.serialization import register
from tfweighted._core.tally import DEFAULT
from tfweighted._core.tensors import size
from tfweighted._core.types import DenseOrRagged, DTypeLike, Nest, TensorLike
from tfweighted._distribute.reduction import PendingTally
from tfweighted.losses import numerics
from tfweighted.losses.base import ClassLossOptions, WeightedLoss
from tfweighted.losses.families import SparseLoss


class LazyLogits(Protocol):
    """What the logits of a fused head carry as `projection`. With it, they need not be computed."""

    @property
    def is_optional(self) -> bool:
        """Whether the ordinary path is the better one, once anything reads the logits."""

    def plan_tally(
        self,
        loss: WeightedLoss,
        formula: "LogitsCrossentropy",
        y_true: Nest[TensorLike],
        sample_weight: TensorLike | None,
        keras_mask: DenseOrRagged | None,
    ) -> PendingTally: ...


def stand_in_for(logits: TensorLike) -> LazyLogits | None:
    """The projection that a head or an exact step has noted on its logits, if it is to be used."""
    found: LazyLogits | None = getattr(logits, "projection", None)
    # Once another op reads the logits, the graph computes them in any case.
    is_pointless = found and found.is_optional and cast(tf.Tensor, logits).consumers()
    return None if is_pointless else found


@dataclasses.dataclass(frozen=True)
class LogitsCrossentropy:
    """The formula of `SparseCategoricalCrossentropy` on logits. Equal ones share a sweep."""

    label_smoothing: float = 0.0
    z_loss: float = 0.0

    def __call__(self, ids: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        losses = numerics.softmax_crossentropy(ids, logits)
        if self.label_smoothing:
            losses = numerics.smoothed(losses, -numerics.log_softmax(logits), self.label_smoothing)
        if self.z_loss:
            losses += self.z_loss * tf.square(tf.reduce_logsumexp(logits, -1))
        return losses


class _OptionsBesideIgnoreClass(TypedDict, total=False):
    ignore_nan: bool
    class_weight: ClassWeight | None


@register
class SparseCategoricalCrossentropy(SparseLoss):
    """`-ln(p[y])`, plus `z_loss·logsumexp(logits)²`, which keeps logits from drifting.

    A logit of -inf forbids its class, and label smoothing leaves that class out.

    Args:
        from_logits: whether the predictions are logits, and not probabilities.
        axis: the class axis of the predictions.
        label_smoothing: from 0 to 1; spreads that share of each label evenly over the classes.
        z_loss: the coefficient of the second term, such as 1e-4. It needs logits.

    >>> loss = tfw.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
    >>> print(f"{loss([[0, 1, -1]], tf.zeros([1, 3, 2])):.4f}")
    0.6931
    """

    _recovered_activation = "Softmax"

    def __init__(
        self,
        from_logits: bool = False,
        ignore_class: Labels = None,
        reduction: str | None = DEFAULT,
        axis: int = -1,
        label_smoothing: float = 0.0,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        *,
        z_loss: float = 0.0,
        **options: Unpack[_OptionsBesideIgnoreClass],
    ) -> None:
        super().__init__(reduction, name, dtype, ignore_class=ignore_class, **options)
        self.from_logits = from_logits
        self.axis = axis
        self.label_smoothing = arguments.fraction("label_smoothing", label_smoothing)
        self.z_loss = arguments.non_negative("z_loss", z_loss)
        arguments.check(from_logits or not z_loss, "z_loss", z_loss, "0 without `from_logits=True`")

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor, *, from_logits: bool = False) -> tf.Tensor:
        y_pred, from_logits = self._preferring_logits(y_pred, from_logits)
        if from_logits:
            return self._formula_on_logits()(y_true, y_pred)
        losses = _crossentropy(y_true, y_pred, False, self._keras_epsilon)
        if self.label_smoothing:
            costs = -numerics.log_probabilities(y_pred, False, self._keras_epsilon)
            losses = numerics.smoothed(losses, costs, self.label_smoothing)
        return losses

    def _formula_on_logits(self) -> LogitsCrossentropy:
        return LogitsCrossentropy(self.label_smoothing, self.z_loss)

    @property
    def _can_fuse(self) -> bool:
        # A subclass may change the formula, and an option that is a variable needs its gradient.
        is_plain = type(self) is SparseCategoricalCrossentropy and self.axis == -1
        return is_plain and self.from_logits and self._take_snapshot() is not None

    def _plan_tally(
        self, y_true: Nest[TensorLike], y_pred: TensorLike, sample_weight: TensorLike | None
    ) -> PendingTally:
        if (projection := stand_in_for(y_pred)) and self._can_fuse:
            formula = self._formula_on_logits()
            return projection.plan_tally(self, formula, y_true, sample_weight, mask_of(y_pred))
        return super()._plan_tally(y_true, y_pred, sample_weight)


@register
class SparseCategoricalFocalCrossentropy(SparseLoss):
    """`-alpha·(1 - p[y])^gamma·ln(p[y])`.

    Args:
        alpha: scales the loss; a number, or one per class.
        gamma: how strongly easy examples are muted; 0 gives the plain cross-entropy.
        from_logits: whether the predictions are logits, and not probabilities.
        axis: the class axis of the predictions.

    >>> print(f"{tfw.losses.SparseCategoricalFocalCrossentropy()([0], [[0.5, 0.5]]):.4f}")
    0.0433
    """

    _recovered_activation = "Softmax"

    def __init__(
        self,
        alpha: float | Sequence[float] = 0.25,
        gamma: float = 2.0,
        from_logits: bool = False,
        ignore_class: Labels = None,
        axis: int = -1,
        reduction: str | None = DEFAULT,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        **options: Unpack[_OptionsBesideIgnoreClass],
    ) -> None:
        super().__init__(reduction, name, dtype, ignore_class=ignore_class, **options)
        self.alpha = arguments.floats("alpha", alpha, 0)
        self.gamma = arguments.non_negative("gamma", gamma)
        self.from_logits = from_logits
        self.axis = axis

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor, *, from_logits: bool = False) -> tf.Tensor:
        y_pred, from_logits = self._preferring_logits(y_pred, from_logits)
        alpha = per_class("alpha", self.alpha, size(y_pred, -1), y_pred.dtype)
        alpha = tf.gather(alpha, y_true) if alpha.shape.rank else alpha
        losses = _crossentropy(y_true, y_pred, from_logits, self._keras_epsilon)
        return alpha * numerics.focal(losses, self.gamma)


@register
class CategoricalGeneralizedCrossEntropy(SparseLoss):
    """`(1 - p[y]^q) / q` on class ids and probabilities, which tolerates wrong labels.

    Args:
        q: between 0, which is the cross-entropy, and 1, which is the most tolerant.

    >>> print(f"{tfw.losses.CategoricalGeneralizedCrossEntropy()([0], [[0.25, 0.75]]):.4f}")
    1.0000
    """

    def __init__(
        self,
        q: float = 0.5,
        reduction: str | None = DEFAULT,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        **options: Unpack[ClassLossOptions],
    ) -> None:
        super().__init__(reduction, name, dtype, **options)
        self.q = arguments.number("q", q, lambda x: 0 < x < 1, "between 0 and 1")

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        p = numerics.probabilities(y_pred, "apply a softmax first")
        # A NaN shows even if it is not the label's probability.
        p = assertions.nan_where(tf.math.is_nan(tf.reduce_sum(p, -1)), numerics.pick(p, y_true))
        return (1 - numerics.power(p, self.q)) / self.q


def _crossentropy(
    ids: tf.Tensor, y_pred: tf.Tensor, from_logits: bool, epsilon: float
) -> tf.Tensor:
    if from_logits:
        return numerics.softmax_crossentropy(ids, y_pred)
    p = numerics.probabilities(y_pred)
    p_label = numerics.share_of(numerics.pick(p, ids), tf.reduce_sum(p, -1), epsilon)
    return -tf.math.log(p_label)
