"""Turns an exact model back into one that loads without this package."""

import contextlib
from collections.abc import Iterator

import keras
import tensorflow as tf
import tf_keras

from tfweighted._compat import keras_files, keras_models, keras_objects
from tfweighted._compat.keras_objects import KerasClass, Model
from tfweighted._core.gradients import leaves
from tfweighted._core.serialization import PACKAGE
from tfweighted._training import lines, models
from tfweighted._training.exact_steps import ExactSteps


def unwrap_model[AnyModel: keras.Model | tf_keras.Model](model: AnyModel) -> AnyModel:
    """Undoes `exact`, so that the model's files load without tfweighted. Returns that model.

    It gets back its original class, and the losses that were given to `compile`. It keeps its
    weights, its optimizer's state and the other `compile` arguments that Keras knows. Exact models
    among its layers are unwrapped too.

    Args:
        model: a model of Keras 3 or tf-keras.

    Raises:
        ValueError: if a class, layer, loss or metric of the model is from tfweighted. The error
            names each, and the model is unchanged.

    >>> model = tfw.exact(keras.Sequential([keras.layers.Dense(1)]))
    >>> model.compile("sgd", "mse", micro_batches=2)
    >>> type(tfw.unwrap_model(model)) is keras.Sequential, model.loss
    (True, 'mse')
    """
    keras_module = lines.line_of(model)
    if dependencies := list(dict.fromkeys(_find_dependencies(model))):
        raise ValueError(
            "`model` cannot be loaded without tfweighted. Replace these layers, or call `compile` "
            "with `model.optimizer` and losses and metrics of Keras. Received: a model with "
            + ", ".join(dependencies)
        )
    for exact_model in _get_exact_models(model):
        compile_arguments = _get_keras_compile_arguments(exact_model)
        object.__setattr__(exact_model, "__class__", _get_original_class(exact_model))
        for name in (
            "_exact_objective",
            "_exact_compile_token",
            "_requires_exact_steps",
            "_called_steps",
        ):
            vars(exact_model).pop(name, None)
        if compile_arguments is not None:
            keras_models.recompile(exact_model, keras_module.Model.compile, compile_arguments)
    return model


@contextlib.contextmanager
def use_original_classes(model: Model) -> Iterator[None]:
    """Gives a model, and the exact models among its layers, their original classes in a scope."""
    with contextlib.ExitStack() as stack:
        for exact_model in _get_exact_models(model):
            stack.callback(object.__setattr__, exact_model, "__class__", type(exact_model))
            object.__setattr__(exact_model, "__class__", _get_original_class(exact_model))
        yield


def _get_exact_models(model: Model) -> list[KerasClass]:
    return [layer for layer in keras_objects.layers_of(model) if isinstance(layer, ExactSteps)]


def _get_original_class(model: Model) -> KerasClass:
    """Returns the class without exact steps. A user's subclass of an exact class has none."""
    if not isinstance(model, ExactSteps):
        return type(model)
    keras_module, exact_classes = model._line, lines.CLASSES[model._line]
    original_classes = {
        exact_classes["Sequential"]: keras_module.Sequential,
        models.functional_twin(exact_classes["Model"]): keras_objects.functional_class(
            keras_module
        ),
    }
    cls = getattr(model, "_own_class", type(model))
    return original_classes.get(cls, cls)


def _get_keras_compile_arguments(model: Model) -> dict[str, object] | None:
    compile_arguments = keras_models.compile_arguments(model)
    if compile_arguments is None or not getattr(model, "_exact_objective", None):
        return compile_arguments
    losses = tf.nest.map_structure(lambda x: x and x.original, model._exact_objective.losses)
    return compile_arguments | {"loss": losses}


def _find_dependencies(model: Model) -> Iterator[str]:
    """Yields a description of each part of the model that is from this package."""
    for layer in keras_objects.layers_of(model):
        if _is_from_package(cls := _get_original_class(layer)):
            yield f"the layer {layer.name!r} ({cls.__name__})"
            continue
        compile_arguments = _get_keras_compile_arguments(layer) or {}
        metrics = [compile_arguments.get(key) for key in ("metrics", "weighted_metrics")]
        parts = {
            "module": list(keras_files.held_by(layer)),
            "loss": leaves(compile_arguments.get("loss")),
            "metric": [*leaves(metrics), *keras_models.metrics_of_layers(layer)],
        }
        for role, objects in parts.items():
            for obj in filter(lambda x: _is_from_package(type(x)), objects):
                yield f"the {role} {obj.name!r} ({type(obj).__name__})"


def _is_from_package(cls: type) -> bool:
    return any(base.__module__.partition(".")[0] == PACKAGE for base in cls.__mro__)
