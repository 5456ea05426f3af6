"""Saves the values of variables, so that a pass can be undone."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import tensorflow as tf

from tfweighted._compat import keras_objects, patches
from tfweighted._compat.keras_objects import Variable
from tfweighted._core.gradients import Tensors
from tfweighted._distribute import variables


class Snapshot:
    """This replica's values of some variables at one moment."""

    def __init__(self, saved_variables: Iterable[Variable] = ()) -> None:
        self.variables: list[Variable] = []
        self.values: list[tf.Tensor] = []
        self._ids: set[int] = set()
        for variable in saved_variables:
            self.add_variable(variable)

    def add_variable(self, variable: Variable) -> None:
        """Saves the current value of a variable, unless an earlier one is saved."""
        if (key := id(keras_objects.storage_of(variable))) not in self._ids:
            self._ids.add(key)
            self.variables.append(variable)
            self.values.append(variables.read_own(variable))

    def read_current(self) -> list[tf.Tensor]:
        """Returns the values that the variables have now."""
        return [variables.read_own(x) for x in self.variables]

    def assign(self, values: Tensors) -> None:
        """Assigns one value to this replica's copy of each variable."""
        for pair in zip(self.variables, values, strict=True):
            variables.assign_own(*pair)

    def assign_if(self, condition: tf.Tensor, values: Tensors) -> None:
        """Assigns `values` if `condition` holds, and the saved values if not."""
        self.assign([tf.where(condition, *pair) for pair in zip(values, self.values, strict=True)])

    def restore(self) -> None:
        """Assigns the saved values."""
        self.assign(self.values)

    def restore_unless(self, condition: tf.Tensor) -> None:
        """Assigns the saved values if `condition` is false."""
        self.assign_if(condition, self.read_current())

    def has_new_nan(self) -> tf.Tensor:
        """Returns whether an element has become NaN since it was saved."""
        flags = [
            tf.reduce_any(tf.math.is_nan(new) & ~tf.math.is_nan(old))
            for new, old in zip(self.read_current(), self.values, strict=True)
            if new.dtype.is_floating
        ]
        return tf.reduce_any([False, *flags])


@contextlib.contextmanager
def record_writes(known_variables: Iterable[Variable] = ()) -> Iterator[Snapshot]:
    """Yields a snapshot of `known_variables`, and of any other before its first write in the scope.

    A write inside a `tf.function` that is traced already does not run in Python, and is not seen.
    """
    snapshot, graph = Snapshot(known_variables), tf.compat.v1.get_default_graph()
    is_eager, new_variable_ids = tf.executing_eagerly(), set()

    def create_variable(create: Callable[..., tf.Variable], **options: object) -> tf.Variable:
        variable = create(**options)
        # A layer's `build` may assign initial values, which must stay. A metric starts at zero.
        if variable.synchronization != tf.VariableSynchronization.ON_READ:
            new_variable_ids.add(id(variable))
        return variable

    def save_and_write(
        write: Callable[..., object], variable: tf.Variable, *args: object, **kwargs: object
    ) -> object:
        is_readable = is_eager or tf.compat.v1.get_default_graph() is graph
        if is_readable and id(variable) not in new_variable_ids:
            with tf.init_scope() if is_eager else contextlib.nullcontext():
                snapshot.add_variable(variable)
        with pause_recording():
            return write(variable, *args, **kwargs)

    with (
        patches.VARIABLE_WRITES.redirect(save_and_write),
        tf.variable_creator_scope(create_variable),
    ):
        yield snapshot


def pause_recording() -> contextlib.AbstractContextManager[None]:
    """Hides the writes within a scope from `record_writes`."""
    return patches.VARIABLE_WRITES.redirect(lambda write, *args, **kwargs: write(*args, **kwargs))
