"""Finds the linear layer that stands right behind some logits in a graph.

It reads ops and not layers, so it holds for any layer that makes these ops, and for no other.
"""

import re

import tensorflow as tf

from tfweighted._compat.tf_internals import is_watched
from tfweighted._core.gradients import leaves
from tfweighted._core.tensors import dims
from tfweighted.heads.projection import Projection

# With fewer classes, the logits cost too little for a sweep to pay.
FEWEST_CLASSES = 4000

_PRODUCTS = ("MatMul", "BatchMatMulV2", "Einsum")
# This matches the equations that sum over the last axis of the features alone.
_EQUATION = re.compile(
    r"(?P<rows>\w*|\.\.\.)(?P<d>\w),(?P<kernel>\w\w)->(?P=rows)(?!(?P=d))(?P<v>\w)"
)


def projection_behind(logits: object) -> Projection | None:
    """The product that gives `logits`, if it is a wide one that nothing else has a use for."""
    if not tf.is_symbolic_tensor(logits) or (logits.shape.rank or 0) < 2:  # type: ignore[attr-defined]
        return None
    assert isinstance(logits, tf.Tensor)
    classes = dims(logits)[-1] or 0
    if classes < FEWEST_CLASSES or logits.consumers():
        return None
    x = logits
    while _is(x, "Identity") or (_is(x, "Cast") and x.dtype == tf.float32):
        x = x.op.inputs[0]
    x, softcap = _before_softcap(x)
    bias = shape = None
    if _is_sum_with_bias(x, classes):
        x, bias = x.op.inputs
    if _is(x, "Reshape"):
        x, shape = x.op.inputs
    if not _is(x, *_PRODUCTS) or not x.dtype.is_floating or x.shape[-1:] != [classes]:
        return None
    if not (found := _kernel_of(x.op)):
        return None
    features, (kernel, is_transposed) = x.op.inputs[0], found
    # A tape that was stopped for the product must not get a gradient through it.
    if is_watched(logits) != any(map(is_watched, leaves([features, kernel, bias]))):
        return None
    width = dims(kernel)[int(is_transposed)]
    if shape is not None:
        features = tf.reshape(features, tf.concat([shape[:-1], [width]], 0))
    features = tf.ensure_shape(features, [*dims(logits)[:-1], width])
    return Projection(features, kernel, bias, is_transposed, softcap, None, is_optional=True)


def _is(x: tf.Tensor, *types: str) -> bool:
    """Whether such an op gives `x`, with its usual gradient, and for one consumer at most."""
    is_plain = not x.op.control_inputs and "_gradient_op_type" not in x.op.node_def.attr
    return x.op.type in types and is_plain and len(x.consumers()) <= 1


def _before_softcap(x: tf.Tensor) -> tuple[tf.Tensor, float | None]:
    """Undoes `cap * tanh(x / cap)`."""
    if not _is(x, "Mul"):
        return x, None
    bounded, cap = sorted(x.op.inputs, key=lambda each: each.op.type != "Tanh")
    if not _is(bounded, "Tanh") or not _is(bounded.op.inputs[0], "RealDiv"):
        return x, None
    uncapped, divisor = bounded.op.inputs[0].op.inputs
    caps = {_number(cap), _number(divisor)}
    return (uncapped, caps.pop()) if len(caps) == 1 and min(caps) > 0 else (x, None)


def _number(x: tf.Tensor) -> float:
    """The value of a constant scalar, or 0 for any other tensor."""
    known = tf.get_static_value(x) if x.shape.rank == 0 else None
    return 0.0 if known is None else float(known)


def _is_sum_with_bias(x: tf.Tensor, classes: int) -> bool:
    if _is(x, "BiasAdd"):
        return x.op.get_attr("data_format") == b"NHWC"
    return _is(x, "AddV2") and x.op.inputs[1].shape == [classes]


def _kernel_of(product: tf.Operation) -> tuple[tf.Tensor, bool] | None:
    """The matrix that the features are multiplied by, and whether it is `[classes, features]`."""
    if len(product.inputs) != 2:
        return None
    features, kernel = product.inputs
    if product.type == "Einsum":
        found = _EQUATION.fullmatch(product.get_attr("equation").decode())
        if not found or set(found["kernel"]) != {found["d"], found["v"]}:
            return None
        letters = found["rows"].strip(".") + found["kernel"]
        is_other_product = len(set(letters)) < len(letters)
        is_transposed = found["kernel"][0] == found["v"]
    else:
        flags = ("transpose_a", "transpose_b") if product.type == "MatMul" else ("adj_x", "adj_y")
        is_other_product, is_transposed = map(product.get_attr, flags)
    if is_other_product or not kernel.shape.is_fully_defined() or features.shape.rank is None:
        return None
    if kernel.shape[:-2] == [1] and features.shape.rank > 2:
        # Hugging Face's models multiply by a list of one matrix.
        kernel = tf.squeeze(kernel, 0)
    if kernel.op.type == "Transpose" and _are_axes_swapped(kernel.op.inputs[1]):
        kernel, is_transposed = kernel.op.inputs[0], not is_transposed
    return (kernel, is_transposed) if kernel.shape.rank == 2 else None


def _are_axes_swapped(order: tf.Tensor) -> bool:
    known = tf.get_static_value(order)
    return known is not None and known.tolist() == [1, 0]
