"""Decides which outputs of an exact model train through the fused head, without their logits."""

import dataclasses

import tensorflow as tf

from tfweighted._compat.keras_objects import Metric
from tfweighted._training.targets import Target
from tfweighted.heads import recognition
from tfweighted.heads.chunks import Formula
from tfweighted.heads.projection import Projection, of_logits
from tfweighted.losses import SparseCategoricalCrossentropy, lookup
from tfweighted.metrics import accuracy, base


def find_product(target: Target, metrics: list[Metric]) -> None:
    """Notes on an output the product behind it, if neither its loss nor a metric needs logits."""
    logits = target.output.value
    is_wanted = _can_fuse(target) and all(map(formula_of, metrics))
    if is_wanted and not of_logits(logits) and (found := recognition.projection_behind(logits)):
        logits.projection = found


def share_sweep(target: Target, metrics: list[Metric]) -> None:
    """Has the next sweep of an output's loss compute what its metrics need too."""
    projection = of_logits(target.output.value)
    # A class of weight zero is missing from the loss's sweep, and the metrics count it.
    if projection and target.loss and _can_fuse(target) and target.loss._class_weights is None:
        wanted = tuple(filter(None, map(formula_of, metrics)))
        target.output.value.projection = dataclasses.replace(projection, wanted=wanted, found={})


def formula_of(metric: Metric) -> Formula | None:
    """What a metric averages over the tokens, if that is all that it needs of their logits."""
    if _is_stock_accuracy(metric):
        return accuracy.IsAmongBest(1, lower_id_wins=True)
    is_ours = isinstance(metric, base.Metric) and not metric._has_own_update
    return metric._token_formula if is_ours else None


def stand_ins(
    metric: Metric, projection: Projection, y_true: tf.Tensor, weights: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor] | None:
    """Labels and scores of two classes, on which Keras's own accuracy gives the same result."""
    if not _is_stock_accuracy(metric) or not (formula := formula_of(metric)):
        return None
    hits, _ = projection.read(formula, y_true, weights, None)
    return tf.zeros_like(hits), tf.stack([hits, 1 - hits], -1)


def _is_stock_accuracy(metric: Metric) -> bool:
    return lookup.is_stock(type(metric)) and type(metric).__name__ == "SparseCategoricalAccuracy"


def _can_fuse(target: Target) -> bool:
    return isinstance(target.loss, SparseCategoricalCrossentropy) and target.loss._can_fuse
