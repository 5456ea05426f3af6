"""Labels that only a user's formula understands: any shape, or a nest of tensors."""

import dataclasses
import functools
import numbers
import operator
from collections.abc import Mapping, Sequence

import tensorflow as tf

from tfweighted._batch.batch import Batch, LabelOptions
from tfweighted._batch.kinds import BLANK_LABEL, BLANK_PREDICTION, LabelKind
from tfweighted._core import assertions, ragged
from tfweighted._core.tensors import at_rank, convert, dims, equal, size
from tfweighted._core.types import DenseOrRagged, Nest, TensorLike


@dataclasses.dataclass(frozen=True, kw_only=True)
class Custom(LabelKind):
    """Each tensor of the labels shares with the predictions the leading axes of equal length.

    Attributes:
        casts_labels: whether all labels are cast to the predictions' type, or only float labels.
        checks_result: whether the labels must also share the leading axes of the losses.
    """

    casts_labels: bool = False
    checks_result: bool = True

    def densify(
        self, y_true: Nest[TensorLike], dtype: tf.DType, **others: DenseOrRagged | None
    ) -> ragged.Padded:
        labels = convert_nest(y_true, dtype)
        leaves = tf.nest.flatten(labels)
        named = {
            f"y_true[{i}]" if tf.nest.is_nested(labels) else "y_true": x
            for i, x in enumerate(leaves)
        }
        dense, is_real = ragged.densify(**named, **others)
        labels = tf.nest.pack_sequence_as(labels, dense[: len(leaves)])
        return ragged.Padded([labels, *dense[len(leaves) :]], is_real)

    def match(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        ranks = [x.shape.rank for x in tf.nest.flatten(y_true)]
        if None in ranks or y_pred.shape.rank == 0:
            raise ValueError(
                "Custom labels need known ranks, and `y_pred` a batch axis. Set them with "
                f"`tf.ensure_shape`. Received: {ranks} for y_true, y_pred.shape={y_pred.shape}"
            )
        checks = _require_shared(y_true, y_pred, range(1), "the batch axis of `y_pred`")

        def matched(x: tf.Tensor) -> tf.Tensor:
            needs_cast = self.casts_labels or x.dtype.is_floating
            return assertions.after(checks, tf.cast(x, y_pred.dtype) if needs_cast else x)

        return tf.nest.map_structure(matched, y_true), y_pred

    def ignored_positions(
        self, y_true: tf.Tensor, y_pred: tf.Tensor, options: LabelOptions
    ) -> tf.Tensor | None:
        reasons = []
        for x in tf.nest.flatten(y_true):
            # A narrow integer type might not hold `ignore_class`.
            ignored = self.ignored(x if x.dtype.is_floating else tf.cast(x, tf.int64), options)
            if ignored is not None:
                reasons.append(any_onto(ignored, y_pred))
        return functools.reduce(tf.logical_or, reasons) if reasons else None

    def clean(self, batch: Batch, options: LabelOptions) -> Batch:
        weighting = batch.weighting
        if (ignored := self.ignored_positions(batch.y_true, batch.y_pred, options)) is not None:
            weighting = weighting.masked(~ignored)

        def cleaned(x: tf.Tensor) -> tf.Tensor:
            if x.shape.rank == 0:
                return x
            # An integer may be an index, and 0 is the one that always exists.
            blank = BLANK_LABEL if x.dtype.is_floating else 0
            return self.fill_masked_labels(x, weighting, blank, lambda mask: any_onto(mask, x))

        y_true = tf.nest.map_structure(cleaned, batch.y_true)
        y_pred = weighting.keep(batch.y_pred, BLANK_PREDICTION)
        return batch._replace(y_true=y_true, y_pred=y_pred, weighting=weighting)

    def check_result(self, y_true: tf.Tensor, losses: tf.Tensor) -> assertions.Checks:
        what = "the leading axes of the result of the formula"
        axes = range(1, losses.shape.rank if self.checks_result else 1)
        return _require_shared(y_true, losses, axes, what)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inferred(Custom):
    """One label per element if the shapes agree up to a trailing 1, and custom labels if not."""

    def for_inputs(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> LabelKind:
        custom = Custom(casts_labels=self.casts_labels, checks_result=False)
        if not isinstance(y_true, tf.Tensor):
            return custom
        elements = LabelKind(hint=" For other labels, pass `label_kind`.")
        if y_true.shape.rank is None:
            return elements
        labels, predictions = dims(y_true)[1:], dims(y_pred)[1:]
        if labels[-1:] == [1] and len(labels) == len(predictions) + 1:
            labels = labels[:-1]
        elif predictions[-1:] == [1] and len(predictions) == len(labels) + 1:
            predictions = predictions[:-1]
        # One label beside an unknown number of predictions is likely a class id.
        agree = len(labels) == len(predictions) and all(
            a == b or a is None or (b is None and a != 1)
            for a, b in zip(labels, predictions, strict=True)
        )
        return elements if agree else custom


def convert_nest(labels: Nest[TensorLike], dtype: tf.DType) -> Nest[DenseOrRagged]:
    """Converts each tensor of a nest. A list of numbers, nested or not, is one tensor."""
    if isinstance(labels, Mapping):
        return {key: convert_nest(x, dtype) for key, x in labels.items()}
    if isinstance(labels, list | tuple) and not _is_one_tensor(labels):
        make = getattr(labels, "_make", type(labels))
        return make([convert_nest(x, dtype) for x in labels])
    # Unlike other labels, integers in a list stay integers whatever the type to compute in.
    tensor = convert(labels, "y_true")
    return convert(labels, "y_true", dtype) if tensor.dtype.is_floating else tensor


def _is_one_tensor(labels: Sequence[object]) -> bool:
    """Whether labels are a flat tuple of numbers, or a list of them that may be nested."""
    is_named_tuple = hasattr(labels, "_make")
    if is_named_tuple or any(isinstance(x, Mapping) for x in labels):
        return False
    items = tf.nest.flatten(labels) if isinstance(labels, list) else labels
    return all(isinstance(x, numbers.Number) for x in items)


def _require_shared(
    labels: Nest[tf.Tensor], other: tf.Tensor, axes: range, what: str
) -> assertions.Checks:
    """Checks that each tensor of the labels is as long as `other` on those of `axes` it has."""
    checks: list[tf.Operation] = []
    for x in tf.nest.flatten(labels):
        message = (
            f"`y_true` must share {what}, so that each position has its own labels. Reshape it, "
            f"or reduce more axes in the formula. Received: {x.shape} beside {other.shape}"
        )
        for axis in range(axes.start, min(axes.stop, x.shape.rank)):
            fits = equal(size(x, axis), size(other, axis))
            if axis > 0:
                # An axis of length 1, such as that of a single output, holds no positions.
                fits |= equal(size(other, axis), 1)
            checks += assertions.require_shape(fits, message)
    return checks


def any_onto(flags: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
    """Makes bool flags broadcast to `target`. Over the axes that are not shared, any one counts."""
    rank = target.shape.rank
    if surplus := list(range(rank, flags.shape.rank)):
        flags = tf.reduce_any(flags, surplus)
    flags = at_rank(flags, rank)
    # An axis is shared if its length agrees, and so did those of all axes before it.
    agreements: list[bool | tf.Tensor] = []
    for axis in range(1, rank):
        if dims(flags)[axis] == 1:
            continue
        agreements.append(equal(size(flags, axis), size(target, axis)))
        shared = functools.reduce(operator.and_, agreements)
        pooled = tf.reduce_any(flags, axis, keepdims=True)
        if isinstance(shared, bool):
            flags = flags if shared else pooled
        else:
            # Only the run shows whether the axis is shared, so a slice gives it its length.
            length = tf.where(shared, size(flags, axis), 1)
            flags = tf.where(shared, flags, pooled)[*[slice(None)] * axis, :length]
    return flags
