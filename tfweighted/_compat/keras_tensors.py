"""What Keras notes on a tensor: its mask, the logits behind an activation, and its source."""

from typing import Literal, get_args

import tensorflow as tf

# These are the types of TensorFlow's ops.
Activation = Literal["Sigmoid", "Softmax"]


def mask_of(x: object) -> tf.Tensor | tf.RaggedTensor | None:
    """The mask that a Keras layer gave its output, or None. Any op on the tensor drops it."""
    mask = getattr(x, "_keras_mask", None)
    if mask is None or isinstance(mask, tf.Tensor | tf.RaggedTensor):
        return mask
    return tf.convert_to_tensor(mask)


def set_mask(x: tf.Tensor, mask: tf.Tensor) -> None:
    """Gives a tensor a Keras mask, as a layer would."""
    x._keras_mask = mask


def set_unmasked(product: tf.Tensor, weights: tf.Tensor) -> None:
    """Notes the user's weights on what tf-keras has made of them and of a mask."""
    product._tfweighted_unmasked = weights


def unmasked[Weights](weights: Weights) -> Weights:
    """The weights as they were before a stock tf-keras model multiplied a mask into them."""
    return getattr(weights, "_tfweighted_unmasked", weights)


def set_unrounded(x: tf.Tensor, source: tf.Tensor) -> None:
    """Notes what a layer was given, on the half-precision tensor that Keras has made of it."""
    x._tfweighted_unrounded = source


def unrounded(x: tf.Tensor | tf.RaggedTensor) -> tf.Tensor | tf.RaggedTensor:
    """A tensor as it was before a layer around the caller rounded it to half precision."""
    return getattr(x, "_tfweighted_unrounded", x)


def tagged_logits(x: object) -> tf.Tensor | None:
    """The input of the Keras sigmoid or softmax that returned `x`, or None."""
    logits = getattr(x, "_keras_logits", None)
    return logits if isinstance(logits, tf.Tensor) else None


def logits_for_keras(x: tf.Tensor) -> tf.Tensor | None:
    """The logits that Keras's own cross-entropies would compute from, if they were given `x`."""
    logits = tagged_logits(x)
    if logits is None and tf.is_symbolic_tensor(x) and x.op.type in get_args(Activation):
        return x.op.inputs[0]
    return logits


def with_logits(x: tf.Tensor, logits: tf.Tensor, activation: Activation | None = None) -> tf.Tensor:
    """A copy of `x` in which Keras finds `logits`. `activation` is theirs, if that is known."""
    x = tf.identity(x)
    x._keras_logits, x._tfweighted_activation = logits, activation
    return x


def noted_logits(x: tf.Tensor, activation: Activation | None) -> tf.Tensor | None:
    """The logits that `with_logits` has noted, if they are known to be of this activation."""
    is_known = activation and getattr(x, "_tfweighted_activation", None) == activation
    return tagged_logits(x) if is_known else None


def logits_of(x: object, activation: Activation, axis: int) -> tf.Tensor | None:
    """The logits behind `x`, if it is the output of a sigmoid, or of a softmax over `axis`.

    Keras's tag does not say which activation set it, so that is checked here. A graph shows the
    logits even without the tag.
    """
    if not isinstance(x, tf.Tensor):
        return None
    if tf.is_symbolic_tensor(x):
        return _logits_in_graph(x, activation, axis)
    if (logits := tagged_logits(x)) is None:
        return None
    again = tf.nn.softmax(logits, axis) if activation == "Softmax" else tf.sigmoid(logits)
    return logits if tf.reduce_all(tf.equal(again, x) | tf.math.is_nan(x)) else None


def _logits_in_graph(x: tf.Tensor, activation: Activation, axis: int) -> tf.Tensor | None:
    rank = x.shape.rank or 1
    if activation == "Sigmoid" or axis % rank == rank - 1:
        return x.op.inputs[0] if x.op.type == activation else None
    # A softmax over an inner axis is one over the last, between two transposes.
    if x.op.type != "Transpose" or x.op.inputs[0].op.type != activation:
        return None
    order = tf.get_static_value(x.op.inputs[1])
    return tagged_logits(x) if order is not None and order[axis] == rank - 1 else None
