"""The private state that `compile` leaves on a model of either Keras package."""

from collections.abc import Mapping

import keras

from tfweighted._compat.keras_objects import KerasClass


def get_compile_token(model: KerasClass) -> object:
    """Returns an object that each successful call of Keras's `compile` replaces, or None."""
    name = "_compile_config" if isinstance(model, keras.Model) else "compiled_loss"
    return getattr(model, name, None)


def get_retained_arguments(model: KerasClass, arguments: Mapping[str, object]) -> dict[str, object]:
    """Returns the earlier loss or metrics, which Keras 3 keeps if `arguments` has none."""
    retained: dict[str, object] = {}
    loss, metrics = (getattr(model, name, None) for name in ("_compile_loss", "_compile_metrics"))
    if loss is not None and arguments.get("loss") is None:
        retained |= {"loss": loss._user_loss, "loss_weights": loss._user_loss_weights}
    has_metrics = any(arguments.get(name) is not None for name in ("metrics", "weighted_metrics"))
    if metrics is not None and not has_metrics:
        retained["metrics"] = metrics._user_metrics
        retained["weighted_metrics"] = metrics._user_weighted_metrics
    return retained


def remove_metrics_container(model: KerasClass) -> None:
    """Removes Keras 3's container of compiled metrics, which raises when it is read unbuilt."""
    if isinstance(model, keras.Model):
        model._compile_metrics = None
