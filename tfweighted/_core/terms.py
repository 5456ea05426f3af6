"""Objectives that are more than one plain ratio: sums of tallies, and smoothed ones."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tfweighted._core.tally import Tally
from tfweighted._core.tensors import widest

# These are the coefficient and the smoothing of each term, which merging leaves as they are.
_Constants = tuple[tuple[float, float], ...]


class Term(NamedTuple):
    """One addend of an objective: `coefficient · total / (denominator + smooth)`."""

    coefficient: float | tf.Tensor
    tally: Tally
    # This is added once, after all parts have been merged.
    smooth: float = 0.0

    def smoothed(self) -> Tally:
        """The tally, for when nothing more is going to be merged into it."""
        if not self.smooth or self.tally.denominator is None:
            return self.tally
        return Tally(self.tally.total, self.tally.denominator + self.smooth)


@dataclasses.dataclass(frozen=True)
class CompoundTally:
    """The tally of a `Sum`, or of a smoothed score over the batch. It works like a `Tally`."""

    terms: tuple[Term, ...]

    @property
    def total(self) -> list[tf.Tensor]:
        return [term.tally.total for term in self.terms]

    @property
    def denominator(self) -> list[tf.Tensor | None]:
        return [term.tally.denominator for term in self.terms]

    def merge(self, other: "CompoundTally") -> "CompoundTally":
        """Returns the tally of both parts together."""
        if not isinstance(other, CompoundTally) or other._constants() != self._constants():
            raise ValueError(f"`other` must be a tally of the same loss. Received: {other}")
        pairs = zip(self.terms, other.terms, strict=True)
        merged = [ours._replace(tally=ours.tally.merge(theirs.tally)) for ours, theirs in pairs]
        return CompoundTally(tuple(merged))

    def result(self) -> tf.Tensor:
        """Divides each term, and adds them up."""
        return weighted_sum(self.terms, [term.smoothed().result() for term in self.terms])

    def _constants(self) -> _Constants:
        return tuple((term.coefficient, term.smooth) for term in self.terms)

    def __tf_flatten__(self) -> tuple[_Constants, tuple[Tally, ...]]:
        # To `tf.nest`, only the tallies are leaves, so a sum over replicas leaves the rest alone.
        return self._constants(), tuple(term.tally for term in self.terms)

    @classmethod
    def __tf_unflatten__(cls, constants: _Constants, tallies: tuple[Tally, ...]) -> "CompoundTally":
        pairs = zip(constants, tallies, strict=True)
        return cls(tuple(Term(coefficient, x, smooth) for (coefficient, smooth), x in pairs))


AnyTally = Tally | CompoundTally


def terms_of(tally: AnyTally, coefficient: float | tf.Tensor = 1.0) -> list[Term]:
    """The terms of `coefficient` times a tally's result."""
    if isinstance(tally, Tally):
        return [Term(coefficient, tally)]
    return [term._replace(coefficient=coefficient * term.coefficient) for term in tally.terms]


def weighted_sum(terms: Sequence[Term], values: Sequence[tf.Tensor]) -> tf.Tensor:
    """Adds up one value per term, each times its term's coefficient."""
    dtype = widest(value.dtype for value in values)
    addends = []
    for term, value in zip(terms, values, strict=True):
        is_one = isinstance(term.coefficient, float) and term.coefficient == 1
        value = tf.cast(value, dtype)
        addends.append(value if is_one else value * as_type(term.coefficient, dtype))
    return addends[0] if len(addends) == 1 else tf.add_n(addends)


def is_zero(coefficient: float | tf.Tensor) -> bool:
    """Whether a coefficient is the number 0. It may also be a variable, whose value can change."""
    return isinstance(coefficient, numbers.Real) and coefficient == 0


def as_type(x: float | tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """A coefficient as a tensor."""
    # A Python float would lose digits on its way through float32.
    return tf.constant(x, dtype) if isinstance(x, float) else tf.cast(x, dtype)
