"""From what a user passed to a `Batch`."""

from typing import NamedTuple

import keras
import tensorflow as tf

from tfweighted._batch.batch import Batch, LabelOptions
from tfweighted._batch.kinds import LabelKind
from tfweighted._core import arguments, assertions, keras_settings, ragged
from tfweighted._core.tally import Weighting
from tfweighted._core.tensors import (
    at_rank,
    compute_dtype,
    convert,
    dims,
    fits_float32,
    move_to_end,
)
from tfweighted._core.types import DenseOrRagged, Nest, TensorLike
from tfweighted._core.weights import Names, align


class Inputs(NamedTuple):
    """Dense tensors whose shapes and values have not been checked yet."""

    y_true: tf.Tensor
    y_pred: tf.Tensor
    sample_weight: tf.Tensor | None
    keras_mask: tf.Tensor | None
    # This mask is false where ragged input was padded.
    is_real: tf.Tensor | None
    ragged_weight_axes: int


def read(
    kind: LabelKind,
    y_true: Nest[TensorLike],
    y_pred: TensorLike,
    sample_weight: TensorLike | None,
    keras_mask: DenseOrRagged | None,
    dtype: tf.DType | None = None,
    own_axes: int | None = None,
) -> Inputs:
    """Converts and pads the arguments of a loss or a metric.

    Args:
        dtype: the type to compute in, if it is given. Python floats keep their precision for it.
        own_axes: if the caller treats each position by itself, how many last axes make up one.
            Ragged rows of such positions are joined, and not padded.
    """
    if keras.backend.backend() != "tensorflow" and not tf.is_tensor(y_pred):
        keras_settings.require_tensorflow_backend()
    predictions = convert(y_pred, "y_pred", dtype or tf.float32)
    if predictions.shape.rank is None:
        raise ValueError("`y_pred` must have a known rank. Set it with `tf.ensure_shape`.")
    dtype = dtype or predictions.dtype
    weights = None if sample_weight is None else convert(sample_weight, "sample_weight", dtype)
    if own_axes is not None and _are_ragged_alike(y_true, predictions, own_axes):
        predictions, y_true, weights, keras_mask = ragged.joined(
            y_pred=predictions, y_true=y_true, sample_weight=weights, mask=keras_mask
        )
    (labels, dense_predictions, dense_weights, mask), is_real = kind.densify(
        y_true, dtype, y_pred=predictions, sample_weight=weights, mask=keras_mask
    )
    if _moves_ragged_axis(kind, predictions):
        # `prepare` moves axes only in tensors of full rank, and these share the ragged one.
        rank = predictions.shape.rank
        is_real = at_rank(is_real, rank)
        if isinstance(weights, tf.RaggedTensor) and weights.shape.rank < rank:
            dense_weights = at_rank(dense_weights, rank)
        if isinstance(keras_mask, tf.RaggedTensor):
            mask = at_rank(mask, rank)
    ragged_weight_axes = getattr(weights, "ragged_rank", 0)
    return Inputs(labels, dense_predictions, dense_weights, mask, is_real, ragged_weight_axes)


def prepare(kind: LabelKind, options: LabelOptions, *inputs: tf.Tensor) -> Batch:
    """Checks the fields of an `Inputs`, works out what is absent, and replaces it.

    The axes that `kind.axis` names come last in the result.
    """
    given = Inputs(*inputs)
    if kind.pools and given.y_pred.shape.rank < 2:
        raise ValueError(
            "`y_pred` must have a batch axis and a last axis to compare over; use `y_pred[None]` "
            f"for one example. Received: y_pred.shape={given.y_pred.shape}"
        )
    for labels in tf.nest.flatten(given.y_true):
        for ignored_class in options.ignored_classes:
            _require_room_for_ignored_class(labels.dtype, ignored_class)
    dtype = options.dtype or compute_dtype(given.y_pred.dtype)
    y_true, y_pred = kind.match(given.y_true, tf.cast(given.y_pred, dtype))
    rank = y_pred.shape.rank
    last_axes, pooled_axes = kind.last_axes(rank), kind.pooled_axes(rank)

    def arranged(x: tf.Tensor) -> tf.Tensor:
        """Moves the kind's axes to the end. A tensor of lower rank is taken to lack them."""
        has_all_axes = isinstance(x, tf.Tensor) and x.shape.rank == rank
        return move_to_end(x, last_axes) if has_all_axes else x

    def without_surplus_axis(x: tf.Tensor) -> tf.Tensor:
        """Drops a trailing 1 that would keep weights or a mask from being arranged."""
        is_surplus = kind.axis != -1 and x.shape.rank == rank + 1 and dims(x)[-1] == 1
        return tf.squeeze(x, -1) if is_surplus else x

    y_true, y_pred, weighting = arranged(y_true), arranged(y_pred), Weighting()
    if given.sample_weight is not None:
        weights = without_surplus_axis(given.sample_weight)
        if kind.pools and _has_spare_last_axis(weights, rank, last_axes):
            weights = tf.squeeze(weights, -1)
        keeps_digits = not options.has_gradient and not fits_float32(weights.dtype)
        weights = tf.cast(arranged(weights), tf.float64 if keeps_digits else dtype)
        weighting = Weighting(_align_weights(weights, y_pred, pooled_axes))
    indivisible_axes = [] if kind.has_mask else pooled_axes
    for mask in given.keras_mask, given.is_real:
        if mask is not None:
            mask = arranged(without_surplus_axis(mask))
            weighting = _with_mask(weighting, mask, y_pred, indivisible_axes)
    ignores = bool(options.ignored_classes) or options.ignore_nan
    is_weighted = ignores or any(x is not None for x in (*weighting, options.class_weights))
    batch = Batch(y_true, y_pred, weighting, given.ragged_weight_axes, is_weighted, kind.call_ranks)
    return kind.clean(batch, options)


def _are_ragged_alike(y_true: Nest[TensorLike], y_pred: DenseOrRagged, own_axes: int) -> bool:
    """Whether both are ragged, with no ragged axis among the last `own_axes`."""
    are_ragged = isinstance(y_true, tf.RaggedTensor) and isinstance(y_pred, tf.RaggedTensor)
    return are_ragged and y_pred.flat_values.shape.rank > own_axes


def _moves_ragged_axis(kind: LabelKind, y_pred: DenseOrRagged) -> bool:
    """Whether `kind.axis` names a ragged axis, which `prepare` is going to move to the end."""
    if not isinstance(y_pred, tf.RaggedTensor) or kind.axis == -1:
        return False
    rank = y_pred.shape.rank
    return any(axis % rank <= y_pred.ragged_rank for axis in kind.last_axes(rank))


def _require_room_for_ignored_class(dtype: tf.DType, ignore_class: int) -> None:
    """Refuses an ignored label that half precision would have rounded to another number."""
    if dtype in (tf.float16, tf.bfloat16):
        arguments.check(
            float(dtype.as_numpy_dtype(ignore_class)) == ignore_class,
            "ignore_class",
            ignore_class,
            f"a number that {dtype.name} labels can hold. Pass wider labels; tf-keras "
            "casts them to the type of the predictions, so end such a model in float32",
        )


def _has_spare_last_axis(weights: tf.Tensor, rank: int, class_axes: list[int]) -> bool:
    """Whether weights per position reach the predictions' rank only through a trailing 1."""
    if weights.shape.rank != rank:
        return False
    return dims(weights)[-1] == 1 and dims(weights)[class_axes[0]] != 1


def _align_weights(weights: tf.Tensor, y_pred: tf.Tensor, pooled_axes: list[int]) -> tf.Tensor:
    if not pooled_axes:
        return align(weights, y_pred, Names("sample_weight", "y_pred"))
    first_of_each = [slice(1)] * len(pooled_axes)
    return align(weights, y_pred[..., *first_of_each], Names("sample_weight", "positions(y_pred)"))


def _with_mask(
    weighting: Weighting, mask: tf.Tensor, y_pred: tf.Tensor, pooled_axes: list[int]
) -> Weighting:
    """Adds a mask. The axes that the formula consumes cannot be partly absent."""
    mask = align(tf.cast(mask, tf.bool), y_pred, Names("mask", "y_pred"))
    if not Weighting(mask=mask).varies_over(pooled_axes):
        return weighting.masked(mask)
    present = tf.reduce_any(mask, pooled_axes, keepdims=True)
    partial = present & ~tf.reduce_all(mask, pooled_axes, keepdims=True)
    # A position that is absent for another reason may be partly masked.
    partial = weighting.keep(partial, False)
    checks = assertions.require(
        ~tf.reduce_any(partial),
        "`y_pred` is ragged or masked along an axis that is compared over. Give every "
        "position all of its entries, and pad absent classes with logits of -inf; or give your own "
        "formula an argument `mask`.",
    )
    return weighting.masked(present).spoiled(assertions.after(checks, partial), y_pred.dtype)
