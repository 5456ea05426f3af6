"""Each public argument has an entry in a docstring: its function's, its class's or a base's."""

import inspect
import re

import keras
import pytest

from tests.conformance.test_registry import PUBLIC

# Keras documents these methods, and calls them itself.
OF_KERAS = {*dir(keras.Model), *dir(keras.callbacks.Callback)} - {
    *("__init__", "__call__", "compile"),
}


def signatures(public):
    """Each function that a user may call, with the docstrings that may explain it."""
    if not inspect.isclass(public):
        yield public, [public]
        return
    own = [cls for cls in public.__mro__ if cls.__module__.startswith("tfweighted")]
    for name in {name for cls in own for name in vars(cls)} - OF_KERAS:
        versions = [getattr(cls, name) for cls in own if name in vars(cls)]
        if name == "__init__" or (name == "__new__" and issubclass(public, tuple)):
            yield versions[0], own
        elif inspect.isroutine(versions[0]) and (name[0] != "_" or name == "__call__"):
            yield versions[0], versions


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_is_explained(name):
    missing = []
    for function, sources in signatures(PUBLIC[name]):
        text = "\n".join(x.__doc__ or "" for x in sources)
        explained = {"self", "cls", "_cls", *re.findall(r"^ +(\w+): \S", text, re.MULTILINE)}
        missing += [
            f"{function.__name__}({x.name})"
            for x in inspect.signature(function).parameters.values()
            if x.name not in explained and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)
        ]
    assert not missing
