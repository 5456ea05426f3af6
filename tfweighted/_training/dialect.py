"""What differs between the two Keras lines in a model's steps."""

import tensorflow as tf

from tfweighted._compat.keras_objects import Optimizer
from tfweighted._distribute.replicas import Strategy
from tfweighted._microbatch.gradients import Gradients
from tfweighted._training.outputs import Output

type Logs = dict[str, tf.Tensor]


class Dialect:
    """The habits of one Keras line. `keras.py` and `tf_keras.py` each have a subclass."""

    # This says whether an `OrderedDict` is flattened in its own order, and not by sorted keys.
    keeps_dict_order: bool

    def loss_scale(self, optimizer: Optimizer) -> float | tf.Tensor:
        """What the optimizer expects the loss to be multiplied by."""
        raise NotImplementedError

    def for_optimizer(self, optimizer: Optimizer, gradients: Gradients) -> Gradients:
        """The gradients of the scaled loss, as the optimizer expects them."""
        return gradients

    def name_in_logs(self, output: Output, loss_name: str) -> str:
        """What the logs call an output's loss, less the suffix."""
        raise NotImplementedError

    def shows_outputs(self, outputs: int, losses: int) -> bool:
        """Whether the logs have each output's loss, in a model with so many of each."""
        raise NotImplementedError

    def for_metrics(self, *given: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Labels, predictions and weights, as the line would hand them to a metric."""
        return given

    def step_logs(self, logs: Logs, strategy: Strategy) -> Logs:
        """What a step returns."""
        return logs
