"""What one output is compared with, and at which of its positions."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfweighted import _batch
from tfweighted._batch import Inputs, LabelKind
from tfweighted._batch.class_kinds import Binary, ClassIds, OneHot
from tfweighted._batch.class_weights import ClassWeights
from tfweighted._batch.custom_kinds import Custom
from tfweighted._compat import keras_tensors
from tfweighted._core import arguments, assertions
from tfweighted._core.ragged import densify
from tfweighted._core.tally import Reduction
from tfweighted._core.tensors import at_rank, dims
from tfweighted._core.terms import Term, terms_of
from tfweighted._core.types import DenseOrRagged, Nest, Size
from tfweighted._training.outputs import Output
from tfweighted.heads.projection import length_of
from tfweighted.losses import WeightedLoss


class Removed(NamedTuple):
    """Rows of weight zero that never ran, but that "sum_over_batch_size" still counts."""

    labels: Nest[DenseOrRagged]
    # This is true in just one part of the batch, so that the rows are counted once.
    counts: bool | tf.Tensor
    # This is the second axis of their predictions, if the part's own has been trimmed.
    length: Size | None


class Target(NamedTuple):
    """An output, with its entries of the loss, the loss weights, the labels and the weights."""

    output: Output
    # The logs call the output's loss by this name.
    name: str
    loss: WeightedLoss | None
    coefficient: float
    y_true: Nest[DenseOrRagged] | None
    weights: DenseOrRagged | None
    # For an output in a nest, the loss of that nest.
    shared_loss: WeightedLoss | None = None
    # For a nest, the predictions of its outputs. `output` has the primary one.
    member_values: tuple[DenseOrRagged, ...] = ()

    @property
    def label_loss(self) -> WeightedLoss | None:
        """The loss that defines the format of the labels and predictions."""
        return self.loss or self.shared_loss

    @property
    def ignores_labels(self) -> bool:
        """Whether the loss may take a label to mean that there is no target."""
        options = [x._label_options for x in losses_in(self.label_loss)]
        return bool(options) and all(x.ignored_classes or x.ignore_nan for x in options)

    @property
    def counts_zero_weights(self) -> bool:
        """Whether a position of weight zero adds to a denominator of the loss."""
        return self.label_loss is not None and counts_zero_weights(self.label_loss)

    def dense(self) -> Inputs:
        """The tensors, padded if ragged, with weights that are zero where there is no target."""
        y_pred, mask = self.output.value, keras_tensors.mask_of(self.output.value)
        given = _batch.read(Custom(), self.y_true, y_pred, self.weights, mask)
        factors = [given.sample_weight, given.keras_mask, given.is_real]
        if self.ignores_labels:
            ignored = [_ignored(loss, given) for loss in losses_in(self.label_loss)]
            if all(x is not None for x in ignored):
                factors.append(~_joined(tf.logical_and, ignored))
        weights = [x for x in factors if x is not None]
        return given._replace(sample_weight=_joined(_times, weights) if weights else None)

    def counting(self, removed: Removed, loss: WeightedLoss) -> Callable[[list[Term]], list[Term]]:
        """Returns the function that adds removed rows to the terms of `loss` that count them.

        Args:
            removed: those rows.
            loss: this output's loss, or one of its terms.
        """

        def count(term: Term, of: WeightedLoss) -> Term:
            if of.weighted_reduction is not Reduction.SUM_OVER_BATCH_SIZE:
                return term
            y_pred = _stand_in(
                self.output.value, tf.nest.flatten(removed.labels)[0], removed.length
            )
            (added,) = terms_of(of.tally(removed.labels, y_pred, 0.0))
            total, denominator = term.tally
            more = tf.cast(tf.where(removed.counts, added.tally.denominator, 0), total.dtype)
            return term._replace(tally=term.tally._replace(denominator=denominator + more))

        return lambda terms: [count(*pair) for pair in zip(terms, losses_in(loss), strict=True)]


def losses_in(loss: WeightedLoss | None) -> list[WeightedLoss]:
    """The terms of a `Sum`; or else the loss itself, if there is one."""
    return [addend.loss for addend in loss._addends()] if loss else []


def label_kinds(loss: WeightedLoss | None) -> list[LabelKind]:
    """What each of those takes its labels to be."""
    return [x._describe_labels() for x in losses_in(loss)]


def counts_zero_weights(loss: WeightedLoss) -> bool:
    """Whether a position of weight zero adds to the denominator of any of a loss's terms."""
    return any(x.weighted_reduction is Reduction.SUM_OVER_BATCH_SIZE for x in losses_in(loss))


def with_class_weights(target: Target, classes: ClassWeights) -> DenseOrRagged:
    """The target's weights, times the weight of each label's class."""
    labels, y_pred, received = target.y_true, target.output.value, classes.as_given()
    arguments.check(labels is not None, "class_weight", received, "None without labels")
    expected = "None for nested labels. Give it to the loss of each output"
    arguments.check(not tf.nest.is_nested(labels), "class_weight", received, expected)
    assert isinstance(labels, tf.Tensor | tf.RaggedTensor)
    kinds, rank = label_kinds(target.loss), y_pred.shape.rank
    are_binary = {isinstance(kind, Binary) for kind in kinds}
    axis = next((_get_class_axis(x, rank) for x in kinds if isinstance(x, OneHot)), -1)
    has_class_ids = any(isinstance(kind, ClassIds) for kind in kinds)
    has_rows = labels.shape.rank == rank > 1 and labels.shape[axis] != 1 and not has_class_ids
    expected = "None for a sum of binary and other losses. Give it to those that should have it"
    arguments.check(not has_rows or len(are_binary) < 2, "class_weight", received, expected)
    resolved, is_invalid = _check_class_weights(target, classes)
    if has_rows and are_binary != {True}:
        if not any(kind.has_classes for kind in kinds):
            is_invalid = classes.flag_unknown_classes(_get_axis_length(labels, axis))
        labels = tf.ragged.map_flat_values(tf.argmax, labels, axis)
    factors = tf.ragged.map_flat_values(resolved.of_labels, labels)
    if is_invalid is not None:
        factors = tf.ragged.map_flat_values(assertions.nan_where, is_invalid, factors)
    if target.weights is None:
        return factors
    (weights, dense), _ = densify(sample_weight=target.weights, y_true=factors)
    return _joined(_times, [weights, dense])


def _check_class_weights(
    target: Target, classes: ClassWeights
) -> tuple[ClassWeights, tf.Tensor | None]:
    """Checks `classes` as each term of the loss checks its own `class_weight`.

    Returns:
        The weights, with the negative class of a signed loss under both -1 and 0, and the
        result of `flag_unknown_classes`.
    """
    y_pred, resolved = target.output.value, classes
    flags: list[tf.Tensor | None] = []
    for loss in losses_in(target.loss):
        kind, ignored_classes = loss._describe_labels(), loss._label_options.ignored_classes
        if isinstance(kind, Binary):
            negative, positive = classes.get_binary_factors(kind.signed, ignored_classes)
            if kind.signed:
                resolved = ClassWeights((negative, negative, positive), (-1, 0, 1))
        elif isinstance(kind, OneHot | ClassIds):
            num_classes = _get_axis_length(y_pred, _get_class_axis(kind, y_pred.shape.rank))
            flags.append(classes.flag_unknown_classes(num_classes, ignored_classes))
    run_time_flags = [x for x in flags if x is not None]
    return resolved, tf.reduce_any(run_time_flags) if run_time_flags else None


def _get_class_axis(kind: OneHot | ClassIds, rank: int) -> int:
    """Returns the class axis of predictions of `rank`, counted from the end."""
    return kind.last_axes(rank)[0] % rank - rank


def _get_axis_length(x: DenseOrRagged, axis: int) -> Size:
    """Returns the length of the negative `axis`; for a ragged axis, that of its longest row."""
    if not isinstance(x, tf.RaggedTensor):
        return length_of(x, x.shape.rank + axis)
    return dims(x)[axis] or x.bounding_shape(x.shape.rank + axis, out_type=tf.int32)


def _ignored(loss: WeightedLoss, given: Inputs) -> tf.Tensor | None:
    kind: LabelKind = loss._describe_labels().for_inputs(given.y_true, given.y_pred)
    return kind.ignored_positions(given.y_true, given.y_pred, loss._label_options)


def _joined(
    join: Callable[[tf.Tensor, tf.Tensor], tf.Tensor], tensors: list[tf.Tensor]
) -> tf.Tensor:
    """Joins tensors that match the leading axes of one shape."""
    rank = max(x.shape.rank for x in tensors)
    return functools.reduce(join, (at_rank(x, rank) for x in tensors))


def _times(weights: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    if factors.dtype == tf.bool:
        return tf.where(factors, weights, tf.zeros([], weights.dtype))
    return tf.cast(weights, factors.dtype) * factors


def _stand_in(
    y_pred: DenseOrRagged, labels: DenseOrRagged, length: Size | None = None
) -> DenseOrRagged:
    """Predictions for rows that never ran. Their shape is all that a count depends on."""
    if isinstance(y_pred, tf.RaggedTensor) and isinstance(labels, tf.RaggedTensor):
        return labels.with_flat_values(_stand_in(y_pred.flat_values, labels.flat_values))
    shape = [length_of(y_pred, i) for i in range(1, len(dims(y_pred)))]
    if length is not None:
        shape[:1] = [length]
    return tf.zeros([tf.shape(labels)[0], *shape], y_pred.dtype)
