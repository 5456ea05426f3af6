"""Options that have one number per class."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple, SupportsFloat

import numpy as np
import tensorflow as tf

from tfweighted._core import arguments, assertions
from tfweighted._core.arguments import Floats
from tfweighted._core.tensors import equal
from tfweighted._core.types import Size

# JSON turns a dict's keys into strings.
type ClassWeight = Mapping[int, float] | Mapping[str, float] | Sequence[float]


class ClassWeights(NamedTuple):
    """A `class_weight` argument, checked and hashable."""

    factors: tuple[float, ...]
    # The factors are for these classes, and any other has 1. None means a factor for every class.
    classes: tuple[int, ...] | None

    @classmethod
    def of(cls, given: ClassWeight) -> "ClassWeights":
        classes = None
        if isinstance(given, Mapping):
            classes = tuple(label for key in given if (label := _parse_label(key)) is not None)
            expected = "keyed by distinct labels: integers, bools or strings of integers"
            arguments.check(len(set(classes)) == len(given), "class_weight", given, expected)
            given = list(given.values())
        factors = arguments.floats("class_weight", given)
        if not isinstance(factors, tuple):
            raise arguments.error("class_weight", given, "a dict or sequence")
        return cls(factors, classes)

    def as_given(self) -> ClassWeight:
        """A new list or dict."""
        if self.classes is None:
            return list(self.factors)
        return dict(zip(self.classes, self.factors, strict=True))

    def table(
        self, num_classes: Size, dtype: tf.DType, ignored_classes: Sequence[int] = ()
    ) -> tf.Tensor:
        """One factor per class. Each key must be a class id, or one of `ignored_classes`."""
        if self.classes is None:
            return per_class("class_weight", self.factors, num_classes, dtype)
        checks = assertions.require_shape(
            *self._build_check(num_classes, ignored_classes), num_classes
        )
        ids = assertions.after(checks, tf.constant(self.classes, tf.int32)[:, None])
        # An ignored label that is not a class id is written to an extra entry, which is dropped.
        ids = tf.where((ids >= 0) & (ids < num_classes), ids, num_classes)
        ones = tf.ones([num_classes + 1], dtype)
        return tf.tensor_scatter_nd_update(ones, ids, tf.constant(self.factors, dtype))[:-1]

    def flag_unknown_classes(
        self, num_classes: Size, ignored_classes: Sequence[int] = ()
    ) -> tf.Tensor | None:
        """Raises unless the factors are for `num_classes` classes, or for `ignored_classes`.

        Returns:
            None if the check is static. Otherwise whether it failed, since XLA drops assertions.
        """
        is_valid, message = self._build_check(num_classes, ignored_classes)
        if isinstance(is_valid, bool):
            assertions.require_shape(is_valid, message, num_classes)
            return None
        return assertions.after(assertions.require(is_valid, message, num_classes), ~is_valid)

    def _build_check(
        self, num_classes: Size, ignored_classes: Sequence[int]
    ) -> tuple[bool | tf.Tensor, str]:
        """Returns whether the factors fit `num_classes`, and the error message if they do not."""
        if self.classes is None:
            return _build_length_check("class_weight", self.factors, num_classes)
        keys = [key for key in self.classes if key not in ignored_classes]
        key = min(keys) if keys and min(keys) < 0 else max(keys, default=0)
        message = (
            f"`class_weight` has class {key}, which does not exist: class ids run from 0 to the "
            "number of classes minus 1. Remove the key, or name a padding label in `ignore_class`. "
            f"Received: class_weight={reprlib.repr(self.as_given())}. Classes:"
        )
        return key >= 0 and key < num_classes, message

    def get_binary_factors(
        self, signed: bool, ignored_classes: Sequence[int] = ()
    ) -> tuple[float, float]:
        """Returns the factors of the negative and the positive class of a binary loss.

        Args:
            signed: whether the key -1 also names the negative class.
            ignored_classes: other labels that may be keys, without effect.

        Raises:
            ValueError: if a key is not a binary label, or the keys -1 and 0 disagree.
        """
        factors = self._get_factors_by_label()
        labels = (-1, 0, 1) if signed else (0, 1)
        if self.classes is None:
            is_valid, problem = len(factors) == 2, f"but has {len(factors)} entries"
        else:
            invalid_keys = [key for key in factors if key not in (*labels, *ignored_classes)]
            is_valid, problem = not invalid_keys, f"but has the keys {reprlib.repr(invalid_keys)}"
        if not is_valid:
            raise ValueError(
                "`class_weight` must have one entry per class of a binary loss, whose "
                f"labels are {labels}, {problem}. To weight the positives of each output of a "
                "multi-label model, use `tfweighted.losses.BinaryCrossentropy(pos_weight=[...])`. "
                f"Received: class_weight={reprlib.repr(self.as_given())}"
            )
        keys = (-1, 0) if signed and -1 not in ignored_classes else (0,)
        negative = {factors[key] for key in keys if key in factors} or {1.0}
        expected = "equal for the keys -1 and 0, which both name the negative class"
        arguments.check(len(negative) == 1, "class_weight", self.as_given(), expected)
        return negative.pop(), factors.get(1, 1.0)

    def of_labels(self, labels: tf.Tensor) -> tf.Tensor:
        """The factor of each label's nearest class. Any other label, such as padding, has 1."""
        factors = self._get_factors_by_label()
        lowest = min(factors, default=0)
        count = max(factors, default=0) - lowest + 1
        # The table gets a last entry of 1, which all other labels look up.
        table = np.ones(count + 1, np.float32)
        table[[label - lowest for label in factors]] = list(factors.values())
        indices = tf.round(tf.cast(labels, tf.float64)) - lowest
        is_class = (indices >= 0) & (indices < count)
        return tf.gather(table, tf.cast(tf.where(is_class, indices, count), tf.int32))

    def _get_factors_by_label(self) -> dict[int, float]:
        labels = range(len(self.factors)) if self.classes is None else self.classes
        return dict(zip(labels, self.factors, strict=True))


def per_class(name: str, values: Floats, num_classes: Size, dtype: tf.DType) -> tf.Tensor:
    """Returns the option `name` as a tensor: a scalar, or checked to have one entry per class."""
    if not isinstance(values, tuple):
        return tf.convert_to_tensor(values, dtype)
    checks = assertions.require_shape(*_build_length_check(name, values, num_classes), num_classes)
    return assertions.after(checks, tf.constant(values, dtype))


def _build_length_check(
    name: str, values: Sequence[float], num_classes: Size
) -> tuple[bool | tf.Tensor, str]:
    message = f"`{name}` must have one entry per class, but has {len(values)}. Classes:"
    return equal(num_classes, len(values)), message


def _parse_label(key: SupportsFloat | str) -> int | None:
    """Returns the int32 label that a bool, a number or a numeric string names, or else None."""
    try:
        value = float(key)
    except (TypeError, ValueError, OverflowError):
        return None
    return int(value) if value.is_integer() and abs(value) <= tf.int32.max else None
