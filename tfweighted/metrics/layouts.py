"""Tells from the static shapes of a metric's inputs what their axes mean."""

from typing import NamedTuple

import tensorflow as tf

from tfweighted import _batch
from tfweighted._batch import Batch, Inputs, LabelKind, LabelOptions
from tfweighted._batch.class_kinds import ClassIds, Indicators, OneHot
from tfweighted._core import assertions
from tfweighted._core.tensors import dims, equal, size
from tfweighted.metrics.scores import RAW, ScoreFormat


class Layout(NamedTuple):
    """How a metric reads one batch.

    Attributes:
        kind: how the labels relate to the predictions.
        columns: the number of classes or outputs, if the state has a column for each.
        is_single_column: whether every element is a position, so that a last axis of 1 is added.
        predicts_ids: whether the predictions are class ids, and have no column for each class.
        is_guess: whether one-hot rows were told from ids by their shape alone.
        dtype: the type to compute in, or None for the one that suits the predictions.
        score_format: whether the predictions are raw scores, probabilities or logits.
    """

    kind: LabelKind
    columns: int | None = None
    is_single_column: bool = False
    predicts_ids: bool = False
    is_guess: bool = False
    dtype: tf.DType | None = None
    score_format: ScoreFormat = RAW

    def with_score_format(self, score_format: ScoreFormat) -> "Layout":
        """Returns this layout with `score_format`, whose axis refers to the prepared batch."""
        if self.is_single_column and score_format.name == "softmax":
            score_format = score_format._replace(axis=score_format.axis - 1)
        return self._replace(score_format=score_format)

    def prepare(self, options: LabelOptions, *inputs: tf.Tensor) -> Batch:
        """The batch, with its columns on the last axis."""
        given = Inputs(*inputs)
        if self.predicts_ids and isinstance(self.kind, OneHot):
            given = given._replace(y_pred=_repeated_over_rows(given, self.kind))
        batch = _batch.prepare(self.kind, options._replace(dtype=self.dtype), *given)
        if self.is_single_column:
            y_true, y_pred = batch.y_true[..., None], batch.y_pred[..., None]
            batch = Batch(y_true, y_pred, batch.weighting.map(lambda x: x[..., None]))
        if self.columns is None or self.predicts_ids:
            return batch
        y_pred = with_columns(batch.y_pred, self.columns, "y_pred")
        return batch._replace(y_true=assertions.after_checking(y_pred, batch.y_true), y_pred=y_pred)


def with_columns(x: tf.Tensor, columns: int, name: str) -> tf.Tensor:
    """Returns the argument `name`, checked to have as many columns as the state."""
    message = (
        f"`{name}` must have {columns} classes or outputs, as the metric's state has. If its last "
        "axis is a sequence of single outputs, append an axis of 1. Received:"
    )
    checks = assertions.require_shape(equal(size(x, -1), columns), message, size(x, -1))
    return tf.ensure_shape(assertions.after(checks, x), [*dims(x)[:-1], columns]) if checks else x


def has_ids_and_scores(inputs: Inputs, axis: int = -1) -> bool:
    """Whether the predictions have a class axis that the labels lack."""
    labels, predictions = label_dims(inputs), dims(inputs.y_pred)
    if len(predictions) < 2 or predictions[axis] == 1:
        return False
    is_column = len(labels) == len(predictions) and labels[axis] == 1
    return is_column or len(labels) == len(predictions) - 1


def is_single_column(inputs: Inputs, ranks_rows: bool = False) -> bool:
    """Whether labels and predictions of one shape lack an axis of classes or outputs.

    Args:
        inputs: the metric's inputs.
        ranks_rows: whether the metric compares along the last axis, even a ragged one.
    """
    predictions = dims(inputs.y_pred)
    if len(predictions) < 2 or predictions[-1] == 1 or len(label_dims(inputs)) > len(predictions):
        return True
    ends_ragged = inputs.is_real is not None and inputs.is_real.shape.rank == len(predictions)
    return ends_ragged and not ranks_rows


def of_scores(inputs: Inputs, options: LabelOptions, ranks_rows: bool = False) -> Layout:
    """The layout of class ids with scores, of one-hot or multi-hot rows, or of binary labels."""
    if has_ids_and_scores(inputs):
        return Layout(ClassIds(), dims(inputs.y_pred)[-1])
    if is_single_column(inputs, ranks_rows):
        return Layout(Indicators(), 1, is_single_column=True)
    columns = dims(inputs.y_pred)[-1]
    # The kind learns only as much of the width as `ignore_class` needs to name its columns, so that
    # batches of any width share a kernel.
    widths = [label + 1 for label in options.ignored_classes if 0 <= label < (columns or 0)]
    return Layout(Indicators(num_classes=max(widths, default=0)), columns)


def by_output(layout: Layout, inputs: Inputs, known: int | None) -> Layout:
    """Adds a column for each entry of the last axis, or as many as the state is `known` to have."""
    is_single = is_single_column(inputs)
    columns = known or (1 if is_single else dims(inputs.y_pred)[-1])
    return layout._replace(columns=columns, is_single_column=is_single)


def label_dims(inputs: Inputs) -> list[int | None]:
    """The static shape of the labels."""
    if inputs.y_true.shape.rank is None:
        raise ValueError(
            "`y_true` must have a known rank, which tells class ids from one-hot rows. Set it with "
            "`tf.ensure_shape`."
        )
    return dims(inputs.y_true)


def _repeated_over_rows(inputs: Inputs, kind: OneHot) -> tf.Tensor:
    """Gives predicted ids the shape of their one-hot labels."""
    (axis,) = kind.last_axes(inputs.y_true.shape.rank)
    ids = inputs.y_pred
    if ids.shape.rank < inputs.y_true.shape.rank:
        ids = tf.expand_dims(ids, axis)
    message = "`y_pred` must hold one class id for each one-hot row of `y_true`. Ids in a row:"
    checks = assertions.require_shape(equal(size(ids, axis), 1), message, size(ids, axis))
    repeats = [1] * ids.shape.rank
    repeats[axis] = size(inputs.y_true, axis)
    return tf.tile(assertions.after(checks, ids), repeats)
