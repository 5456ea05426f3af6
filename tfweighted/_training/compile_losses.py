"""Applies the losses that were given to `compile`, each to its output."""

from typing import NamedTuple

import tensorflow as tf

from tfweighted._context import StepContext
from tfweighted._core import arguments
from tfweighted._core.tally import Tally
from tfweighted._core.terms import Term, is_zero, terms_of
from tfweighted._distribute import reduction
from tfweighted._training import trackers
from tfweighted._training.targets import Removed, Target, losses_in
from tfweighted._training.trackers import LoggedLoss, LogSpec
from tfweighted.losses import Sum, formula


class OutputLoss(NamedTuple):
    """The loss of one output in one micro-batch.

    Attributes:
        target: the output, with its loss and labels.
        terms: one for each term of a `Sum`, and otherwise one in all.
        scalar: the result of a loss that overrides `__call__`. `terms` is then its mean.
    """

    target: Target
    terms: list[Term]
    scalar: tf.Tensor | None = None

    def reduce(self, context: StepContext) -> tf.Tensor:
        """Returns the loss as a scalar for user code."""
        return reduction.reduce_in_step(context, self.terms) if self.scalar is None else self.scalar

    def get_objective_terms(self, is_in_scalar: bool) -> list[Term]:
        """Returns the terms to differentiate, given whether a user's scalar has this loss in it."""
        coefficient = self.target.coefficient
        if is_zero(coefficient):
            # Whatever the loss is, even NaN, the output gets a gradient of zero, as in Keras.
            values = self.target.member_values or [self.target.output.value]
            zeros = (tf.reduce_sum(getattr(x, "flat_values", x)[:0]) for x in values)
            return [Term(1.0, Tally(zero, None)) for zero in zeros]
        if is_in_scalar:
            return []
        return [x._replace(coefficient=coefficient * x.coefficient) for x in self.terms]

    def to_logged(self, context: StepContext, is_in_scalar: bool) -> LoggedLoss:
        """Returns the loss for the logs. The logged total leaves it out if a scalar has it."""
        target = self.target
        is_sum = isinstance(target.loss, Sum) and self.scalar is None
        term_names = tuple(x.name for x in losses_in(target.loss)) if is_sum else ()
        spec = LogSpec(target.name, 0.0 if is_in_scalar else target.coefficient, term_names)
        if self.scalar is None:
            return LoggedLoss(spec, self.terms, [])
        return trackers.log_scalar(context, self.scalar)._replace(spec=spec)


def compute_output_loss(
    target: Target, dropped: Removed | None, context: StepContext
) -> OutputLoss:
    """Applies an output's loss. `dropped` has the examples that its denominator must also count."""
    loss, inputs = target.loss, (target.y_true, target.output.value, target.weights)
    assert loss is not None
    losses = loss, *losses_in(loss)
    if dropped is not None:
        context.adjustments = {id(x): target.counting(dropped, x) for x in losses}
    try:
        if all(formula.is_built_in(type(x).__call__) for x in losses):
            return OutputLoss(target, context.adjust_terms(loss, terms_of(loss.tally(*inputs))))
        scalar = loss(*inputs)
    finally:
        context.adjustments = {}
    is_scalar = isinstance(scalar, tf.Tensor) and scalar.shape.is_compatible_with([])
    arguments.check(is_scalar, "loss", loss.name, "one whose `__call__` returns a scalar")
    return OutputLoss(target, [reduction.weight_by_examples(context, scalar)], scalar)
