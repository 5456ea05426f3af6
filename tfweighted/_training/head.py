"""The output layer through which `fit` reaches the fused cross-entropy."""

import tensorflow as tf

from tfweighted._core import arguments
from tfweighted._core.serialization import options_of
from tfweighted._core.types import DenseOrRagged, Shape
from tfweighted._training.lines import BoundCallable
from tfweighted.heads.projection import Projection, check_settings


class VocabularyHead(BoundCallable):
    """A `Dense` layer whose logits training never has to compute.

    As a model's output under `tfw.losses.SparseCategoricalCrossentropy(from_logits=True)`, it
    trains through `tfw.linear_cross_entropy`, also in a stock model. Our sparse
    accuracies and perplexity need no logits either.

    Args:
        num_classes: the size of the vocabulary.
        tied_width: ties the input embedding to the head. The layer then holds one
            `[num_classes, tied_width]` table, and `head(ids, embed=True)` looks ids up in it.
        use_bias: whether to add a bias to the logits.
        mask_zero: whether an embedded id of 0 is padding.
        softcap: bounds the logits by `softcap · tanh(logits / softcap)`.
        chunk_size: the most tokens to hold logits for. The default suits the device and kernel.

    >>> head = tfw.keras.VocabularyHead(50, tied_width=8)
    >>> ids = keras.Input([None], dtype="int32")
    >>> model = keras.Model(ids, head(keras.layers.Dense(8)(head(ids, embed=True))))
    >>> model.compile("adam", tfw.losses.SparseCategoricalCrossentropy(from_logits=True))
    >>> _ = model.fit(tf.constant([[1, 2]]), tf.constant([[2, 3]]), verbose=0)
    >>> model.predict(tf.constant([[1, 2]]), verbose=0).shape
    (1, 2, 50)
    """

    def __init__(
        self,
        num_classes: int,
        *,
        tied_width: int | None = None,
        use_bias: bool = True,
        mask_zero: bool = False,
        softcap: float | None = None,
        chunk_size: int | None = None,
        **kwargs: object,
    ) -> None:
        self._require_backend()
        # Half precision would round ids that come as floats.
        super().__init__(**kwargs | {"autocast": False})
        arguments.positive_integer("num_classes", num_classes)
        if tied_width is not None:
            arguments.positive_integer("tied_width", tied_width)
        check_settings(softcap, chunk_size)
        self.num_classes, self.tied_width, self.use_bias = num_classes, tied_width, use_bias
        self.mask_zero, self.softcap, self.chunk_size = mask_zero, softcap, chunk_size
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        tied = self.tied_width is not None
        shape = (self.num_classes, self.tied_width) if tied else (input_shape[-1], self.num_classes)
        initializer = "random_uniform" if tied else "glorot_uniform"
        self.kernel = self.add_weight(name="kernel", shape=shape, initializer=initializer)
        self.bias = None
        if self.use_bias:
            self.bias = self.add_weight(name="bias", shape=(self.num_classes,), initializer="zeros")
        self.built = True

    def call(self, inputs: DenseOrRagged, embed: bool = False) -> DenseOrRagged:
        tied = self.tied_width is not None
        if embed:
            arguments.check(tied, "tied_width", None, "set for `embed=True`")
            # `compute_mask` has only the type by which to tell ids from features.
            valid = not self.mask_zero or inputs.dtype.is_integer
            expected = "integers under `mask_zero`; set `dtype`"
            arguments.check(valid, "inputs", inputs.dtype, expected)
            return tf.cast(tf.gather(self.kernel, tf.cast(inputs, tf.int32)), self.compute_dtype)
        features = tf.cast(inputs, self.compute_dtype)
        # The variables are read now, as the loss may come after the next update.
        kernel, bias = (
            x if x is None else tf.cast(tf.convert_to_tensor(x), features.dtype)
            for x in (self.kernel, self.bias)
        )
        projection = Projection(features, kernel, bias, tied, self.softcap, self.chunk_size)
        logits = tf.ragged.map_flat_values(projection.logits, features)
        # Eager logits exist by now, and must not keep their kernel alive.
        if not tf.executing_eagerly():
            logits.projection = projection
        return logits

    def compute_mask(
        self, inputs: DenseOrRagged, mask: tf.Tensor | None = None
    ) -> tf.Tensor | None:
        is_ids = "int" in str(inputs.dtype)
        return inputs != 0 if self.mask_zero and is_ids else mask

    def get_config(self) -> dict[str, object]:
        return super().get_config() | options_of(self, VocabularyHead)
