"""Truncates labels and weights to the length of their output, once the inputs are truncated."""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfweighted._batch.custom_kinds import Custom
from tfweighted._batch.sequence_kinds import Transcripts
from tfweighted._compat import keras_tensors
from tfweighted._core import assertions
from tfweighted._core.gradients import leaves
from tfweighted._core.slicing import Data
from tfweighted._core.tensors import at_rank, dims, equal, size
from tfweighted._core.types import Size
from tfweighted._microbatch.padding import Truncation, select
from tfweighted._training.targets import Target, label_kinds
from tfweighted.heads.projection import length_of

_COUNTED = (
    "`padding_mask` would cut off a position of the output {!r} that counts. Give the padding "
    "weight zero or an ignored label, or a Keras mask that reaches the output."
)
_OTHER_LENGTH = (
    "Under `padding_mask`, the output {!r} and its labels must be as long as an input, or keep "
    "their length. Shift or stride the data before `fit`, or remove `padding_mask`."
)


def truncate_targets(
    targets: Sequence[Target], truncations: Sequence[Truncation], has_own_compute_loss: bool
) -> tuple[Callable[[Data], Data], tf.Tensor]:
    """Truncates each target's labels and weights to the length of its output.

    Args:
        targets: pair the labels and weights of a micro-batch with its outputs.
        truncations: how its inputs have been truncated.
        has_own_compute_loss: whether a user's `compute_loss` may ignore labels of its own accord.

    Returns:
        A function that replaces those tensors in a nest by the truncated ones, and whether a
        position that counts is lost. That raises, and the flag is for XLA, which drops assertions.
    """
    truncated: dict[int, tf.Tensor] = {}
    flags = [tf.constant(False)]
    for target in targets:
        if target.y_true is None or not _may_be_truncated(target.output.value):
            continue
        full, kept = get_full_length(target, truncations), length_of(target.output.value, 1)
        # The labels of a nest follow the outputs that they belong to.
        keeps_labels = target.member_values or _has_transcripts(target)
        followers: list[tf.Tensor] = leaves(
            [target.weights, None if keeps_labels else target.y_true]
        )
        for x in filter(_has_positions, followers):
            truncated[id(x)] = x[:, : select(equal(size(x, 1), full), kept, size(x, 1))]
        if _has_positions(target.y_true) and _is_by_position(target):
            labels = truncated[id(target.y_true)]
            fits = equal(size(labels, 1), kept)
            checks = assertions.require_shape(fits, _OTHER_LENGTH.format(target.output.name))
            truncated[id(target.y_true)] = assertions.after(checks, labels)
        if target.label_loss or not has_own_compute_loss or _has_positions(target.weights):
            flags.append(_counts_beyond(target, truncations, kept, full))
    truncate = functools.partial(tf.nest.map_structure, lambda x: truncated.get(id(x), x))
    return truncate, tf.reduce_any(flags)


def get_full_length(target: Target, truncations: Sequence[Truncation]) -> Size:
    """The second axis that an output would have had without truncation."""
    full = kept = length_of(target.output.value, 1)
    lengths = [size(x, 1) for x in filter(_has_positions, leaves([target.y_true]))]
    for truncation in truncations:
        is_as_long: bool | tf.Tensor = _has_transcripts(target)
        for length in lengths:
            is_as_long |= equal(length, size(truncation.full, 1))
        full = select(
            is_as_long & equal(kept, size(truncation.kept, 1)), size(truncation.full, 1), full
        )
    return full


def _counts_beyond(
    target: Target, truncations: Sequence[Truncation], kept: Size, full: Size
) -> tf.Tensor:
    output = target.output.value
    # Zeros stand in for the untruncated output. Only their shape is read, so a graph drops them.
    shape = [
        length_of(output, 0),
        full,
        *(length_of(output, i) for i in range(2, output.shape.rank)),
    ]
    whole = target._replace(output=target.output._replace(value=tf.zeros(shape, output.dtype)))
    if target.counts_zero_weights:
        whole = whole._replace(weights=None)
    if _has_transcripts(target):
        whole = whole._replace(y_true=whole.output.value, loss=None)
    weights = whole.dense().sample_weight
    counts = tf.ones([1, 1], tf.bool) if weights is None else tf.cast(weights, tf.bool)
    counts = at_rank(counts, max(counts.shape.rank, 2))
    counts = tf.reduce_any(counts, list(range(2, counts.shape.rank)))
    is_wrong = tf.reduce_any(counts & (tf.range(full) >= kept)) & (length_of(output, 0) > 0)
    is_wrong &= ~_masks_the_padding(output, truncations)
    return assertions.after(
        assertions.require(~is_wrong, _COUNTED.format(target.output.name)), is_wrong
    )


def _masks_the_padding(output: tf.Tensor, truncations: Sequence[Truncation]) -> tf.Tensor:
    """Whether the output has a Keras mask that ends where a sequence does, as far as it shows."""
    mask = keras_tensors.mask_of(output)
    if not _has_positions(mask, of_any_length=True):
        return tf.constant(False)
    assert mask is not None
    mask = tf.reduce_any(tf.cast(mask, tf.bool), list(range(2, mask.shape.rank)))
    ends = tf.reduce_max(tf.where(mask, tf.cumsum(tf.ones_like(mask, tf.float32), 1), 0), 1)
    lengths = (tf.reduce_sum(tf.cast(truncation.full, tf.float32), 1) for truncation in truncations)
    ends_in_time = tf.reduce_any([tf.reduce_all(ends <= length) for length in lengths])
    return ends_in_time & equal(size(mask, 1), length_of(output, 1))


def _may_be_truncated(output: tf.Tensor) -> bool:
    if not _has_positions(output, of_any_length=True):
        return False
    return tf.executing_eagerly() or dims(output)[1] is None


def _has_positions(x: tf.Tensor | None, of_any_length: bool = False) -> bool:
    is_dense = isinstance(x, tf.Tensor) and (x.shape.rank or 0) > 1
    return is_dense and (of_any_length or dims(x)[1] != 1)


def _has_transcripts(target: Target) -> bool:
    """Whether the labels are a transcript, which has a length of its own."""
    return any(isinstance(kind, Transcripts) for kind in label_kinds(target.loss))


def _is_by_position(target: Target) -> bool:
    """Whether the loss needs the labels' second axis to be the output's."""
    kinds = label_kinds(target.loss)
    plain = (x.axis in (-1, (-1,)) and not isinstance(x, Custom | Transcripts) for x in kinds)
    return bool(kinds) and all(plain)
