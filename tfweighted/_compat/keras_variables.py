"""Private parts of how both Keras packages cast variables under mixed precision."""

import keras

from tfweighted._compat.keras_objects import Layer, Variable


def get_autocast_variables(layer: Layer) -> list[Variable]:
    """Returns the trainable variables that a layer owns, and reads in its compute dtype."""
    if isinstance(layer, keras.Layer):
        return [x for x in layer._trainable_variables if x._autocast]
    return [x for x in layer._trainable_weights if hasattr(x, "_cast_dtype")]
