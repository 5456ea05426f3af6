"""Finds the tfweighted loss for a name, a config, a stock loss or a function."""

from collections.abc import Mapping
from typing import cast

import keras
import tensorflow as tf
import tf_keras

from tfweighted._compat import keras_objects
from tfweighted._core import arguments, serialization
from tfweighted._core.serialization import snake_case
from tfweighted._core.tally import DEFAULT
from tfweighted.losses.base import WeightedLoss
from tfweighted.losses.functions import FromKerasLoss, from_function

# These names of Keras's functions do not spell those of their classes.
_ALIASES = {
    "bce": "BinaryCrossentropy",
    "huber_loss": "Huber",
    "kld": "KLDivergence",
    "kullback_leibler_divergence": "KLDivergence",
    "logcosh": "LogCosh",
    "mae": "MeanAbsoluteError",
    "mape": "MeanAbsolutePercentageError",
    "mse": "MeanSquaredError",
    "msle": "MeanSquaredLogarithmicError",
    "giou": "GIoU",
}
# These classes are registered for loading, but a name alone does not say what they wrap.
_WRAPPERS = ("Sum", "FunctionLoss", "FromKerasLoss")


@tf.autograph.experimental.do_not_convert
def get(identifier: object) -> WeightedLoss | None:
    """Returns the tfweighted loss that `identifier` stands for.

    Args:
        identifier: the name of a loss's class or of Keras's function; a config from `serialize`;
            a stock loss, which becomes its twin with the same options; a function or any other
            `Loss`, which go through `from_function`; or a tfweighted loss or None, which are
            returned as they are.

    >>> type(tfw.losses.get("mse")).__name__
    'MeanSquaredError'
    >>> tfw.losses.get(keras.losses.Huber(delta=2.0)).delta
    2.0
    """
    if identifier is None or isinstance(identifier, WeightedLoss):
        return identifier
    if isinstance(identifier, Mapping):
        return deserialize(identifier)
    if isinstance(identifier, str):
        if cls := class_named(identifier):
            # A function's name means what it does in Keras, where "dice" scores the whole batch.
            return cls() if identifier == cls.__name__ else _twin(cls, {})
        known = serialization.registered(identifier)
        arguments.check(known, "identifier", identifier, "the name of a loss, or a registered name")
        return get(known)
    if isinstance(identifier, type):
        return get(identifier())
    is_object = isinstance(identifier, keras.losses.Loss | tf_keras.losses.Loss)
    source = type(identifier) if is_object else identifier
    if is_stock(source) and (cls := class_named(getattr(source, "__name__", ""))):
        return _twin(cls, keras_objects.options_of_stock(identifier) if is_object else {})
    if is_object:
        return FromKerasLoss(identifier)
    if not callable(identifier):
        raise TypeError(
            f"A loss must be a `Loss`, a function, a name or a config. Received: {identifier!r}"
        )
    return from_function(identifier)


def serialize(loss: WeightedLoss) -> dict[str, object]:
    """Returns a config that `deserialize` and both Keras lines turn back into the loss.

    Args:
        loss: a tfweighted loss.

    >>> tfw.losses.serialize(tfw.losses.Huber(delta=2))["config"]["delta"]
    2.0
    """
    arguments.check(isinstance(loss, WeightedLoss), "loss", loss, "one of `tfweighted.losses`")
    return serialization.serialize(loss)


def deserialize(
    name: str | Mapping[str, object], custom_objects: Mapping[str, object] | None = None
) -> WeightedLoss | None:
    """The inverse of `serialize`. The config of a stock loss gives its twin.

    Args:
        name: a config, or a name as `get` takes it.
        custom_objects: your own classes and functions by name, unless Keras has them registered.

    >>> tfw.losses.deserialize(tfw.losses.serialize(tfw.losses.Huber(delta=2))).delta
    2.0
    """
    with keras.utils.custom_object_scope(dict(custom_objects or {})):
        if isinstance(name, str):
            return get(name)
        if is_stock_config(name) and (cls := class_named(str(name.get("class_name")))):
            options = cast(Mapping[str, object], name.get("config", {}))
            return _twin(cls, {key: x for key, x in options.items() if key != "fn"})
        return get(serialization.deserialize(name))


def class_named(name: str) -> type[WeightedLoss] | None:
    """The built-in loss that has this name, or whose function has it in Keras."""
    classes = {cls.__name__: cls for cls in serialization.CLASSES if issubclass(cls, WeightedLoss)}
    by_function = {snake_case(key): key for key in classes} | _ALIASES
    found = classes.get(by_function.get(name.lower(), name))
    return None if found and found.__name__ in _WRAPPERS else found


def is_stock_config(config: Mapping[str, object]) -> bool:
    """Whether a config is that of an object of Keras's own."""
    # tf-keras calls its module "keras" too, and Keras takes a config that names no module.
    return str(config.get("module", "keras")).partition(".")[0] in ("keras", "tf_keras")


def is_stock(code: object) -> bool:
    """Whether a class or a function is Keras's own."""
    return str(getattr(code, "__module__", "")).startswith(("keras.", "tf_keras."))


def _twin(cls: type[WeightedLoss], options: dict[str, object]) -> WeightedLoss:
    """The loss of class `cls` that computes what a stock loss with these options does."""
    if cls.__name__ in ("Dice", "Tversky") and options.get("axis") is None:
        # Keras's one score for the batch is the same under each of its reductions.
        options = options | {"whole_batch": True, "reduction": DEFAULT}
    return cls(**options)  # type: ignore[arg-type]
