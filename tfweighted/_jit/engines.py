"""The ways to run a function, and which of them the calling code is under."""

import contextlib
import contextvars
import enum
import functools

import tensorflow as tf

from tfweighted._compat import tf_internals
from tfweighted._compat.context import setting


class Engine(enum.Enum):
    """What runs a function."""

    AS_WRITTEN = enum.auto()
    GRAPH = enum.auto()
    XLA = enum.auto()
    # TensorFlow compiles each shape that comes back, and gives up after about ten.
    XLA_ON_DEMAND = enum.auto()


class NotCompilable(Exception):
    """A kernel could not stand in for the function, so the function runs as written."""


_current = contextvars.ContextVar[Engine | None]("engine", default=None)


def under(engine: Engine) -> contextlib.AbstractContextManager[None]:
    """Marks the code that a kernel traces, or falls back on."""
    return setting(_current, engine)


def current() -> Engine | None:
    """The engine of the enclosing `under`, if there is one."""
    return _current.get()


def is_compiling() -> bool:
    """Whether the calling code is being traced for one of the library's XLA kernels."""
    return current() in (Engine.XLA, Engine.XLA_ON_DEMAND)


def may_compile() -> bool:
    """Whether the program allows anything to be compiled that it did not ask for.

    Under op determinism, a kernel's rounding would differ from that of the first calls. A graph
    for a `Session` may be written out and run anywhere.
    """
    outside_sessions = tf.compat.v1.executing_eagerly_outside_functions()
    return outside_sessions and not tf_internals.is_deterministic()


@functools.cache
def has_xla() -> bool:
    """False on a device plug-in without XLA, or a CUDA install without its compiler."""
    try:
        with tf.init_scope():
            tf.function(lambda x: tf.exp(x), jit_compile=True, autograph=False)(tf.zeros([]))
    except tf.errors.OpError:
        return False
    return True
