"""How labels relate to predictions: the base of all kinds, and those whose labels are numbers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar

import tensorflow as tf

from tfweighted._batch import shapes
from tfweighted._batch.batch import Batch, LabelOptions
from tfweighted._core import assertions, ragged
from tfweighted._core.tally import Weighting
from tfweighted._core.tensors import convert, equal, lossless_dtype, move_to_end, size
from tfweighted._core.types import Axes, DenseOrRagged, Nest, TensorLike

# These replace absent labels and predictions, because most formulas are smooth here.
BLANK_LABEL, BLANK_PREDICTION = 1, 0.5


def blanked(x: tf.Tensor, blank: float, weighting: Weighting, options: LabelOptions) -> tf.Tensor:
    """Replaces the absent elements, if a gradient would otherwise carry their NaN."""
    return weighting.keep(x, blank) if options.has_gradient else x


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelKind:
    """One label for each element of the predictions. Other kinds override some of these steps.

    Attributes:
        axis: the axes of `y_pred` that a formula sees last.
        pools: whether a formula consumes those axes. They then make up one position, which has one
            weight, and is present or absent as a whole.
        has_mask: whether the formula gets the mask, so that a position may be partly masked.
        hint: what to add to the error for labels of another shape.
        call_ranks: the ranks of `y_true` and `y_pred` that a user's function gets, if they differ
            from those of the batch by a trailing axis of length 1.
        separable_rank: if a user's function mixes positions, the number of leading axes that it
            does not mix. An index into those axes is a group.
        padding_label: the label that makes such a function skip a position, if it is known.
    """

    # This says whether the labels name classes, for `class_weight` to weigh.
    has_classes: ClassVar[bool] = False

    axis: Axes = -1
    pools: bool = False
    has_mask: bool = False
    hint: str = ""
    call_ranks: tuple[int, int] | None = None
    separable_rank: int | None = None
    padding_label: int | None = None

    def densify(
        self, y_true: Nest[TensorLike], dtype: tf.DType, **others: DenseOrRagged | None
    ) -> ragged.Padded:
        """Converts the labels, and pads them along with the other inputs."""
        return ragged.densify(y_true=convert(y_true, "y_true", dtype), **others)

    def for_inputs(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> "LabelKind":
        """The kind that these dense inputs have, if that depends on them."""
        return self

    def match(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Checks the shapes, casts the labels, and returns both at one rank."""
        return shapes.match_elements(tf.cast(y_true, y_pred.dtype), y_pred, self.hint)

    def last_axes(self, rank: int) -> list[int]:
        """`axis`, checked against the rank of the predictions."""
        return shapes.checked_axes(self.axis, rank, several=True)

    def pooled_axes(self, rank: int) -> list[int]:
        """Where the axes that a formula consumes are, once they have been moved to the end."""
        return list(range(rank - len(self.last_axes(rank)), rank)) if self.pools else []

    def own_axes(self) -> int | None:
        """How many last axes make up a position; None if a position may span other axes."""
        return int(self.pools) if self.axis in (-1, (-1,)) else None

    def clean(self, batch: Batch, options: LabelOptions) -> Batch:
        """Leaves out the ignored labels, and replaces all that is absent."""
        weighting = self.without_ignored(batch, options)
        y_true = self.clean_labels(batch.y_true, weighting, options)
        weighting = weighting.scaled(self.class_factors(y_true, batch.y_pred, options))
        y_pred = blanked(batch.y_pred, BLANK_PREDICTION, weighting, options)
        return batch._replace(y_true=y_true, y_pred=y_pred, weighting=weighting)

    def without_ignored(self, batch: Batch, options: LabelOptions) -> Weighting:
        """The batch's weighting, less the positions that hold an ignored label."""
        ignored = self.ignored(batch.y_true, options)
        if ignored is None:
            return batch.weighting
        if axes := self.pooled_axes(batch.y_pred.shape.rank):
            ignored = tf.reduce_any(ignored, axes, keepdims=True)
        return batch.weighting.masked(~ignored)

    def ignored(self, y_true: tf.Tensor, options: LabelOptions) -> tf.Tensor | None:
        """Where the label says that nothing is there. None stands for nowhere."""
        reasons = [self.has_class(y_true, label) for label in options.ignored_classes]
        if options.ignore_nan and y_true.dtype.is_floating:
            reasons.append(tf.math.is_nan(y_true))
        return functools.reduce(tf.logical_or, reasons) if reasons else None

    def ignored_positions(
        self, y_true: tf.Tensor, y_pred: tf.Tensor, options: LabelOptions
    ) -> tf.Tensor | None:
        """`ignored`, for labels as they came. It matches the leading axes, as weights do."""
        labels = tf.cast(y_true, lossless_dtype([y_true.dtype]))
        if not self.pools or labels.shape.rank < y_pred.shape.rank:
            return self.ignored(labels, options)
        rank = labels.shape.rank
        ignored = self.ignored(move_to_end(labels, self.last_axes(rank)), options)
        return ignored if ignored is None else tf.reduce_any(ignored, self.pooled_axes(rank))

    def has_class(self, y_true: tf.Tensor, label: int) -> tf.Tensor:
        """Where the labels name a class."""
        if y_true.dtype.is_integer and not y_true.dtype.min <= label <= y_true.dtype.max:
            return tf.zeros_like(y_true, tf.bool)
        return tf.equal(y_true, label)

    def clean_labels(
        self, y_true: tf.Tensor, weighting: Weighting, options: LabelOptions
    ) -> tf.Tensor:
        """Returns the labels, checked to be of this kind where they are present."""
        return self.fill_masked_labels(y_true, weighting) if options.has_gradient else y_true

    def get_mixed_axes(self, weighting: Weighting) -> list[int]:
        """Returns the axes that a user's function mixes, if the weighting may vary along them."""
        if self.separable_rank is None:
            return []
        rank = max((x.shape.rank for x in weighting if x is not None), default=0)
        axes = list(range(self.separable_rank, rank))
        return axes if weighting.varies_over(axes) else []

    def fill_masked_labels(
        self,
        y_true: tf.Tensor,
        weighting: Weighting,
        fill_value: float = BLANK_LABEL,
        align_mask: Callable[[tf.Tensor], tf.Tensor] = lambda mask: mask,
    ) -> tf.Tensor:
        """Replaces the labels of masked positions.

        In a group that also has valid positions, they become `padding_label`. If that is unknown,
        they are kept, since the function may recognize its padding by them.

        Args:
            y_true: one tensor of labels.
            weighting: aligned with the predictions.
            fill_value: the replacement for all other masked labels.
            align_mask: makes a mask that is aligned with the predictions broadcast to `y_true`.
        """
        if (valid_mask := weighting.present()) is None:
            return y_true
        fill = tf.cast(fill_value, y_true.dtype)
        if mixed_axes := self.get_mixed_axes(weighting):
            is_valid_group = tf.reduce_any(valid_mask, mixed_axes, keepdims=True)
            if self.padding_label is None:
                valid_mask = is_valid_group
            else:
                padding_label = tf.cast(self.padding_label, y_true.dtype)
                fill = tf.where(align_mask(is_valid_group), padding_label, fill)
        return tf.where(align_mask(valid_mask), y_true, fill)

    def class_factors(
        self, y_true: tf.Tensor, y_pred: tf.Tensor, options: LabelOptions
    ) -> tf.Tensor | None:
        """What the class weights multiply each position's weight by. None stands for 1."""
        return None

    def check_result(self, y_true: tf.Tensor, losses: tf.Tensor) -> assertions.Checks:
        """Checks the labels against what a formula has made of them."""
        return []


@dataclasses.dataclass(frozen=True, kw_only=True)
class Boxes(LabelKind):
    """Labels and predictions are boxes, with their corners on the last axis."""

    pools: bool = True

    def match(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return super().match(y_true, shapes.with_last_axis(y_pred, 4, "a box's corners"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parameters(LabelKind):
    """Each label is one number, and its prediction is `width` numbers that describe it.

    Attributes:
        meaning: what those numbers are, for the error.
        takes_label_for_each: whether each of them may have a label of its own instead.
    """

    width: int
    meaning: str
    takes_label_for_each: bool = False

    def own_axes(self) -> int | None:
        return 1

    def match(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        y_pred = shapes.with_last_axis(y_pred, self.width, self.meaning)
        y_true = tf.cast(y_true, y_pred.dtype)
        if not self.takes_label_for_each or y_true.shape.rank != y_pred.shape.rank:
            return shapes.match_positions(y_true, y_pred), y_pred
        count = size(y_true, -1)
        fits = equal(count, 1) | equal(count, self.width)
        message = f"`y_true` must end in 1 or {self.width} labels. Received:"
        checks = assertions.require_shape(fits, message, count)
        # The first label of each position stands for all in the check of the leading axes.
        first = shapes.match_positions(assertions.after(checks, y_true)[..., :1], y_pred)
        return assertions.after_checking(first, y_true), y_pred
