"""A prepared batch, and the options that say which of its labels count."""

from typing import NamedTuple

import tensorflow as tf

from tfweighted._batch.class_weights import ClassWeights
from tfweighted._core.tally import Weighting


class Batch(NamedTuple):
    """Labels and predictions. For a loss, they hold harmless values wherever they are absent.

    The weighting has the rank of `y_pred`, and size 1 on the axes that the label kind pools.
    """

    y_true: tf.Tensor
    y_pred: tf.Tensor
    weighting: Weighting
    # This many axes of the weights were ragged. Those count as varying, even at a length of 1.
    ragged_weight_axes: int = 0
    # This says whether the caller gave weights, masks, or labels to ignore.
    is_weighted: bool = False
    # See `LabelKind.call_ranks`.
    call_ranks: tuple[int, int] | None = None


class LabelOptions(NamedTuple):
    """The options that losses and metrics share."""

    ignored_classes: tuple[int, ...] = ()
    ignore_nan: bool = False
    class_weights: ClassWeights | None = None
    # This is the type to compute in, or None for the one that suits the predictions.
    dtype: tf.DType | None = None
    # A metric needs no gradient. What is absent may then stay as it is, and weights stay wide.
    has_gradient: bool = True
