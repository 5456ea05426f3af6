"""Refuses an `activity_regularizer` wherever its penalty would not be a mean over present rows."""

import keras
import tensorflow as tf

from tfweighted._compat import keras_objects
from tfweighted._compat.keras_objects import Model
from tfweighted._core import arguments, assertions

_KERAS_SUMS_THE_ROWS = tuple(map(int, keras.__version__.split(".")[:2])) < (3, 14)


def require_means(model: Model) -> None:
    """Checks a model whose batch is cut, since a part's penalty then counts as a mean."""
    if _KERAS_SUMS_THE_ROWS and isinstance(model, keras.Model):
        expected = (
            "None on replicas and in micro-batches, since Keras sums it over each part's rows. "
            "Upgrade to Keras 3.14, or give `add_loss` a mean"
        )
        names = _regularized_layers(model)
        arguments.check(not names, "activity_regularizer", f"one in {names}", expected)


def after_checking(model: Model, present: tf.Tensor) -> tf.Tensor:
    """Returns `present`, for a model that must keep its absent rows. Raises if one would count."""
    if not (names := _regularized_layers(model)):
        return present
    message = (
        f"The `activity_regularizer` of {names} would count a row of weight zero, which a model "
        "with a fixed batch size or a stateful layer must keep. Remove it, or drop that batch."
    )
    return assertions.after(assertions.require(tf.reduce_all(present), message), present)


def _regularized_layers(model: Model) -> list[str]:
    return [x.name for x in keras_objects.layers_of(model) if x.activity_regularizer is not None]
