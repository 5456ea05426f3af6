"""Applies a loss to a nest of predictions, as Keras 3 does for a loss on several outputs."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple, cast

import tensorflow as tf

from tfweighted._batch import Batch, LabelKind, LabelOptions
from tfweighted._batch.custom_kinds import Custom, any_onto
from tfweighted._batch.kinds import BLANK_PREDICTION
from tfweighted._compat import keras_models, keras_tensors
from tfweighted._core import arguments
from tfweighted._core.tensors import at_rank, dims
from tfweighted._core.types import Nest, TensorLike
from tfweighted._distribute.reduction import PendingTally
from tfweighted.losses import formula
from tfweighted.losses.base import Sum, WeightedLoss
from tfweighted.losses.functions import FunctionLoss


def get_primary_tensor(predictions: Nest[tf.Tensor]) -> tf.Tensor:
    """Returns the first tensor of the highest rank. Weights and masks are aligned with it."""
    return max(tf.nest.flatten(predictions), key=lambda x: x.shape.rank or 0)


def bind_predictions(loss: WeightedLoss, predictions: Nest[tf.Tensor]) -> WeightedLoss:
    """Returns a loss that applies `loss` to `predictions`, and takes their primary as `y_pred`.

    Raises:
        ValueError: if `loss` cannot be applied to a nest.
    """
    if isinstance(loss, Sum):
        terms = [bind_predictions(term, predictions) for term in loss.losses]
        return Sum(terms, loss.coefficients, loss.name)
    expected = "one that does not override `__call__`, to take several outputs"
    arguments.check(type(loss).__call__ is WeightedLoss.__call__, "loss", loss.name, expected)
    return (_NestFunctionLoss if takes_nests(loss) else _StackedLoss)(loss, predictions)


def takes_nests(loss: WeightedLoss) -> bool:
    """Returns whether the formula of every term of `loss` may take nests of tensors."""
    return all(term.label_kind in ("custom", None) for _, term in loss._addends())


class _Operands(NamedTuple):
    """The custom labels of a `_NestFunctionLoss`."""

    labels: Nest[tf.Tensor]
    # By flat index, each prediction but the primary, followed by its logits if it has any.
    predictions: dict[int, list[tf.Tensor]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _WithPredictions(Custom):
    """The format of `_Operands`. A prediction is masked, but never read as an ignored label.

    Attributes:
        ambiguous_indices: the predictions whose last axis may hold features, even where it is as
            long as the axis of positions. In a valid example, their finite values and those of
            their labels stay.
    """

    ambiguous_indices: frozenset[int] = frozenset()

    def ignored_positions(
        self, y_true: Nest[tf.Tensor], y_pred: tf.Tensor, options: LabelOptions
    ) -> tf.Tensor | None:
        labels = y_true.labels if isinstance(y_true, _Operands) else y_true
        return super().ignored_positions(labels, y_pred, options)

    def clean(self, batch: Batch, options: LabelOptions) -> Batch:
        given, batch = batch.y_true, super().clean(batch, options)
        if (valid_mask := batch.weighting.present()) is None:
            return batch

        def fill_masked(x: tf.Tensor) -> tf.Tensor:
            if not x.shape.rank or not x.dtype.is_floating:
                return x
            return tf.where(any_onto(valid_mask, x), x, tf.cast(BLANK_PREDICTION, x.dtype))

        def restore_finite(original: tf.Tensor, filled: tf.Tensor) -> tf.Tensor:
            is_kept = tf.reduce_any(valid_mask, list(range(1, valid_mask.shape.rank)))
            is_kept = at_rank(is_kept, original.shape.rank)
            if original.dtype.is_floating:
                is_kept &= tf.math.is_finite(original)
            return tf.where(is_kept, original, filled)

        predictions = tf.nest.map_structure(fill_masked, batch.y_true.predictions)
        labels, given_labels = map(tf.nest.flatten, (batch.y_true.labels, given.labels))
        for i in self.ambiguous_indices:
            predictions[i] = list(map(restore_finite, given.predictions[i], predictions[i]))
            if len(labels) == len(predictions) + 1 and labels[i].shape.rank == 2:
                labels[i] = restore_finite(given_labels[i], labels[i])
        labels = tf.nest.pack_sequence_as(given.labels, labels)
        return batch._replace(y_true=_Operands(labels, predictions))


class _NestFunctionLoss(FunctionLoss):
    """A user's formula on a nest. All predictions but the primary travel among its labels."""

    def __init__(self, loss: WeightedLoss, predictions: Nest[tf.Tensor]) -> None:
        self._predictions, loss_fn = predictions, loss._users_formula or loss.call
        casts_labels = getattr(loss, "casts_labels", False)
        # Keras 3 wraps a plain function, and the wrapper matches the ranks of each pair.
        matches_ranks = casts_labels and type(loss) is FunctionLoss

        @functools.wraps(loss_fn, updated=())
        def call_on_nests(operands: _Operands, primary: tf.Tensor, **mask: tf.Tensor) -> tf.Tensor:
            others = {
                index: keras_tensors.with_logits(*tensors) if tensors[1:] else tensors[0]
                for index, tensors in operands.predictions.items()
            }
            tensors = [others.get(index, primary) for index in range(len(others) + 1)]
            y_true, y_pred = operands.labels, tf.nest.pack_sequence_as(predictions, tensors)
            if matches_ranks:
                y_true, y_pred = keras_models.match_nested_ranks(y_true, y_pred)
            return formula.invoke(loss_fn, y_true, y_pred, **mask)

        super().__init__(
            tf.autograph.experimental.do_not_convert(call_on_nests),
            mean_over_rows=getattr(loss, "mean_over_rows", False),
            casts_labels=casts_labels,
            reduction=loss.weighted_reduction,
            name=loss.name,
            dtype=loss._forced_dtype,
            ignore_class=loss.ignore_class,
            ignore_nan=loss.ignore_nan,
        )
        self._reduces_as_keras = loss._reduces_as_keras
        self._analyzed_kinds = loss._analyzed_kinds

    def _describe_labels(self) -> LabelKind:
        primary = get_primary_tensor(self._predictions)
        ambiguous_indices = frozenset(
            index
            for index, x in enumerate(tf.nest.flatten(self._predictions))
            if x is not primary and x.shape.rank == 2 and not _has_positions(x)
        )
        return _WithPredictions(
            casts_labels=self.casts_labels, checks_result=False, ambiguous_indices=ambiguous_indices
        )

    def _plan_tally(
        self, y_true: Nest[TensorLike], y_pred: TensorLike, sample_weight: TensorLike | None
    ) -> PendingTally:
        others: dict[int, list[tf.Tensor]] = {}
        for index, x in enumerate(_get_predictions(self._predictions, y_pred)):
            # A model may return one tensor twice, and only the first is the primary.
            if x is not y_pred or len(others) < index:
                logits = keras_tensors.logits_for_keras(x)
                others[index] = [x] if logits is None else [x, logits]
        operands = cast(Nest[TensorLike], _Operands(y_true, others))
        return super()._plan_tally(operands, y_pred, sample_weight)


class _StackedLoss(WeightedLoss):
    """A loss on one tensor, applied to a list of outputs of one shape, which Keras stacks."""

    label_kind = "custom"

    def __init__(self, loss: WeightedLoss, predictions: Nest[tf.Tensor]) -> None:
        tensors = tf.nest.flatten(predictions)
        is_list = not isinstance(predictions, Mapping) and len(predictions) == len(tensors)
        fits = all(
            isinstance(x, tf.Tensor) and x.shape.is_compatible_with(tensors[0].shape)
            for x in tensors
        )
        if not (is_list and fits and loss._describe_labels().axis == -1):
            shapes = tf.nest.map_structure(lambda x: x.shape, predictions)
            raise ValueError(
                f"The loss {loss.name!r} takes one tensor, or with axis=-1 a list of dense tensors "
                f"of one shape. Give `loss` an entry for each output. Received: outputs {shapes}"
            )
        self._loss, self._predictions = loss, predictions
        super().__init__(loss.weighted_reduction, loss.name)

    @property
    def _label_options(self) -> LabelOptions:
        return self._loss._label_options

    def _plan_tally(
        self, y_true: Nest[TensorLike], y_pred: TensorLike, sample_weight: TensorLike | None
    ) -> PendingTally:
        predictions = _get_predictions(self._predictions, y_pred)
        labels = (
            tf.nest.flatten(y_true) if tf.nest.is_nested(y_true) else [y_true] * len(predictions)
        )
        # The new axis precedes the last, so weights still match the leading axes.
        rank = predictions[0].shape.rank
        axis = max(rank - 1, 1)
        stacked = tf.stack(predictions, axis)
        masks = [keras_tensors.mask_of(x) for x in predictions]
        if valid_masks := [x for x in masks if x is not None]:
            masks = [tf.ones_like(valid_masks[0]) if x is None else x for x in masks]
            keras_tensors.set_mask(stacked, tf.stack(masks, axis))
        if isinstance(sample_weight, tf.Tensor) and sample_weight.shape.rank > axis:
            sample_weight = tf.expand_dims(sample_weight, axis)
        return self._loss._plan_tally(tf.stack(labels, axis), stacked, sample_weight)


def _has_positions(x: tf.Tensor) -> bool:
    """Returns whether a Keras mask or an unknown length shows that axis 1 holds positions."""
    mask = keras_tensors.mask_of(x)
    return dims(x)[1] is None or (mask is not None and mask.shape.rank > 1)


def _get_predictions(predictions: Nest[tf.Tensor], y_pred: tf.Tensor) -> list[tf.Tensor]:
    """Returns the flat predictions. If `y_pred` is a placeholder for the primary, so are all.

    A step passes a placeholder to count the examples that it has dropped.
    """
    tensors, primary = tf.nest.flatten(predictions), get_primary_tensor(predictions)
    if y_pred is primary:
        return tensors

    def create_placeholder(x: tf.Tensor) -> tf.Tensor:
        shape = [tf.shape(y_pred)[0], *(tf.shape(x)[i] for i in range(1, len(dims(x))))]
        if x.shape.rank > 1 and (x.shape.rank == primary.shape.rank or _has_positions(x)):
            # The placeholder has the length that the primary had before truncation.
            shape[1] = tf.where(shape[1] == tf.shape(primary)[1], tf.shape(y_pred)[1], shape[1])
        return tf.zeros(shape[: x.shape.rank], x.dtype)

    return [y_pred if x is primary else create_placeholder(x) for x in tensors]
