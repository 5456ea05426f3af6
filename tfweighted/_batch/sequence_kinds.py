"""Kinds whose labels are several class ids, with a length of their own."""

import dataclasses
import math

import tensorflow as tf

from tfweighted._batch import class_ids, shapes
from tfweighted._batch.batch import Batch, LabelOptions
from tfweighted._batch.kinds import BLANK_PREDICTION, LabelKind
from tfweighted._core import assertions, ragged
from tfweighted._core.extrema import rows_with_nan
from tfweighted._core.tally import Weighting
from tfweighted._core.tensors import convert, dims, equal, size
from tfweighted._core.types import DenseOrRagged, Nest, TensorLike

# This class stands for no symbol, and pads a transcript.
BLANK = 0
# This fills the short rows of a set of ids. Widened ids of any type can hold it exactly.
NO_LABEL = -(2**24)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Transcripts(LabelKind):
    """Labels are `[B, L]` class ids, which `[B, T, C]` frames spell. Ignored ids are padding."""

    pools: bool = True

    def own_axes(self) -> None:
        return None

    def densify(
        self, y_true: Nest[TensorLike], dtype: tf.DType, **others: DenseOrRagged | None
    ) -> ragged.Padded:
        labels = ragged.densify(y_true=convert(y_true, "y_true", dtype))
        frames = ragged.densify(**others)
        return ragged.Padded(labels.tensors + frames.tensors, frames.is_real)

    def match(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        if y_true.shape.rank not in (2, None) or y_pred.shape.rank != 3:
            raise ValueError(
                "`y_true` must be [batch, labels], and `y_pred` [batch, frames, classes]. "
                f"Received: y_true.shape={y_true.shape}, y_pred.shape={y_pred.shape}"
            )
        y_true = tf.ensure_shape(y_true, [None, None])
        rows = size(y_true, 0), size(y_pred, 0)
        message = "`y_true` and `y_pred` must have the same batch size. Received:"
        y_true = assertions.after(assertions.require_shape(equal(*rows), message, *rows), y_true)
        return class_ids.widen(y_true, size(y_pred, -1)), y_pred

    def ignored_positions(
        self, y_true: tf.Tensor, y_pred: tf.Tensor, options: LabelOptions
    ) -> None:
        return None

    def clean(self, batch: Batch, options: LabelOptions) -> Batch:
        weighting, present = batch.weighting, batch.weighting.present()
        # An example's labels count if any of its frames does.
        of_labels = Weighting(mask=None if present is None else tf.reduce_any(present, 1))
        if (ignored := self.ignored(batch.y_true, options)) is not None:
            of_labels = of_labels.masked(~ignored)
        ids, invalid = class_ids.check(of_labels.keep(batch.y_true, BLANK), size(batch.y_pred, -1))
        y_pred = weighting.keep(batch.y_pred, BLANK_PREDICTION)
        # An integer cannot be NaN, so under XLA a bad id shows in its example's weight.
        weighting = weighting.spoiled(tf.reduce_any(invalid, -1)[:, None, None], y_pred.dtype)
        return batch._replace(y_true=ids, y_pred=y_pred, weighting=weighting)


@dataclasses.dataclass(frozen=True, kw_only=True)
class IdSets(LabelKind):
    """Each position has one class id, or a last axis of several: dense, ragged or sparse.

    A batch has them as int64, with `NO_LABEL` for padding. They need not be classes that exist.
    A class that is masked, or beyond its ragged row, gets a score of NaN. A score that was NaN
    already spoils its position's weight.
    """

    pools: bool = True
    has_mask: bool = True

    def own_axes(self) -> None:
        return None

    def densify(
        self, y_true: Nest[TensorLike], dtype: tf.DType, **others: DenseOrRagged | None
    ) -> ragged.Padded:
        (scores, *rest), is_real = ragged.densify(**others)
        labels = y_true if isinstance(y_true, tf.SparseTensor) else convert(y_true, "y_true")
        if not isinstance(labels, tf.Tensor):
            values = labels.values if isinstance(labels, tf.SparseTensor) else labels.flat_values
            labels = _pad_ids(labels, class_ids.widen(values, size(scores, -1)))
        return ragged.Padded([labels, scores, *rest], is_real)

    def match(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        labels = class_ids.widen(y_true, size(y_pred, -1))
        if labels.shape.rank == y_pred.shape.rank - 1:
            labels = labels[..., None]
        hint = " Or several ids on it."
        # Reducing the ids leaves one value for each position, of which only the shape matters.
        positions = shapes.match_positions(tf.reduce_any(labels > 0, -1), y_pred, hint=hint)
        return assertions.after_checking(positions, labels), y_pred

    def clean(self, batch: Batch, options: LabelOptions) -> Batch:
        labels, scores, weighting = batch.y_true, batch.y_pred, batch.weighting
        classes = Weighting(mask=weighting.mask if weighting.varies_over([-1]) else None)
        is_nan = rows_with_nan(classes.keep(scores))
        scores = classes.keep(scores, math.nan)
        if classes.mask is not None:
            weighting = weighting._replace(mask=tf.reduce_any(weighting.mask, -1, keepdims=True))
        if (ignored := self.ignored(labels, options)) is not None:
            labels = Weighting(mask=~ignored).keep(labels, NO_LABEL)
            if dims(labels)[-1] == 1:
                # A position whose one id is ignored is padding itself.
                weighting = weighting.masked(~ignored)
        labels = weighting.keep(labels, NO_LABEL)
        if labels.dtype.is_floating:
            invalid = tf.reduce_any(class_ids.not_whole(labels), -1, keepdims=True)
            weighting = weighting.spoiled(invalid, batch.y_pred.dtype)
        weighting = weighting.spoiled_where_present(is_nan)
        return batch._replace(y_true=tf.cast(labels, tf.int64), y_pred=scores, weighting=weighting)


def _pad_ids(labels: tf.SparseTensor | tf.RaggedTensor, values: tf.Tensor) -> tf.Tensor:
    if isinstance(labels, tf.SparseTensor):
        return tf.sparse.to_dense(tf.sparse.reorder(labels.with_values(values)), NO_LABEL)
    return labels.with_flat_values(values).to_tensor(NO_LABEL)
