"""Makes a Keras metric of one from `tfweighted.metrics`: its variables, config and files."""

import weakref
from collections.abc import Mapping
from typing import Self

import keras
import tensorflow as tf

from tfweighted._compat import patches
from tfweighted._compat.keras_objects import Variable
from tfweighted._core import serialization
from tfweighted._core.serialization import options_of
from tfweighted._core.types import DTypeLike
from tfweighted._training.lines import BoundCallable
from tfweighted.losses import WeightedLoss
from tfweighted.metrics.base import Metric, Shape

# These arguments hold objects, which a config must serialise.
_OBJECT_ARGUMENTS = ("loss", "condition", "fn")


class KerasMetric(BoundCallable):
    """Mixin that stands between a metric and the `Metric` of a Keras line.

    The binding supplies `_add_state`, since the lines create and track variables in their own ways.
    """

    def __init__(self, name: str | None, dtype: DTypeLike | None) -> None:
        self._require_backend()
        patches.TENSORBOARD_LOGS.install()
        (patches.METRIC_OF_KERAS if self._line is keras else patches.METRIC_OF_TF_KERAS).install()
        super().__init__(name=name, dtype=dtype or self._line.backend.floatx())
        if self._columns is None:
            self._track_trackable(_StoredColumns(self), "columns")

    def get_config(self) -> dict[str, object]:
        config = options_of(self, Metric)
        for name, value in config.items():
            if isinstance(value, WeightedLoss):
                config[name] = serialization.serialize(value)
            elif name in _OBJECT_ARGUMENTS:
                config[name] = self._line.utils.serialize_keras_object(value)
            elif isinstance(value, list | tuple):
                config[name] = list(value)
        return config

    @classmethod
    def from_config(cls, config: Mapping[str, object]) -> Self:
        options = dict(config)
        for name in _OBJECT_ARGUMENTS:
            if not isinstance(options.get(name), dict):
                continue
            if name == "loss":
                options[name] = serialization.deserialize(options[name])
            else:
                options[name] = cls._line.utils.deserialize_keras_object(options[name])
        return cls(**options)  # type: ignore[arg-type]

    def _create_variable(self, name: str, shape: Shape, is_sum: bool) -> Variable:
        # The first batch may come in a graph, or in one of its branches.
        with tf.init_scope():
            return self._add_state(name, shape, "sum" if is_sum else "mean")


class _StoredColumns(tf.train.experimental.PythonState):
    """Lets a checkpoint create the state of a metric that has not seen a batch yet."""

    def __init__(self, metric: KerasMetric) -> None:
        self._metric = weakref.proxy(metric)

    def serialize(self) -> str:
        return str(self._metric._columns or 0)

    def deserialize(self, string_value: str | bytes) -> None:
        if columns := int(string_value):
            self._metric._ensure_state(columns)
