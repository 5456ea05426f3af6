"""Logits that have not been computed, and what losses and metrics make of them."""

import dataclasses
import math
from typing import cast

import tensorflow as tf

from tfweighted import _batch
from tfweighted._batch import LabelOptions
from tfweighted._batch.class_kinds import ClassIds
from tfweighted._core import arguments, assertions
from tfweighted._core.gradients import Tensors, captured
from tfweighted._core.tally import Tally, Weighting
from tfweighted._core.tensors import at_rank, compute_dtype, convert, equal, size
from tfweighted._core.types import DenseOrRagged, Nest, Size, TensorLike
from tfweighted._distribute.reduction import PendingTally
from tfweighted.heads import chunks
from tfweighted.heads.chunks import Formula, Recipe
from tfweighted.heads.sweep import Sweep
from tfweighted.losses import WeightedLoss, sparse

_NO_OPTIONS = LabelOptions()


@dataclasses.dataclass(frozen=True, eq=False)
class Projection:
    """`features @ kernel + bias`. The first fields are the arguments of `linear_cross_entropy`.

    Attributes:
        is_optional: whether the ordinary path is the better one, once anything reads the logits.
        wanted: formulas that the loss's sweep computes too, for metrics on the same labels that
            count no other positions.
        found: where that sweep leaves their values, and those of the loss.
    """

    features: TensorLike
    kernel: TensorLike
    bias: TensorLike | None
    transpose_kernel: bool
    softcap: float | None
    chunk_size: int | None
    is_optional: bool = False
    wanted: tuple[Formula, ...] = ()
    found: dict[Formula, tf.Tensor] | None = None

    def __post_init__(self) -> None:
        check_settings(self.softcap, self.chunk_size)

    def logits(self, features: tf.Tensor) -> tf.Tensor:
        """Computes all the logits at once, for dense features."""
        kernel, *bias = self._parameters(features, features.dtype)
        equation = "...d,vd->...v" if self.transpose_kernel else "...d,dv->...v"
        return chunks.capped(sum(bias, tf.einsum(equation, features, kernel)), self.softcap)

    def plan_tally(
        self,
        loss: WeightedLoss,
        formula: Formula,
        y_true: Nest[TensorLike],
        sample_weight: TensorLike | None,
        keras_mask: DenseOrRagged | None,
    ) -> PendingTally:
        """The tally of a loss on class ids, whose formula on these logits is given."""
        formulas = tuple(dict.fromkeys([formula, *self.wanted]))
        reduction = loss.weighted_reduction
        # The metrics read ragged rows padded, and the sweep's values must have their shape.
        own_axes = None if reduction.sees_rows or self.wanted else 1
        given = y_true, sample_weight, keras_mask, own_axes
        sweep, tensors = self._sweep(formulas, loss._label_options, *given)
        tally, values = sweep.tally(reduction, *tensors)
        # A later call of the loss may have other labels.
        if self.found is not None and not self.found:
            self.found.update(zip(formulas, values, strict=True))
        return PendingTally(Tally, tally, Projection)

    def read(
        self,
        formula: Formula,
        y_true: Nest[TensorLike],
        sample_weight: TensorLike | None,
        keras_mask: DenseOrRagged | None,
        options: LabelOptions = _NO_OPTIONS,
    ) -> tuple[tf.Tensor, Weighting]:
        """A formula's value at each position, for a metric, and their weighting."""
        options = options._replace(has_gradient=True)
        sweep, tensors = self._sweep((formula,), options, y_true, sample_weight, keras_mask, None)
        if self.found and formula in self.found:
            return tf.stop_gradient(self.found[formula]), sweep.weighting
        return sweep.values(*map(tf.stop_gradient, tensors))[0], sweep.weighting

    def _sweep(
        self,
        formulas: tuple[Formula, ...],
        options: LabelOptions,
        y_true: Nest[TensorLike],
        sample_weight: TensorLike | None,
        keras_mask: DenseOrRagged | None,
        own_axes: int | None,
    ) -> tuple[Sweep, Tensors]:
        inputs = _batch.read(
            ClassIds(), y_true, self.features, sample_weight, keras_mask, options.dtype, own_axes
        )
        given = inputs.y_pred.dtype
        dtype = options.dtype or compute_dtype(given)
        # Half precision stays as it is if the kernel has it too.
        is_half = given in (tf.float16, tf.bfloat16) and dtype == tf.float32
        is_shared = is_half and convert(self.kernel, "kernel").dtype == given
        features = tf.cast(inputs.y_pred, given if is_shared else dtype)
        kernel, *bias = captured(self._parameters(features, dtype))
        kind = ClassIds(num_classes=size(kernel, 0 if self.transpose_kernel else 1))
        ids, cleaned, weighting, *_ = _batch.prepare(kind, options, *inputs)
        weighting = weighting.map(lambda x: at_rank(x, ids.shape.rank))
        rows = tf.reshape(tf.cast(cleaned, kernel.dtype), [tf.size(ids), size(features, -1)])
        recipe = Recipe(formulas, self.transpose_kernel, self.softcap)
        return Sweep(recipe, ids, weighting, self.chunk_size), [rows, kernel, *bias]

    def _parameters(self, features: tf.Tensor, bias_dtype: tf.DType) -> list[tf.Tensor]:
        """The kernel, checked against `features` and cast to their type, and any bias."""
        kernel = tf.cast(convert(self.kernel, "kernel", features.dtype), features.dtype)
        layout = "[classes, features]" if self.transpose_kernel else "[features, classes]"
        arguments.check(kernel.shape.rank == 2, "kernel", kernel.shape, f"of the shape {layout}")
        width, classes = size(kernel, 0), size(kernel, 1)
        if self.transpose_kernel:
            width, classes = classes, width
        checks = assertions.require_shape(
            features.shape.rank != 0 and equal(width, size(features, -1)),
            f"`kernel` must be {layout}; `transpose_kernel` swaps the two. Received: "
            f"kernel.shape={kernel.shape}, features.shape={features.shape}",
        )
        kernel = assertions.after(checks, kernel)
        if self.bias is None:
            return [kernel]
        bias = tf.cast(convert(self.bias, "bias", bias_dtype), bias_dtype)
        checks = assertions.require_shape(
            bias.shape.rank == 1 and equal(size(bias, 0), classes),
            "`bias` must have one entry per class. "
            f"Received: bias.shape={bias.shape}, kernel.shape={kernel.shape}",
        )
        return [kernel, assertions.after(checks, bias)]


def check_settings(softcap: float | None, chunk_size: int | None) -> None:
    """Validates the options that the function and the Keras layer share."""
    if softcap is not None:
        arguments.number("softcap", softcap, lambda x: 0 < x < math.inf, "positive, or None")
    if chunk_size is not None:
        arguments.positive_integer("chunk_size", chunk_size)


def of_logits(logits: object) -> Projection | None:
    """The projection that stands in for some logits, if one does."""
    return cast(Projection | None, sparse.stand_in_for(logits))


def length_of(output: tf.Tensor, axis: int) -> Size:
    """The length of an axis of a model's output. For fused logits, a graph need not make them."""
    projection, is_last = of_logits(output), axis == output.shape.rank - 1
    return size(projection.features if projection and not is_last else output, axis)
