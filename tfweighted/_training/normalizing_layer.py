"""The base of the Keras layers that own a normaliser."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import tensorflow as tf

from tfweighted._compat import patches
from tfweighted._compat.keras_files import HasTransients
from tfweighted._compat.keras_objects import Variable
from tfweighted._training.lines import BoundCallable
from tfweighted.normalize.normalizer import Normalizer
from tfweighted.normalize.streaming import variable_name


class NormalizingLayer(BoundCallable, HasTransients):
    """A layer whose `normalizer` keeps its state among the layer's weights."""

    normalizer: Normalizer
    # With these arguments of `add_weight`, the Keras line never casts a variable.
    _uncast: ClassVar[Mapping[str, object]]
    # With these, it trusts that every replica assigns the same value.
    _agreed: ClassVar[Mapping[str, object]]

    def __init__(self, **kwargs: object) -> None:
        self._require_backend()
        patches.INPUT_CAST.install()
        # Half precision would round the inputs before their mean is taken off.
        super().__init__(**kwargs | {"autocast": False})
        self.supports_masking = True

    def _add_state(self, name: str, shape: Sequence[int]) -> Variable:
        # Keras saves only what `add_weight` made.
        options = {"initializer": "zeros", "trainable": False, **self._uncast, **self._agreed}
        variable = self.add_weight(
            name=variable_name(name), shape=shape, dtype="float64", **options
        )
        setattr(self, f"_{name}", variable)
        return variable

    def _transients(self) -> Sequence[tf.Variable]:
        return self.normalizer._transients() if hasattr(self, "normalizer") else []
