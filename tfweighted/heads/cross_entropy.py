"""The cross-entropy of a linear layer, without its logits."""

import tensorflow as tf

from tfweighted._compat import keras_tensors
from tfweighted._core.arguments import Labels
from tfweighted._core.tally import DEFAULT
from tfweighted._core.types import TensorLike
from tfweighted._distribute.reduction import reduce
from tfweighted.heads.projection import Projection
from tfweighted.losses import SparseCategoricalCrossentropy


@tf.autograph.experimental.do_not_convert
def linear_cross_entropy(
    labels: TensorLike,
    features: TensorLike,
    kernel: TensorLike,
    sample_weight: TensorLike | None = None,
    *,
    bias: TensorLike | None = None,
    transpose_kernel: bool = False,
    ignore_class: Labels = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    reduction: str | None = DEFAULT,
    denominator: TensorLike | None = None,
    chunk_size: int | None = None,
) -> tf.Tensor:
    """The sparse cross-entropy of `features @ kernel + bias`, exactly.

    Logits are computed a chunk of tokens at a time, and never for absent tokens.

    Args:
        labels: class ids, `[B, ...]`.
        features: `[B, ..., D]`.
        kernel: `[D, V]`; or `[V, D]` with `transpose_kernel`, as for a tied embedding.
        bias: `[V]`, or None.
        softcap: bounds the logits by `softcap · tanh(logits / softcap)`.
        chunk_size: the most tokens to hold logits for. The default suits the device and kernel.
        transpose_kernel: whether the kernel is `[V, D]`.
        sample_weight: matched to the leading axes of `labels`. Tokens of weight zero are skipped.
        ignore_class: tokens with this label, or with any of several, are skipped.
        label_smoothing: from 0 to 1; spreads that share of each label evenly over the classes.
        z_loss: adds this times `logsumexp(logits)²`.
        reduction: a `Reduction`, or its name.
        denominator: the global denominator, if you know it. Saves the all-reduce.

    >>> features, kernel = tf.ones([1, 3, 4]), tf.zeros([4, 2])
    >>> print(f"{tfw.linear_cross_entropy([[0, 1, -1]], features, kernel, ignore_class=-1):.4f}")
    0.6931
    """
    loss = SparseCategoricalCrossentropy(
        True, ignore_class, reduction, label_smoothing=label_smoothing, z_loss=z_loss
    )
    projection = Projection(features, kernel, bias, transpose_kernel, softcap, chunk_size)
    given = labels, sample_weight, keras_tensors.mask_of(features)
    pending = projection.plan_tally(loss, loss._formula_on_logits(), *given)
    return reduce(pending, loss.weighted_reduction, denominator)
