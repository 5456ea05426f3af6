"""Writing to variables that all replicas share, and refusing where that would go wrong."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tfweighted._compat import keras_objects, patches, tf_internals
from tfweighted._compat.keras_objects import Variable
from tfweighted._core import assertions
from tfweighted._core.gradients import Tensors
from tfweighted._distribute import replicas, shares
from tfweighted._distribute.replicas import Strategy


class Remedies(NamedTuple):
    """What the errors of `require_exclusive_write` call an object, and tell its user to do."""

    noun: str
    under_parameter_server: str
    outside_run: str


def assign(variable: Variable, value: tf.Tensor) -> tf.Tensor:
    """Assigns a value that all replicas agree on. They wait for each other here too."""
    if replicas.count() > 1 and not tf_internals.uses_merge_call() and _is_mirrored(variable):
        # Under XLA on GPUs they cannot meet, so each writes to its own copy.
        return assertions.after([assign_own(variable, value)], value)
    with patches.preserve_added_losses() if replicas.count() > 1 else contextlib.nullcontext():
        return variable.assign(value)


def assign_own(variable: Variable, value: tf.Tensor) -> object:
    """Assigns to the calling replica's copy alone, which needs no synchronization."""
    if replicas.count() == 1 or not _is_mirrored(variable):
        return assign(variable, value)
    return tf.raw_ops.AssignVariableOp(resource=_own_handle(variable), value=value)


def create_per_replica(dtype: tf.DType, shape: Sequence[int]) -> tf.Variable:
    """Returns a variable of zeros, of which each replica changes its own copy."""
    with tf.init_scope():
        return tf.Variable(
            tf.zeros(shape, dtype),
            trainable=False,
            synchronization=tf.VariableSynchronization.ON_READ,
            aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
        )


def handles_by_device(variables: Sequence[Variable], owner: Strategy | None) -> list[Tensors]:
    """The variables' handles on each local device; none if only their strategy may write."""
    return list(zip(*(_handles_of(x, owner) for x in variables), strict=True))


def _handles_of(variable: Variable, owner: Strategy | None) -> list[tf.Tensor]:
    stored = keras_objects.storage_of(variable)
    by_strategy = replicas.count() > 1 or replicas.is_tpu(owner) or replicas.is_asynchronous(owner)
    if stored is None or by_strategy:
        return []
    has_copies = isinstance(stored, tf.distribute.DistributedValues)
    copies = shares.local(stored) if has_copies and not tf_internals.is_saving() else [stored]
    return [copy.handle for copy in copies]


def read_own(variable: Variable) -> tf.Tensor:
    """The calling replica's copy. Plain reading may sum over the replicas, or take the first's."""
    if replicas.count() == 1 or not _is_mirrored(variable):
        return tf.convert_to_tensor(variable)
    value = tf.raw_ops.ReadVariableOp(resource=_own_handle(variable), dtype=variable.dtype)
    return tf.ensure_shape(value, variable.shape)


def _is_mirrored(variable: Variable) -> bool:
    has_copies = isinstance(keras_objects.storage_of(variable), tf.distribute.DistributedValues)
    return has_copies and not replicas.is_tpu(replicas.current_strategy())


def _own_handle(variable: Variable) -> tf.Tensor:
    stored = keras_objects.storage_of(variable)
    assert stored is not None
    return stored.handle


def read(handle: tf.Tensor) -> tf.Tensor:
    """The value of a float64 variable."""
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float64)


def beside(handle: tf.Tensor) -> contextlib.AbstractContextManager[None]:
    """The device scope of a variable. XLA reaches only the variables of its own device."""
    # A SavedModel must not name a device.
    return tf.device("" if tf_internals.is_saving() else handle.device)


def require_exclusive_write(
    owner: Strategy | None, what: str, remedies: Remedies
) -> assertions.Checks:
    """Raises wherever a read-modify-write of `owner`'s variables would lose data or diverge.

    Returns the ops that make the same check once the caller has been restored from a SavedModel.
    """
    strategy = replicas.current_strategy()
    if owner is strategy is None and tf.executing_eagerly():
        return []
    if not tf.executing_eagerly() and any(map(replicas.is_asynchronous, (owner, strategy))):
        raise RuntimeError(
            f"Under ParameterServerStrategy, workers that run {what} would overwrite each other. "
            + remedies.under_parameter_server
        )
    if replicas.count() > 1 and owner is not strategy:
        raise RuntimeError(
            f"{what} runs on replicas, but its variables belong to no strategy or to another. "
            f"Create the {remedies.noun} inside `strategy.scope()`."
        )
    if tf_internals.is_saving():
        return assertions.require(
            ~tf.strings.regex_full_match(_device_name(), r"\C*/(task|device:[A-Z]+):[1-9]\C*"),
            f"{what} from a SavedModel runs on the first device only, as it cannot merge replicas. "
            f"Build the {remedies.noun} in Python inside `strategy.scope()`, and restore a "
            "checkpoint.",
        )
    if replicas.count() == 1 and replicas.spans_workers(owner):
        raise RuntimeError(
            f"With several workers, {what} outside `strategy.run` would give each its own state. "
            + remedies.outside_run
        )
    return []


def _device_name() -> tf.Tensor:
    """Bytes that hold the name of the device on which a restored function runs."""
    # A resource's handle names its device. Of all resources, only an iterator has a GPU kernel
    # that turns the handle into a string; a CPU kernel would pull the resource onto the CPU.
    iterator = tf.raw_ops.AnonymousIteratorV3(output_types=[tf.bool], output_shapes=[[]])
    return tf.raw_ops.IteratorToStringHandle(resource_handle=iterator)
