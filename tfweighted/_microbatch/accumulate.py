"""The gradient of a whole batch, computed one micro-batch at a time."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import cast

import tensorflow as tf

from tfweighted._compat.keras_objects import Variable
from tfweighted._context import StepContext
from tfweighted._core import arguments, assertions, keras_settings, slicing
from tfweighted._core.gradients import Tensors, leaves
from tfweighted._core.slicing import Data
from tfweighted._core.tally import Tally
from tfweighted._core.terms import AnyTally, CompoundTally, terms_of
from tfweighted._distribute import reduction, replicas
from tfweighted._microbatch import gradients, padding, passes
from tfweighted._microbatch.gradients import Gradients
from tfweighted._microbatch.objective import ForwardResult, Objective, run_forward
from tfweighted._microbatch.padding import Padding, PaddingMask
from tfweighted._microbatch.padding_check import PaddingCheck
from tfweighted._microbatch.partitioning import MicroBatch, Partition

type Addend = AnyTally | tf.Tensor

# The keys are the id of a model's first variable, and then the code of the user's function.
_padding_checks: dict[int, dict[object, PaddingCheck]] = {}


def accumulate_gradients(
    tally_fn: Callable[[Data], Addend | Sequence[Addend]],
    data: Data,
    variables: Sequence[Variable],
    micro_batches: int = 1,
    *,
    loss_scale: float | tf.Tensor = 1.0,
    padding_mask: PaddingMask | None = None,
) -> tuple[tf.Tensor, Gradients]:
    """Returns a batch's loss and gradients, holding one micro-batch's activations at a time.

    Inside `strategy.run` both are this replica's share, so they sum over the replicas to those of
    the global batch, as an optimizer expects.

    Args:
        tally_fn: maps a micro-batch to a `Tally`, to a scalar, or to a list of them whose results
            are added. A scalar is exact as a function of tfweighted losses; whatever else it holds
            counts as a mean over rows. Micro-batches of either may cost one more forward pass.
        data: a nest of tensors that share their first axis.
        variables: trainable variables, which only `tally_fn` may read for this loss.
        micro_batches: how many parts to cut `data` into. May exceed the number of rows.
        loss_scale: multiplies the gradients, for an optimizer that scales the loss.
        padding_mask: maps `data` to a bool `[B, T]` mask of all that counts. The rows are then
            sorted by length, and each tensor with those axes is cut to its micro-batch's longest
            row. For several sequences, return masks in the structure of `data`.

    >>> bias, loss = tf.Variable(9.0), tfw.losses.MeanSquaredError()
    >>> def root_mean_square(y):
    ...     return tf.sqrt(loss(y, bias * tf.ones_like(y)))
    >>> batch = tf.constant([8.0, 8.0, 4.0])
    >>> value, (gradient,) = tfw.accumulate_gradients(root_mean_square, batch, [bias], 2)
    >>> print(f"{value:.3f} {gradient:.3f}")
    3.000 0.778
    """
    count = arguments.positive_integer("micro_batches", micro_batches)
    padding.require_function(padding_mask)
    is_single = hasattr(variables, "dtype")
    arguments.check(not is_single, "variables", variables, "a list, as in `[variable]`")

    def call_tally_fn(micro_batch_data: Data) -> Addend | Sequence[Addend]:
        # If AutoGraph converts the caller, it converts this closure, and so `tally_fn`.
        return tally_fn(micro_batch_data)

    objective, sequences = _FunctionObjective(call_tally_fn, list(variables), loss_scale), None
    if padding_mask:
        data = tf.nest.map_structure(slicing.as_tensor, data)
        sequences = Padding.from_function(padding_mask, data)
        check = _get_padding_check(tally_fn, variables)
        measure = functools.partial(_compute_tallies_and_norms, objective)
        reads_padding = check.run(measure, data, sequences, keras_settings.is_half_precision())
    result = passes.run_passes(objective, Partition(data, count, sequences))
    value = CompoundTally(tuple(result.terms)).result() / replicas.count()
    if padding_mask:
        one = assertions.nan_where(reads_padding, tf.ones([], value.dtype))
        return value * one, gradients.scale(one, result.gradients)
    return value, result.gradients


@dataclasses.dataclass(eq=False)
class _FunctionObjective(Objective):
    """The arguments of `accumulate_gradients`."""

    tally_fn: Callable[[Data], Addend | Sequence[Addend]]
    variables: list[Variable]
    loss_scale: float | tf.Tensor = 1.0

    def forward(self, micro_batch: MicroBatch, context: StepContext) -> ForwardResult:
        result = self.tally_fn(micro_batch.data)
        is_list = isinstance(result, list | tuple) and not isinstance(result, Tally)
        addends = cast(Sequence[Addend], result if is_list else [result])
        valid = all(isinstance(x, AnyTally) or _is_scalar(x) for x in addends)
        expected = "a function that returns `loss.tally(...)`, a float scalar, or a list of those"
        arguments.check(valid and addends, "tally_fn", result, expected)
        terms = [
            terms_of(x) if isinstance(x, AnyTally) else [reduction.weight_by_examples(context, x)]
            for x in addends
        ]
        return ForwardResult([term for addend_terms in terms for term in addend_terms])

    def get_trainable_variables(self) -> list[Variable]:
        return self.variables


def _is_scalar(x: object) -> bool:
    return isinstance(x, tf.Tensor) and x.dtype.is_floating and x.shape.is_compatible_with([])


def _get_padding_check(
    function: Callable[..., object], variables: Sequence[Variable]
) -> PaddingCheck:
    """The check goes by a function's code, since a loop may make a new closure each time."""
    owner = next(iter(variables), PaddingCheck)
    if id(owner) not in _padding_checks:
        weakref.finalize(owner, _padding_checks.pop, id(owner), None)
    checks = _padding_checks.setdefault(id(owner), {})
    return checks.setdefault(getattr(function, "__code__", type(function)), PaddingCheck())


def _compute_tallies_and_norms(objective: Objective, micro_batch: MicroBatch) -> Tensors:
    """Returns what the padding check compares: the tallies, and the norms of the gradients.

    An untrained model has nearly the same loss on any input, but not the same gradients.
    """
    context = StepContext(lambda: 1, is_split=True, defers_reduction=True, pending_writes=[])
    with tf.GradientTape() as tape:
        terms = run_forward(objective, micro_batch, context).terms
        total = CompoundTally(tuple(terms)).result()
    results = leaves(tape.gradient(total, objective.get_trainable_variables()))
    norms = [tf.linalg.global_norm([tf.cast(x, tf.float32)]) for x in results]
    return [*leaves([term.tally for term in terms]), tf.stack([0.0, *norms])]
