"""Replaces an attribute of Keras or TensorFlow, within a scope or from its first use on."""

import contextlib
import contextvars
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

from tfweighted._compat.context import setting

# Takes the original function, and then the arguments of a call.
type Handler = Callable[..., Any]

# The replacement holds its `_State` under this name, where a reloaded module finds it again.
_STATE_ATTRIBUTE = "_tfweighted_patch_state"
_lock = threading.Lock()
_handlers = contextvars.ContextVar[Mapping["Patch", Handler]](
    "patch_handlers", default=MappingProxyType({})
)


@dataclasses.dataclass
class _State:
    original: Any
    scope_count: int = 0
    is_permanent: bool = False


class Patch:
    """Routes the calls of some functions, methods or properties through a handler.

    Args:
        targets: pairs of a module or class, and the name of its attribute.
        handler: handles the calls of all threads. Without it, only those within `redirect` change.
    """

    def __init__(self, *targets: tuple[object, str], handler: Handler | None = None) -> None:
        self.targets, self._handler = targets, handler

    def install(self) -> None:
        """Replaces the attributes for the rest of the process. Further calls have no effect."""
        with _lock:
            for target in self.targets:
                self._replace(*target).is_permanent = True

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Replaces the attributes until the last thread has left such a scope."""
        with _lock:
            states = [self._replace(*target) for target in self.targets]
            for state in states:
                state.scope_count += 1
        try:
            yield
        finally:
            with _lock:
                for target, state in zip(self.targets, states, strict=True):
                    state.scope_count -= 1
                    if not state.scope_count and not state.is_permanent:
                        setattr(*target, state.original)

    @contextlib.contextmanager
    def redirect(self, handler: Handler) -> Iterator[None]:
        """Sends the calling thread's calls to `handler`, within a scope."""
        with self.scope(), setting(_handlers, {**_handlers.get(), self: handler}):
            yield

    def _replace(self, owner: object, name: str) -> _State:
        original = getattr(owner, name)
        function: Any = original.fget if isinstance(original, property) else original
        if state := getattr(function, _STATE_ATTRIBUTE, None):
            return state

        @functools.wraps(function)
        def replacement(*args: object, **kwargs: object) -> object:
            handler = _handlers.get().get(self, self._handler)
            return handler(function, *args, **kwargs) if handler else function(*args, **kwargs)

        setattr(replacement, _STATE_ATTRIBUTE, state := _State(original))
        setattr(owner, name, property(replacement) if function is not original else replacement)
        return state
