"""The true value of a model's loss over an epoch, and those of its parts."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import tensorflow as tf

from tfweighted._context import StepContext
from tfweighted._core.tally import Tally
from tfweighted._core.terms import Term, as_type, is_zero
from tfweighted._distribute import reduction, variables
from tfweighted.metrics.base import Shape
from tfweighted.metrics.values import Mean

# This gives what a tracker adds to the value of its own tally.
type Addend = Callable[[], tf.Tensor]

# A derivative is constant if its variance is below this fraction of its mean square.
_MAX_RELATIVE_VARIANCE = 1e-12


@dataclasses.dataclass(frozen=True, eq=False)
class LogSpec:
    """How a loss appears in the logs.

    Attributes:
        name: its name, or None for what the total has besides the outputs' losses.
        coefficient: what the total multiplies it by.
        term_names: for a `Sum`, the name of each term.
    """

    name: str | None = None
    coefficient: float = 1.0
    term_names: tuple[str, ...] = ()


class InnerTerm(NamedTuple):
    """A term of a loss from which user code has computed a scalar.

    Attributes:
        key: the index of the loss among the reduced ones, and that of the term in the loss.
        term: the term.
        derivative_sum: the scalar's derivative for it, times the number of examples.
    """

    key: tuple[int, int]
    term: Term
    derivative_sum: tf.Tensor


class LoggedLoss(NamedTuple):
    """A loss for the logs. Its tensors are summed over micro-batches and replicas."""

    spec: LogSpec
    terms: list[Term]
    inner_terms: list[InnerTerm]


def log_scalar(context: StepContext, scalar: tf.Tensor) -> LoggedLoss:
    """Returns a user's scalar for the logs. `context.tape` must have recorded it."""
    values = {i: x.value for i, x in enumerate(context.reduced_losses) if x.value is not None}
    derivatives = context.tape.gradient(scalar, values) if values and context.tape else {}
    inner_terms = []
    for i, derivative in derivatives.items():
        for j, term in enumerate(context.reduced_losses[i].terms if derivative is not None else []):
            count = tf.cast(context.example_count, tf.float64)
            weighted = tf.math.multiply_no_nan(
                tf.cast(derivative, tf.float64) * term.coefficient, count
            )
            inner_terms.append(InnerTerm((i, j), term, weighted))
    return LoggedLoss(LogSpec(), [reduction.weight_by_examples(context, scalar)], inner_terms)


class LossTracker(Mean):
    """The value of a tally of its own, plus its `addends`."""

    def __init__(self, name: str, divides: bool = True, smooth: float = 0.0) -> None:
        super().__init__(name)
        self._divides, self._smooth, self._addends = divides, smooth, _Addends()

    def add(self, tally: Tally) -> None:
        """Adds the tally of all replicas."""
        for variable, x in zip((self.total, self.denominator), tally, strict=True):
            if x is not None:
                variable.assign_add(tf.cast(x, tf.float64))

    def reset_state(self) -> None:
        for variable in self.total, self.denominator:
            variable.assign(0.0)

    def _create_variable(self, name: str, shape: Shape, is_sum: bool) -> tf.Variable:
        # Every replica adds the global tally, so reading needs no all-reduce of its own.
        return tf.Variable(
            0.0,
            trainable=False,
            name=name,
            dtype=tf.float64,
            synchronization=tf.VariableSynchronization.ON_READ,
            aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
        )

    def _in_float64(self) -> tf.Tensor:
        total, denominator = map(variables.read_own, (self.total, self.denominator))
        own = Tally(total, denominator + self._smooth if self._divides else None)
        return sum((addend() for addend in self._addends.by_key.values()), own.result())


class _Addends:
    """Holds a tracker's addends where Keras does not look for weights."""

    def __init__(self) -> None:
        self.by_key: dict[Hashable, Addend] = {}


class Trackers:
    """All loss trackers of a model. Each is made by the first step that needs it.

    Attributes:
        logged: the total; each output's loss, if there are several; and each term of a `Sum`.
    """

    def __init__(self, tracker_class: type[LossTracker]) -> None:
        self._tracker_class = tracker_class
        self._by_key: dict[Hashable, LossTracker] = {}
        self.logged: list[LossTracker] = []

    def each(self) -> list[LossTracker]:
        """The trackers, also those that the logs do not show."""
        return list(self._by_key.values())

    def record(
        self, losses: list[LoggedLoss], example_count: tf.Tensor, shows_outputs: bool
    ) -> None:
        """Adds the losses of one global batch."""
        total = self._tracker("total", shown_as="loss")
        for key, (spec, terms, inner_terms) in enumerate(losses):
            if spec.name is None:
                total.add(terms[0].tally)
                self._record_inner_terms(total, "total", inner_terms, example_count)
                continue
            shown_as = f"{spec.name}_loss" if shows_outputs else None
            if spec.term_names:
                tracker = self._tracker(key, shown_as=shown_as)
                prefix = f"{spec.name}_" if shows_outputs else ""
                for i, (name, term) in enumerate(zip(spec.term_names, terms, strict=True)):
                    name = f"{prefix}{name.removesuffix('_loss')}_loss"
                    _include(tracker, term.coefficient, self._fed((key, i), term, name))
            else:
                tracker = self._fed(key, terms[0], shown_as)
            self._record_inner_terms(tracker, key, inner_terms, example_count)
            _include(total, spec.coefficient, tracker)

    def _record_inner_terms(
        self,
        tracker: LossTracker,
        key: Hashable,
        inner_terms: list[InnerTerm],
        example_count: tf.Tensor,
    ) -> None:
        """Lets the tracker of a scalar that is linear in its losses report their exact values."""
        if not inner_terms:
            return
        count, statistics = tf.cast(example_count, tf.float64), []
        for index, term, derivative_sum in inner_terms:
            term_key = key, index, term.tally.denominator is None, term.smooth
            value = tf.cast(term.smoothed().result(), tf.float64)
            sums = value * count, derivative_sum, tf.math.divide_no_nan(derivative_sum**2, count)
            means = [
                self._fed((term_key, i), Term(1.0, Tally(x, count))) for i, x in enumerate(sums)
            ]
            statistics.append([self._fed(term_key, term), *means])
        tracker._addends.by_key["inner_terms"] = functools.partial(
            _compute_linear_offset, statistics
        )

    def _fed(self, key: Hashable, whole: Term, shown_as: str | None = None) -> LossTracker:
        tracker = self._tracker(key, shown_as, whole.tally.denominator is not None, whole.smooth)
        tracker.add(whole.tally)
        return tracker

    def _tracker(
        self, key: Hashable, shown_as: str | None, divides: bool = True, smooth: float = 0.0
    ) -> LossTracker:
        if key not in self._by_key:
            with tf.init_scope():
                name = self._free_name(shown_as or "hidden")
                self._by_key[key] = self._tracker_class(name, divides, smooth)
            if shown_as:
                self.logged.append(self._by_key[key])
        return self._by_key[key]

    def _free_name(self, wanted: str) -> str:
        """Returns the name, numbered as Keras would if it is taken."""
        taken = {tracker.name for tracker in self.logged}
        numbered = (f"{wanted}_{i}" if i else wanted for i in itertools.count())
        return next(candidate for candidate in numbered if candidate not in taken)


def _compute_linear_offset(statistics: list[list[LossTracker]]) -> tf.Tensor:
    """Returns the exact value of a linear scalar minus the mean of its batches; for any other, 0.

    The scalar is linear if each derivative was the same in all batches.
    """
    values = [[tracker._in_float64() for tracker in trackers] for trackers in statistics]
    exact, batch_mean, derivative, mean_square = tf.unstack(tf.stack(values), axis=1)
    is_linear = tf.reduce_all(mean_square - derivative**2 <= _MAX_RELATIVE_VARIANCE * mean_square)
    offset = tf.reduce_sum(tf.math.multiply_no_nan(exact - batch_mean, derivative))
    return tf.where(is_linear, offset, tf.zeros_like(offset))


def _include(tracker: LossTracker, coefficient: float | tf.Tensor, other: LossTracker) -> None:
    if is_zero(coefficient):
        return
    tracker._addends.by_key[id(other)] = lambda: (
        as_type(coefficient, tf.float64) * other._in_float64()
    )
