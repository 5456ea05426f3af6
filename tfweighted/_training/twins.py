"""Makes tfweighted losses and metrics of whatever `compile` is given as such."""

import dataclasses
from collections.abc import Mapping
from types import ModuleType

import keras
import tf_keras

from tfweighted import losses
from tfweighted._compat import keras_models, keras_objects
from tfweighted._compat.keras_objects import Metric
from tfweighted._core import arguments
from tfweighted._core.serialization import snake_case
from tfweighted._core.tally import DEFAULT, Reduction
from tfweighted._core.types import DenseOrRagged
from tfweighted.losses import WeightedLoss, formula, lookup
from tfweighted.losses.functions import FunctionLoss

_BY_SHAPE = ("crossentropy", "ce")
# In a compile config, this stands for the user's `Loss` or function inside the stored loss.
_WRAPPED = "wrapped"


@dataclasses.dataclass(frozen=True)
class GivenLoss:
    """A loss, and what Keras would call it.

    `loss` is None for "crossentropy", until the shapes of the data show which one is meant.
    `original` is what the user passed to `compile`.
    """

    loss: WeightedLoss | None
    name: str
    original: object = None


def exact_loss(given: object, line: ModuleType) -> GivenLoss | None:
    """Takes a tfweighted loss as it is. Any other keeps its formula, and stops counting padding."""
    if given is None:
        return None
    if isinstance(given, str) and given.lower() in _BY_SHAPE:
        return GivenLoss(None, given, given)
    loss = losses.get(line.losses.get(given) if isinstance(given, str) else given)
    assert loss is not None
    # Keras cannot call a function that needs `mask`, so that one was written for `from_function`.
    if type(loss) is FunctionLoss and loss.fn is given and not formula.takes_mask(loss.fn):
        loss.casts_labels, loss.expands_labels = line is keras, line is tf_keras
    if loss is not given and loss.weighted_reduction is Reduction.SUM_OVER_BATCH_SIZE:
        is_stored = isinstance(given, Mapping) and not lookup.is_stock_config(given)
        loss.reduction = loss.weighted_reduction if is_stored else DEFAULT
    is_scalar = loss.weighted_reduction is not Reduction.NONE
    arguments.check(is_scalar, "reduction", "none", "one with a scalar result, in `compile`")
    name = given if isinstance(given, str) else str(getattr(given, "__name__", loss.name))
    return GivenLoss(loss, name, given)


def serialize_original(given: GivenLoss, line: ModuleType) -> object:
    """Returns what `restore_original` needs besides the converted loss, which files store."""
    original = given.original
    if isinstance(original, WeightedLoss):
        return None
    if isinstance(given.loss, FunctionLoss):
        return _WRAPPED
    if isinstance(original, str | Mapping):
        return original
    config = line.utils.serialize_keras_object(original)
    is_object = isinstance(original, line.losses.Loss)
    return config | {"config": keras_objects.options_of_stock(original)} if is_object else config


def restore_original(given: GivenLoss, config: object, line: ModuleType) -> GivenLoss:
    """Returns a loaded loss with its `original`, from the result of `serialize_original`."""
    if config is None:
        return given
    if config == _WRAPPED:
        original = getattr(given.loss, "loss", None) or getattr(given.loss, "fn", None)
    else:
        original = config if isinstance(config, str) else line.losses.deserialize(config)
    return dataclasses.replace(given, original=original)


def resolved(given: GivenLoss, y_true: DenseOrRagged, y_pred: DenseOrRagged) -> GivenLoss:
    """Chooses the cross-entropy that suits the shapes, as Keras does."""
    if given.loss is not None:
        return given
    classes = y_pred.shape[-1]
    if classes == 1:
        return GivenLoss(losses.BinaryCrossentropy(), given.name)
    is_sparse = y_true.shape.rank < y_pred.shape.rank or y_true.shape[-1] == 1
    cls = losses.SparseCategoricalCrossentropy if is_sparse else losses.CategoricalCrossentropy
    return GivenLoss(cls(), given.name)


def exact_metric(made: Metric, classes: Mapping[str, type[Metric]]) -> Metric:
    """Our metric for one that Keras has made of a name or a function, or else that one.

    Args:
        made: Keras's metric.
        classes: our classes of that line, by name.
    """
    function = keras_models.function_in(made)
    source = function if type(made).__name__ == "MeanMetricWrapper" else type(made)
    name = getattr(source, "__name__", "")
    if isinstance(source, keras.losses.Loss | tf_keras.losses.Loss):
        loss = losses.get(source)
    elif not lookup.is_stock(source):
        return made if source is not function else classes["FunctionMetric"](function, made.name)
    elif twin := {snake_case(x): cls for x, cls in classes.items()}.get(snake_case(name)):
        return twin(name=made.name)
    elif (cls := lookup.class_named(name)) and cls is not losses.CosineSimilarity:
        # As a metric, the cosine similarity has the other sign.
        loss = cls(reduction=Reduction.MEAN_WITH_SAMPLE_WEIGHT)
    else:
        return made
    return classes["LossMetric"](loss, made.name)
