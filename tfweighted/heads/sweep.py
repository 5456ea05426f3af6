"""Sweeps formulas over the logits of a linear layer, a chunk of present tokens at a time."""

import dataclasses
import functools
import itertools

import tensorflow as tf

from tfweighted import _jit
from tfweighted._compat.tf_internals import is_watched
from tfweighted._core.gradients import Tensors, attach, pullback
from tfweighted._core.tally import Reduction, Tally, Weighting
from tfweighted._core.tensors import compute_dtype, dims
from tfweighted.heads import chunks
from tfweighted.heads.chunks import Recipe


@dataclasses.dataclass(frozen=True)
class Sweep:
    """One pass over the tokens, which computes their logits a chunk at a time.

    Its methods take the tensors that have gradients: `features [N, D]`, the kernel and any bias.

    Attributes:
        recipe: what to compute.
        ids: each token's class, in any shape of N elements.
        weighting: aligned with `ids`.
        chunk_size: the most tokens in a chunk, or None for what suits the device.
        constants: further arguments of the formulas.
    """

    recipe: Recipe
    ids: tf.Tensor
    weighting: Weighting
    chunk_size: int | None = None
    constants: Tensors = ()

    def tally(self, reduction: Reduction, *tensors: tf.Tensor) -> tuple[Tally, Tensors]:
        """The tally of the first formula, and the values of all."""
        zeros = tf.zeros(tf.shape(self.ids), compute_dtype(tensors[0].dtype))
        # Every reduction is linear in the losses, so its gradient says what each token counts for.
        with tf.GradientTape() as tape:
            tape.watch(zeros)
            empty = self.weighting.tally(zeros, reduction)
        factors = None if reduction is Reduction.NONE else tape.gradient(empty.total, zeros)
        # There are no factors in the forward pass of `tf.recompute_grad` either, as it stops tapes.
        if factors is None or not any(map(is_watched, tensors)):
            values = self.values(*tensors)
            return self.weighting.tally(values[0], reduction), values
        total, values = self._weighted_sum(factors, *tensors)
        return Tally(empty.total + total, empty.denominator), values

    def values(self, *tensors: tf.Tensor) -> Tensors:
        """Each formula's values, 0 where absent. The backward pass computes the logits again."""

        def backward(upstream: tf.Tensor) -> Tensors:
            return _typed_like(tensors, self._run(tf.convert_to_tensor(upstream), *tensors)[1])

        # The sweep is hidden from tapes, which would keep every chunk's logits.
        (losses, *others), _ = self._run(None, *map(tf.stop_gradient, tensors))
        return [*attach([losses], tensors, backward), *others]

    def _weighted_sum(self, factors: tf.Tensor, *tensors: tf.Tensor) -> tuple[tf.Tensor, Tensors]:
        """`Σ factors·losses`, with the gradients taken while the logits are at hand.

        That saves one matrix product in four.
        """
        sources = [factors, *tensors]
        values, gradients = self._run(*map(tf.stop_gradient, sources))

        def again(*given: tf.Tensor) -> Tensors:
            # Second derivatives go through this sweep. It runs in the type of the factors, because
            # XLA's product of half precision has no gradient.
            values, gradients = self._run(*(tf.cast(x, factors.dtype) for x in given))
            return [values[0], *gradients]

        def backward(upstream: tf.Tensor) -> Tensors:
            # The gradient for the factors is the losses.
            known = [values[0], *gradients]
            known = attach(known, sources, lambda *second: pullback(again, sources, second))
            return _typed_like(sources, [x * upstream for x in known])

        total = tf.reduce_sum(tf.stop_gradient(factors) * values[0])
        return attach([total], sources, backward)[0], values

    def _run(
        self, factors: tf.Tensor | None, features: tf.Tensor, kernel: tf.Tensor, *bias: tf.Tensor
    ) -> tuple[Tensors, Tensors]:
        """The formulas' values; and with `factors`, the tensors' gradients in float32 or wider."""
        present = tf.reshape(self.weighting.present_in(tf.shape(self.ids)), [-1])
        tokens, kept = tf.size(present), tf.cast(tf.math.count_nonzero(present), tf.int32)
        is_transposed = self.recipe.transpose_kernel
        classes = dims(kernel)[0 if is_transposed else 1]
        sizes = chunks.sizes(self.chunk_size, classes, self.ids.shape.num_elements())
        # Present tokens go first. The last chunk is filled up from one spare row, with factor 0.
        order = tf.pad(tf.argsort(tf.cast(~present, tf.int32), stable=True), [[0, sizes[0]]])
        columns = [x if x is None else tf.reshape(x, [-1]) for x in (self.ids, factors)]
        columns = [x if x is None else _with_spare_row(x) for x in (*columns, features)]
        parameters = kernel, *(bias or [None]), *self.constants

        def step(
            size: int, start: tf.Tensor, per_token: Tensors, shared: Tensors
        ) -> tuple[tf.Tensor, Tensors, Tensors]:
            positions = start + tf.range(size)
            rows = tf.where(positions < kept, tf.gather(order, positions), tokens)
            ids, weights, chunk = (x if x is None else tf.gather(x, rows) for x in columns)
            results, slopes = _jit.run(
                chunks.evaluate, self.recipe, ids, weights, chunk, *parameters
            )
            per_token = [
                tf.tensor_scatter_nd_add(total, rows[:, None], result)
                for total, result in zip(per_token, results, strict=True)
            ]
            if slopes:
                shared = chunks.add_gradients(is_transposed, chunk, slopes, shared)
            return start + size, per_token, shared

        dtype, count = compute_dtype(features.dtype), len(self.recipe.formulas)
        start, per_token, shared = tf.constant(0), [tf.zeros([tokens + 1], dtype)] * count, []
        if factors is not None:
            per_token.append(tf.zeros_like(columns[-1], dtype))
            shared = [tf.zeros_like(x, dtype) for x in (kernel, *bias)]
        # What is left over goes into the smallest size that holds it, unless that stays half empty.
        for size, smaller in itertools.pairwise([*sizes, 0]):
            least = smaller and max(smaller, size // 2)
            start, per_token, shared = tf.while_loop(
                lambda start, *_, least=least: kept - start > least,
                functools.partial(step, size),
                (start, per_token, shared),
                parallel_iterations=1,
            )
        values = [tf.reshape(x[:tokens], tf.shape(self.ids)) for x in per_token[:count]]
        return values, [x[:tokens] for x in per_token[count:]] + shared


def _typed_like(sources: Tensors, gradients: Tensors) -> Tensors:
    """Half precision is rounded here alone, once the gradients have met any loss scale."""
    return [tf.cast(x, source.dtype) for source, x in zip(sources, gradients, strict=True)]


def _with_spare_row(x: tf.Tensor) -> tf.Tensor:
    return tf.pad(x, [[0, 1]] + [[0, 0]] * (x.shape.rank - 1))
