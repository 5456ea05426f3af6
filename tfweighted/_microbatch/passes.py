"""The passes of a step over one replica's batch, and the plan that selects them.

| pass | runs if | returns |
|---|---|---|
| state | a split batch updates a normalizer | its state after each update on the whole batch |
| statistics | a gradient needs sums over the global batch first | those sums |
| gradient | always | the global loss terms, and this replica's gradients |

A single ratio needs no statistics pass: its numerator is differentiated, and divided at the end.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import tensorflow as tf

from tfweighted import _context
from tfweighted._compat import tf_internals
from tfweighted._context import NormalizerHistory, Statistics, StepContext
from tfweighted._core.gradients import leaves
from tfweighted._core.terms import Term
from tfweighted._distribute import merging, replicas
from tfweighted._microbatch import gradients, loop, normalizer_updates, rollback
from tfweighted._microbatch.gradients import Gradients
from tfweighted._microbatch.objective import Objective, enter_context, run_forward
from tfweighted._microbatch.partitioning import MicroBatch, Partition
from tfweighted._microbatch.tracing import DirectFunction, MicroBatchFunction, TracedFunction
from tfweighted._microbatch.xla import XlaPolicy

type NormalizerHistories = dict[int, NormalizerHistory]

_COLLECTIVE_HINT = "Call `accumulate_gradients` directly from the function given to `strategy.run`."


@dataclasses.dataclass(frozen=True)
class Requirements:
    """What must be known of the whole batch before a micro-batch can be differentiated.

    Attributes:
        normalizer_update_count: if it is not 0, the state pass runs.
        needs_denominators: whether the statistics pass runs.
        needs_totals: whether that pass also computes numerators. If not, a graph prunes the model.
    """

    normalizer_update_count: int = 0
    needs_denominators: bool = False
    needs_totals: bool = False


class PassResult(NamedTuple):
    """The result of one micro-batch, or of all. The first fields are those of `ForwardResult`."""

    terms: list[Term]
    sums: Any
    state: Any
    gradients: Gradients
    requirements: Requirements = Requirements()


@dataclasses.dataclass(frozen=True)
class StepPlan:
    """The passes of a step, and how each runs its micro-batches.

    Attributes:
        is_split: whether the replica's batch is split into micro-batches.
        defers_reduction: whether tallies are merged after the forward passes, and not in them.
        is_traced: whether a micro-batch is traced once as a function, which a loop or XLA runs.
            If not, each runs inline: eagerly, or because it has a collective.
        xla: if it is set, XLA compiles that function.
        requirements: selects the passes that precede the gradient pass.
        trial_fn: the function that planning has traced or run, if the gradient pass can reuse it.
    """

    is_split: bool
    defers_reduction: bool
    is_traced: bool = False
    xla: XlaPolicy | None = None
    requirements: Requirements = Requirements()
    trial_fn: MicroBatchFunction[PassResult] | None = None


@tf_internals.as_written
def run_passes(
    objective: Objective, partition: Partition, xla: XlaPolicy | None = None
) -> PassResult:
    """Returns the terms and sums of the global batch, and this replica's gradients."""
    plan = plan_passes(objective, partition, xla)
    histories: NormalizerHistories = {}
    statistics = None
    if plan.requirements.normalizer_update_count:
        histories = run_state_pass(objective, partition, plan)
    if plan.requirements.needs_denominators:
        statistics = run_statistics_pass(objective, partition, plan, histories)
    result = run_gradient_pass(objective, partition, plan, histories, statistics)
    # The totals depend on every check, and a check that raises must leave the old state.
    with tf.control_dependencies([term.tally.total for term in result.terms]):
        normalizer_updates.commit(histories)
    return result


def plan_passes(objective: Objective, partition: Partition, xla: XlaPolicy | None) -> StepPlan:
    """Tries the gradient pass on the first micro-batch, and reads off what it requires."""
    is_split = partition.is_split
    plan = StepPlan(is_split, defers_reduction=is_split)
    if not tf.executing_eagerly() and (is_split or xla):
        traced_plan = StepPlan(is_split, is_split or replicas.count() > 1, True, xla)
        trial_fn = _make_gradient_fn(objective, traced_plan)
        assert isinstance(trial_fn, TracedFunction)
        if trial_fn.try_trace(partition.first):
            requirements = trial_fn.peek(partition.first).requirements
            return dataclasses.replace(
                traced_plan,
                xla=xla if trial_fn.has_only_local_variables() else None,
                requirements=requirements,
                trial_fn=trial_fn if requirements == Requirements() else None,
            )
    if not is_split:
        return plan
    trial_fn = _make_gradient_fn(objective, plan)
    with rollback.record_writes(objective.get_state_variables()) as snapshot:
        requirements = trial_fn.peek(partition.get_inline_micro_batch(0)).requirements
    if requirements == Requirements():
        return dataclasses.replace(plan, trial_fn=trial_fn)
    snapshot.restore()
    return dataclasses.replace(plan, requirements=requirements)


def run_state_pass(
    objective: Objective, partition: Partition, plan: StepPlan
) -> NormalizerHistories:
    """Runs the unsplit batch up to the last normalizer update, and leaves all state unchanged."""
    context = _make_context(objective, partition.unsplit, plan)
    context.update_limit = plan.requirements.normalizer_update_count
    state_variables = objective.get_state_variables()
    with rollback.record_writes(state_variables) as snapshot, normalizer_updates.record(context):
        run_forward(objective, partition.unsplit, context)
    snapshot.restore()
    return context.normalizer_histories


def run_statistics_pass(
    objective: Objective, partition: Partition, plan: StepPlan, histories: NormalizerHistories
) -> Statistics:
    """Sums the tallies over all micro-batches and replicas, and leaves all state unchanged."""

    def compute_statistics(micro_batch: MicroBatch) -> Statistics:
        context = _make_context(objective, micro_batch, plan, histories)
        terms = run_forward(objective, micro_batch, context).terms
        if not plan.requirements.needs_totals:
            terms = [
                x._replace(tally=x.tally._replace(total=tf.zeros([], x.tally.total.dtype)))
                for x in terms
            ]
        return Statistics(terms, [x.terms for x in context.reduced_losses], context.example_count)

    if plan.is_traced:
        # Totals must see the seeds advance from one micro-batch to the next, as gradients will.
        keeps_writes = plan.requirements.needs_totals
        traced_fn = TracedFunction(compute_statistics, bool(plan.xla), not keeps_writes)
        saved = traced_fn.get_non_trainable_variables(partition.first) if keeps_writes else []
        snapshot = rollback.Snapshot(saved)
        local = loop.sum_micro_batches(traced_fn, partition, plan.xla)
    else:
        with rollback.record_writes(objective.get_state_variables()) as snapshot:
            local = loop.sum_micro_batches(DirectFunction(compute_statistics), partition)
    snapshot.restore()
    return merging.map_tensors(tf.stop_gradient, merging.all_sum_nest(local, _COLLECTIVE_HINT))


def run_gradient_pass(
    objective: Objective,
    partition: Partition,
    plan: StepPlan,
    histories: NormalizerHistories,
    statistics: Statistics | None,
) -> PassResult:
    """Runs the forward and the backward pass on each micro-batch, and sums the results."""
    gradient_fn = plan.trial_fn or _make_gradient_fn(objective, plan, histories, statistics)
    result = loop.sum_micro_batches(gradient_fn, partition, plan.xla)
    if not plan.defers_reduction:
        return result
    terms, sums = merging.all_sum_nest((result.terms, result.sums), _COLLECTIVE_HINT)
    result = result._replace(terms=terms, sums=sums)
    if statistics or not result.gradients or terms[0].tally.denominator is None:
        return result
    factor = tf.math.reciprocal_no_nan(terms[0].smoothed().denominator)
    return result._replace(gradients=gradients.scale(factor, result.gradients))


def _differentiate(
    objective: Objective,
    plan: StepPlan,
    histories: NormalizerHistories | None,
    statistics: Statistics | None,
    micro_batch: MicroBatch,
) -> PassResult:
    """Runs one micro-batch of the gradient pass. A trial that lacks a requirement stops early."""
    context = _make_context(objective, micro_batch, plan, histories, statistics)
    with tf.GradientTape(watch_accessed_variables=objective.computes_gradients) as tape:
        terms, sums, state = run_forward(objective, micro_batch, context)
        requirements = _find_missing_requirements(objective, plan, context, terms)
        is_complete = requirements == Requirements()
        if not is_complete and tf.executing_eagerly() and not micro_batch.is_first:
            call_count = len(context.reduced_losses) + context.update_counts.total()
            _context.check_same_calls(0, call_count, "loss calls and normalizer updates")
        # A trace also shows whether the metrics have a collective, and it changes nothing.
        if is_complete or plan.is_traced:
            with tape.stop_recording(), enter_context(context):
                context.flush_writes()
                objective.update_metrics(context)
        if not plan.defers_reduction:
            local_terms = terms
            terms, sums = merging.all_sum_nest((terms, sums), _COLLECTIVE_HINT)
        if not is_complete or not objective.computes_gradients:
            return PassResult(terms, sums, state, [], requirements)
        unit = None
        if not plan.defers_reduction:
            target = merging.contribution(local_terms, terms)
        elif statistics:
            target = merging.contribution(terms, statistics.terms)
        else:
            target, unit = terms[0].tally
    variables = objective.get_trainable_variables()
    result = gradients.compute_gradients(tape, target, variables, objective.loss_scale, unit)
    if replicas.count() > 1 and context.has_counted_examples:
        # A mean over no examples is NaN, but an empty replica must run to join the collectives.
        result = gradients.zero_unless(context.example_count > 0, result)
    return PassResult(terms, sums, state, result)


def _find_missing_requirements(
    objective: Objective, plan: StepPlan, context: StepContext, terms: list[Term]
) -> Requirements:
    """Returns what a forward pass has shown to be necessary, and `context` does not have."""
    update_count = 0 if context.normalizer_histories else context.update_counts.total()
    if context.statistics or not plan.defers_reduction:
        return Requirements(update_count)
    denominators = leaves([term.tally.denominator for term in terms])
    needs_totals = bool(context.reduced_losses) or any(map(tf_internals.is_watched, denominators))
    # With a loss scale, float16 must overflow where it would for the global denominator.
    is_scaled = tf.get_static_value(objective.loss_scale) != 1
    is_single_ratio = len(terms) == 1 and not is_scaled
    needs_denominators = needs_totals or (objective.computes_gradients and not is_single_ratio)
    return Requirements(update_count, needs_denominators, needs_totals)


def _make_gradient_fn(
    objective: Objective,
    plan: StepPlan,
    histories: NormalizerHistories | None = None,
    statistics: Statistics | None = None,
) -> MicroBatchFunction[PassResult]:
    function = functools.partial(_differentiate, objective, plan, histories, statistics)
    return TracedFunction(function, bool(plan.xla)) if plan.is_traced else DirectFunction(function)


def _make_context(
    objective: Objective,
    micro_batch: MicroBatch,
    plan: StepPlan,
    histories: NormalizerHistories | None = None,
    statistics: Statistics | None = None,
) -> StepContext:
    return StepContext(
        functools.partial(objective.count_examples, micro_batch.data),
        plan.is_split,
        plan.defers_reduction,
        statistics=statistics,
        normalizer_histories=histories or {},
        pending_writes=[] if plan.defers_reduction else None,
    )
