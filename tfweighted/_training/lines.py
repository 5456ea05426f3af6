"""Ties the mixins to a Keras line, and keeps them out of the other, where they would be wrong."""

from collections.abc import Callable
from types import ModuleType

import keras
import tensorflow as tf
import tf_keras

from tfweighted._compat import keras_models, keras_objects
from tfweighted._compat.keras_objects import KerasClass
from tfweighted._compat.patches import PackageSpecific
from tfweighted._core import serialization
from tfweighted._core.serialization import PACKAGE

_OTHER = {keras: tf_keras, tf_keras: keras}
# This holds each line's bound classes, by their names less any leading underscore.
CLASSES: dict[ModuleType, dict[str, KerasClass]] = {keras: {}, tf_keras: {}}


def line_of(model: object) -> ModuleType:
    """The Keras line that a model belongs to."""
    for line in keras, tf_keras:
        if isinstance(model, line.Model):
            return line
    raise TypeError(f"`model` must be a model of Keras 3 or tf-keras. Received: {model!r}")


def binding[Class: type](line: ModuleType, **differences: object) -> Callable[[Class], Class]:
    """Returns the decorator that ties a class to a line, and lets that line load it.

    `differences` become attributes of the class.
    """

    def bind(cls: Class) -> Class:
        mixin = cls.__bases__[0]
        for name, value in {"_line": line, "__doc__": mixin.__doc__, **differences}.items():
            setattr(cls, name, value)
        CLASSES[line][cls.__name__.lstrip("_")] = cls
        if hasattr(cls, "get_config"):
            # Losses and metrics share one registry, and some names.
            is_taken = any(loss.__name__ == cls.__name__ for loss in serialization.CLASSES)
            name = f"{cls.__name__}Metric" if is_taken else cls.__name__
            line.utils.register_keras_serializable(PACKAGE, name)(cls)
        return cls

    return bind


class Bound(KerasClass):
    """Mixin for a class that belongs to one line, which its binding names in `_line`."""

    _line: ModuleType

    @staticmethod
    def _require_backend() -> None:
        """Raises if the line does not run on TensorFlow."""

    def _require_own_line(self, *objects: object) -> None:
        """Raises if any of `objects` comes from the other line."""
        packages = {cls.__module__.partition(".")[0] for x in objects for cls in type(x).__mro__}
        own, other = self._line.__name__, _OTHER[self._line].__name__
        if other in packages:
            raise TypeError(
                f"This {type(self).__name__} belongs to `{own}`. With `{other}`, "
                f"import it from `tfweighted.{other}`."
            )


class BoundCallable(Bound, PackageSpecific):
    """A layer or metric. The other line takes it for a plain function, and simply calls it."""

    def __call__(self, *args: object, **kwargs: object) -> tf.Tensor:
        self._require_own_line(*tf.nest.flatten(args))
        self._require_own_caller()
        return super().__call__(*args, **kwargs)

    def _require_own_caller(self) -> None:
        """Raises within a layer or model of the other package, which would not track the state.

        A callback or a data loader of that package may call this object. So may a layer of this
        package that tracks it, wherever that layer runs.
        """
        if (caller := keras_objects.get_running_layer(_OTHER[self._line])) is None:
            return
        if (owner := keras_objects.get_running_layer(self._line)) is not None:
            tracked = *keras_objects.layers_of(owner), *keras_models.metrics_of_layers(owner)
            if any(x is self for x in tracked):
                return
        self._require_own_line(caller)

    def __repr__(self) -> str:
        # `Sequential` refuses a layer of the other line by itself, and quotes this.
        own, other, name = self._line.__name__, _OTHER[self._line].__name__, type(self).__name__
        return f"<tfweighted.{own}.{name}; {other} needs tfweighted.{other}.{name}>"
