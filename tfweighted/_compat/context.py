"""Context variables, through which code learns where it runs."""

import contextlib
import contextvars
from collections.abc import Iterator


@contextlib.contextmanager
def setting[Value](variable: contextvars.ContextVar[Value], value: Value) -> Iterator[None]:
    """Gives a variable a value for the code within, in this thread alone."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
