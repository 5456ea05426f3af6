"""Run-time checks that hold in every execution mode.

XLA drops assertions, so each check has a second effect that it keeps: a bad shape fails to
compile, and a bad value becomes NaN. A `Session` runs only what its results depend on, so each
check hands back its ops, or a tensor that waits for them.
"""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tfweighted._compat.context import setting

_OP_NAME = "tfweighted_check"

type Checks = Sequence[tf.Operation]


@dataclasses.dataclass
class Deferral:
    """The checks that were left out, for a caller that raises their errors in another way."""

    # This says whether the checks of shapes are left out too.
    includes_shapes: bool
    conditions: list[tf.Tensor] = dataclasses.field(default_factory=list)
    # A condition would cost `bounded` a pass over the data, so it only makes bad values NaN.
    may_be_nan: bool = False

    def verdict(self, results: Sequence[tf.Tensor]) -> tf.Tensor | None:
        """Whether all checks so far have passed, or None if there were none.

        Args:
            results: the tensors that the NaN of a failed `bounded` has reached.
        """
        if self.may_be_nan:
            self.conditions += [~tf.reduce_any(tf.math.is_nan(x)) for x in results]
            self.may_be_nan = False
        return tf.reduce_all(tf.stack(self.conditions)) if self.conditions else None


_deferral = contextvars.ContextVar[Deferral | None]("deferral", default=None)


@contextlib.contextmanager
def deferred(shapes: bool = True) -> Iterator[Deferral]:
    """Collects the checks instead of asserting them.

    Args:
        shapes: whether that goes for the checks of shapes too.
    """
    deferral = Deferral(includes_shapes=shapes)
    with setting(_deferral, deferral):
        yield deferral


def require(condition: tf.Tensor, message: str, *received: object) -> Checks:
    """Raises `InvalidArgumentError` unless `condition` holds. Returns the ops that do so."""
    if deferral := _deferral.get():
        deferral.conditions.append(condition)
        return []
    return _assert(condition, message, *received)


def require_shape(condition: bool | tf.Tensor, message: str, *received: object) -> Checks:
    """Like `require`, for a condition on shapes. Raises under XLA too.

    A condition that is known while tracing, as a Python bool, raises `ValueError`.
    """
    if isinstance(condition, bool):
        if not condition:
            raise ValueError(" ".join(map(str, [message, *received])))
        return []
    deferral = _deferral.get()
    check = require if deferral and deferral.includes_shapes else _assert
    with tf.control_dependencies(check(condition, message, *received)):
        # This is a slice because XLA lets a slice's length depend on a padded batch's true size.
        one_if_valid = tf.zeros([1])[: tf.cast(condition, tf.int32)]
        guard = tf.ensure_shape(one_if_valid, [1], name="shape_mismatch")
    if deferral:
        return [guard]
    with tf.control_dependencies([guard]):
        # An assertion is stateful, so it keeps the guard from being pruned before XLA sees it.
        return _assert(condition, message)


def zero_unless_passed(results: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Makes results harmless to store, where a failed check is going to raise only afterwards."""
    deferral = _deferral.get()
    passed = None if deferral is None else deferral.verdict(results)
    return [x if passed is None else tf.where(passed, x, tf.zeros([], x.dtype)) for x in results]


def after(checks: Checks, x: tf.Tensor) -> tf.Tensor:
    """Returns `x`, once the checks have passed."""
    if not checks:
        return x
    with tf.control_dependencies(checks):
        return tf.identity(x)


def after_checking(checked: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Returns `x`, once the checks that another tensor waits for have passed."""
    return x if tf.executing_eagerly() else after([tf.identity(checked).op], x)


def out_of_range(
    x: tf.Tensor, low: float, high: float | tf.Tensor, message: str, fraction_message: str = ""
) -> tf.Tensor:
    """Raises if an element lies outside [low, high]. Returns which do, for XLA's sake.

    A NaN is not outside: it shows in the result by itself. `fraction_message`, if given, replaces
    `message` where the offending minimum or maximum is not an integer.
    """
    outside = (x < low) | (x > high)
    extremes: tuple[object, ...] = ()
    if not _deferral.get():
        # A GPU would reduce int32 on the host.
        wide = tf.cast(x, tf.int64) if x.dtype == tf.int32 else x
        extremes = tf.reduce_min(wide), "to", tf.reduce_max(wide)
    is_valid = ~tf.reduce_any(outside)
    if fraction_message and extremes and not (tf.executing_eagerly() and is_valid):
        minimum, _, maximum = extremes
        extreme = tf.where(tf.greater(maximum, high), maximum, minimum)
        is_fraction = tf.floor(extreme) < extreme
        checks = require(
            is_valid | ~is_fraction, fraction_message, "Received values from", *extremes
        )
        is_valid = after(checks, is_valid)
    return after(require(is_valid, message, "Received values from", *extremes), outside)


def nan_where(invalid: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Makes the invalid elements NaN, which is how a failed check shows under XLA."""
    # NaN is added rather than selected, so that the backward pass does not need `invalid`.
    return x + tf.where(invalid, tf.constant(math.nan, x.dtype), tf.zeros([], x.dtype))


def nan_if_any(totals: Sequence[tf.Tensor], result: tf.Tensor) -> tf.Tensor:
    """Makes `result` NaN if any total is, since a division by zero may have hidden that NaN."""
    return nan_where(tf.reduce_any([tf.math.is_nan(x) for x in totals]), result)


def bounded(
    x: tf.Tensor, low: float, high: float, message: str, fraction_message: str = ""
) -> tf.Tensor:
    """Returns the float tensor `x`, checked to lie in [low, high].

    Under XLA the elements outside become NaN, and the caller must carry that into its result.
    The messages are those of `out_of_range`.
    """
    if deferral := _deferral.get():
        deferral.may_be_nan = True
        return nan_where((x < low) | (x > high), x)
    return nan_where(out_of_range(x, low, high, message, fraction_message), x)


def is_ours(op: tf.Operation) -> bool:
    """Whether an op is one of these checks."""
    return op.type == "Assert" and _OP_NAME in op.name


def _assert(condition: tf.Tensor, message: str, *received: object) -> Checks:
    if tf.executing_eagerly():
        if not condition:
            parts = (str(x.numpy() if isinstance(x, tf.Tensor) else x) for x in received)
            raise tf.errors.InvalidArgumentError(None, None, " ".join([message, *parts]))
        return []
    # `tf.debugging.Assert` would wrap this in a `tf.cond`, which costs more than the check.
    data = [message, *received]
    return [tf.raw_ops.Assert(condition=condition, data=data, summarize=8, name=_OP_NAME)]
