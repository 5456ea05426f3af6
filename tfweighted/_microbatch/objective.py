"""The interface between the passes of a step and what they differentiate."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tfweighted import _context
from tfweighted._compat import patches
from tfweighted._compat.keras_objects import Variable
from tfweighted._context import StepContext
from tfweighted._core import slicing
from tfweighted._core.slicing import Data
from tfweighted._core.tally import Tally
from tfweighted._core.tensors import compute_dtype
from tfweighted._core.terms import Term, weighted_sum
from tfweighted._core.types import Size
from tfweighted._distribute import replicas
from tfweighted._microbatch import keras_losses
from tfweighted._microbatch.partitioning import MicroBatch


class ForwardResult(NamedTuple):
    """What the forward pass over one micro-batch returns.

    Attributes:
        terms: the loss terms, whose sum is differentiated.
        sums: a nest whose tensors are summed over all micro-batches and replicas.
        state: a nest whose tensors are returned as they are. It must be empty in a split batch.
    """

    terms: list[Term]
    sums: Any = ()
    state: Any = ()


class Objective:
    """A loss as a function of a micro-batch. A subclass defines at least `forward`.

    Attributes:
        computes_gradients: false for evaluation.
        loss_scale: multiplies the gradients.
    """

    computes_gradients: bool = True
    loss_scale: float | tf.Tensor = 1.0

    def forward(self, micro_batch: MicroBatch, context: StepContext) -> ForwardResult:
        """Computes the loss terms. It may run several times on one micro-batch."""
        raise NotImplementedError

    def update_metrics(self, context: StepContext) -> None:
        """Runs once for each micro-batch, after the `forward` call that had this context."""

    def get_trainable_variables(self) -> list[Variable]:
        """Returns the variables to differentiate for, which `forward` may have created."""
        return []

    def get_state_variables(self) -> list[Variable]:
        """Returns the variables that `forward` and `update_metrics` are known to leave changed."""
        return []

    def count_examples(self, data: Data) -> Size:
        """Returns the number of valid examples."""
        return slicing.rows(data)


def run_forward(
    objective: Objective, micro_batch: MicroBatch, context: StepContext
) -> ForwardResult:
    """Calls `objective.forward` in `context`, and folds each coefficient into its term."""
    with enter_context(context), keras_losses.reduce_globally():
        result = objective.forward(micro_batch, context)
    context.is_forward = False
    if context.statistics:
        counts = len(context.statistics.reduced_losses), len(context.reduced_losses)
        _context.check_same_calls(*counts, "loss calls")
    return result._replace(terms=[_fold_coefficient(term) for term in result.terms])


@contextlib.contextmanager
def enter_context(context: StepContext) -> Iterator[None]:
    """Activates `context`, with the patches that user code needs on a micro-batch."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(context.activate())
        if tf.executing_eagerly():
            stack.enter_context(patches.EMPTY_REDUCTION.redirect(patches.allow_empty_reduction))
        if context.is_split or replicas.count() > 1:
            # A function that was traced elsewhere would reduce its losses over this data alone.
            stack.enter_context(patches.TRACE_KEY.redirect(patches.separate_traces))
        yield


def _fold_coefficient(term: Term) -> Term:
    """Returns an equal term with the coefficient 1, and scalar tensors of one float dtype."""
    total, denominator = term.tally
    total = _convert_to_scalar(tf.convert_to_tensor(total, dtype_hint=tf.float32))
    total = weighted_sum([term], [tf.cast(total, compute_dtype(total.dtype))])
    if denominator is not None:
        denominator = _convert_to_scalar(tf.cast(denominator, total.dtype))
    return Term(1.0, Tally(total, denominator), term.smooth)


def _convert_to_scalar(x: tf.Tensor) -> tf.Tensor:
    return x if x.shape.rank == 0 else tf.reshape(x, [])
