"""Keeps the examples whose weight is zero in every output away from the model."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import tensorflow as tf

from tfweighted._compat import keras_tensors, tf_internals
from tfweighted._compat.keras_objects import Model
from tfweighted._core import slicing
from tfweighted._core.gradients import leaves
from tfweighted._core.slicing import Data
from tfweighted._core.tensors import at_rank
from tfweighted._core.types import DenseOrRagged, Size
from tfweighted._training import probing, regularizers, state
from tfweighted._training.objective import Objective


class Examples(NamedTuple):
    """The tensors of a batch. `valid_mask` is set if masked examples had to stay in it."""

    x: Data
    y: Data
    weights: Data
    valid_mask: tf.Tensor | None = None

    def get_batch_size(self) -> Size:
        """Returns the number of examples, valid or not."""
        return slicing.rows(next(filter(slicing.is_batched, tf.nest.flatten(self.x))))

    def count_valid(self) -> Size:
        """Returns the number of valid examples."""
        if self.valid_mask is None:
            return self.get_batch_size()
        return tf.reduce_sum(tf.cast(self.valid_mask, tf.int64))


class StepBatch(NamedTuple):
    """The examples that a step runs, and what has happened to the masked ones.

    Attributes:
        examples: the examples.
        masks_examples: whether the weights can mask whole examples.
        has_dropped: whether this batch has lost any example; None if examples are never dropped.
        dropped_labels: the labels of those, if a denominator counts them.
        has_copies: whether masked examples have the inputs of a valid one, and not zeros.
    """

    examples: Examples
    masks_examples: bool = False
    has_dropped: tf.Tensor | None = None
    dropped_labels: Data = None
    has_copies: bool = False


def read_examples(config: Objective, data: Data) -> tuple[Examples, tf.Tensor | None]:
    """Returns a step's tensors, and which examples are valid; None if the weights cannot tell."""
    unpacked = config.line.utils.unpack_x_y_sample_weight(data)
    examples = Examples(*tf.nest.map_structure(slicing.as_tensor, unpacked))
    if not config.weighs_every_output(examples.y, examples.weights):
        return examples, None
    return examples, compute_valid_mask(leaves(examples.weights))


def drop_masked_examples(
    model: Model, config: Objective, examples: Examples, valid_mask: tf.Tensor | None
) -> StepBatch:
    """Removes the masked examples, or replaces their inputs where the batch size must not change.

    It must not for a stateful layer, a fixed batch size, or under a caller's XLA, which computes
    wrong gradients for some layers on a size that depends on the data.
    """
    if valid_mask is None:
        return StepBatch(examples)
    if tf_internals.in_xla_context():
        has_copies = not state.is_stateful(model)
        return StepBatch(
            _fill_masked(examples, valid_mask, has_copies), True, has_copies=has_copies
        )
    if probing.needs_every_row(model, examples.x):
        valid_mask = regularizers.after_checking(model, valid_mask)
        return StepBatch(_fill_masked(examples, valid_mask, uses_copies=False), True)
    labels = slicing.select(examples.y, ~valid_mask) if config.counts_absent_rows() else None
    has_masked = ~tf.reduce_all(valid_mask)
    return StepBatch(_select_valid(examples, valid_mask, has_masked), True, has_masked, labels)


def compute_valid_mask(weights: Iterable[DenseOrRagged]) -> tf.Tensor:
    """Returns which examples have a weight that is not zero, in any of the tensors."""
    masks = (tf.cast(x, tf.bool) for x in weights)
    return functools.reduce(
        tf.logical_or,
        (tf.reduce_any(x, list(range(1, x.shape.rank))) if x.shape.rank > 1 else x for x in masks),
    )


def _select_valid(examples: Examples, valid_mask: tf.Tensor, has_masked: tf.Tensor) -> Examples:
    batched = [x for x in tf.nest.flatten(examples) if slicing.is_batched(x)]
    masks = [keras_tensors.mask_of(x) for x in batched]
    tensors = dict(enumerate(x for x in batched + masks if x is not None))
    # Most batches have no masked example, and then nothing is copied.
    selected = tf.cond(has_masked, lambda: slicing.select(tensors, valid_mask), tensors.copy)
    replacements = {id(x): selected[i] for i, x in tensors.items()}
    for x, mask in zip(batched, masks, strict=True):
        if mask is not None:
            keras_tensors.set_mask(replacements[id(x)], replacements[id(mask)])
    return tf.nest.map_structure(lambda x: replacements.get(id(x), x), examples)


def _fill_masked(examples: Examples, valid_mask: tf.Tensor, uses_copies: bool) -> Examples:
    first_valid = tf.argmax(tf.cast(valid_mask, tf.float32))

    def fill(x: tf.Tensor) -> tf.Tensor:
        if not isinstance(x, tf.Tensor) or not slicing.is_batched(x):
            return x
        fill_value = tf.gather(x, first_valid)[None] if uses_copies else tf.zeros([], x.dtype)
        result = tf.where(at_rank(valid_mask, x.shape.rank), x, fill_value)
        if (mask := keras_tensors.mask_of(x)) is not None:
            keras_tensors.set_mask(result, mask)
        return result

    return examples._replace(x=tf.nest.map_structure(fill, examples.x), valid_mask=valid_mask)
