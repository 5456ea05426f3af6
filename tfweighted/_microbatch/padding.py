"""Which tensors of a batch are padded sequences, and how long each row really is."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfweighted._compat import keras_tensors, tf_internals
from tfweighted._core import arguments, assertions, slicing
from tfweighted._core.gradients import Tensors
from tfweighted._core.slicing import Data
from tfweighted._core.tensors import dims, equal, size
from tfweighted._core.types import Nest, Size

type Masks = Nest[tf.Tensor | None]
type PaddingMask = Callable[[Data], Masks]

_NAME = "padding_mask"
_EXPECTED = "a function that returns a bool `[batch, length]` mask, or a dict of them by input"


class Truncation(NamedTuple):
    """The valid positions of one sequence in a micro-batch, at full and at truncated width."""

    full: tf.Tensor
    kept: tf.Tensor


class Padding(NamedTuple):
    """The sequences of a batch.

    Attributes:
        lengths: `[sequences, rows]`. Only trailing padding can go, so a row ends at its last token.
        widths: the full width of each sequence.
        sequence_of: by its position among the batch's leaves, the sequence that a tensor follows.
    """

    lengths: tf.Tensor
    widths: list[Size]
    sequence_of: dict[int, int]

    @classmethod
    @tf_internals.as_written
    def from_function(
        cls, padding_mask: PaddingMask, inputs: Data, fixed: Tensors = ()
    ) -> "Padding":
        """Asks the user's function.

        Args:
            padding_mask: that function.
            inputs: its argument. These must be the first leaves of the batch.
            fixed: those of the inputs that are known to be no sequences.
        """
        positions = tf.nest.pack_sequence_as(inputs, range(len(tf.nest.flatten(inputs))))
        tensors, named = tf.nest.flatten(inputs), list(_named(padding_mask(inputs), positions))
        arguments.check(named, _NAME, "no mask", _EXPECTED)
        lengths, sequence_of = [], dict[int, int]()
        for number, (mask, candidates) in enumerate(named):
            free = (i for i in candidates if not any(tensors[i] is x for x in fixed))
            chosen = {i: tensors[i] for i in free if _may_follow(tensors[i], mask)}
            lengths.append(_lengths(_after_checking_shape(mask, list(chosen.values()), inputs)))
            sequence_of |= dict.fromkeys(chosen, number)
        return cls(tf.stack(lengths), [size(mask, 1) for mask, _ in named], sequence_of)

    def truncate(self, examples: Data, widths: Sequence[Size]) -> Data:
        """Truncates each sequence of some examples to a width."""
        tensors = tf.nest.flatten(examples)
        for position, number in self.sequence_of.items():
            own = size(tensors[position], 1)
            width = select(equal(own, self.widths[number]), widths[number], own)
            tensors[position] = truncate_tensor(tensors[position], width)
        return tf.nest.pack_sequence_as(examples, tensors)

    def get_truncations(self, rows: tf.Tensor, widths: Sequence[Size]) -> list[Truncation]:
        """Describes what `truncate` does to these rows."""
        lengths = tf.unstack(tf.gather(self.lengths, rows, axis=1), len(self.widths))
        masks = map(tf.sequence_mask, lengths, self.widths)
        return [
            Truncation(x, truncate_tensor(x, width)) for x, width in zip(masks, widths, strict=True)
        ]


def require_function(padding_mask: PaddingMask | None) -> None:
    """Validates the argument."""
    arguments.check(padding_mask is None or callable(padding_mask), _NAME, padding_mask, _EXPECTED)


def truncate_tensor(x: tf.Tensor, width: Size) -> tf.Tensor:
    """The first columns of a tensor, and of its Keras mask."""
    result = x[:, :width]
    if not tf.executing_eagerly():
        # This hides the width from the graph, so that one trace serves all widths.
        result = tf.compat.v1.placeholder_with_default(result, [dims(x)[0], None, *dims(x)[2:]])
    if (mask := keras_tensors.mask_of(x)) is not None:
        keras_tensors.set_mask(
            result, truncate_tensor(mask, width) if mask.shape.rank > 1 else mask
        )
    return result


def select(condition: bool | tf.Tensor, if_true: Size, if_false: Size) -> Size:
    """Chooses a length, in Python if the condition is known."""
    if isinstance(condition, bool):
        return if_true if condition else if_false
    return tf.where(condition, if_true, if_false)


def _named(masks: Masks, positions: Nest[int]) -> Iterator[tuple[tf.Tensor, list[int]]]:
    """Each mask, with the leaves that stand at its place among the inputs."""
    if isinstance(masks, Mapping):
        keys = list(positions) if isinstance(positions, Mapping) else []
        arguments.check(
            masks.keys() <= set(keys), _NAME, list(masks), f"keyed by the inputs {keys}"
        )
        for key, entry in masks.items():
            yield from _named(entry, positions[key])  # type: ignore[index]
    elif isinstance(masks, list | tuple):
        fits = isinstance(positions, list | tuple) and len(positions) == len(masks)
        arguments.check(fits, _NAME, f"{len(masks)} masks", "one mask, or None, for each input")
        for pair in zip(masks, positions, strict=True):  # type: ignore[arg-type]
            yield from _named(*pair)
    elif masks is not None:
        mask: tf.Tensor = masks if tf.is_tensor(masks) else tf.convert_to_tensor(masks)
        valid = isinstance(mask, tf.Tensor) and mask.shape.rank == 2 and mask.dtype == tf.bool
        arguments.check(valid, _NAME, f"{mask.dtype.name} {mask.shape}", _EXPECTED)
        yield mask, tf.nest.flatten(positions)


def _may_follow(x: tf.Tensor, mask: tf.Tensor) -> bool:
    """Whether a tensor's second axis may be the mask's.

    If the mask's width is unknown, an axis of known length is taken to hold features.
    """
    if not isinstance(x, tf.Tensor) or (x.shape.rank or 0) < 2:
        return False
    return dims(x)[1] in (None, dims(mask)[1])


def _after_checking_shape(mask: tf.Tensor, followers: list[tf.Tensor], inputs: Data) -> tf.Tensor:
    agrees: bool | tf.Tensor = False
    for x in followers:
        agrees |= equal(size(x, 1), size(mask, 1))
    shapes = tf.nest.map_structure(lambda x: getattr(x, "shape", x), inputs)
    message = f"`{_NAME}` must return the first two axes of a dense input among {shapes}. Received:"
    agrees &= equal(size(mask, 0), slicing.rows(inputs))
    return assertions.after(assertions.require_shape(agrees, message, tf.shape(mask)), mask)


def _lengths(mask: tf.Tensor) -> tf.Tensor:
    # A GPU would take the maximum of int32 on the host.
    ends = tf.where(mask, tf.range(1, tf.shape(mask, tf.int64)[1] + 1), tf.zeros([], tf.int64))
    return tf.cast(tf.maximum(tf.reduce_max(ends, 1), 0), tf.int32)
