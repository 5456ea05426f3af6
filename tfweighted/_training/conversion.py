"""Makes any model exact, by giving it a class that has exact steps under its own."""

import functools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import cast

import keras
import tensorflow as tf
import tf_keras

from tfweighted._compat import keras_models, keras_objects
from tfweighted._compat.keras_objects import KerasClass
from tfweighted._compat.patches import SavedIdentity
from tfweighted._core.serialization import PACKAGE
from tfweighted._training import lines, models, unwrapping
from tfweighted._training.exact_steps import STEPS, ExactSteps

# A saved config has the model's own class under this key.
_ORIGIN = "tfweighted_exact"


def exact[AnyModel: keras.Model | tf_keras.Model](
    model: AnyModel, replace_steps: bool = False
) -> AnyModel:
    """Gives a model of either Keras line exact steps, whoever wrote its class. Returns that model.

    It keeps its methods, its weights and how it was compiled, and is still exact after saving and
    loading. Its `compile` also takes `micro_batches` and `padding_mask`.

    Args:
        model: a functional, sequential or subclassed model.
        replace_steps: whether to drop the class's own `train_step` and `test_step`. That is needed
            if they never reach Keras's, as those of Hugging Face's transformers do not. Of outputs
            that are a dict, one loss and one tensor of labels then take the entry "logits".

    >>> model = tfw.exact(keras.Sequential([keras.layers.Identity()]))
    >>> model.compile("sgd", "mae", micro_batches=2)
    >>> errors, weights = np.array([[1.0], [np.nan], [5.0]]), np.array([1, 0, 1])
    >>> model.evaluate(errors, 0 * errors, batch_size=2, sample_weight=weights, verbose=0)
    3.0
    """
    line = lines.line_of(model)
    own_class: KerasClass = getattr(model, "_own_class", None) or type(model)
    replace_steps = bool(replace_steps) or getattr(model, "_replaces_steps", False)
    cls = _exact_class(line, own_class, replace_steps)
    if cls is type(model):
        object.__setattr__(model, "_requires_exact_steps", True)
        return model
    cls._require_backend()
    cls._install_patches()
    original, earlier = type(model), getattr(model, "_exact_objective", None)
    object.__setattr__(model, "__class__", cls)
    model.train_function = model.test_function = None
    if (given := keras_models.compile_arguments(model)) is not None:
        try:
            if earlier:
                losses = tf.nest.map_structure(lambda x: x and x.original, earlier.losses)
                given |= earlier.cutting._asdict() | {"loss": losses}
            keras_models.recompile(model, ExactSteps.compile, given)
        except Exception:
            object.__setattr__(model, "__class__", original)
            raise
    return model


class _Converted(KerasClass):
    """Mixin above a model's own class, which saves and pickles the model as that class."""

    _own_class: KerasClass
    _replaces_steps: bool
    _requires_exact_steps = True

    @classmethod
    def from_config(cls, config: Mapping[str, object], **kwargs: object) -> KerasClass:
        own = {name: value for name, value in config.items() if name != _ORIGIN}
        return exact(cls._own_class.from_config(own, **kwargs), cls._replaces_steps)

    @classmethod
    def _get_saved_identity(cls) -> SavedIdentity | None:
        if "_own_class" not in vars(cls):
            return None
        # Under its usual keys, Keras would take this for an object to build.
        origin = {
            "from": cls._own_class.__module__,
            "class": cls._own_class.__name__,
            "as": cls._line.utils.get_registered_name(cls._own_class),
            "replace_steps": cls._replaces_steps,
        }
        return SavedIdentity(f"{PACKAGE}>Exact", {_ORIGIN: origin})

    def __reduce__(self) -> tuple[object, ...]:
        return models.reduced_as(self._own_class, self)


def _exact_class(line: ModuleType, cls: KerasClass, replace_steps: bool) -> KerasClass:
    ours = lines.CLASSES[line]
    if cls is line.Sequential:
        return ours["Sequential"]
    if cls is keras_objects.functional_class(line):
        return models.functional_twin(ours["Model"])
    if issubclass(cls, ExactSteps) and not replace_steps:
        return cls
    # Unlike a cache, the list of subclasses keeps no class alive.
    for subclass in cls.__subclasses__():
        if vars(subclass).get("_own_class") is cls and subclass._replaces_steps == replace_steps:
            return subclass
    namespace = {
        "__module__": cls.__module__,
        "__doc__": cls.__doc__,
        "_own_class": cls,
        "_replaces_steps": replace_steps,
        **{step: getattr(ExactSteps, step) for step in STEPS if replace_steps},
    }
    if hasattr(cls, "save_to_preset"):
        namespace["save_to_preset"] = _with_original_classes(cls.save_to_preset)
    # Keras rewrites the bases of a functional subclass, so each class gets a base of its own.
    under = () if issubclass(cls, ExactSteps) else (type("Exact", (ours["Steps"], line.Model), {}),)
    return type(cls.__name__, (_Converted, cls, *under), namespace)


def _with_original_classes(save_to_preset: Callable[..., None]) -> Callable[..., None]:
    """Wraps the method of keras-hub, whose presets record the class but not `compile`."""

    @functools.wraps(save_to_preset)
    def wrapper(model: ExactSteps, *args: object, **kwargs: object) -> None:
        with unwrapping.use_original_classes(model):
            save_to_preset(model, *args, **kwargs)

    return wrapper


def _register_loader(line: ModuleType) -> None:
    @line.utils.register_keras_serializable(PACKAGE)
    class Exact:
        """Stands in a file for the class of any model that `exact` has converted."""

        get_config = NotImplemented

        @staticmethod
        def from_config(config: Mapping[str, object]) -> KerasClass:
            own = dict(config)
            origin = cast(Mapping[str, object], own.pop(_ORIGIN))
            # tf-keras's SavedModel loader reads the registered name from "class_name".
            name = origin["as" if line.utils.get_registered_object(origin["as"]) else "class"]
            stored = {"module": origin["from"], "class_name": name, "config": own}
            model = line.utils.deserialize_keras_object(stored | {"registered_name": origin["as"]})
            return exact(model, bool(origin["replace_steps"]))


_register_loader(keras)
_register_loader(tf_keras)
ExactSteps._make_exact = staticmethod(exact)
