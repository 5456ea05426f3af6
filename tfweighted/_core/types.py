"""The types that signatures share."""

from collections.abc import Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

type TensorLike = (
    tf.Tensor
    | tf.RaggedTensor
    | tf.SparseTensor
    | tf.Variable
    | keras.Variable
    | np.ndarray
    | np.generic
    | float
    | Sequence[TensorLike]
)
type Nest[Leaf] = Leaf | Sequence[Nest[Leaf]] | Mapping[str, Nest[Leaf]]
type DenseOrRagged = tf.Tensor | tf.RaggedTensor
type DTypeLike = str | tf.DType | np.dtype | keras.DTypePolicy
# The length of an axis: an int if it is known while tracing, and a scalar tensor if not.
type Size = int | tf.Tensor
type Shape = tf.TensorShape | Sequence[int | None]
type Axes = int | Sequence[int]
type Gradient = tf.Tensor | tf.IndexedSlices | None
