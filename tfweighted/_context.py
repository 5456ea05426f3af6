"""What a step tells the code that it calls through a user's `call` or `compute_loss`."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tfweighted._compat import keras_models
from tfweighted._compat.context import setting
from tfweighted._core.gradients import Tensors
from tfweighted._core.terms import Term
from tfweighted._core.types import Size

_current = contextvars.ContextVar["StepContext | None"]("step_context", default=None)


class Statistics(NamedTuple):
    """The sums over the global batch that the statistics pass returns.

    Attributes:
        terms: the objective's terms.
        reduced_losses: the terms of each loss that user code reduces, in the order of the calls.
        example_count: the number of valid examples.
    """

    terms: list[Term]
    reduced_losses: list[list[Term]]
    example_count: tf.Tensor


class ReducedLoss(NamedTuple):
    """A loss that user code has reduced in one micro-batch.

    Attributes:
        terms: this micro-batch's terms.
        value: the scalar that user code received, or None if that code chose the denominator.
    """

    terms: list[Term]
    value: tf.Tensor | None


class NormalizerHistory(NamedTuple):
    """A normalizer's variables, and their values before the step and after each update."""

    variables: list[tf.Variable]
    values: list[Tensors]


@dataclasses.dataclass(eq=False)
class StepContext:
    """The inputs and the records of one forward pass over one micro-batch.

    Attributes:
        count_examples: returns the number of valid examples of the micro-batch.
        is_split: whether this replica's batch is split into micro-batches.
        defers_reduction: whether the tallies are merged only after the forward pass. If not, the
            micro-batch is the replica's whole batch, and a loss may run an all-reduce.
        only_shapes: whether the pass runs only to build the model and to infer shapes.
        statistics: the result of the statistics pass, once that has run.
        normalizer_histories: the result of the state pass, by the id of the normalizer.
        update_limit: in the state pass, the number of normalizer updates after which it ends.
        pending_writes: the updates of tfweighted metrics, while the pass may still be discarded.
        reduced_losses: records the losses that user code reduces.
        update_counts: records the number of updates, by the id of the normalizer.
        tape: if it is set, it watches the value of each reduced loss.
        adjustments: by the id of a loss, adds the dropped examples to its denominators.
        forward_pass: what an exact model's `compute_loss` and `compute_metrics` delegate to.
        model_output: while a metric is updated, the predictions and their score format.
        is_forward: false once the losses are computed, and the metrics are being updated.
        in_loss_function: true inside a user's unreduced loss function.
    """

    count_examples: Callable[[], Size]
    is_split: bool = False
    defers_reduction: bool = False
    only_shapes: bool = False
    statistics: Statistics | None = None
    normalizer_histories: dict[int, NormalizerHistory] = dataclasses.field(default_factory=dict)
    update_limit: int | None = None
    pending_writes: list[Callable[[], object]] | None = None
    reduced_losses: list[ReducedLoss] = dataclasses.field(default_factory=list)
    update_counts: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    tape: tf.GradientTape | None = None
    adjustments: dict[int, Callable[[list[Term]], list[Term]]] = dataclasses.field(
        default_factory=dict
    )
    forward_pass: Any = None
    model_output: Any = None
    is_forward: bool = True
    in_loss_function: bool = False
    _graph: tf.Graph = dataclasses.field(default_factory=tf.compat.v1.get_default_graph)

    @functools.cached_property
    def example_count(self) -> tf.Tensor:
        """The number of valid examples, as a float."""
        return tf.cast(self.count_examples(), tf.float32)

    @property
    def has_counted_examples(self) -> bool:
        """Whether anything has read `example_count`."""
        return "example_count" in vars(self)

    @property
    def is_nested(self) -> bool:
        """Whether the caller is in a function, branch or loop, which its tensors cannot leave."""
        return tf.compat.v1.get_default_graph() is not self._graph

    def activate(self) -> contextlib.AbstractContextManager[None]:
        """Makes this the calling thread's context, within a scope."""
        return setting(_current, self)

    def adjust_terms(self, loss: object, terms: list[Term]) -> list[Term]:
        """Applies the function that `adjustments` holds for `loss`, if there is one."""
        adjust = self.adjustments.get(id(loss))
        return adjust(terms) if adjust else terms

    def flush_writes(self) -> None:
        """Runs the pending writes. Later ones run at once."""
        writes, self.pending_writes = self.pending_writes or [], None
        for write in writes:
            write()


def get_step_context() -> StepContext | None:
    """Returns the context of the exact step that runs the calling code, if one does."""
    context = _current.get()
    return None if context is None or keras_models.is_only_building() else context


def get_forward_context() -> StepContext | None:
    """Returns that context during the forward pass alone."""
    context = get_step_context()
    return context if context and context.is_forward else None


def is_split() -> bool:
    """Returns whether the calling code computes the loss of one of several micro-batches."""
    context = get_forward_context()
    return context is not None and context.is_split


def get_pending_writes() -> list[Callable[[], object]] | None:
    """Returns the list to which a metric must append its writes, or None if it may write."""
    context = get_forward_context()
    return None if context is None or context.is_nested else context.pending_writes


@contextlib.contextmanager
def enter_loss_function() -> Iterator[None]:
    """Marks a user's unreduced loss function, in which a Keras loss must keep its local value."""
    if (context := _current.get()) is None or context.in_loss_function:
        yield
        return
    context.in_loss_function = True
    try:
        yield
    finally:
        context.in_loss_function = False


def check_same_calls(expected_count: int, actual_count: int, what: str) -> None:
    """Raises `ValueError` unless a micro-batch has as many of `what` as the first."""
    if actual_count != expected_count:
        raise ValueError(
            "With `micro_batches`, every micro-batch must call the same losses in the same order, "
            "also when it is evaluated again. Call them for any data, and select with `tf.where`. "
            f"Expected {expected_count} {what}. Received: {actual_count}"
        )
