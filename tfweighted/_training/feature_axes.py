"""Moves the axes that have statistics of their own to the end of a layer's input, and back."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfweighted._core import arguments
from tfweighted._core.tensors import at_rank
from tfweighted._core.types import Axes, DenseOrRagged, TensorLike


class FeatureAxes(NamedTuple):
    """The permutation that moves an input's feature axes to the end, and their lengths."""

    order: tuple[int, ...]
    features: tuple[int, ...]

    @classmethod
    def of(cls, axis: Axes | None, shape: tf.TensorShape) -> "FeatureAxes":
        """Checks the argument `axis` against the shape of an input."""
        axes = [] if axis is None else tf.nest.flatten(axis)
        valid = all(-shape.rank <= x < shape.rank for x in axes)
        arguments.check(valid, "axis", axes, f"axes of the input, whose shape is {shape}")
        feature_axes = sorted({x % shape.rank for x in axes})
        features = tuple(shape[x] for x in feature_axes)
        arguments.check(None not in features, "axis", axis, f"None, or of known size in {shape}")
        batch_axes = [x for x in range(shape.rank) if x not in feature_axes]
        return cls((*batch_axes, *feature_axes), features)

    @property
    def are_last(self) -> bool:
        """Whether nothing has to move."""
        return list(self.order) == sorted(self.order)

    def to_end(self, x: DenseOrRagged) -> DenseOrRagged:
        return x if self.are_last else tf.transpose(x, list(self.order))

    def back(self, x: DenseOrRagged) -> DenseOrRagged:
        return x if self.are_last else tf.transpose(x, np.argsort(self.order).tolist())

    def data_to_end(self, data: TensorLike) -> TensorLike:
        """`to_end`, for data or for weights of fewer axes. An array is not copied."""
        rank = len(self.order)
        if self.are_last:
            return data
        valid = not isinstance(data, tf.RaggedTensor)
        arguments.check(valid, "axis", self.order[-1], "the last axes, for ragged data")
        if tf.is_symbolic_tensor(data):
            return self.to_end(at_rank(data, rank))
        array = np.asarray(data)
        return array.reshape((array.shape + (1,) * rank)[:rank]).transpose(self.order)
