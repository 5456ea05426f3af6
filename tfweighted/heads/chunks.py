"""One chunk of a sweep: how many tokens it takes, and what is computed from its logits."""

import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfweighted import _jit
from tfweighted._compat import tf_internals
from tfweighted._core.gradients import Tensors
from tfweighted._core.tensors import compute_dtype
from tfweighted._distribute import devices

# A formula maps ids `[n]`, logits `[n, V]` and any constants to values `[n]`. It is pure and
# hashable.
type Formula = Callable[..., tf.Tensor]


class Budget(NamedTuple):
    """The most logits that a chunk should hold, and the fewest tokens. The tokens take precedence.

    Each chunk reads the whole kernel and adds to its gradient, which only many tokens pay for.
    """

    logits: int
    tokens: int


ON_CPUS = Budget(1 << 22, 256)
# An accelerator multiplies about 300 tokens in the time that one pass over the kernel takes.
ON_ACCELERATORS = Budget(1 << 27, 2048)
# The largest slope is scaled to this, so that float16 keeps the digits of small probabilities.
_HALF_SCALE = 1024.0


class Recipe(NamedTuple):
    """What all chunks of a sweep compute.

    Attributes:
        formulas: the loss, and then any others, which have no gradient.
        transpose_kernel: whether the kernel is `[V, D]`.
        softcap: what the logits are bounded by, if anything.
    """

    formulas: tuple[Formula, ...]
    transpose_kernel: bool
    softcap: float | None = None


def sizes(chunk_size: int | None, classes: int | None, tokens: int | None) -> list[int]:
    """The sizes of chunks, largest first. A fixed few compile once, and leave little to fill up."""
    budget = ON_ACCELERATORS if devices.is_accelerator() else ON_CPUS
    fitting = budget.logits // (classes or budget.logits)
    largest = chunk_size or max(fitting - fitting % 64, budget.tokens)
    largest = min(largest, tokens or largest)
    # Large chunks shrink in bigger steps, so that a few leftover tokens still get a small one.
    shares = (1, 1 / 3, 1 / 9, 1 / 27) if largest > 4 * budget.tokens else (1, 3 / 4, 1 / 2, 1 / 4)
    return sorted({math.ceil(largest * share) for share in shares}, reverse=True)


def capped(logits: tf.Tensor, softcap: float | None) -> tf.Tensor:
    """Bounds the logits smoothly."""
    return logits if softcap is None else softcap * tf.tanh(logits / softcap)


class Slopes(NamedTuple):
    """The gradient for a chunk's products, in the kernel's type, and what to multiply that by."""

    scaled: tf.Tensor
    unit: tf.Tensor | None


def evaluate(
    recipe: Recipe,
    ids: tf.Tensor,
    factors: tf.Tensor | None,
    features: tf.Tensor,
    kernel: tf.Tensor,
    bias: tf.Tensor | None,
    *constants: tf.Tensor,
) -> tuple[Tensors, Slopes | None]:
    """Returns each formula's values, and with `factors` the gradients of `Σ factors·losses`.

    The losses are the first formula's values. The gradient for the features is appended to the
    values, in float32 or wider. That for the products is returned as `Slopes`.
    """
    loss, *others = recipe.formulas
    products = _product(features, kernel, transpose_b=recipe.transpose_kernel)
    with tf.GradientTape() as tape:
        tape.watch(products)
        logits = capped(products if bias is None else products + bias, recipe.softcap)
        values = [loss(ids, logits, *constants)]
    values += [formula(ids, logits, *constants) for formula in others]
    if factors is None:
        return values, None
    unit = None
    if kernel.dtype == tf.float16:
        unit = tf.maximum(tf.reduce_max(tf.abs(factors)) / _HALF_SCALE, 1e-30)
        factors /= unit
    scaled = tf.cast(tape.gradient(values[0], products, factors), kernel.dtype)
    for_features = _product(scaled, kernel, transpose_b=not recipe.transpose_kernel)
    return [*values, _times(unit, for_features)], Slopes(scaled, unit)


def add_gradients(
    transpose_kernel: bool, features: tf.Tensor, slopes: Slopes, totals: Tensors
) -> Tensors:
    """Adds a chunk to the gradients of the kernel and any bias. A graph drops this if it can."""
    given = features, *slopes, *totals
    # Only half precision needs XLA, which on a CPU takes twice as long for this product.
    if features.dtype == totals[0].dtype:
        return _add_gradients(transpose_kernel, *given)
    return _jit.run(_add_gradients, transpose_kernel, *given)


def _add_gradients(
    transpose_kernel: bool,
    features: tf.Tensor,
    slopes: tf.Tensor,
    unit: tf.Tensor | None,
    *totals: tf.Tensor,
) -> Tensors:
    pair = (slopes, features) if transpose_kernel else (features, slopes)
    added = [_product(*pair, transpose_a=True)]
    added += [tf.reduce_sum(tf.cast(slopes, total.dtype), 0) for total in totals[1:]]
    return [total + _times(unit, x) for total, x in zip(totals, added, strict=True)]


def _times(unit: tf.Tensor | None, x: tf.Tensor) -> tf.Tensor:
    return x if unit is None else x * unit


def _product(a: tf.Tensor, b: tf.Tensor, **transposes: bool) -> tf.Tensor:
    """Multiplies half precision in its own type where XLA can sum that in float32."""
    dtype = compute_dtype(a.dtype)
    if a.dtype != dtype and (_jit.is_compiling() or tf_internals.in_xla_context()):
        return tf.matmul(a, b, output_type=dtype, **transposes)
    return tf.matmul(tf.cast(a, dtype), tf.cast(b, dtype), **transposes)
