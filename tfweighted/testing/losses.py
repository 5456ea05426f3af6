"""Checks a loss from the outside."""

import copy
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfweighted._batch.custom_kinds import convert_nest
from tfweighted._compat import keras_tensors
from tfweighted._core import arguments
from tfweighted._core.tally import Reduction, Tally
from tfweighted._core.tensors import at_rank, convert, dims
from tfweighted._core.types import Nest, TensorLike
from tfweighted.losses import WeightedLoss, masking
from tfweighted.losses.base import CLASS_KINDS
from tfweighted.testing import comparison

type Loss = Callable[..., tf.Tensor]


class _Case(NamedTuple):
    """The arguments of one call of a loss."""

    y_true: Nest[tf.Tensor]
    y_pred: tf.Tensor
    weights: tf.Tensor | None

    def map(self, function: Callable[[tf.Tensor], tf.Tensor]) -> "_Case":
        return tf.nest.map_structure(lambda x: x if x is None else function(x), self)


class _Outcome(NamedTuple):
    """A loss's value, and its gradient with respect to the predictions."""

    value: tf.Tensor
    gradient: tf.Tensor


def check_loss(
    loss: Loss,
    y_true: Nest[TensorLike],
    y_pred: TensorLike,
    sample_weight: TensorLike | None = None,
) -> None:
    """Raises `AssertionError` unless a loss is exact on this batch.

    Its value and its gradient must not depend on how the rows are cut into parts, on how much
    padding there is, or on what absent positions hold; and a Keras mask must reach it. The error
    names the property and the size of the difference. An error of the loss itself passes through.

    Args:
        loss: a tfweighted loss or a stock one. Parts of a stock loss are averaged by rows, as
            Keras averages them.
        y_true: dense labels for two or more rows.
        y_pred: dense predictions, for which the loss is finite.
        sample_weight: the weights. If they are per position, padding is also added to each row.
            If not, and your function returns one loss for each entry of the second axis, that axis
            is taken to hold positions.

    >>> y_true, y_pred = [[0.0], [0.0], [0.0]], [[2.0], [4.0], [9.0]]
    >>> tfw.testing.check_loss(tfw.losses.MeanAbsoluteError(), y_true, y_pred, [1, 1, 0])
    >>> tfw.testing.check_loss(keras.losses.MeanAbsoluteError(), y_true, y_pred, [1, 1, 0])
    Traceback (most recent call last):
    AssertionError: The loss's value depends on the amount of padding...
    """
    case = _read(y_true, y_pred, sample_weight)
    try:
        _check_case(loss, case)
    except tf.errors.InvalidArgumentError as error:
        if masking.DEPENDS_ON_MASKED not in error.message:
            raise
        raise AssertionError(error.message) from None


def _check_case(loss: Loss, case: _Case) -> None:
    whole = _differentiate(functools.partial(_call, loss), case)
    if not all(np.isfinite(np.asarray(x, float)).all() for x in whole):
        raise AssertionError(
            f"The loss's value or gradient is not finite. The value is {whole.value}."
        )
    _check_cuts(loss, case, whole)
    _check_padding(loss, case, whole)
    _check_mask(loss, case)
    for _, term in loss._addends() if isinstance(loss, WeightedLoss) else []:
        _check_second_axis(term, case)


def _check_second_axis(loss: WeightedLoss, case: _Case) -> None:
    """Masks positions on axis 1 if a user's function keeps that axis and no weights cover it."""
    has_position_weights = case.weights is not None and dims(case.weights)[1:2] not in ([], [1])
    if has_position_weights or loss._users_formula is None or loss.label_kind in CLASS_KINDS:
        return
    if dims(case.y_pred)[1:2] in ([], [1]) or getattr(loss, "mean_over_rows", False):
        return
    counting_loss = copy.copy(loss)
    counting_loss.reduction = Reduction.SUM_OVER_BATCH_SIZE
    batch_size, length = case.y_pred.shape[:2]
    tally = counting_loss.tally(case.y_true, case.y_pred)
    if isinstance(tally, Tally) and tally.denominator >= batch_size * length:
        weights = np.ones([batch_size, length])
        weights[:, -1] = 0
        # The loss raises if the masked positions change its result.
        loss(case.y_true, case.y_pred, weights)


def _check_cuts(loss: Loss, case: _Case, whole: _Outcome) -> None:
    for stops in _cuts(dims(case.y_pred)[0] or 0):
        parts = _differentiate(functools.partial(_in_parts, loss, stops), case)
        _require_same(parts, whole, f"how the batch is cut (after the rows {stops[:-1]})")


def _check_padding(loss: Loss, case: _Case, whole: _Outcome) -> None:
    """Checks that neither the amount of padding matters, nor what it holds."""
    terms: list[Loss] = (
        [x.loss for x in loss._addends()] if isinstance(loss, WeightedLoss) else [loss]
    )
    reductions = [getattr(term, "weighted_reduction", None) for term in terms]
    counts_padding = Reduction.SUM_OVER_BATCH_SIZE in reductions
    # Where the classes come before the positions, only whole rows line up with their weights.
    by_position = not any(map(_has_inner_class_axis, terms))
    for padded in _paddings(case, by_position):
        outcome = _differentiate(functools.partial(_call, loss), padded)
        if not counts_padding:
            cropped = _Outcome(*map(_crop, outcome, whole))
            _require_same(cropped, whole, "the amount of padding")
        for garbage in math.nan, math.inf, -7777.0:
            spoiled = _spoil(padded, garbage, by_position)
            actual = _differentiate(functools.partial(_call, loss), spoiled)
            _require_same(actual, outcome, f"what absent positions hold ({garbage})")


def _check_mask(loss: Loss, case: _Case) -> None:
    """Checks that a Keras mask, without weights, keeps rows of NaN from the result."""
    padded = next(_paddings(case, by_position=False))
    spoiled = _spoil(padded, math.nan, by_position=False)
    masked = functools.partial(_call_with_mask, loss)
    cause = "masked positions: a Keras mask is lost"
    _require_same(_differentiate(masked, spoiled), _differentiate(masked, padded), cause)


def _has_inner_class_axis(loss: Loss) -> bool:
    source = loss._describe_labels() if isinstance(loss, WeightedLoss) else loss
    return getattr(source, "axis", -1) != -1


def _present(case: _Case, by_position: bool) -> tf.Tensor:
    present = tf.cast(case.weights, tf.bool)
    return present if by_position else tf.reduce_any(present, list(range(1, present.shape.rank)))


def _read(y_true: Nest[TensorLike], y_pred: TensorLike, weights: TensorLike | None) -> _Case:
    predictions = convert(y_pred, "y_pred")
    if not predictions.dtype.is_floating:
        predictions = tf.cast(predictions, tf.float32)
    labels = convert_nest(y_true, predictions.dtype)
    given = None if weights is None else convert(weights, "sample_weight", predictions.dtype)
    for name, value in ("y_true", labels), ("y_pred", predictions), ("sample_weight", given):
        is_dense = not any(isinstance(x, tf.RaggedTensor) for x in tf.nest.flatten(value))
        arguments.check(is_dense, name, value, "dense here. Pad it, and pass weights")
    rows = len(predictions) if predictions.shape.rank else 0
    arguments.check(rows >= 2, "y_pred", predictions.shape, "of two or more rows, to be cut")
    if given is not None:
        # Every row gets weights of its own, so that they can be cut.
        given = at_rank(given, max(given.shape.rank, 1))
        given = tf.broadcast_to(given, [rows, *dims(given)[1:]]) if dims(given)[0] == 1 else given
    return _Case(labels, predictions, given)


def _call(loss: Loss, case: _Case) -> tf.Tensor:
    return loss(*case) if case.weights is not None else loss(case.y_true, case.y_pred)


def _call_with_mask(loss: Loss, case: _Case) -> tf.Tensor:
    y_pred = tf.identity(case.y_pred)
    keras_tensors.set_mask(y_pred, _present(case, by_position=False))
    return loss(case.y_true, y_pred)


def _differentiate(function: Callable[[_Case], tf.Tensor], case: _Case) -> _Outcome:
    with tf.GradientTape() as tape:
        tape.watch(case.y_pred)
        value = function(case)
    gradient = tape.gradient(value, case.y_pred, unconnected_gradients="zero")
    return _Outcome(value, tf.convert_to_tensor(gradient))


def _cuts(rows: int) -> list[list[int]]:
    """Where the parts stop: after the first row, and in thirds."""
    thirds = sorted({rows // 3, 2 * rows // 3, rows} - {0})
    return [[1, rows]] + ([thirds] if thirds != [1, rows] else [])


def _in_parts(loss: Loss, stops: list[int], case: _Case) -> tf.Tensor:
    """The loss of the whole batch, put together from those of its parts."""
    bounds = list(itertools.pairwise([0, *stops]))
    parts = [case.map(operator.itemgetter(slice(start, stop))) for start, stop in bounds]
    reduction = getattr(loss, "reduction", "mean")
    if reduction in (None, "none"):
        return tf.concat([_call(loss, part) for part in parts], 0)
    if isinstance(loss, WeightedLoss):
        tallies = [loss.tally(*part) for part in parts]
        return functools.reduce(lambda a, b: a.merge(b), tallies).result()
    shares = [1 if reduction == "sum" else (stop - start) / stops[-1] for start, stop in bounds]
    return tf.add_n([share * _call(loss, part) for share, part in zip(shares, parts, strict=True)])


def _paddings(case: _Case, by_position: bool) -> Iterator[_Case]:
    """The batch with more rows of weight zero; then, if it can have them, with longer rows."""
    rows = dims(case.y_pred)[0]
    weights = tf.ones([rows], case.y_pred.dtype) if case.weights is None else case.weights

    def doubled(axis: int) -> _Case:
        twice = case.map(lambda x: tf.concat([x, x], axis))
        return twice._replace(weights=tf.concat([weights, tf.zeros_like(weights)], axis))

    yield doubled(0)
    # Only weights that vary along an axis show that it is one of positions, and not of classes.
    if by_position and weights.shape.rank > 1 and (length := dims(weights)[1]) != 1:
        tensors = case.y_pred, *tf.nest.flatten(case.y_true)
        if all(dims(x)[1:2] == [length] for x in tensors):
            yield doubled(1)


def _spoil(case: _Case, garbage: float, by_position: bool) -> _Case:
    """Overwrites the labels and predictions whose weight is zero."""
    spoiled = functools.partial(
        comparison.spoiled, present=_present(case, by_position), garbage=garbage
    )
    return case._replace(
        y_true=tf.nest.map_structure(spoiled, case.y_true), y_pred=spoiled(case.y_pred)
    )


def _crop(x: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    return x[tuple(slice(n) for n in dims(like))]


def _require_same(actual: _Outcome, expected: _Outcome, cause: str) -> None:
    ours, theirs = (
        {"loss's value": x.value, "loss's gradient": x.gradient} for x in (actual, expected)
    )
    for sentence in comparison.differences(ours, theirs, cause, expected.gradient.dtype):
        raise AssertionError(sentence)
