"""Weighted losses and streaming statistics that do not depend on how the batch is cut."""

from tfweighted import keras, losses, testing, tf_keras
from tfweighted._core.moments import Moments
from tfweighted._core.tally import Reduction, Tally
from tfweighted._core.weights import (
    align_weights,
    assert_broadcastable,
    broadcast_weights,
    num_present,
)
from tfweighted._distribute.aggregate import AggregatedLosses, aggregate_losses
from tfweighted._distribute.reduction import compute_weighted_loss
from tfweighted._microbatch.accumulate import accumulate_gradients
from tfweighted._training.conversion import exact
from tfweighted._training.unwrapping import unwrap_model
from tfweighted.heads.cross_entropy import linear_cross_entropy
from tfweighted.heads.in_batch import in_batch_softmax
from tfweighted.normalize.returns import ReturnScaler
from tfweighted.normalize.standardize import global_mean, standardize
from tfweighted.normalize.streaming import StreamingNormalize

__version__ = "0.2.0"

__all__ = [
    "AggregatedLosses",
    "Moments",
    "Reduction",
    "ReturnScaler",
    "StreamingNormalize",
    "Tally",
    "accumulate_gradients",
    "aggregate_losses",
    "align_weights",
    "assert_broadcastable",
    "broadcast_weights",
    "compute_weighted_loss",
    "exact",
    "global_mean",
    "in_batch_softmax",
    "keras",
    "linear_cross_entropy",
    "losses",
    "num_present",
    "standardize",
    "testing",
    "tf_keras",
    "unwrap_model",
]
