"""Determines how a user-defined loss function treats shapes and masked positions.

The function runs on small synthetic batches, without its side effects on variables. Whatever
cannot be demonstrated there leaves the label format as it is.
"""

import contextlib
import contextvars
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from concurrent import futures

import numpy as np
import tensorflow as tf

from tfweighted._batch import Batch, LabelKind
from tfweighted._batch.custom_kinds import Custom, any_onto
from tfweighted._batch.sequence_kinds import Transcripts
from tfweighted._core import assertions
from tfweighted._core.gradients import Tensors
from tfweighted._core.tally import Weighting
from tfweighted._core.tensors import at_rank, dims
from tfweighted._core.types import Nest
from tfweighted.losses import formula, masking
from tfweighted.losses.formula import Formula

# The ranking losses of keras-rs and TF-Ranking skip items with this label.
_RANKING_PADDING_LABEL = -1
# The length of an axis whose length is unknown.
_SYNTHETIC_LENGTH = 5
# Short lists need many examples to show a dependence, and large examples need few.
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE, _ELEMENT_COUNT = 6, 96, 4096


def analyze_function(
    loss_fn: Formula, kind: LabelKind, batch: Batch, keras_ranks: tuple[int, int] | None
) -> LabelKind:
    """Returns `kind` with the `call_ranks`, `separable_rank` and `padding_label` of a function.

    Args:
        loss_fn: the user's function.
        kind: the label format.
        batch: a prepared batch, of which only the shapes, the dtypes and `is_weighted` are read.
        keras_ranks: the ranks of `y_true` and `y_pred` in Keras, if those of `batch` differ.
    """
    example_size = math.prod(n or _SYNTHETIC_LENGTH for n in dims(batch.y_pred)[1:])
    synthetic_size = min(max(_ELEMENT_COUNT // example_size, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)

    def run_analysis(analyze: Callable[[Batch], LabelKind], default: LabelKind) -> LabelKind:
        def analyze_size(batch_size: int) -> LabelKind:
            return analyze(_make_synthetic_batch(batch, default, batch_size, seed=0))

        # A new thread has no graph, tape, strategy or step, so it cannot affect the caller's.
        with futures.ThreadPoolExecutor(1) as executor:
            # The second size is for a function that accepts only the batch size of the data.
            for batch_size in filter(None, [synthetic_size, dims(batch.y_pred)[0]]):
                future = executor.submit(contextvars.Context().run, analyze_size, batch_size)
                if future.exception() is None:
                    return future.result()
        return default

    if keras_ranks:
        kind = run_analysis(functools.partial(_analyze_ranks, loss_fn, kind, keras_ranks), kind)
    if batch.is_weighted:
        kind = run_analysis(functools.partial(_analyze_masking, loss_fn, kind), kind)
    return kind


def _analyze_ranks(
    loss_fn: Formula, kind: LabelKind, keras_ranks: tuple[int, int], batch: Batch
) -> LabelKind:
    """Selects `keras_ranks`, unless the function is meaningful only at the ranks of the batch.

    That is so if it raises, if it broadcasts labels `[B]` against predictions `[B, 1]`, or if it
    reduces the last axis of a vector, which is the batch axis.
    """

    def measure_graph(call_ranks: tuple[int, int] | None) -> tuple[bool, int]:
        inputs = batch._replace(call_ranks=call_ranks)
        graph = _trace(lambda: [formula.call_users(loss_fn, inputs)], []).graph
        tensors = [x for op in graph.get_operations() if op.inputs for x in op.outputs]
        # Two vectors cannot broadcast, so a larger tensor is the function's intention.
        sizes = [0] if keras_ranks == (1, 1) else [x.shape.num_elements() or 0 for x in tensors]
        return graph.outputs[0].shape.rank == 0, max(sizes, default=0)

    scalar_and_size = measure_graph(keras_ranks)
    # User code may reject the ranks of the batch with any exception type.
    with contextlib.suppress(Exception):
        if measure_graph(None) < scalar_and_size:
            return kind
    return dataclasses.replace(kind, call_ranks=keras_ranks)


def _analyze_masking(loss_fn: Formula, kind: LabelKind, synthetic: Batch) -> LabelKind:
    """Finds the leading axes that the function does not mix, and how to mask along the others."""
    compute_losses = functools.partial(formula.call_with_mask, loss_fn, kind.call_ranks)
    y_true, y_pred = synthetic.y_true, synthetic.y_pred
    rank, batch_size = y_pred.shape.rank, len(y_pred)
    alternative = _make_synthetic_batch(synthetic, kind, batch_size, seed=1)
    # Beside a `mask` argument, such labels may have a length of their own that agrees by chance.
    keeps_labels = kind.has_mask and isinstance(kind, Custom | Transcripts)
    all_valid = tf.ones_like(y_pred, tf.bool)
    evaluate = _make_deterministic(compute_losses, y_true, y_pred, all_valid)
    losses = evaluate(y_true, y_pred, all_valid)
    is_repeatable = np.array_equal(losses, evaluate(y_true, y_pred, all_valid), equal_nan=True)
    if not is_repeatable or losses.shape[:1] != [batch_size]:
        return kind

    def is_separable(mask_rank: int) -> bool:
        valid_mask = _make_mask(y_pred, mask_rank)
        labels = y_true if keeps_labels else _fill_masked(y_true, valid_mask, alternative.y_true)
        predictions = _fill_masked(y_pred, valid_mask, alternative.y_pred)
        full_mask = tf.broadcast_to(valid_mask, y_pred.shape)
        pair = evaluate(y_true, y_pred, full_mask), evaluate(labels, predictions, full_mask)
        return _are_close([[masking.select_valid(x, valid_mask) for x in pair]])

    position_rank = rank - len(kind.pooled_axes(rank))
    separable_rank = next((i for i in range(position_rank, 0, -1) if is_separable(i)), 0)
    if separable_rank == position_rank:
        return kind
    kind = dataclasses.replace(kind, separable_rank=separable_rank)
    if kind.pools or not _skips_label(compute_losses, synthetic, separable_rank):
        return kind
    return dataclasses.replace(kind, padding_label=_RANKING_PADDING_LABEL)


def _skips_label(loss_fn: masking.MaskedLossFunction, batch: Batch, axis: int) -> bool:
    """Returns whether positions with the ranking padding label have no effect."""
    valid_mask = _make_mask(batch.y_pred, batch.y_pred.shape.rank)

    def add_padding(labels: tf.Tensor) -> tf.Tensor:
        if labels.dtype.is_floating and labels.shape == batch.y_pred.shape:
            # Labels on both sides of the padding label tell skipping it from ranking it last.
            offsets = tf.cast(np.resize([0, 0, 0, -3], len(labels)), labels.dtype)
            labels += at_rank(offsets, labels.shape.rank)
        return _fill_masked(labels, valid_mask, tf.cast(_RANKING_PADDING_LABEL, labels.dtype))

    inputs = tf.nest.map_structure(add_padding, batch.y_true), batch.y_pred, valid_mask

    def compare(y_true: Nest[tf.Tensor], y_pred: tf.Tensor, mask: tf.Tensor) -> list[Tensors]:
        by_length = masking.compare_padding_lengths(loss_fn, y_true, y_pred, mask, axis)
        return [masking.compare_fill_values(loss_fn, y_true, y_pred, mask), *by_length]

    pairs = _make_deterministic(compare, *inputs)(*inputs)
    has_finite_losses = all(np.isfinite(x).all() for x in tf.nest.flatten(pairs))
    return len(pairs) > 1 and has_finite_losses and _are_close(pairs)


def _are_close(pairs: Sequence[Sequence[tf.Tensor]]) -> bool:
    """Compares the finite losses. Synthetic inputs may lie outside the function's domain."""
    return not any(
        tf.reduce_any(masking.find_mismatches(a, b) & tf.math.is_finite(a - b)) for a, b in pairs
    )


def _make_synthetic_batch(batch: Batch, kind: LabelKind, batch_size: int, seed: int) -> Batch:
    """Returns random probabilities, with binary labels in half of the examples and grades else."""
    rng = np.random.default_rng(seed)

    def get_shape(x: tf.Tensor) -> list[int]:
        return [batch_size, *(n or _SYNTHETIC_LENGTH for n in dims(x)[1:])][: x.shape.rank]

    shape = get_shape(batch.y_pred)

    def make_labels(x: tf.Tensor) -> tf.Tensor:
        # Labels of another shape may be indices into the last axis of the predictions.
        may_be_ids = get_shape(x) != shape or kind.has_classes
        grade_count = min(max(shape[-1], 2), 5) if may_be_ids else 5
        limits = np.resize([2, grade_count], get_shape(x)[:1])
        return tf.cast(rng.integers(limits, size=get_shape(x)[::-1]).T, x.dtype)

    y_pred = tf.cast(rng.uniform(0.05, 0.95, shape), batch.y_pred.dtype)
    return Batch(tf.nest.map_structure(make_labels, batch.y_true), y_pred, Weighting())


def _make_mask(y_pred: tf.Tensor, mask_rank: int) -> tf.Tensor:
    """Returns a mask over the first `mask_rank` axes, with masked positions on both sides."""
    indices = np.indices(y_pred.shape[:mask_rank])
    return at_rank(tf.constant(indices.sum(0) % 3 != 1), y_pred.shape.rank)


def _fill_masked(
    values: Nest[tf.Tensor], valid_mask: tf.Tensor, fill: Nest[tf.Tensor]
) -> tf.Tensor:
    return tf.nest.map_structure(
        lambda x, other: tf.where(any_onto(valid_mask, x), x, other), values, fill
    )


def _make_deterministic[Result](
    function: Callable[..., Result], *inputs: Nest[tf.Tensor]
) -> Callable[..., Result]:
    """Returns `function` without its writes, and with the same random numbers in every call.

    Scalar variables read as 0.75, so that a coefficient that starts at zero hides no term. A
    function that works only on eager tensors is returned as it is.
    """
    results: list[Result] = []

    def call_flat(*tensors: tf.Tensor) -> list[tf.Tensor]:
        results.append(function(*tf.nest.pack_sequence_as(inputs, tensors)))
        return tf.nest.flatten(results[0])

    tensors = tf.nest.flatten(inputs)
    try:
        traced = _trace(call_flat, tensors)
    except Exception:
        return function
    placeholders, operations = traced.inputs[: len(tensors)], traced.graph.get_operations()
    draws = [op.outputs[0] for op in operations if op.type.startswith("Random")]
    reads = [op.outputs[0] for op in operations if op.type == "ReadVariableOp"]
    reads = [x for x in reads if x.dtype.is_floating and x.shape.rank == 0]
    constants = traced.prune(placeholders, draws)(*tensors) if draws else []
    constants += [tf.constant(0.75, x.dtype) for x in reads]
    pruned = traced.prune([*placeholders, *draws, *reads], traced.outputs)
    return lambda *args: tf.nest.pack_sequence_as(
        results[0], pruned(*tf.nest.flatten(args), *constants)
    )


def _trace(
    function: Callable[..., Tensors], tensors: Tensors
) -> tf.types.experimental.ConcreteFunction:
    def create_eagerly(create: Callable[..., tf.Variable], **options: object) -> tf.Variable:
        with tf.init_scope():
            return create(**options)

    @functools.wraps(function)
    def call(*placeholders: tf.Tensor) -> Tensors:
        with assertions.deferred(), tf.variable_creator_scope(create_eagerly):
            return function(*placeholders)

    return tf.compat.v1.wrap_function(call, [tf.TensorSpec.from_tensor(x) for x in tensors])
