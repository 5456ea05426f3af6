"""The forms that class labels take: binary labels, one-hot rows and class ids."""

import dataclasses

import tensorflow as tf

from tfweighted._batch import class_ids, shapes
from tfweighted._batch.batch import Batch, LabelOptions
from tfweighted._batch.kinds import BLANK_LABEL, BLANK_PREDICTION, LabelKind, blanked
from tfweighted._core import arguments, assertions
from tfweighted._core.extrema import at_least
from tfweighted._core.tally import Weighting
from tfweighted._core.tensors import size
from tfweighted._core.types import Size

# Rounding may push a probability this far outside [0, 1].
SLACK = 1e-4
# A one-hot or soft row sums to less than this, however it was rounded. A multi-hot row does not.
MOST_MASS = 1.5


def _format_noise_error(lowest: int) -> str:
    """Returns the error for a binary label that is out of range and too fractional for padding."""
    return (
        f"`y_true` must hold labels from {lowest} to 1. Clip labels that noise has moved out of "
        f"that range: `tf.clip_by_value(y_true, {lowest}, 1)`."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Binary(LabelKind):
    """Each element is its own two-class problem, with a label from 0 to 1.

    Attributes:
        signed: whether the negative class may also be called -1.
    """

    has_classes = True

    signed: bool = False

    def clean_labels(
        self, y_true: tf.Tensor, weighting: Weighting, options: LabelOptions
    ) -> tf.Tensor:
        lowest, slack = (-1, 0.0) if self.signed else (0, SLACK)
        message = (
            f"`y_true` must hold labels from {lowest} to 1. Name a padding label in `ignore_class`."
        )
        labels = weighting.keep(y_true, BLANK_LABEL)
        return assertions.bounded(
            labels, lowest - slack, 1 + slack, message, _format_noise_error(lowest)
        )

    def class_factors(
        self, y_true: tf.Tensor, y_pred: tf.Tensor, options: LabelOptions
    ) -> tf.Tensor | None:
        if options.class_weights is None:
            return None
        factors = options.class_weights.get_binary_factors(self.signed, options.ignored_classes)
        # A signed label of -1 names class 0.
        positive = at_least(y_true, 0)
        return positive * factors[1] + (1 - positive) * factors[0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OverClasses(LabelKind):
    """The predictions have one axis with an entry for each class."""

    has_classes = True

    pools: bool = True

    def last_axes(self, rank: int) -> list[int]:
        return shapes.checked_axes(self.axis, rank, several=False)

    def require_choice(self, num_classes: Size) -> assertions.Checks:
        """Refuses a single class, whose probability would be 1 whatever the model does."""
        return assertions.require_shape(
            num_classes > 1,
            "`y_pred` must have two or more classes on its class axis. For one output that says "
            "yes or no, use a binary loss or metric, such as `BinaryCrossentropy`. Classes:",
            num_classes,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class OneHot(_OverClasses):
    """Labels are one-hot or soft rows over the class axis."""

    def match(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        hint = " For class ids, use a sparse loss or metric, or `tf.one_hot`."
        # A trailing 1 would make a single class of such labels.
        if y_true.shape.rank == 1:
            raise ValueError(
                f"`y_true` must have a class axis.{hint} "
                f"Received: y_true.shape={y_true.shape}, y_pred.shape={y_pred.shape}"
            )
        y_true, y_pred = shapes.match_elements(tf.cast(y_true, y_pred.dtype), y_pred, hint)
        (axis,) = self.last_axes(y_pred.shape.rank)
        return assertions.after(self.require_choice(size(y_pred, axis)), y_true), y_pred

    def clean(self, batch: Batch, options: LabelOptions) -> Batch:
        if not batch.weighting.varies_over([-1]):
            return super().clean(batch, options)
        # Where a row is partly masked, its masked classes must not decide which class it has.
        y_true = batch.weighting.keep(batch.y_true)
        whole_rows = Weighting(batch.weighting.weights)
        rows = super().clean(batch._replace(y_true=y_true, weighting=whole_rows), options)
        weighting = rows.weighting.masked(batch.weighting.mask)
        y_pred = blanked(rows.y_pred, BLANK_PREDICTION, weighting, options)
        return rows._replace(y_pred=y_pred, weighting=weighting)

    def has_class(self, y_true: tf.Tensor, label: int) -> tf.Tensor:
        expected, num_classes = "a column of one-hot `y_true`", size(y_true, -1)
        arguments.check(label >= 0, "ignore_class", label, expected)
        message = f"`ignore_class` must be {expected}. Received: ignore_class={label}. Classes:"
        checks = assertions.require_shape(label < num_classes, message, num_classes)
        share = assertions.after(checks, y_true)[..., label : label + 1]
        # A soft row has the class that has its largest share.
        return (share > 0) & tf.reduce_all(share >= y_true, -1, keepdims=True)

    def class_factors(
        self, y_true: tf.Tensor, y_pred: tf.Tensor, options: LabelOptions
    ) -> tf.Tensor | None:
        if options.class_weights is None:
            return None
        table = options.class_weights.table(size(y_pred, -1), y_pred.dtype, options.ignored_classes)
        mass = tf.reduce_sum(y_true, -1, keepdims=True)
        expected = tf.math.divide_no_nan(tf.reduce_sum(y_true * table, -1, keepdims=True), mass)
        # A row of zeros has no class, and keeps its weight.
        return tf.where(tf.equal(mass, 0), tf.ones([], mass.dtype), expected)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Indicators(Binary):
    """Binary labels whose last axis may be classes, as that of one-hot or multi-hot rows is.

    Attributes:
        num_classes: the length of that axis. An ignored label below it names a one-hot column.
    """

    num_classes: int = 0

    def has_class(self, y_true: tf.Tensor, label: int) -> tf.Tensor:
        if not 0 <= label < self.num_classes:
            return super().has_class(y_true, label)
        is_one_hot = tf.reduce_sum(y_true, -1, keepdims=True) <= MOST_MASS
        return OneHot().has_class(y_true, label) & is_one_hot

    def clean_labels(
        self, y_true: tf.Tensor, weighting: Weighting, options: LabelOptions
    ) -> tf.Tensor:
        if self.num_classes:
            message = (
                "`ignore_class` is below the length of the last axis, so it names a column of "
                "one-hot rows, but `y_true` has other rows. If it marks single labels, give "
                "`y_pred` a last axis of 1. Sums of rows:"
            )
            mass = tf.reduce_sum(weighting.keep(y_true), -1, keepdims=True)
            invalid = assertions.out_of_range(mass, 0, MOST_MASS, message)
            return assertions.nan_where(invalid, y_true)
        message = (
            "`y_true` has the shape of `y_pred`, so it must hold labels from 0 to 1; class ids "
            "need scores `[..., classes]`. Name a padding label in `ignore_class`."
        )
        labels = weighting.keep(y_true, BLANK_LABEL)
        return assertions.bounded(labels, -SLACK, 1 + SLACK, message, _format_noise_error(0))


@dataclasses.dataclass(frozen=True, kw_only=True)
class IdPairs(LabelKind):
    """Labels and predictions are both class ids. A batch has its labels as valid int32 ids."""

    num_classes: int

    def match(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return shapes.match_elements(class_ids.widen(y_true, self.num_classes), y_pred, self.hint)

    def clean(self, batch: Batch, options: LabelOptions) -> Batch:
        weighting = self.without_ignored(batch, options)
        ids, invalid = class_ids.check(weighting.keep(batch.y_true), self.num_classes)
        return batch._replace(y_true=ids, weighting=weighting.spoiled(invalid, batch.y_pred.dtype))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassIds(_OverClasses):
    """Labels are class ids. A batch has them as valid int32 ids, without the class axis.

    Attributes:
        num_classes: their number, if the predictions are features that do not show it.
        scores_examples: whether the formula scores whole examples, and weighs the classes itself.
    """

    num_classes: Size | None = None
    scores_examples: bool = False

    def match(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        (axis,) = self.last_axes(y_pred.shape.rank)
        hint = " It holds class ids; for one-hot labels, use a loss or metric that is not sparse."
        y_true = shapes.match_positions(y_true, y_pred, axis, hint)
        num_classes = self._count(y_pred, axis)
        y_true = assertions.after(self.require_choice(num_classes), y_true)
        return class_ids.widen(y_true, num_classes), y_pred

    def clean(self, batch: Batch, options: LabelOptions) -> Batch:
        weighting = self.without_ignored(batch, options)
        num_classes = self._count(batch.y_pred, -1)
        present = weighting.present()
        masks_single_classes = weighting.varies_over([-1])
        if masks_single_classes:
            present = tf.reduce_any(present, -1, keepdims=True)
        ids, invalid = class_ids.check(Weighting(mask=present).keep(batch.y_true), num_classes)
        if masks_single_classes:
            invalid |= class_ids.names_absent_class(ids, weighting.present())
        if self.scores_examples:
            # A flag for each pixel would make the weights of whole examples vary over the pixels.
            invalid = tf.reduce_any(invalid, list(range(1, ids.shape.rank)), keepdims=True)
        elif options.class_weights is not None:
            table = options.class_weights.table(
                num_classes, batch.y_pred.dtype, options.ignored_classes
            )
            weighting = weighting.scaled(tf.gather(table, ids))
        y_pred = blanked(batch.y_pred, BLANK_PREDICTION, weighting, options)
        # An integer cannot be NaN, so under XLA a bad id shows in its weight.
        weighting = weighting.spoiled(invalid, y_pred.dtype)
        return batch._replace(y_true=tf.squeeze(ids, -1), y_pred=y_pred, weighting=weighting)

    def _count(self, y_pred: tf.Tensor, axis: int) -> Size:
        return size(y_pred, axis) if self.num_classes is None else self.num_classes
