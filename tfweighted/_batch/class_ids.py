"""Checks labels that name classes."""

import math
from typing import NamedTuple

import tensorflow as tf

from tfweighted._core import assertions
from tfweighted._core.types import Size

# Up to here, each float type holds every integer.
_LARGEST_EXACT_ID = {tf.bfloat16: 2**8, tf.float16: 2**11, tf.float32: 2**24}


class CheckedIds(NamedTuple):
    """Int32 class ids, and which were invalid. Those raise, or under XLA have become 0."""

    ids: tf.Tensor
    invalid: tf.Tensor


def widen(labels: tf.Tensor, num_classes: Size) -> tf.Tensor:
    """Casts class ids to a type that can also hold `ignore_class`, refusing rounded ones."""
    if labels.dtype in _LARGEST_EXACT_ID:
        message = (
            f"`y_true` is {labels.dtype.name}, which cannot hold every class id. Pass integer "
            "labels: tf-keras casts float labels to the type of the predictions. Classes:"
        )
        exact = num_classes - 1 <= _LARGEST_EXACT_ID[labels.dtype]
        checks = assertions.require_shape(exact, message, num_classes)
        return assertions.after(checks, tf.cast(labels, tf.float32))
    if labels.dtype in (tf.int32, tf.float64):
        return labels
    return tf.cast(labels, tf.int32 if labels.dtype.size < 4 else tf.int64)


def check(labels: tf.Tensor, num_classes: Size, name: str = "y_true") -> CheckedIds:
    """Checks that the widened argument `name` is whole, and names classes that exist."""
    invalid = assertions.out_of_range(
        labels,
        0,
        tf.cast(num_classes - 1, labels.dtype),
        f"`{name}` has a class id that is out of range: ids run from 0 to the number of classes "
        "minus 1. Give padding a weight of zero, or name its id in `ignore_class`.",
    )
    if labels.dtype.is_floating:
        # Infinite ids are out of range, and one bad id should raise one error.
        invalid |= not_whole(tf.where(invalid, tf.zeros([], labels.dtype), labels), name)
    return CheckedIds(tf.where(invalid, 0, tf.cast(labels, tf.int32)), invalid)


def not_whole(labels: tf.Tensor, name: str = "y_true") -> tf.Tensor:
    """Raises if a float label is NaN or has a fraction. Returns which do, for XLA's sake."""
    infinity = tf.constant(math.inf, labels.dtype)
    fractions = tf.where(tf.math.is_finite(labels), labels - tf.floor(labels), infinity)
    message = f"`{name}` must hold whole class ids; `ignore_nan=True` skips NaN labels. Fractions:"
    return assertions.out_of_range(fractions, 0, 0, message)


def names_absent_class(ids: tf.Tensor, present: tf.Tensor) -> tf.Tensor:
    """Raises if a present row's id names one of its absent classes. Returns which ids do."""
    is_named = tf.equal(ids, tf.range(tf.shape(present)[-1]))
    row_is_present = tf.reduce_any(present, -1, keepdims=True)
    class_is_present = tf.reduce_any(present & is_named, -1, keepdims=True)
    misses = row_is_present & ~class_is_present
    message = "`y_true` has a class id whose entry of `y_pred` is masked, or beyond its ragged row."
    return assertions.after(assertions.require(~tf.reduce_any(misses), message), misses)
