"""Runs Keras's own methods on a model with some attributes replaced, without changing the model."""

import types

from tfweighted._compat.keras_objects import KerasClass


class ModelView:
    """Forwards all reads and writes to a model, except for reads of the given attributes.

    The model's methods stay bound to the model, so that no user's code receives the view.

    Args:
        model: a model of either Keras package.
        **attributes: the values that the view has instead of the model's.
    """

    def __init__(self, model: KerasClass, **attributes: object) -> None:
        vars(self).update(attributes, _model=model)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._model)

    def __getattr__(self, name: str) -> KerasClass:
        attribute = getattr(self._model, name)
        # Keras 3's `make_train_function` and `make_test_function` delegate to this method.
        return types.MethodType(attribute.__func__, self) if name == "_make_function" else attribute

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._model, name, value)
