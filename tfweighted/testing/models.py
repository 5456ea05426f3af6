"""Checks a compiled model from the outside."""

import math
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

from tfweighted._compat import keras_models, keras_objects, keras_tensors
from tfweighted._compat.keras_objects import Model
from tfweighted._core import arguments, slicing
from tfweighted._core.gradients import leaves
from tfweighted._core.slicing import Data
from tfweighted._core.tensors import at_rank, dims
from tfweighted._training import lines, masked_examples, probing
from tfweighted._training.masked_examples import Examples
from tfweighted.testing import comparison
from tfweighted.testing.comparison import Results
from tfweighted.testing.trials import Trials


def check_model(model: Model, x: Data, y: Data, sample_weight: Data = None) -> None:
    """Raises `AssertionError` unless a compiled model, stock or exact, is exact on this batch.

    Its logs, its gradient and its layers' state must not depend on how the batch is cut, on how
    much padding there is, or on what absent positions hold; and a layer's Keras mask must reach
    the loss. The error lists each property that fails, with the size of the difference.

    The steps run eagerly, with Keras's random layers switched off. The model is left unchanged.

    Args:
        model: a model of either Keras line. The gradients of a stock model's parts are averaged
            by rows, as replicas and accumulation average them.
        x: dense inputs for two or more rows.
        y: their dense labels, or None.
        sample_weight: the weights. If they are per position, each row is also padded with zeros.

    >>> model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    >>> model.compile("sgd", "mse")
    >>> tfw.testing.check_model(model, np.ones([4, 1]), np.arange(4.0))
    Traceback (most recent call last):
    AssertionError: The logged 'loss' depends on the number of rows of weight zero...
    >>> tfw.testing.check_model(tfw.exact(model), np.ones([4, 1]), np.arange(4.0))
    """
    lines.line_of(model)
    is_compiled = keras_models.compile_arguments(model) is not None
    arguments.check(is_compiled, "model", "one that is not", "compiled")
    data = _read(x, y, sample_weight)
    if not model.built:
        probing.output_shapes(model, data.x)
    is_fixed = probing.needs_every_row(model, data.x)
    arguments.check(not is_fixed, "model", "a stateful or fixed one", "one for any batch size")
    trials = Trials(model)
    with trials.running():
        findings = list(_Check(model, trials, data).findings())
    if findings:
        raise AssertionError("\n".join(findings))


class _Check:
    """Compares variants of one batch with that batch."""

    def __init__(self, model: Model, trials: Trials, data: Examples) -> None:
        self._model, self._trials, self._data = model, trials, data
        dtypes = (tf.as_dtype(x.compute_dtype or "float32") for x in keras_objects.layers_of(model))
        # The narrowest type of any layer sets the room for rounding.
        self._dtype = min((x for x in dtypes if x.is_floating), key=lambda x: x.size)
        self._whole = self._results(data)
        # Under "sum_over_batch_size", padding is meant to change the loss.
        objective = getattr(model, "_exact_objective", None)
        self._counts_padding = bool(objective and objective.counts_absent_rows())

    def findings(self) -> Iterator[str]:
        """A sentence for each property that fails."""
        if not np.isfinite(self._whole["gradient"]).all():
            yield "The gradient is not finite on the batch as it is."
            return
        if any(self._differences(self._trials.train(self._data), self._whole, "")):
            raise ValueError(
                "`model` gives another gradient at each step on the same batch, so nothing can be "
                "compared. Switch off the random draws of its own layers for this check."
            )
        yield from self._of_cuts()
        yield from self._of_absent_rows()
        yield from self._of_absent_labels()
        yield from self._of_longer_rows()
        yield from self._of_masks()

    def _of_cuts(self) -> Iterator[str]:
        count = self._data.count_valid()
        for size in count - 1, math.ceil(count / 3):
            cut = {**self._trials.evaluate(self._data, size)}
            cut |= self._trials.train(self._data, parts=math.ceil(count / size))
            if found := self._differences(cut, self._whole, "how the batch is cut"):
                yield from found
                return

    def _of_absent_rows(self) -> Iterator[str]:
        data = self._data
        if data.weights is None:
            data = data._replace(weights=tf.ones([data.count_valid()]))
        padded = _doubled(data, 0, tf.identity)
        expected = self._results(padded)
        if not self._counts_padding:
            yield from self._differences(expected, self._whole, "the number of rows of weight zero")
        spoiled = _doubled(data, 0, _other_values)
        yield from self._of_variant(spoiled, expected, "what rows of weight zero hold")

    def _of_absent_labels(self) -> Iterator[str]:
        data = self._data
        if data.y is None or not _weights_by_position(data):
            return
        labels, weights = leaves([data.y]), leaves([data.weights])
        if len(weights) == 1:
            weights = weights * len(labels)
        if len(weights) != len(labels):
            return
        garbage = [
            comparison.spoiled(y, tf.cast(w, tf.bool), math.nan)
            for y, w in zip(labels, weights, strict=True)
        ]
        spoiled = data._replace(y=tf.nest.pack_sequence_as(data.y, garbage))
        yield from self._of_variant(spoiled, self._whole, "the labels of weight zero")

    def _of_longer_rows(self) -> Iterator[str]:
        data = self._data
        by_position = _weights_by_position(data)
        if not by_position or self._counts_padding:
            return
        declared = leaves([getattr(self._model, "inputs", None)])
        has_fixed_length = any(len(x.shape) > 1 and x.shape[1] is not None for x in declared)
        length = dims(by_position[0])[1]
        if has_fixed_length or not all(dims(x)[1:2] == [length] for x in leaves([data.x])):
            return
        try:
            longer = self._results(_doubled(data, 1, tf.zeros_like))
        except (ValueError, tf.errors.InvalidArgumentError):
            # The model takes no other length.
            return
        yield from self._differences(longer, self._whole, "the amount of padding in each row")

    def _of_masks(self) -> Iterator[str]:
        """A mask is lost if an output lacks it, and the gradient changes when weights repeat it."""
        data = self._data
        outputs = leaves([keras_models.call(self._model, data.x, training=False)])
        masks = self._trials.masks(data)
        if not masks:
            return
        mask = masks[0]
        unmasked = [dims(x) for x in outputs if keras_tensors.mask_of(x) is None]
        if any(shape[: mask.shape.rank] == dims(mask) for shape in unmasked):
            cause = "masked positions: a Keras mask is lost on its way to the loss"
            gradient = self._trials.train(_with_mask_as_weights(data, mask))["gradient"]
            yield from self._differences({"gradient": gradient}, self._whole, cause)

    def _of_variant(self, variant: Examples, expected: Results, cause: str) -> list[str]:
        try:
            return self._differences(self._results(variant), expected, cause)
        except tf.errors.InvalidArgumentError:
            return [f"Whether a step raises depends on {cause}."]

    def _results(self, data: Examples) -> Results:
        return {**self._trials.evaluate(data), **self._trials.train(data)}

    def _differences(self, actual: Results, expected: Results, cause: str) -> list[str]:
        return list(comparison.differences(actual, expected, cause, self._dtype))


def _read(x: Data, y: Data, weights: Data) -> Examples:
    def read(name: str, given: Data) -> Data:
        if given is None:
            return None
        if isinstance(given, list) and all(np.isscalar(leaf) for leaf in tf.nest.flatten(given)):
            given = np.asarray(given)
        sparse = tf.RaggedTensor | tf.SparseTensor
        is_dense = not any(isinstance(leaf, sparse) for leaf in tf.nest.flatten(given))
        arguments.check(is_dense, name, given, "dense here. Pad it, and pass weights")
        return tf.nest.map_structure(_as_in_fit, given)

    data = Examples(read("x", x), read("y", y), read("sample_weight", weights))
    count = slicing.rows(tuple(data))
    arguments.check(count >= 2, "x", f"{count} rows", "of two or more rows, to be cut")
    if data.weights is not None:
        has_rows = bool(tf.reduce_any(masked_examples.compute_valid_mask(leaves([data.weights]))))
        arguments.check(has_rows, "sample_weight", "all zeros", "non-zero somewhere")
    return data


def _as_in_fit(x: tf.Tensor) -> tf.Tensor:
    x = tf.convert_to_tensor(x)
    return tf.cast(x, keras.config.floatx()) if x.dtype == tf.float64 else x


def _weights_by_position(data: Examples) -> list[tf.Tensor]:
    """The weights that have more than one entry for each row."""
    return [w for w in leaves([data.weights]) if w.shape[1:].num_elements() > 1]


def _with_mask_as_weights(data: Examples, mask: tf.Tensor) -> Examples:
    """Multiplies by the mask the weights of each output whose labels begin with its shape."""

    def masked(labels: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        if dims(labels)[: mask.shape.rank] != dims(mask):
            return weights
        rank = max(mask.shape.rank, weights.shape.rank)
        return at_rank(weights, rank) * at_rank(tf.cast(mask, weights.dtype), rank)

    by_output = data.weights
    if not tf.nest.is_nested(by_output):
        shared = tf.ones([len(mask)]) if data.weights is None else data.weights
        by_output = tf.nest.map_structure(lambda _: shared, data.y)
    return data._replace(weights=tf.nest.map_structure(masked, data.y, by_output))


def _doubled(data: Examples, axis: int, filler: Callable[[tf.Tensor], tf.Tensor]) -> Examples:
    """The batch with as much again along an axis, at weight zero."""
    length = max(dims(w)[axis] or 0 for w in leaves([data.weights]) if w.shape.rank > axis)

    def extended(nest: Data, fill: Callable[[tf.Tensor], tf.Tensor]) -> Data:
        def extend(x: tf.Tensor | None) -> tf.Tensor | None:
            has_axis = x is not None and dims(x)[axis : axis + 1] == [length]
            return tf.concat([x, fill(x)], axis) if has_axis else x

        return tf.nest.map_structure(extend, nest)

    x, y = extended(data.x, filler), extended(data.y, filler)
    return Examples(x, y, extended(data.weights, tf.zeros_like))


def _other_values(x: tf.Tensor) -> tf.Tensor:
    """NaN for floats. Integers may have to be valid ids, so they come from the row before."""
    return x * math.nan if x.dtype.is_floating else tf.roll(x, 1, 0)
