"""Checks of Python arguments. Each error names the argument, what it must be, and what came."""

import math
import numbers
from collections.abc import Callable, Collection, Sequence

import numpy as np

# Such an option is one number for all classes, or one for each.
type Floats = float | tuple[float, ...]
# `ignore_class` takes one label, several or none.
type Labels = int | Collection[int] | None


def error(name: str, value: object, expected: str) -> ValueError:
    """The error for an argument that is not valid."""
    return ValueError(f"`{name}` must be {expected}. Received: {name}={value!r}")


def check(valid: object, name: str, value: object, expected: str) -> None:
    """Raises `ValueError` unless an argument is valid."""
    if not valid:
        raise error(name, value, expected)


def number(name: str, value: float, valid: Callable[[float], bool], expected: str) -> float:
    """Returns an argument as a float, if that is `valid`."""
    check(isinstance(value, numbers.Real), name, value, "a number")
    check(valid(float(value)), name, value, expected)
    return float(value)


def fraction(name: str, value: float) -> float:
    """Returns an argument that must be from 0 to 1."""
    return number(name, value, lambda x: 0 <= x <= 1, "from 0 to 1")


def finite(name: str, value: float) -> float:
    """Returns an argument that must be a finite number."""
    return number(name, value, math.isfinite, "finite")


def non_negative(name: str, value: float) -> float:
    """Returns an argument that must be finite and not negative."""
    return number(name, value, lambda x: 0 <= x < math.inf, "zero or positive")


def positive(name: str, value: float) -> float:
    """Returns an argument that must be finite and above zero."""
    return number(name, value, lambda x: 0 < x < math.inf, "positive and finite")


def positive_integer(name: str, value: int) -> int:
    """Returns an argument that must be a whole number from 1."""
    check(isinstance(value, numbers.Integral) and value > 0, name, value, "a positive integer")
    return int(value)


def optional_id(name: str, value: int | None) -> int | None:
    """Returns an argument that must be a whole number from 0, or None."""
    if value is None:
        return None
    check(isinstance(value, numbers.Integral) and value >= 0, name, value, "a class id, or None")
    return int(value)


def labels(name: str, value: Labels) -> int | tuple[int, ...] | None:
    """One label as an int, and several as a tuple: hashable, and fit for JSON."""
    if value is None:
        return None
    if isinstance(value, numbers.Integral):
        return int(value)
    expected = "an integer, several integers, or None"
    if not isinstance(value, Collection) or getattr(value, "ndim", 1) != 1:
        raise error(name, value, expected)
    check(all(isinstance(x, numbers.Integral) for x in value), name, value, expected)
    return tuple(sorted({int(x) for x in value}))


def as_tuple(value: Labels) -> tuple[int, ...]:
    """The labels that an argument names, however many they are."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Collection) else (value,)


def floats(
    name: str, value: float | Sequence[float], low: float = -math.inf, high: float = math.inf
) -> Floats:
    """A number as a float, and a sequence as a tuple of floats: hashable, and fit for JSON."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise error(name, value, "numbers") from None
    check(array.dtype.kind in "biuf" and array.ndim < 2, name, value, "numbers")
    valid = (np.isfinite(array) & (array >= low) & (array <= high)).all()
    check(valid, name, value, f"finite, and from {low} to {high}")
    return tuple(array.astype(float).tolist()) if array.ndim else float(array)
