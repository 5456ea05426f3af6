"""An output layer that follows the scale of its targets (van Hasselt et al., 2016)."""

import tensorflow as tf

from tfweighted import _context
from tfweighted._compat import patches
from tfweighted._core import arguments
from tfweighted._core.serialization import options_of
from tfweighted._core.types import DenseOrRagged, Shape, TensorLike
from tfweighted._distribute import variables
from tfweighted._training.normalizing_layer import NormalizingLayer
from tfweighted.normalize.normalizer import Normalizer
from tfweighted.normalize.scaling import Terms
from tfweighted.normalize.state import State
from tfweighted.normalize.streaming import checked_settings


class PopArt(NormalizingLayer):
    """A dense layer that learns on normalised targets, and gives its outputs in their own units.

    Args:
        units: the number of outputs. Each has statistics of its own.
        decay: in (0, 1]. Multiplies the weight of the old targets at each update.

    Attributes:
        normalizer: has the targets' statistics. Take the loss on its `transform` of both the
            outputs and the targets.

    >>> layer, x = tfw.keras.PopArt(1), tf.ones([1, 3])
    >>> before = layer(x)
    >>> layer.update([[10.0], [20.0], [30.0]])
    >>> bool(abs(layer(x) - before) < 1e-5), layer.normalizer.stddev.numpy().tolist()
    (True, [10.0])
    """

    def __init__(self, units: int, decay: float | None = None, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.units = arguments.positive_integer("units", units)
        scaling, self.decay = checked_settings(True, True, None, 0.0, decay, 1)
        template = tf.TensorSpec([self.units])
        self.normalizer = Normalizer(template, scaling, self.decay, self.name, self._add_state)

    def build(self, input_shape: Shape) -> None:
        shape = input_shape[-1], self.units
        self.kernel = self.add_weight(
            name="kernel", shape=shape, initializer="glorot_uniform", **self._uncast
        )
        self.bias = self.add_weight(
            name="bias", shape=shape[1:], initializer="zeros", **self._uncast
        )
        for weight in self.kernel, self.bias:
            patches.forbid_averaging(weight)
        self.built = True

    def call(self, inputs: DenseOrRagged) -> DenseOrRagged:
        def dense(x: tf.Tensor) -> tf.Tensor:
            # Half precision could not hold the targets' units.
            kernel = tf.convert_to_tensor(self.kernel)
            return tf.einsum("...d,du->...u", tf.cast(x, kernel.dtype), kernel) + self.bias

        return self.normalizer.inverse(tf.ragged.map_flat_values(dense, inputs))

    @tf.autograph.experimental.do_not_convert
    def update(self, targets: TensorLike, weights: TensorLike | None = None) -> None:
        """Moves the statistics, and rescales kernel and bias so that the outputs stay as they were.

        Args:
            targets: `[..., units]`; inside `strategy.run`, this replica's share. NaN marks one that
                is missing.
            weights: matched to the leading axes of `targets`.
        """
        if _context.get_forward_context():
            raise RuntimeError(
                "`PopArt.update` changes weights that the step is differentiating. Call it before, "
                "as in a `train_step` that then calls `super().train_step`."
            )
        old = self._terms()
        self.normalizer.update(targets, weights)
        if not self.built:
            return
        new = self._terms()
        ratio, shift = old.divisor / new.divisor, (old.offset - new.offset) / new.divisor
        for variable, added in (self.kernel, 0.0), (self.bias, shift):
            value = tf.cast(variables.read_own(variable), tf.float64) * ratio + added
            variables.assign(variable, tf.cast(value, variable.dtype))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.units)

    def get_config(self) -> dict[str, object]:
        return super().get_config() | options_of(self, PopArt)

    def _terms(self) -> Terms:
        return Terms.of(self.normalizer._scaling(), State.unpack(*self.normalizer._read()))
