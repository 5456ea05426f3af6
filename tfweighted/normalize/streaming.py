"""The normaliser as a `tf.Module`."""

import re
from collections.abc import Sequence
from urllib import parse

import tensorflow as tf

from tfweighted._compat.keras_files import HasTransients
from tfweighted._compat.patches import HeldByLayers
from tfweighted._core import arguments
from tfweighted.normalize.normalizer import Normalizer
from tfweighted.normalize.scaling import Scaling
from tfweighted.normalize.template import Example


class StreamingNormalize(Normalizer, HasTransients, HeldByLayers, tf.Module):
    """Normalises values by their running weighted mean and variance, per feature.

    Args:
        template: one example or its `tf.TensorSpec`, or a nest of them. Values may have any
            number of batch axes in front of it. An entry of None passes through.
        center: whether to subtract the mean.
        scale: whether to divide by `sqrt(variance + epsilon)`. A feature with fewer than two
            samples, or no spread beyond rounding, is not scaled.
        clip: the largest magnitude of a result, or None or 0 for no limit.
        name: the prefix of the summaries.
        epsilon: added to the variance.
        decay: in (0, 1]. Multiplies the weight of the old data at each update that brings new.
        ddof: 1 for the sample variance, and 0 for that of the population.

    >>> normalize = tfw.StreamingNormalize(tf.TensorSpec([2]))
    >>> normalize.update([[1.0, 10.0], [2.0, 20.0], [3.0, 30.0], [9.0, 9.0]], weights=[1, 1, 1, 0])
    >>> normalize.transform([3.0, 0.0]).numpy().tolist()
    [1.0, -2.0]
    """

    def __init__(
        self,
        template: Example,
        center: bool = True,
        scale: bool = True,
        clip: float | None = 10,
        name: str = "normalize",
        *,
        epsilon: float = 0.0,
        decay: float | None = None,
        ddof: int = 1,
    ) -> None:
        tf.Module.__init__(self, name)
        settings = checked_settings(center, scale, clip, epsilon, decay, ddof)
        with self.name_scope:
            Normalizer.__init__(self, template, *settings, self.name, add_variable)

    def _stored(self) -> dict[str, tf.Variable]:
        states = {parse.quote(key, safe=""): x for key, x in self._states.items()}
        return states | {"frozen": self._frozen}


def checked_settings(
    center: bool, scale: bool, clip: float | None, epsilon: float, decay: float | None, ddof: int
) -> tuple[Scaling, float | None]:
    """Validates the options that the module and the Keras layer share."""
    if decay is not None:
        decay = arguments.number("decay", decay, lambda x: 0 < x <= 1, "in (0, 1], or None")
    if clip is not None:
        clip = arguments.non_negative("clip", clip)
    arguments.check(ddof in (0, 1), "ddof", ddof, "0 or 1")
    epsilon = arguments.non_negative("epsilon", epsilon)
    return Scaling(bool(center), bool(scale), clip, epsilon, int(ddof)), decay


def variable_name(name: str) -> str:
    """Replaces the characters of a template's keys that TensorFlow or Keras refuses in a name."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", name)


def add_variable(name: str, shape: Sequence[int]) -> tf.Variable:
    """Float64 zeros, for state that all replicas share."""
    variable = tf.Variable(
        lambda: tf.zeros(shape, tf.float64),
        trainable=False,
        name=variable_name(name),
        # Every replica computes the same new state.
        aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
    )
    # Keras 3 expects a path on each of a layer's weights, which include those of its normalisers.
    variable.path = variable.name.partition(":")[0]
    return variable
