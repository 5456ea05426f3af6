"""The softmax loss whose negatives are the other rows of the global batch."""

import functools
import math

import numpy as np
import tensorflow as tf

from tfweighted._compat import keras_tensors
from tfweighted._core import arguments, assertions
from tfweighted._core.gradients import Tensors, leaves
from tfweighted._core.tally import DEFAULT, Reduction, Tally, Weighting
from tfweighted._core.tensors import at_rank, convert, equal, size, widest
from tfweighted._core.types import TensorLike
from tfweighted._core.weights import Names, align
from tfweighted._distribute.placement import Placement
from tfweighted._distribute.reduction import PendingTally, needs_all_reduce, reduce
from tfweighted.heads.chunks import Recipe
from tfweighted.heads.sweep import Sweep
from tfweighted.losses import numerics

_MICRO_BATCH_HINT = "To save memory, use more replicas."


@tf.autograph.experimental.do_not_convert
def in_batch_softmax(
    queries: TensorLike,
    keys: TensorLike,
    sample_weight: TensorLike | None = None,
    *,
    temperature: TensorLike = 1.0,
    symmetric: bool = False,
    key_ids: TensorLike | None = None,
    log_q: TensorLike | None = None,
    reduction: str | None = DEFAULT,
) -> tf.Tensor:
    """The cross-entropy of finding each query's own key, among the keys of all replicas.

    The logits are `queries @ keysᵀ / temperature`, and are never held all at once. Inside
    `strategy.run`, the result is this replica's share of the global loss.

    Args:
        queries: `[B, D]`. For cosine similarities, normalise them and the keys first.
        keys: `[B, D]`. Each is the positive of its row, and a negative of all others.
        sample_weight: one for each row. A row of weight zero is neither query nor negative.
        temperature: a positive number, or a scalar that is trained.
        symmetric: whether to average this with the loss of finding each key's query, as CLIP does.
        key_ids: `[B]` integers. Rows with one id are not each other's negatives.
        log_q: `[B]`, the log-probability that each key is sampled. It is subtracted from its logit.
        reduction: a `Reduction`, or its name.

    >>> towers = tf.ones([3, 8])
    >>> print(f"{tfw.in_batch_softmax(towers, towers, [1, 1, 0]):.4f}")
    0.6931
    """
    chosen = Reduction.of(reduction)
    is_shared = needs_all_reduce("in_batch_softmax", _MICRO_BATCH_HINT)
    masks = leaves([keras_tensors.mask_of(x) for x in (queries, keys)])
    mask = functools.reduce(tf.logical_and, masks) if masks else None
    queries, keys = _towers(queries, keys)
    rows = tf.zeros([size(queries, 0)], queries.dtype)
    weights = None if sample_weight is None else convert(sample_weight, "sample_weight", rows.dtype)
    weighting = Weighting(weights if weights is None else tf.cast(weights, rows.dtype), mask)
    weighting = weighting.map(lambda x: align(x, rows, Names("sample_weight", "rows(queries)")))
    by_row = weighting.map(lambda x: x[:, None])
    queries, keys = by_row.keep(queries) / _temperature(temperature, rows.dtype), by_row.keep(keys)

    # An absent row gets a logit of -inf, so that it is no other row's negative.
    key_bias = query_bias = weighting.keep(rows, -math.inf)
    if log_q is not None:
        key_bias -= weighting.keep(tf.cast(_one_per_row(log_q, "log_q", rows), rows.dtype))
    placement = Placement.of(queries, "queries") if is_shared else None

    def all_rows(*tensors: tf.Tensor) -> Tensors:
        return [placement.joined(x) for x in tensors] if placement else tensors

    constants: Tensors = []
    if key_ids is not None:
        ids = _one_per_row(key_ids, "key_ids", rows)
        arguments.check(ids.dtype.is_integer, "key_ids", ids.dtype.name, "integers")
        constants = all_rows(tf.cast(ids, tf.int64))
    positives = placement.positions if placement else tf.range(size(rows, 0))
    recipe = Recipe((_crossentropy,), transpose_kernel=True)
    sweep = Sweep(recipe, positives, weighting, constants=constants)
    (total, count), _ = sweep.tally(chosen, queries, *all_rows(keys, key_bias))
    if symmetric:
        reverse, _ = sweep.tally(chosen, keys, *all_rows(queries, query_bias))
        total = (total + reverse.total) / 2
    return reduce(PendingTally(Tally, (total, count), Sweep), chosen)


def _crossentropy(positives: tf.Tensor, logits: tf.Tensor, *key_ids: tf.Tensor) -> tf.Tensor:
    for ids in key_ids:
        is_same = tf.equal(ids, tf.gather(ids, positives)[:, None])
        is_other = tf.not_equal(tf.range(size(logits, 1)), positives[:, None])
        logits = tf.where(is_same & is_other, tf.constant(-math.inf, logits.dtype), logits)
    return numerics.softmax_crossentropy(positives, logits)


def _towers(*given: TensorLike) -> tuple[tf.Tensor, tf.Tensor]:
    queries, keys = map(convert, given, ("queries", "keys"))
    message = (
        "`queries` and `keys` must be dense, and of one shape `[rows, features]`. "
        f"Received: queries.shape={queries.shape}, keys.shape={keys.shape}"
    )
    are_matrices = all(isinstance(x, tf.Tensor) and x.shape.rank == 2 for x in (queries, keys))
    assertions.require_shape(are_matrices, message)
    agree = equal(size(queries, 0), size(keys, 0)) & equal(size(queries, 1), size(keys, 1))
    checks, dtype = assertions.require_shape(agree, message), widest([queries.dtype, keys.dtype])
    queries, keys = (tf.cast(assertions.after(checks, x), dtype) for x in (queries, keys))
    return queries, keys


def _temperature(given: TensorLike, dtype: tf.DType) -> tf.Tensor:
    if isinstance(given, int | float):
        arguments.number("temperature", given, lambda x: 0 < x < math.inf, "positive")
    value = tf.cast(convert(given, "temperature", dtype), dtype)
    arguments.check(value.shape.num_elements() == 1, "temperature", value.shape, "a scalar")
    limits = np.finfo(dtype.as_numpy_dtype)
    message = "`temperature` must be positive. To train it, pass the exponential of a variable."
    return assertions.bounded(tf.reshape(value, []), limits.tiny, limits.max, message)


def _one_per_row(given: TensorLike, name: str, rows: tf.Tensor) -> tf.Tensor:
    x = convert(given, name, rows.dtype if name == "log_q" else tf.float32)
    x = at_rank(x, 1) if x.shape[1:] == [1] else x
    checks = assertions.require_shape(
        x.shape.rank == 1 and equal(size(x, 0), size(rows, 0)),
        f"`{name}` must have one entry for each row. Received: {name}.shape={x.shape}",
    )
    return assertions.after(checks, x)
