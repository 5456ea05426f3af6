"""The three steps of every loss: prepare the batch, apply the formula, and sum."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import NamedTuple

import tensorflow as tf

from tfweighted import _batch, _jit
from tfweighted._batch import Batch, Inputs, LabelKind, LabelOptions
from tfweighted._compat import keras_tensors
from tfweighted._core import arguments, assertions
from tfweighted._core.tally import Reduction, Tally, Weighting
from tfweighted._core.tensors import at_rank, dims
from tfweighted._core.terms import AnyTally, CompoundTally, Term
from tfweighted._core.types import Nest, TensorLike
from tfweighted._distribute.reduction import PendingTally
from tfweighted.losses import analysis, formula, masking, pooling
from tfweighted.losses.formula import Formula, Scores


class LossSpec(NamedTuple):
    """The options and the functions of a loss, frozen for one call."""

    name: str
    reduction: Reduction
    label_options: LabelOptions
    # The loss's `call`, and the built-in method that replaces it if the class has one.
    call: Formula
    score_batch: Callable[[Batch], Scores | Tally | None] | None
    # The formula if a user has written it.
    user_formula: Formula | None
    # If the loss is one ratio of sums over the global batch, the addend of its denominator.
    denominator_smooth: float | None
    # Whether the unreduced losses are reduced as Keras reduces the result of `Loss.call`.
    reduces_as_keras: bool
    recovered_activation: keras_tensors.Activation | None
    # Returns the ranks at which Keras would pass `y_true` and `y_pred` to `user_formula`.
    get_keras_ranks: Callable[[tf.Tensor, tf.Tensor], tuple[int, int] | None]
    # The cache of `analysis.analyze_function`, which outlives the call.
    analyzed_kinds: dict[Hashable, LabelKind]
    # The object whose lifetime bounds that of the compiled functions.
    owner: object


class Arguments(NamedTuple):
    """The arguments of one call, converted and padded."""

    kind: LabelKind
    # Whether a built-in formula gets logits in place of the loss's predictions.
    from_logits: bool
    # The logits that Keras's functions should find behind the predictions, in a user's formula.
    logits: tf.Tensor | None
    inputs: Inputs


class _Summing(NamedTuple):
    """The options of a loss's last step, which weighs and sums."""

    reduction: Reduction
    # As in Keras, "sum" and "none" first average this many last axes of a loss per element.
    averaged_axes: int
    name: str
    # Whether the formula is known to exclude the masked elements of an axis that it reduces.
    excludes_masked: bool
    # Whether "mean_with_sample_weight" divides by the weights' sum before they are broadcast.
    sums_given_weights: bool


def read_arguments(
    spec: LossSpec,
    kind: LabelKind,
    y_true: Nest[TensorLike],
    y_pred: TensorLike,
    sample_weight: TensorLike | None,
    logits: tf.Tensor | None,
) -> Arguments:
    """Converts the arguments of a loss, and resolves the label format for them.

    Args:
        spec: the loss.
        kind: its declared label format.
        y_true: the labels.
        y_pred: the predictions.
        sample_weight: the weights.
        logits: the input of the activation that has returned `y_pred`, if the loss uses it.
    """
    mask, options, from_logits = keras_tensors.mask_of(y_pred), spec.label_options, False
    if mask is not None and spec.score_batch:
        sample_weight = keras_tensors.unmasked(sample_weight)
    if logits is not None and spec.user_formula is None:
        # A built-in formula takes the logits instead of the predictions, and a user's beside them.
        y_pred, logits, from_logits = logits, None, True
    is_ragged = isinstance(y_pred, tf.RaggedTensor)
    own_axes = _own_axes(spec, kind, y_true, y_pred) if is_ragged else None
    inputs = _batch.read(kind, y_true, y_pred, sample_weight, mask, options.dtype, own_axes)
    kind = kind.for_inputs(inputs.y_true, inputs.y_pred)
    if options.class_weights is not None and not kind.has_classes:
        expected = "None unless the labels are binary, one-hot or class ids"
        raise arguments.error("class_weight", options.class_weights.as_given(), expected)
    if spec.user_formula is not None:
        kind = _get_analyzed_kind(spec, spec.user_formula, kind, inputs)
    return Arguments(kind, from_logits, logits, inputs)


def _get_analyzed_kind(
    spec: LossSpec, loss_fn: Formula, kind: LabelKind, inputs: Inputs
) -> LabelKind:
    """Returns `kind` with the properties of a user's function, which is analyzed once."""
    labels, options = inputs.y_true, spec.label_options
    tensors = [labels] if isinstance(labels, tf.Tensor) else tf.nest.flatten(labels)
    # A coefficient of zero hides a term, and an axis of length 1 hides what is mixed along it.
    attributes = vars(getattr(inspect.unwrap(loss_fn), "__self__", spec.owner)).values()
    key = (
        kind,
        tuple(x == 0 for x in attributes if isinstance(x, int | float)),
        tuple((x.dtype, x.shape.rank) for x in tensors),
        tuple(length == 1 for length in dims(inputs.y_pred)[1:]),
        inputs.sample_weight is inputs.keras_mask is inputs.is_real is None,
        bool(options.ignored_classes or options.ignore_nan or options.class_weights),
    )
    if key not in spec.analyzed_kinds:
        kind = dataclasses.replace(kind, has_mask=kind.has_mask or formula.takes_mask(loss_fn))
        batch, keras_ranks = _batch.prepare(kind, options, *inputs), None
        if isinstance(labels, tf.Tensor) and labels.shape.rank and inputs.y_pred.shape.rank:
            keras_ranks = spec.get_keras_ranks(labels, inputs.y_pred)
            if keras_ranks == (batch.y_true.shape.rank, batch.y_pred.shape.rank):
                keras_ranks = None
        if keras_ranks or batch.is_weighted:
            kind = analysis.analyze_function(loss_fn, kind, batch, keras_ranks)
        spec.analyzed_kinds[key] = kind
    return spec.analyzed_kinds[key]


def _own_axes(
    spec: LossSpec, kind: LabelKind, y_true: Nest[TensorLike], y_pred: tf.RaggedTensor
) -> int | None:
    """How many last axes make up a position; None if the loss must know each position's row."""
    reduction, own_axes = spec.reduction, kind.own_axes()
    sees_rows = spec.user_formula or spec.score_batch or reduction.sees_rows
    if sees_rows or own_axes is None:
        return None
    # A sum first averages the last axis. Where only the predictions end in 1, that axis is dropped.
    own_axes = own_axes if reduction.divides else 1
    may_lose_axis = y_pred.shape[-1] == 1 and len(getattr(y_true, "shape", ())) < y_pred.shape.rank
    return None if own_axes and may_lose_axis else own_axes


def prepare_and_score(spec: LossSpec, given: Arguments) -> PendingTally:
    """Runs the first two steps, and returns the last one."""
    kind, from_logits, logits, inputs = given
    batch = _prepare(spec, kind, inputs)
    if logits is not None:
        cleaned = _prepare(spec, kind, inputs._replace(y_pred=logits)).y_pred
        y_pred = keras_tensors.with_logits(batch.y_pred, cleaned, spec.recovered_activation)
        batch = batch._replace(y_pred=y_pred)
    if kind.padding_label is None and kind.get_mixed_axes(batch.weighting):
        assert spec.user_formula is not None and kind.separable_rank is not None
        loss_fn = functools.partial(formula.call_with_mask, spec.user_formula, kind.call_ranks)
        weighting = masking.check_independence(loss_fn, batch, kind.separable_rank, spec.name)
        batch = batch._replace(weighting=weighting)

    scores = _score(spec, batch, from_logits)
    if not isinstance(scores, Scores):
        return PendingTally(_ratio, (spec.denominator_smooth, *scores), spec.owner)
    losses = assertions.after(kind.check_result(batch.y_true, scores.losses), scores.losses)
    rank, reduction = losses.shape.rank, spec.reduction
    averages = rank == batch.y_pred.shape.rank and rank > 1 and not reduction.divides
    averages &= not spec.reduces_as_keras
    if kind.pools or averages:
        _require_separate_examples(kind, batch.y_pred.shape.rank)
    averaged_axes = len(kind.last_axes(rank)) if averages else 0
    excludes_masked = kind.has_mask or kind.separable_rank is not None
    sums_given_weights = spec.reduces_as_keras and inputs.sample_weight is not None
    summing = _Summing(reduction, averaged_axes, spec.name, excludes_masked, sums_given_weights)
    return PendingTally(_sum, (summing, losses, *scores.weighting), spec.owner)


def _require_separate_examples(kind: LabelKind, rank: int) -> None:
    """Refuses to reduce over the batch axis, since the result would depend on the cut."""
    mixes_examples = any(axis % rank == 0 for axis in kind.last_axes(rank))
    expected = "other than the batch's, which is the first. Transpose the labels and predictions"
    arguments.check(not mixes_examples, "axis", kind.axis, expected)


def _prepare(spec: LossSpec, kind: LabelKind, inputs: Inputs) -> Batch:
    # In a graph, this step is bound by memory, and plain ops can reuse their inputs' buffers.
    wants_kernel = tf.executing_eagerly() and spec.user_formula is not None
    if wants_kernel and isinstance(inputs.y_true, tf.Tensor):
        return _jit.run(_batch.prepare, kind, spec.label_options, *inputs, owner=spec.owner)
    return _batch.prepare(kind, spec.label_options, *inputs)


def _score(spec: LossSpec, batch: Batch, from_logits: bool) -> Scores | Tally:
    if batch.y_pred.shape.num_elements() != 0:
        return _apply_formula(spec, batch, from_logits)
    # Grappler kills the process on a broadcast product that is empty. So only the shape of the
    # formula's result is used, which lets the graph prune its ops.
    with assertions.deferred():
        scores = _apply_formula(spec, batch, from_logits)
    zero = tf.reduce_sum(batch.y_pred)
    if isinstance(scores, Scores):
        return scores._replace(losses=tf.zeros_like(scores.losses) + zero)
    return Tally(zero, zero)


def _apply_formula(spec: LossSpec, batch: Batch, from_logits: bool) -> Scores | Tally:
    # A user's `call` replaces all that its base class does.
    if not formula.is_built_in(spec.call):
        is_ratio = spec.denominator_smooth is not None
        arguments.check(not is_ratio, "whole_batch", True, "False in a class that overrides `call`")
        losses = formula.check_unreduced(
            formula.call_users(spec.call, batch), batch.y_pred, spec.name
        )
        return Scores(losses, batch.weighting)
    if spec.score_batch and (scores := spec.score_batch(batch)):
        return scores
    recovered = {"from_logits": True} if from_logits else {}
    return Scores(spec.call(batch.y_true, batch.y_pred, **recovered), batch.weighting)


def _ratio(smooth: float, total: tf.Tensor, denominator: tf.Tensor) -> AnyTally:
    """The tally of a loss that is one ratio of sums over the whole batch."""
    tally = Tally(total, denominator)
    return CompoundTally((Term(1.0, tally, smooth),)) if smooth else tally


def _sum(
    summing: _Summing, losses: tf.Tensor, weights: tf.Tensor | None, mask: tf.Tensor | None
) -> Tally:
    """Weighs and sums the losses, which lack the last axes that their formula has pooled."""
    weighting, rank = Weighting(weights, mask), losses.shape.rank
    weighting_rank = max((x.shape.rank for x in weighting if x is not None), default=0)
    pooled_axes = list(range(rank, weighting_rank))
    if weighting.varies_over(pooled_axes):
        weighting = pooling.pool(
            weighting, pooled_axes, summing.name, summing.excludes_masked, losses.dtype
        )
    weighting = weighting.map(lambda x: at_rank(x, rank))
    if summing.sums_given_weights and summing.reduction is Reduction.MEAN_WITH_SAMPLE_WEIGHT:
        total, _ = weighting.tally(losses, Reduction.SUM)
        return Tally(total, tf.reduce_sum(weighting.keep(weighting.weights)))
    if not summing.averaged_axes:
        return weighting.tally(losses, summing.reduction)
    means = weighting.mean_over_last(losses, summing.averaged_axes)
    return Weighting().tally(means, summing.reduction)
