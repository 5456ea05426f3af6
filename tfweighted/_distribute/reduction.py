"""From weighted losses to one number that does not depend on how the batch was cut."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfweighted import _context, _jit
from tfweighted._context import ReducedLoss, StepContext
from tfweighted._core import arguments, assertions
from tfweighted._core.tally import DEFAULT, Reduction, Tally, WeightedValues
from tfweighted._core.tensors import convert, widest
from tfweighted._core.terms import AnyTally, CompoundTally, Term, terms_of
from tfweighted._core.types import TensorLike
from tfweighted._core.weights import Names
from tfweighted._distribute import collectives, replicas
from tfweighted._distribute.merging import all_sum_nest, contribution, with_gradient_of

_NAMES = Names("weights", "losses")


class PendingTally(NamedTuple):
    """A tally that is yet to be computed, so that its division can go into the same kernel.

    The fields are what `_jit.run` takes.
    """

    function: Callable[..., AnyTally]
    arguments: Sequence[tf.Tensor | Hashable]
    owner: object

    def compute(self) -> AnyTally:
        return _jit.run(self.function, *self.arguments, owner=self.owner)


@tf.autograph.experimental.do_not_convert
def compute_weighted_loss(
    losses: TensorLike,
    weights: TensorLike | None = None,
    *,
    reduction: str | None = DEFAULT,
    denominator: TensorLike | None = None,
) -> tf.Tensor:
    """Weights and reduces losses. A NaN or inf at weight zero is dropped.

    Inside `strategy.run` the denominator is global: the replicas' values sum to the loss of the
    whole batch, and their gradients to its gradient.

    Args:
        losses: dense or ragged, of any shape. Half precision is computed in float32.
        weights: matched to the leading axes of `losses`.
        reduction: a `Reduction`, or its name.
        denominator: the global denominator, if you know it. Saves the all-reduce.

    >>> float(tfw.compute_weighted_loss([2.0, 4.0, float("nan")], [1, 1, 0]))
    3.0
    """
    chosen = Reduction.of(reduction)
    given = WeightedValues.read(losses, weights, _NAMES, chosen.sees_rows)
    pending = PendingTally(_tally, (chosen, *given), _tally)
    return reduce(pending, chosen, denominator)


def reduce(
    pending: PendingTally,
    reduction: Reduction,
    denominator: TensorLike | None = None,
    name: str = "denominator",
) -> tf.Tensor:
    """Returns this replica's share of the global loss; in an exact step, all of it.

    Args:
        pending: this replica's tally.
        reduction: the reduction that the tally is made under.
        denominator: the global denominator, if the user has given it.
        name: what the user calls that argument.
    """
    context = None if reduction is Reduction.NONE else _context.get_forward_context()
    if denominator is not None:
        denominator = _read_denominator(denominator, name, pending, reduction)
    elif context:
        terms = context.adjust_terms(pending.owner, terms_of(pending.compute()))
        return reduce_in_step(context, terms)
    elif replicas.count() > 1 and reduction is not Reduction.NONE:
        return _share(pending.compute(), name)
    division = (denominator, name, reduction)
    value = _jit.run(_divide, *division, pending.function, *pending.arguments, owner=pending.owner)
    if context is None:
        return value
    return reduce_in_step(context, terms_of(Tally(value, None)), is_divided=True)


def reduce_in_step(context: StepContext, terms: list[Term], is_divided: bool = False) -> tf.Tensor:
    """Returns a loss for user code in an exact step, which may apply any function to it.

    The step averages the micro-batches' scalars, weighted by their examples. So the result has the
    global batch's value, and this micro-batch's gradient divided by its fraction of the examples.
    Until the statistics pass has run, a deferred reduction has the local value instead.

    Args:
        context: that of the micro-batch.
        terms: its terms of the loss.
        is_divided: whether they are sums that a denominator of the user's has divided.
    """
    if context.is_nested:
        if context.is_split or replicas.count() > 1:
            raise ValueError(
                "A loss inside a `tf.function`, `tf.cond` or `tf.while_loop` cannot be merged over "
                "replicas or micro-batches. Move the call out, and select with `tf.where`."
            )
        return _compute_value(terms)
    index, global_sums = len(context.reduced_losses), None
    if statistics := context.statistics:
        if index >= len(statistics.reduced_losses):
            _context.check_same_calls(len(statistics.reduced_losses), index + 1, "loss calls")
        global_sums = statistics.reduced_losses[index], statistics.example_count
    elif not context.defers_reduction and replicas.count() > 1:
        hint = "Take the step directly in the function given to `strategy.run`."
        global_sums = all_sum_nest((terms, context.example_count), hint)
    if global_sums is None:
        value = _compute_value(terms)
    else:
        global_terms, global_count = global_sums
        value = tf.stop_gradient(_compute_value(global_terms))
        factor = tf.cast(tf.math.divide_no_nan(global_count, context.example_count), value.dtype)
        value = with_gradient_of(value, factor * contribution(terms, global_terms))
    if context.tape and not is_divided:
        context.tape.watch(value)
    context.reduced_losses.append(ReducedLoss(terms, None if is_divided else value))
    return value


def weight_by_examples(context: StepContext, scalar: tf.Tensor) -> Term:
    """Returns the term that a user's scalar of one micro-batch adds to the objective."""
    count = tf.cast(context.example_count, scalar.dtype)
    return Term(1.0, Tally(tf.math.multiply_no_nan(scalar, count), count))


def needs_all_reduce(name: str, hint: str) -> bool:
    """Returns whether the function `name`, which needs the global batch, runs on several replicas.

    Raises:
        ValueError: in a micro-batch, which cannot see the others.
    """
    context = _context.get_forward_context()
    if context and context.only_shapes:
        return False
    if context and context.is_split:
        raise ValueError(
            f"`{name}` needs the whole batch, so it cannot run under `micro_batches` or "
            f"`padding_mask`. {hint}"
        )
    return replicas.count() > 1


def _compute_value(terms: list[Term]) -> tf.Tensor:
    tally = CompoundTally(tuple(terms))
    return assertions.nan_if_any(tally.total, tally.result())


def _tally(reduction: Reduction, *tensors: tf.Tensor) -> Tally:
    losses, weighting = WeightedValues(*tensors).weigh(_NAMES)
    return weighting.tally(losses, reduction)


def _read_denominator(
    given: TensorLike, name: str, pending: PendingTally, reduction: Reduction
) -> tf.Tensor:
    arguments.check(reduction.divides, name, given, f"None under reduction='{reduction}'")
    dtype = widest(x.dtype for x in pending.arguments if isinstance(x, tf.Tensor))
    denominator = convert(given, name, dtype)
    arguments.check(denominator.shape.is_compatible_with([]), name, given, "a scalar")
    if not tf.is_tensor(given) and (known := tf.get_static_value(denominator)) is not None:
        lowest, expected = _range_of_denominator(reduction)
        arguments.check(lowest <= known and math.isfinite(known), name, given, expected)
    return denominator


def _range_of_denominator(reduction: Reduction) -> tuple[float, str]:
    # Weights may be negative, and so may their sum. Every other denominator is a count.
    if reduction is Reduction.MEAN_WITH_SAMPLE_WEIGHT:
        return -math.inf, "finite"
    return 0, "finite and not negative"


def _divide(
    denominator: tf.Tensor | None,
    name: str,
    reduction: Reduction,
    tally: Callable[..., AnyTally],
    *tally_arguments: object,
) -> tf.Tensor:
    local = tally(*tally_arguments)
    if isinstance(local, CompoundTally):
        return assertions.nan_if_any(local.total, local.result())
    if denominator is None and reduction is not Reduction.MEAN_WITH_SAMPLE_WEIGHT:
        return local.result()
    if denominator is not None:
        dtype, (lowest, expected) = local.total.dtype, _range_of_denominator(reduction)
        denominator = tf.cast(tf.reshape(denominator, []), dtype)
        bounds = max(lowest, dtype.min), dtype.max
        denominator = assertions.bounded(denominator, *bounds, f"`{name}` must be {expected}.")
        local = local._replace(denominator=denominator)
    return assertions.nan_if_any([local.total], local.result())


def _share(tally: AnyTally, name: str) -> tf.Tensor:
    """Returns an equal part of the global loss that carries this replica's gradient.

    Keras logs a mean of the replicas' values by rows, which only equal parts leave right.
    """
    local = terms_of(tally)
    try:
        whole = all_sum_nest(local, f"Pass the global `{name}=`, or move this call out.")
    except collectives.NoCollectiveError:
        if all(term.tally.denominator is None for term in local):
            # Local sums add up to the global one as they are.
            return tally.result()
        raise
    share = CompoundTally(tuple(whole)).result() / replicas.count()
    return with_gradient_of(share, contribution(local, whole))
