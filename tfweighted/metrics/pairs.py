"""One true and one predicted class for each position, from inputs of any form."""

from typing import NamedTuple

import tensorflow as tf

from tfweighted._batch import Batch, Inputs, class_ids, shapes
from tfweighted._batch.class_kinds import MOST_MASS, Binary, ClassIds, IdPairs, OneHot
from tfweighted._core import assertions
from tfweighted._core.extrema import rows_with_nan
from tfweighted._core.tally import Weighting
from tfweighted._core.tensors import dims
from tfweighted._core.types import Size
from tfweighted.metrics import layouts, reductions, sums
from tfweighted.metrics.choices import Truth
from tfweighted.metrics.layouts import Layout
from tfweighted.metrics.scores import DEFAULT_THRESHOLD, ScoreFormat, convert_for_comparison

_SAY_WHICH = "Say which is meant with `sparse_y_true` and `sparse_y_pred`."


class ClassCounts(NamedTuple):
    """The summed weight of each class's right predictions, all its predictions, and its labels."""

    hits: tf.Tensor
    predicted: tf.Tensor
    support: tf.Tensor

    def occurs(self) -> tf.Tensor:
        """Which classes have been a label or a prediction."""
        return tf.not_equal(self.predicted, 0) | tf.not_equal(self.support, 0)


class Form(NamedTuple):
    """A metric's options on the form of its inputs. None leaves the choice to their shapes."""

    num_classes: int | None
    sparse_y_true: bool | None
    sparse_y_pred: bool | None
    axis: int

    def lay_out(self, inputs: Inputs) -> Layout:
        """The layout of these inputs. Its columns are the classes."""
        labels, predictions = layouts.label_dims(inputs), dims(inputs.y_pred)
        (axis,) = shapes.checked_axes(self.axis, max(len(labels), len(predictions), 1), False)
        may_be_scores = self.sparse_y_pred is not True
        is_one_hot = (
            self._looks_one_hot(inputs) if self.sparse_y_true is None else not self.sparse_y_true
        )
        if is_one_hot:
            lacks_axis = len(predictions) < len(labels) or predictions[axis] == 1
            columns = self.num_classes or labels[axis]
            if self.sparse_y_pred or (self.sparse_y_pred is None and lacks_axis):
                return Layout(OneHot(axis=axis), columns, predicts_ids=True)
            is_guess = self.sparse_y_true is None and self.sparse_y_pred is None
            return Layout(OneHot(axis=axis), columns, is_guess=is_guess)
        if may_be_scores and layouts.has_ids_and_scores(inputs, axis):
            return Layout(ClassIds(axis=axis), self.num_classes or predictions[axis])
        num_classes = self.num_classes or 2
        if may_be_scores and num_classes == 2 and inputs.y_pred.dtype.is_floating:
            return Layout(Binary(), 2, predicts_ids=True)
        hint = f" Or `y_pred` must have a score for each class. {_SAY_WHICH}"
        return Layout(IdPairs(num_classes=num_classes, hint=hint), num_classes, predicts_ids=True)

    def _looks_one_hot(self, inputs: Inputs) -> bool:
        """Whether the shapes and types say that the labels are one-hot rows."""
        labels, predictions = dims(inputs.y_true), dims(inputs.y_pred)
        if len(labels) < max(2, len(predictions)) or labels[self.axis] == 1:
            return False
        if len(labels) > len(predictions) or self.sparse_y_pred is False:
            return True
        is_ids = self.sparse_y_pred or not inputs.y_pred.dtype.is_floating
        if is_ids or layouts.is_single_column(inputs):
            return False
        if predictions[self.axis] is None and self.num_classes in (2, None):
            raise ValueError(
                "`y_true` and `y_pred` have one shape, and a last axis of unknown length, which "
                f"may be classes or a sequence of binary labels. {_SAY_WHICH}"
            )
        return self.num_classes in (predictions[self.axis], None)


class Pairs(NamedTuple):
    """Two int32 class ids for each position, and their weighting, all of one rank."""

    truth: tf.Tensor
    predicted: tf.Tensor
    weighting: Weighting

    @classmethod
    def of(cls, batch: Batch, layout: Layout, threshold: float | None) -> "Pairs":
        """Reads a batch whose layout is from `Form.lay_out`."""
        assert layout.columns
        if isinstance(layout.kind, Binary):
            return cls._of_binary(batch, layout.score_format, threshold)
        if isinstance(layout.kind, OneHot):
            batch = _with_one_class_per_row(batch, layout.columns, layout.is_guess)
        if not layout.predicts_ids:
            return cls.of_scores(batch)
        truth, weighting, predicted = batch.y_true, batch.weighting, batch.y_pred
        if isinstance(layout.kind, OneHot):
            truth, weighting = Truth.of(batch)
            # The layout has repeated each predicted id along its row.
            predicted = predicted[..., :1]
        ids, invalid = class_ids.check(weighting.keep(predicted), layout.columns, "y_pred")
        return cls(truth, ids, weighting.spoiled(invalid, tf.float32))

    @classmethod
    def of_scores(cls, batch: Batch) -> "Pairs":
        """Takes the best of each position's scores as its prediction."""
        ids, weighting = Truth.of(batch)
        weighting = weighting.spoiled_where_present(rows_with_nan(batch.y_pred))
        return cls(ids, reductions.argmax(batch.y_pred), weighting)

    @classmethod
    def _of_binary(
        cls, batch: Batch, score_format: ScoreFormat, threshold: float | None
    ) -> "Pairs":
        y_true, weighting = batch.y_true, batch.weighting
        thresholds = [DEFAULT_THRESHOLD if threshold is None else threshold]
        hint = " For ids of more classes, pass `num_classes`."
        y_pred, (threshold,) = convert_for_comparison(batch, score_format, thresholds, hint)
        flags = y_true > 0.5, y_pred > threshold
        truth, predicted = (tf.cast(x, tf.int32) for x in flags)
        is_nan = tf.math.is_nan(y_true) | tf.math.is_nan(y_pred)
        return cls(truth, predicted, weighting.spoiled_where_present(is_nan))

    def matrix(self, num_classes: int) -> tf.Tensor:
        """The summed weight of each pair, with a row for each true class."""
        cells = tf.cast(self.truth, tf.int64) * num_classes + tf.cast(self.predicted, tf.int64)
        return tf.reshape(sums.by_id(cells, self.weighting, num_classes**2), [num_classes] * 2)

    def counts(self, num_classes: Size) -> ClassCounts:
        """The diagonal and the margins of the matrix, in memory for those alone."""
        is_hit = tf.cast(tf.equal(self.truth, self.predicted), tf.int32)
        by_outcome = sums.by_id(self.truth + num_classes * is_hit, self.weighting, 2 * num_classes)
        misses, hits = tf.split(by_outcome, 2)
        predicted = sums.by_id(self.predicted, self.weighting, num_classes)
        return ClassCounts(hits, predicted, hits + misses)


def _with_one_class_per_row(batch: Batch, num_classes: int, is_guess: bool) -> Batch:
    """Checks that each present row of labels names one class."""
    y_true = layouts.with_columns(batch.y_true, num_classes, "y_true")
    mass = batch.weighting.keep(tf.reduce_sum(y_true, -1, keepdims=True), 1)
    message = (
        "`y_true` was read as one-hot rows, but a row does not name one class. If the last axis "
        f"holds positions, it may be ids or binary labels. {_SAY_WHICH} Sums of rows:"
    )
    # A row of zeros is absent if it is sure to be one-hot. Otherwise it shows a wrong guess.
    invalid = assertions.out_of_range(mass, 0.5 if is_guess else 0, MOST_MASS, message)
    return batch._replace(y_true=assertions.nan_where(invalid, y_true))
