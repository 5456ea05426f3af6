"""The normaliser as a Keras layer."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import cast

import numpy as np
import tensorflow as tf

from tfweighted._compat import keras_tensors
from tfweighted._core import arguments
from tfweighted._core.serialization import options_of
from tfweighted._core.tally import Weighting
from tfweighted._core.tensors import compute_dtype, convert
from tfweighted._core.types import Axes, DenseOrRagged, Nest, Shape, TensorLike
from tfweighted._core.weights import Names, align
from tfweighted._distribute import shares
from tfweighted._training.feature_axes import FeatureAxes
from tfweighted._training.normalizing_layer import NormalizingLayer
from tfweighted.normalize import batches
from tfweighted.normalize.batches import Source
from tfweighted.normalize.normalizer import Normalizer
from tfweighted.normalize.scaling import Missing
from tfweighted.normalize.streaming import checked_settings


@dataclasses.dataclass(frozen=True)
class _Layout:
    """Holds each input's feature axes where Keras does not look for weights."""

    # In a dict, None stands for an input that passes through.
    axes: FeatureAxes | dict[str, FeatureAxes | None]

    @property
    def has_features_last(self) -> bool:
        """Whether no input has an axis to move."""
        of_inputs = self.axes.values() if isinstance(self.axes, dict) else [self.axes]
        return all(axes is None or axes.are_last for axes in of_inputs)


class StreamingNormalization(NormalizingLayer):
    """Normalises its input by running statistics, which it first updates when training.

    The input is a tensor, or a dict of them. Masked positions are left out of the statistics, and
    come out as zero.

    Args:
        axis: the axes that have statistics of their own, or None for one set in all. For a dict of
            inputs it may be a dict too, and the entries that it lacks then pass through.
        invert: whether to turn normalised values back into the data's units. Such a layer learns
            from `adapt` alone, and never clips.
        center: whether to subtract the mean.
        scale: whether to divide by the deviation.
        clip: the largest magnitude of a result, or None or 0 for no limit.
        epsilon: added to the variance.
        decay: in (0, 1]. Multiplies the weight of the old data at each update that brings new.
        ddof: 1 for the sample variance, and 0 for that of the population.
        fill_missing: treats NaN as the mean. By default, it raises.
        keep_missing: leaves NaN as it is.

    >>> layer = tfw.keras.StreamingNormalization()
    >>> layer(tf.constant([[1.0], [2.0], [3.0]]), training=True).numpy().tolist()
    [[-1.0], [0.0], [1.0]]
    >>> layer.normalizer.mean.numpy().tolist()
    [2.0]
    """

    def __init__(
        self,
        axis: Axes | Mapping[str, Axes | None] | None = -1,
        center: bool = True,
        scale: bool = True,
        clip: float | None = 10,
        *,
        epsilon: float = 0.0,
        decay: float | None = None,
        ddof: int = 1,
        fill_missing: bool = False,
        keep_missing: bool = False,
        invert: bool = False,
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs)
        scaling, self.decay = checked_settings(center, scale, clip, epsilon, decay, ddof)
        self.center, self.scale, self.clip, self.epsilon, self.ddof = scaling
        Missing.of(fill_missing, keep_missing)  # This raises if both are set.
        self.axis, self.invert = axis, bool(invert)
        self.fill_missing, self.keep_missing = fill_missing, keep_missing

    def build(self, input_shape: Shape | Mapping[str, Shape]) -> None:
        self._layout = _Layout(_feature_axes(self.axis, input_shape))
        template = self._map_inputs(
            lambda axes, _: tf.TensorSpec(axes.features), None, passed_through=None
        )
        clip = None if self.invert else self.clip
        options = self.center, self.scale, clip, self.epsilon, self.decay, self.ddof
        settings = checked_settings(*options)
        self.normalizer = Normalizer(template, *settings, self.name, self._add_state)
        self.built = True

    def call(
        self,
        inputs: Nest[DenseOrRagged],
        training: bool | None = None,
        mask: Nest[tf.Tensor | None] = None,
    ) -> Nest[DenseOrRagged]:
        def moved_input(axes: FeatureAxes, x: DenseOrRagged) -> DenseOrRagged:
            return axes.to_end(keras_tensors.unrounded(x))

        def moved_mask(
            axes: FeatureAxes, x: DenseOrRagged, mask: tf.Tensor | None
        ) -> tf.Tensor | None:
            return None if mask is None else axes.to_end(align(mask, x, Names("mask", "inputs")))

        def zeroed(_: FeatureAxes, x: DenseOrRagged, mask: tf.Tensor | None) -> DenseOrRagged:
            return Weighting(mask=mask).keep(x)

        # The normaliser takes the feature axes last.
        masks = self._map_inputs(moved_mask, inputs, mask, passed_through=None)
        x = self._map_inputs(moved_input, inputs)
        if training and self.trainable and not self.invert:
            self.normalizer.update(x, masks)
        # A NaN at a masked position must not raise.
        x = self._map_inputs(zeroed, x, masks)
        dtype = tf.as_dtype(self.compute_dtype)
        if self.invert:
            # Half precision could not hold the data's units.
            dtype = compute_dtype(dtype)
            x = self.normalizer.inverse(self._map_inputs(lambda _, x: tf.cast(x, dtype), x))
        else:
            missing = Missing.of(self.fill_missing, self.keep_missing)
            x = self.normalizer._transform(x, missing, is_narrow=dtype != tf.float64)
        x = self._map_inputs(zeroed, x, masks)
        return self._map_inputs(lambda axes, x: tf.cast(axes.back(x), dtype), x)

    def adapt(self, data: Source, weights: Source | None = None, verbose: bool = True) -> None:
        """Adds arrays, or a dataset or iterator of input batches, even if not trainable.

        Args:
            data: inputs, without labels.
            weights: arrays for arrays, and otherwise a dataset or iterator of matching batches.
            verbose: whether to show a progress bar.
        """
        spec = getattr(data, "element_spec", None)
        arguments.check(not isinstance(spec, tuple), "data", spec, "inputs alone, without labels")
        if isinstance(data, Mapping):
            data = {key: _as_array(x) for key, x in data.items()}
        elif spec is None and not isinstance(data, Iterator):
            data = _as_array(data)
        if not self.built:
            data = self._build_for(data)
        if not self._layout.has_features_last:
            data, weights = self._data_to_end(data), self._data_to_end(weights)
        self.normalizer.adapt(data, weights, verbose)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, object]:
        return super().get_config() | options_of(self, StreamingNormalization)

    def _build_for(self, data: Source) -> Source:
        """Builds the layer, and returns the data with any batch that this has had to read."""
        # A dataset that reads from a stream would not give its first batch a second time.
        if isinstance(data, tf.data.Dataset | tf.distribute.DistributedDataset):
            dataset: tf.data.Dataset = data
            declared = _shapes_of(shares.placeholder(dataset.element_spec))
            if _has_known_features(self.axis, declared):
                self.build(declared)
                return data
            expected = "of known feature sizes if it is distributed. Or call `build` first"
            arguments.check(not shares.is_distributed(data), "data", declared, expected)
            batches.require_finite(dataset)
            data = iter(dataset)
        example = data
        if isinstance(data, Iterator):
            example = next(data, None)
            expected = "one batch or more, to show the layer its input's shape"
            arguments.check(example is not None, "data", data, expected)
            data = itertools.chain([example], data)
        self.build(_shapes_of(example))
        return data

    def _map_inputs(
        self,
        function: Callable[..., object],
        first: object,
        *rest: object,
        passed_through: object = ...,
    ) -> Nest[tf.Tensor]:
        """Calls `function` for each input, with its axes and its entries of the other arguments.

        An argument that is not a dict serves every input. An input that is not normalised gives
        `passed_through`, or by default its entry of `first`.
        """
        axes = self._layout.axes
        if not isinstance(axes, dict):
            return function(axes, first, *rest)

        def entry(key: str, own: FeatureAxes | None) -> object:
            entries = [x[key] if isinstance(x, Mapping) else x for x in (first, *rest)]
            if own is None:
                return entries[0] if passed_through is ... else passed_through
            return function(own, *entries)

        valid = not isinstance(first, Mapping) or first.keys() == axes.keys()
        arguments.check(valid, "inputs", _keys_of(first), f"a dict with the keys {list(axes)}")
        return {key: entry(key, own) for key, own in axes.items()}

    def _data_to_end(self, data: Source | None) -> Source | None:
        if isinstance(data, tf.data.Dataset):
            return data.map(
                tf.autograph.experimental.do_not_convert(lambda x: self._data_to_end(x))
            )
        if isinstance(data, Iterator):
            return map(self._data_to_end, data)
        expected = "the last axes, for distributed data"
        arguments.check(not shares.is_distributed(data), "axis", self.axis, expected)
        return None if data is None else self._map_inputs(FeatureAxes.data_to_end, data)


def _feature_axes(
    axis: Axes | Mapping[str, Axes | None] | None, shapes: Shape | Mapping[str, Shape]
) -> FeatureAxes | dict[str, FeatureAxes | None]:
    if not isinstance(shapes, Mapping):
        arguments.check(not isinstance(axis, Mapping), "axis", axis, "axes, for a single input")
        return FeatureAxes.of(cast(Axes | None, axis), tf.TensorShape(shapes))
    known = {key: tf.TensorShape(shape) for key, shape in shapes.items()}
    if not isinstance(axis, Mapping):
        # A column of a table has a batch axis alone.
        axis = {key: axis if shape.rank > 1 else None for key, shape in known.items()}
    arguments.check(axis.keys() <= known.keys(), "axis", axis, f"keyed by the inputs {list(known)}")
    return {key: FeatureAxes.of(axis[key], x) if key in axis else None for key, x in known.items()}


def _as_array(x: TensorLike) -> TensorLike:
    return x if hasattr(x, "shape") else np.asarray(x)


def _has_known_features(
    axis: Axes | Mapping[str, Axes | None] | None, shapes: Shape | Mapping[str, Shape]
) -> bool:
    if any(x.rank is None for x in tf.nest.flatten(shapes)):
        return False
    try:
        _feature_axes(axis, shapes)
    except ValueError:
        # If `axis` itself is wrong, building from a real batch says so.
        return False
    return True


def _shapes_of(batch: Nest[TensorLike]) -> Shape | Mapping[str, Shape]:
    if isinstance(batch, Mapping):
        return {key: cast(Shape, _shapes_of(x)) for key, x in batch.items()}
    return batch.shape if hasattr(batch, "shape") else convert(batch, "data").shape


def _keys_of(x: object) -> list[str] | None:
    return list(x) if isinstance(x, Mapping) else None
