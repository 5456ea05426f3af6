"""Configs and registration, for both Keras lines."""

import inspect
import re
from collections.abc import Callable, Mapping

import keras
import tf_keras

PACKAGE = "tfweighted"


# These are the classes that `register` has been given.
CLASSES: list[type] = []

_LINES = (keras, tf_keras)


def register[Class: type](cls: Class) -> Class:
    """Lets both Keras lines load the class by name."""
    CLASSES.append(cls)
    for line in _LINES:
        line.utils.register_keras_serializable(PACKAGE)(cls)
    return cls


def registered(name: str) -> object | None:
    """The class or function that either line knows by this name, also through `custom_objects`."""
    return next(filter(None, (line.utils.get_registered_object(name) for line in _LINES)), None)


def serialize(instance: object) -> dict[str, object]:
    """The config of an object whose class may be registered with either line."""
    config = keras.utils.serialize_keras_object(instance)
    name = registered_name_of(type(instance))
    return config | {"registered_name": name} if name else config


def deserialize(value: object) -> object:
    """Restores the arrays and objects in a config's value, whichever line has written them."""
    if isinstance(value, list):
        return [deserialize(x) for x in value]
    if not isinstance(value, Mapping):
        return value
    if not {"class_name", "config"} <= value.keys():
        return {key: deserialize(x) for key, x in value.items()}
    names = [value.get(key) for key in ("class_name", "registered_name", "config")]
    known = {x: found for x in names if isinstance(x, str) and (found := registered(x))}
    # A user's class belongs to the line of its bases. The library's classes have a base in each.
    bases = [base for x in known.values() for base in getattr(x, "__mro__", ())]
    modules = [str(value.get("module")), *(base.__module__ for base in bases)]
    packages = {module.partition(".")[0] for module in modules}
    line = tf_keras if "tf_keras" in packages and "keras" not in packages else keras
    return line.utils.deserialize_keras_object(dict(value), custom_objects=known)


def name_of_function(function: Callable[..., object], argument: str) -> str:
    """The name under which `function_named` finds the function again."""
    name = getattr(function, "__name__", "")
    for line in _LINES:
        if getattr(line.losses, name, None) is function:
            return f"{line.__name__}.losses.{name}"
    if known := registered_name_of(function):
        return known
    # Several closures share one name, and differ in what they hold.
    if not inspect.isfunction(function) or function.__closure__ or not name.isidentifier():
        raise ValueError(
            f"`{argument}` cannot be saved, as no name would bring back this very function. "
            "Register it with `register_keras_serializable`, or subclass `WeightedLoss` with its "
            f"options as arguments. Received: {argument}={function!r}"
        )
    return name


def function_named(name: str) -> object:
    """The inverse of `name_of_function`."""
    for line in _LINES:
        if name.startswith(prefix := f"{line.__name__}.losses."):
            return getattr(line.losses, name.removeprefix(prefix))
    if function := registered(name):
        return function
    raise ValueError(
        f"The loss's function {name!r} is unknown. Register it with `register_keras_serializable`, "
        "or pass it in `custom_objects`."
    )


def registered_name_of(code: object) -> str | None:
    """The name under which either line has registered a class or function."""
    for line in _LINES:
        for name, known in line.utils.get_custom_objects().items():
            if known is code:
                return name
    return None


def options_of(instance: object, base: type) -> dict[str, object]:
    """The constructor's arguments that `instance` keeps as attributes of the same name.

    Follows `**kwargs` up the class hierarchy, as far as `base`.
    """
    options: dict[str, object] = {}
    for cls in type(instance).__mro__:
        if "__init__" in vars(cls):
            parameters = list(inspect.signature(vars(cls)["__init__"]).parameters.values())[1:]
            names = [p.name for p in parameters if hasattr(instance, p.name)]
            options |= {name: getattr(instance, name) for name in names}
            if cls is base or all(p.kind is not p.VAR_KEYWORD for p in parameters):
                break
    return options


def snake_case(name: str) -> str:
    """The default name that Keras gives an instance of the class `name`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).strip("_").lower()
