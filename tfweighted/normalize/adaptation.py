"""Measures a whole data set for `adapt`, one batch at a time, and changes no variable."""

from collections.abc import Callable

import keras
import tensorflow as tf

from tfweighted import _jit
from tfweighted._core.gradients import Tensors
from tfweighted._core.tally import WeightedValues
from tfweighted.normalize import monitor
from tfweighted.normalize.batches import Share, Stream
from tfweighted.normalize.measurement import Leaf, Measured
from tfweighted.normalize.scaling import Scaling
from tfweighted.normalize.storage import Storage


def measure(
    stream: Stream,
    leaves_of: Callable[[Share], list[Leaf]],
    storage: Storage,
    verbose: bool,
    owner: object,
) -> Measured:
    """Pools all batches of a stream, as if they were the shares of one.

    Args:
        stream: the batches.
        leaves_of: checks a share against the template, and pairs its tensors with their weights.
        storage: the normaliser's variables, whose statistics say what would be clipped.
        verbose: whether to show a progress bar.
        owner: the object that keeps the kernels.
    """
    states = storage.read()
    seen = Measured([tf.zeros_like(x) for x in storage.readings], tf.zeros([], tf.float64))
    progress = keras.utils.Progbar(stream.length, verbose=int(verbose))
    done = 0
    for done, step in enumerate(stream.steps, 1):
        for share in step:
            seen = _with_batch(seen, leaves_of(share), states, owner)
        progress.update(done, finalize=False)
    progress.update(done, finalize=True)
    return seen


def _with_batch(seen: Measured, batch: list[Leaf], states: Tensors, owner: object) -> Measured:
    readings, bad_weights = [], seen.bad_weights
    for leaf, state, so_far in zip(batch, states, seen.readings, strict=True):
        tensors = state, so_far, bad_weights, *leaf.given
        reading, bad_weights = _jit.run(_with_leaf, leaf.shape, leaf.options, *tensors, owner=owner)
        readings.append(reading)
    return Measured(readings, bad_weights)


def _with_leaf(
    shape: tuple[int, ...],
    options: Scaling,
    state: tf.Tensor,
    so_far: tf.Tensor,
    bad_weights: tf.Tensor,
    *given: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Adds one tensor to the packed reading so far, and its bad weights to their count."""
    leaf = Leaf(shape, options, WeightedValues(*given))
    return monitor.pool([so_far, leaf.measure(state)]), bad_weights + leaf.count_bad_weights()
