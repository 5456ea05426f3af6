"""The table of everything that the library patches. Importing this module changes nothing.

A scoped patch is gone when its scope ends. Any other is installed by the first object that needs
it, and leaves a program that does not use that object as it was.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from keras.src.legacy.saving import legacy_h5_format
from keras.src.legacy.saving import serialization as legacy_serialization
from keras.src.losses import loss as keras_loss
from keras.src.models import cloning
from keras.src.saving import serialization_lib
from tensorflow.core.function.polymorphism.function_cache import FunctionContext
from tensorflow.python.distribute.values import DistributedVariable
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.ops.resource_variable_ops import ResourceVariable
from tf_keras.src.models import cloning as tf_keras_cloning
from tf_keras.src.saving import saving_lib
from tf_keras.src.saving import serialization_lib as tf_keras_serialization_lib
from tf_keras.src.saving.legacy import hdf5_format
from tf_keras.src.saving.legacy import serialization as tf_keras_legacy_serialization
from tf_keras.src.utils import losses_utils

from tfweighted._compat import keras_tensors
from tfweighted._compat.keras_files import SavedByKeras, find_instances, held_by
from tfweighted._compat.keras_objects import KerasClass, Optimizer, Variable
from tfweighted._compat.model_views import ModelView
from tfweighted._compat.patching import Patch

type Logs = Mapping[str, float | np.ndarray | tf.Tensor]

# A longer vector shows in TensorBoard by its mean alone.
_MAX_CURVE_COUNT = 64
# For each replica that waits at a collective: its strategy, and by layer id the layer's losses.
_waiting_replicas: dict[object, tuple[object, dict[int, tuple[keras.Layer, list[tf.Tensor]]]]] = {}


class SavedIdentity(NamedTuple):
    """The registered name that files store for a class, and the entries that its config gains."""

    registered_name: str
    config: Mapping[str, object]


class StaysExact:
    """Mixin for a model whose clones must be exact, and that must not lose that in a file."""

    _make_exact: Callable[[KerasClass], KerasClass]
    get_compile_config: Callable[[], dict[str, object] | None]

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        cls._install_patches()
        return super().__new__(cls, *args, **kwargs)

    @classmethod
    def _get_saved_identity(cls) -> SavedIdentity | None:
        """Returns None for a class that Keras can find by its own name."""
        return None

    @staticmethod
    def _install_patches() -> None:
        for patch in CLONING, SERIALIZATION, LEGACY_SERIALIZATION, HDF5_SAVING, TENSORBOARD_LOGS:
            patch.install()


class PackageSpecific:
    """Mixin for a layer or metric whose state the other Keras package would not track."""

    _require_own_line: Callable[..., None]


class HeldByLayers(SavedByKeras):
    """Mixin for a `tf.Module` whose variables count among those of a layer that holds it."""

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        # Unlike `__init__`, this also runs for an instance that is unpickled.
        LAYER_WEIGHTS.install()
        SAVED_OBJECTS.install()
        return super().__new__(cls)


@contextlib.contextmanager
def preserve_added_losses() -> Iterator[None]:
    """Keeps this replica's `model.losses` while it waits for the others.

    A Keras 3 layer has one list for all replicas, which take turns at each collective. The next
    replica's forward pass would replace this one's losses, and their gradients would be lost.
    """
    key = object()
    _waiting_replicas[key] = tf.distribute.get_strategy(), {}
    try:
        with ADDED_LOSSES.scope():
            yield
    finally:
        _, saved = _waiting_replicas.pop(key)
        for layer, losses in saved.values():
            _save_added_losses(layer)
            layer._losses[:] = losses


def _save_added_losses(layer: keras.Layer) -> None:
    for strategy, saved in list(_waiting_replicas.values()):
        if strategy is tf.distribute.get_strategy() and id(layer) not in saved:
            saved[id(layer)] = layer, list(layer._losses)


def _save_before_change(
    method: Callable[..., None], layer: keras.Layer, *args: object, **kwargs: object
) -> None:
    _save_added_losses(layer)
    method(layer, *args, **kwargs)


def separate_traces(
    make_key: Callable[..., FunctionContext], *args: object, **kwargs: object
) -> FunctionContext:
    """Handles `TRACE_KEY`, so that a `tf.function` reuses no trace from outside the scope."""
    key = make_key(*args, **kwargs)
    return key._replace(context=(key.context, "tfweighted"))


def allow_empty_reduction(
    assert_greater: Callable[..., object], *args: object, **kwargs: object
) -> object:
    """Handles `EMPTY_REDUCTION`, so that eager code accepts what a graph does."""
    is_skipped = str(kwargs.get("message")).endswith("of an empty tensor.")
    return None if is_skipped else assert_greater(*args, **kwargs)


def _add_held_state(
    get_weights: Callable[..., list[Variable]], layer: keras.Layer
) -> list[Variable]:
    held = [x for module in held_by(layer) for x in module._stored().values()]
    weights = get_weights(layer)
    return list({id(x): x for x in (*weights, *held)}.values()) if held else weights


def _record_cast_input(
    cast: Callable[..., object], owner: object, x: object, *args: object, **kwargs: object
) -> object:
    result = cast(owner, x, *args, **kwargs)
    is_half = isinstance(result, tf.Tensor) and result.dtype.size == 2
    if is_half and result is not x:
        keras_tensors.set_unrounded(result, tf.convert_to_tensor(x))
    return result


def _record_unmasked_weights(
    apply_mask: Callable[..., tf.Tensor],
    y_p: tf.Tensor,
    sw: tf.Tensor | None,
    mask: tf.Tensor | None,
) -> tf.Tensor:
    product = apply_mask(y_p, sw, mask)
    if sw is not None and mask is not None:
        keras_tensors.set_unmasked(product, sw)
    return product


def _convert_to_scalars(logs: Logs) -> Logs:
    """Replaces a vector by its mean and its entries. A matrix is left to `MetricSummary`."""
    scalars = {name: value for name, value in logs.items() if np.ndim(value) == 0}
    for name, value in logs.items():
        if np.ndim(value) == 1:
            entries = np.asarray(value)
            scalars[name] = entries.mean()
            if 1 < len(entries) <= _MAX_CURVE_COUNT:
                scalars |= {f"{name}/{i}": entry for i, entry in enumerate(entries)}
    return scalars


def _pass_scalar_logs(hook: Callable[..., None], *args: object, **kwargs: object) -> None:
    def convert(x: object) -> object:
        return _convert_to_scalars(x) if isinstance(x, Mapping) else x

    hook(*map(convert, args), **{name: convert(x) for name, x in kwargs.items()})


def _reject_other_package(
    method: Callable[..., None], owner: object, *args: object, **kwargs: object
) -> None:
    for argument in find_instances(PackageSpecific, args):
        argument._require_own_line(owner)
    method(owner, *args, **kwargs)


def _clone_exact(
    clone: Callable[..., KerasClass], model: KerasClass, *args: object, **kwargs: object
) -> KerasClass:
    if not isinstance(model, StaysExact):
        return clone(model, *args, **kwargs)
    # Keras 3 compiles the clone of a `Sequential`, which must be exact to read that config.
    is_compiled = isinstance(model, keras.Sequential) and model.compiled
    source = ModelView(model, compiled=False) if is_compiled else model
    result = model._make_exact(clone(source, *args, **kwargs))
    if is_compiled:
        result.compile_from_config(model.get_compile_config())
    return result


def _serialize_identity(
    serialize: Callable[..., dict[str, Any]], cls: type, inner_config: object = None
) -> dict[str, object]:
    return _add_identity(serialize(cls, inner_config), cls, "registered_name")


def _serialize_legacy_identity(
    serialize: Callable[..., dict[str, Any]],
    cls_name: str,
    cls_config: object,
    obj: object = None,
    **kwargs: object,
) -> dict[str, object]:
    return _add_identity(serialize(cls_name, cls_config, obj, **kwargs), type(obj), "class_name")


def _add_identity(serialized: dict[str, Any], cls: type, name_key: str) -> dict[str, object]:
    if issubclass(cls, StaysExact) and (identity := cls._get_saved_identity()):
        serialized[name_key] = identity.registered_name
        serialized["config"] = {**serialized["config"], **identity.config}
    return serialized


def _reject_exact(
    save: Callable[..., None], model: KerasClass, *args: object, **kwargs: object
) -> None:
    if isinstance(model, StaysExact):
        raise ValueError(
            "An exact model would load from an HDF5 file without its exact steps. Save it to a "
            "`.keras` file, or its weights alone with `save_weights`."
        )
    save(model, *args, **kwargs)


def forbid_averaging(variable: Variable) -> None:
    """Marks a weight of `PopArt`, whose past values are in other units than its present one."""
    OPTIMIZER_BUILD.install()
    variable.tfweighted_is_rescaled = True


def _reject_averaging(
    build: Callable[..., None],
    optimizer: Optimizer,
    *args: Sequence[Variable],
    **kwargs: Sequence[Variable],
) -> None:
    variables = (x for variables in (*args, *kwargs.values()) for x in variables)
    if optimizer.use_ema and any(hasattr(x, "tfweighted_is_rescaled") for x in variables):
        raise ValueError(
            "`use_ema` must be False beside `PopArt`, whose updates cannot rescale the "
            "averaged weights. Received: use_ema=True"
        )
    build(optimizer, *args, **kwargs)


# Scoped to a forward pass of an exact step: Keras's losses take the global denominator...
LOSS_REDUCTION = Patch((keras_loss, "reduce_weighted_values"))
TF_KERAS_LOSS_REDUCTION = Patch((losses_utils, "compute_weighted_loss"))
TF_KERAS_LOSS_MASKING = Patch((losses_utils, "apply_valid_mask"))
# ...nothing divides by the number of replicas, which the step weights itself...
LOSS_SCALING = Patch(*((x, "scale_loss_for_distribution") for x in (keras_loss, losses_utils)))
# ...and no `tf.function` reuses a trace that would reduce a loss over one micro-batch alone.
TRACE_KEY = Patch((function_context, "make_function_context"))
# Scoped to an eager step. Keras 3's `min` and `max` reject an empty batch, but only eagerly.
EMPTY_REDUCTION = Patch((tf, "assert_greater"))
# Scoped to an eager pass whose writes are rolled back.
VARIABLE_WRITES = Patch(
    *(
        (cls, name)
        for cls in (ResourceVariable, DistributedVariable)
        for name in ("assign", "assign_add", "assign_sub")
    )
)
# Scoped to the check of a `padding_mask`, whose results must be repeatable.
DROPOUT = Patch((keras.layers.Dropout, "call"), (tf_keras.layers.Dropout, "call"))
# Scoped to the time that a replica waits at a collective.
ADDED_LOSSES = Patch(
    (keras.Layer, "add_loss"), (keras.Layer, "_clear_losses"), handler=_save_before_change
)

# Installed by `StreamingNormalize` and `ReturnScaler`. Keras 3 lists no variable of a `tf.Module`
# among a layer's weights, and tf-keras leaves one out of its files.
LAYER_WEIGHTS = Patch((keras.Layer, "weights"), handler=_add_held_state)
SAVED_OBJECTS = Patch(
    (saving_lib, "_is_keras_trackable"),
    handler=lambda is_trackable, x: isinstance(x, SavedByKeras) or is_trackable(x),
)
# Installed by `StreamingNormalization`, which reads its input as it was before any rounding.
INPUT_CAST = Patch(
    (keras.DTypePolicy, "convert_input"),
    (tf_keras.layers.Layer, "_cast_single_input"),
    handler=_record_cast_input,
)
# Installed by a loss that scores whole examples, which must tell their weights from a mask.
MASK_PRODUCT = Patch((losses_utils, "apply_mask"), handler=_record_unmasked_weights)
# Installed by a metric or an exact model, whose result may be a vector. The callback raises on one.
TENSORBOARD_LOGS = Patch(
    *(
        (cls, name)
        for cls in (keras.callbacks.TensorBoard, tf_keras.callbacks.TensorBoard)
        for name in ("on_epoch_end", "on_test_end", "on_train_batch_end")
        if name in vars(cls)
    ),
    handler=_pass_scalar_logs,
)
# Installed by a metric, in the other Keras package alone. That package would wrap the metric as if
# it were a function, and log the mean of its running results.
METRIC_OF_TF_KERAS = Patch((keras.metrics.Metric, "__setattr__"), handler=_reject_other_package)
METRIC_OF_KERAS = Patch(
    (tf_keras.metrics.Metric, "__setattr__"),
    (tf_keras.Model, "_validate_compile"),
    handler=_reject_other_package,
)
# Installed by `PopArt`.
OPTIMIZER_BUILD = Patch(
    (keras.Optimizer, "build"), (tf_keras.optimizers.Optimizer, "build"), handler=_reject_averaging
)
# Installed by an exact model.
CLONING = Patch(
    *(
        (module, name)
        for module in (cloning, tf_keras_cloning)
        for name in ("_clone_functional_model", "_clone_sequential_model")
    ),
    handler=_clone_exact,
)
# Files must name the original class of a converted model. `get_config` cannot, as its result must
# suit that class's `from_config`; and Keras's registry would keep each converted class alive.
SERIALIZATION = Patch(
    *((x, "serialize_with_public_class") for x in (serialization_lib, tf_keras_serialization_lib)),
    handler=_serialize_identity,
)
LEGACY_SERIALIZATION = Patch(
    *(
        (module, "serialize_keras_class_and_config")
        for module in (legacy_serialization, tf_keras_legacy_serialization)
    ),
    handler=_serialize_legacy_identity,
)
HDF5_SAVING = Patch(
    (legacy_h5_format, "save_model_to_hdf5"),
    (hdf5_format, "save_model_to_hdf5"),
    handler=_reject_exact,
)
