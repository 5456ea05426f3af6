"""Builds the config of a user's loss from its constructor's arguments, and verifies it."""

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from tfweighted._compat.keras_objects import Loss

type Config = dict[str, object]

# No result depends on these attributes.
BOOKKEEPING = frozenset(
    {
        "_dtype_policy",
        "_initial_dtype",
        "_name_scope",
        "_allow_sum_over_batch_size",
        "_constructor_call",
        "_analyzed_kinds",
    }
)
# These are the errors of a constructor that is given the wrong arguments.
_REFUSALS = (AttributeError, KeyError, TypeError, ValueError)
_ARRAYS = (np.ndarray, np.generic, tf.Tensor, tf.Variable, keras.Variable)
# `WeightedLoss` keeps these arguments in the form that a file can hold.
_NORMALIZED_OPTIONS = ("reduction", "dtype", "ignore_class", "class_weight")
_SCALARS = (type(None), bool, int, float, str, tf.DType)


class ConstructorCall(NamedTuple):
    """The arguments that a loss was made with."""

    args: tuple[object, ...]
    kwargs: Config


def noting_arguments(constructor: Callable[..., None]) -> Callable[..., None]:
    """Wraps an `__init__`, so that the loss remembers how it was made."""

    @functools.wraps(constructor)
    def wrapper(loss: Loss, /, *args: object, **kwargs: object) -> None:
        # The outermost constructor comes first.
        if "_constructor_call" not in vars(loss):
            loss._constructor_call = ConstructorCall(args, kwargs)
        constructor(loss, *args, **kwargs)

    return wrapper


def verifying(get_config: Callable[[Loss], Config]) -> Callable[[Loss], Config]:
    """Wraps a user's `get_config`, so that it raises if an option would come back changed."""

    @functools.wraps(get_config)
    def wrapper(loss: Loss) -> Config:
        config = get_config(loss)
        if type(loss).get_config is not wrapper:
            # A subclass is yet to finish the config.
            return config
        try:
            twin = type(loss).from_config(cast(Config, _through_json(config)))
        except _REFUSALS:
            # Loading may have the custom objects that are missing here, and raises if not.
            return config
        attributes = _differing(vars(loss), vars(twin))
        if differing := [name for name in attributes if name.lstrip("_") in config]:
            raise _cannot_save(loss, f"the attributes {differing} would differ")
        return config

    return wrapper


def build_config(loss: Loss, get_options: Callable[[Loss], Config]) -> Config:
    """Returns the constructor's arguments, updated by the attributes of the same name.

    An attribute replaces its argument only if it differs from what the constructor makes of that
    argument, since a constructor may scale an argument, or fix an option of its base class.

    Args:
        loss: an instance of a user's class.
        get_options: returns the attributes of a loss that are named like constructor arguments.
    """
    current, call = get_options(loss), loss._constructor_call
    if call is None:
        return current
    _, *parameters = inspect.signature(type(loss).__init__).parameters.values()
    # Arguments in `*args` have no name, so they count as changed attributes.
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    config = {x.name: x.default for x in parameters if x.default is not x.empty}
    config = {name: value for name, value in config.items() if name in current}
    config |= dict(zip(names, call.args, strict=False)) | call.kwargs
    try:
        initial = get_options(type(loss)(**config))
    except _REFUSALS:
        return config | current
    updated = {*_differing(current, initial), *(config.keys() & _NORMALIZED_OPTIONS)}
    return config | {name: value for name, value in current.items() if name in updated}


def check_round_trip(loss: Loss, config: Config) -> None:
    """Raises `ValueError` unless `config`, read from a file, constructs an equal loss."""
    try:
        restored = type(loss)(**cast(Config, _through_json(config)))
    except _REFUSALS as error:
        raise _cannot_save(loss, f"its constructor refuses the config ({error})") from error
    # `call` may have set the attributes that a new loss lacks.
    if differing := [x for x in _differing(vars(loss), vars(restored)) if hasattr(restored, x)]:
        raise _cannot_save(loss, f"the attributes {differing} would differ")


def _cannot_save(loss: Loss, problem: str) -> ValueError:
    return ValueError(
        f"{type(loss).__name__} cannot be saved or cloned as it is now: {problem}. Make each such "
        "attribute an argument of the constructor, and keep it unchanged under that name. Or write "
        "a `get_config` that returns the arguments for it."
    )


def _through_json(value: object) -> object:
    """What a file would make of the containers. Keras restores arrays and objects by itself."""
    if isinstance(value, Mapping):
        keys = json.loads(json.dumps(dict.fromkeys(value)))
        return dict(zip(keys, map(_through_json, value.values()), strict=True))
    return [_through_json(x) for x in value] if isinstance(value, list | tuple) else value


def _differing(ours: Mapping[str, object], theirs: Mapping[str, object]) -> list[str]:
    """The names whose values differ, or that only one side has."""
    missing = object()
    names = sorted((ours.keys() | theirs.keys()) - BOOKKEEPING)
    return [x for x in names if not _same(ours.get(x, missing), theirs.get(x, missing))]


def _same(a: object, b: object) -> bool:
    if a is b:
        return True
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, _ARRAYS) or isinstance(b, _ARRAYS):
        return np.array_equal(a, b)  # type: ignore[arg-type]
    if isinstance(a, _SCALARS) or isinstance(b, _SCALARS):
        are_both_nan = a != a and b != b
        return a == b or are_both_nan
    return type(a) is type(b) and _same(_contents(a), _contents(b))


def _contents(x: object) -> object:
    """What tells an object from others of its class, as far as that can be seen."""
    if isinstance(x, keras.losses.Loss | tf_keras.losses.Loss):
        return {name: value for name, value in vars(x).items() if name not in BOOKKEEPING}
    if isinstance(x, functools.partial):
        return x.func, x.args, x.keywords
    if inspect.isfunction(x):
        # A closure may hold the loss itself, so only its plain values are compared.
        held = [cell.cell_contents for cell in x.__closure__ or ()]
        return id(x.__code__), [value for value in held if isinstance(value, _SCALARS)]
    return list(getattr(x, "variables", ()))
