"""The forward pass of an exact model on one micro-batch: from its examples to its loss terms."""

import functools
import inspect
from collections.abc import Mapping
from typing import NamedTuple, cast

import tensorflow as tf

from tfweighted import _context
from tfweighted._compat import keras_models
from tfweighted._compat.keras_objects import Metric, Model, Variable
from tfweighted._context import StepContext
from tfweighted._core import arguments, assertions
from tfweighted._core.gradients import Tensors, leaves
from tfweighted._core.slicing import Data
from tfweighted._core.tally import Tally
from tfweighted._core.terms import Term, is_zero, weighted_sum
from tfweighted._core.types import DenseOrRagged, Nest, Size
from tfweighted._distribute import merging, reduction
from tfweighted._distribute.aggregate import sum_losses
from tfweighted._microbatch import objective as objectives
from tfweighted._microbatch.objective import ForwardResult
from tfweighted._microbatch.partitioning import MicroBatch
from tfweighted._microbatch.rollback import Snapshot
from tfweighted._training import (
    compile_losses,
    feeding,
    fusing,
    state,
    targets,
    trackers,
    truncation,
)
from tfweighted._training.compile_losses import OutputLoss
from tfweighted._training.masked_examples import Examples, StepBatch
from tfweighted._training.objective import Objective
from tfweighted._training.outputs import Outputs
from tfweighted._training.targets import Removed, Target
from tfweighted._training.trackers import LoggedLoss


class ModelSums(NamedTuple):
    """What a step sums over its micro-batches and replicas, besides the loss terms.

    Attributes:
        example_count: the number of valid examples.
        logged: the losses for the logs.
        state: the layers' updated state, weighted by `example_count`.
        shows_outputs: whether the logs have the loss of each output.
        reads_inputs: whether a user's scalar depends on the inputs of masked examples that stayed.
    """

    example_count: tf.Tensor
    logged: list[LoggedLoss]
    state: Tensors
    shows_outputs: bool
    reads_inputs: bool


class ModelObjective(objectives.Objective):
    """The compiled and added losses of a model.

    Args:
        model: a compiled model.
        config: what it was compiled with.
        training: whether the step trains.
        batch: the replica's batch.
        is_split: whether the global batch is split over micro-batches or replicas.
        may_fuse: whether an output may skip its logits.
    """

    def __init__(
        self,
        model: Model,
        config: Objective,
        training: bool,
        batch: StepBatch,
        is_split: bool,
        may_fuse: bool = True,
    ) -> None:
        self.model, self.config, self.batch, self.may_fuse = model, config, batch, may_fuse
        self.training = self.computes_gradients = training
        self.loss_scale = config.dialect.loss_scale(model.optimizer) if training else 1.0
        self.layer_state = state.LayerState(model, training)
        size = batch.examples.count_valid()
        self.may_be_empty = is_split or not isinstance(size, int) or size == 0

    def forward(self, micro_batch: MicroBatch, context: StepContext) -> ForwardResult:
        context.forward_pass = ForwardPass(self, micro_batch, context)
        return cast(ForwardPass, context.forward_pass).run()

    def update_metrics(self, context: StepContext) -> None:
        context.forward_pass.update_metrics()

    def get_trainable_variables(self) -> list[Variable]:
        return list(self.model.trainable_variables)

    def get_state_variables(self) -> list[Variable]:
        # The forward pass restores the rest of the layers' state itself.
        loss_tracker_ids = {id(x) for x in self.config.trackers.each()}
        metrics = [x for x in self.model.metrics if id(x) not in loss_tracker_ids]
        return [*state.of_metrics(metrics), *state.streams(self.model)]

    def count_examples(self, data: Data) -> Size:
        return cast(Examples, data).count_valid()


class _Pairing(NamedTuple):
    """The outputs of `y_pred`, each paired with its entries of `y` and `weights`."""

    y: Data
    y_pred: Nest[DenseOrRagged]
    weights: Data
    outputs: Outputs
    targets: list[Target]


class ForwardPass:
    """One run of a model on one micro-batch. Its `compute_loss` and `compute_metrics` end here."""

    def __init__(
        self, objective: ModelObjective, micro_batch: MicroBatch, context: StepContext
    ) -> None:
        self.model, self._config = objective.model, objective.config
        self._objective, self._context, self._micro_batch = objective, context, micro_batch
        self._examples = cast(Examples, micro_batch.data)
        self._y_pred: Nest[DenseOrRagged] = None
        self._pairings: list[_Pairing] = []
        self._fusible: list[tuple[Target, list[Metric]]] = []
        # An overridden `compute_loss` leaves this empty, unless it calls that of its base class.
        self.output_losses: list[OutputLoss] = []
        # A layer may update a metric of its own, which must not get the mean of no examples.
        layer_metrics = keras_models.metrics_of_layers(self.model) if objective.may_be_empty else []
        self._layer_metrics = Snapshot(state.of_metrics(layer_metrics))

    def run(self) -> ForwardResult:
        """Returns the loss terms and the layers' updated state, which it leaves unchanged."""
        context, layer_state = self._context, self._objective.layer_state
        snapshot = layer_state.save(context)
        context.tape = tf.GradientTape(persistent=True, watch_accessed_variables=False)
        with context.tape:
            self._y_pred = self._predict()
            # The state is restored before the losses' checks, unless they may run layers too.
            restores_first = not self._config.has_own_compute_loss
            new_state = state.take_updates(snapshot) if restores_first else []
            with tf.control_dependencies(snapshot.read_current()):
                self._find_fusible_outputs()
                loses_target = self._truncate_targets()
                scalar = self._compute_losses()
        new_state = new_state if restores_first else state.take_updates(snapshot)

        terms = self._get_terms(scalar)
        state_sums, local_state = layer_state.split_updates(new_state, context)
        sums = self._get_sums(scalar, state_sums)
        if loses_target is not None:
            # Losing a target raises, but XLA drops that assertion.
            set_nan = functools.partial(assertions.nan_where, loses_target)
            terms = [
                x._replace(tally=x.tally._replace(total=set_nan(x.tally.total))) for x in terms
            ]
            sums = sums._replace(logged=merging.map_tensors(set_nan, sums.logged))
        return ForwardResult(terms, sums, local_state)

    def update_metrics(self) -> None:
        """Calls the model's `compute_metrics`."""
        x, y, weights, _ = self._examples
        self._config.promised_logs.update(
            self.model.compute_metrics(x, y, self._y_pred, weights) or ()
        )
        if self._layer_metrics.variables:
            self._layer_metrics.restore_unless(self._context.example_count > 0)

    def compute_compiled_loss(
        self, y: Data, y_pred: Nest[DenseOrRagged], weights: Data
    ) -> tf.Tensor:
        """Returns the compiled and the added losses, for a subclass's `super().compute_loss`."""
        output_losses = self._compute_output_losses(y, y_pred, weights)
        self.output_losses = self.output_losses or output_losses
        enabled = [x for x in output_losses if not is_zero(x.target.coefficient)]
        values = [x.reduce(self._context) for x in enabled] + [sum_losses(self.model.losses)]
        coefficients = [*(x.target.coefficient for x in enabled), 1.0]
        terms = [Term(c, Tally(x, None)) for c, x in zip(coefficients, values, strict=True)]
        return weighted_sum(terms, values)

    def update_compiled_metrics(self, y: Data, y_pred: Nest[DenseOrRagged], weights: Data) -> None:
        """Updates the metrics that were given to `compile`, for `super().compute_metrics`."""
        if not self._config.metrics:
            return
        pairing = self._pair(y, y_pred, weights)
        # With several tensors of weights, a valid example may still be zero in one of them.
        has_one_tensor = len(leaves([weights])) == 1
        are_valid = self._objective.batch.has_dropped is not None and has_one_tensor
        feeding.update_metrics(
            self.model, self._config, pairing.outputs, pairing.targets, are_valid
        )

    def _predict(self) -> Nest[DenseOrRagged]:
        y_pred = keras_models.call(self.model, self._examples.x, self._objective.training)
        is_single = not tf.nest.is_nested(self._examples.y) and not tf.nest.is_nested(
            self._config.losses
        )
        has_logits = isinstance(y_pred, Mapping) and "logits" in y_pred
        return (
            y_pred["logits"] if self._config.prefers_logits and is_single and has_logits else y_pred
        )

    def _pair(self, y: Data, y_pred: Nest[DenseOrRagged], weights: Data) -> _Pairing:
        """Pairs outputs with labels and weights. Only other arguments are paired again."""
        for pairing in self._pairings:
            if pairing.y is y and pairing.y_pred is y_pred and pairing.weights is weights:
                return pairing
        outputs = self._config.outputs_of(self.model, y_pred)
        self._pairings.append(
            _Pairing(y, y_pred, weights, outputs, self._config.targets(outputs, y, weights))
        )
        return self._pairings[-1]

    def _pair_examples(self) -> _Pairing:
        return self._pair(self._examples.y, self._y_pred, self._examples.weights)

    def _find_fusible_outputs(self) -> None:
        """Marks the outputs whose loss and metrics can skip their logits."""
        config = self._config
        # A user's `compute_metrics` may read any logits, or pair them with other labels.
        may_fuse = self._objective.may_fuse and not config.has_own_compute_metrics
        if not may_fuse or tf.executing_eagerly() or not config.each_loss():
            return
        try:
            *_, outputs, paired = self._pair_examples()
        except ValueError:
            if config.has_own_compute_loss:
                return
            raise
        metrics = feeding.by_output(self.model, config, outputs, paired) if config.metrics else {}
        for index, target in enumerate(paired):
            if sum(x.value is target.output.value for x in outputs.each) == 1:
                self._fusible.append((target, leaves(list(metrics.get(index, ())))))
                fusing.find_product(*self._fusible[-1])

    def _truncate_targets(self) -> tf.Tensor | None:
        """Truncates labels and weights like their outputs. Returns whether that loses a target."""
        if not self._micro_batch.truncations:
            return None
        examples, pairing = self._examples, None
        try:
            pairing = self._pair_examples()
            paired = pairing.targets
        except ValueError:
            if self._config.each_loss():
                raise
            # Only a user's `compute_loss` knows what these labels are for.
            output = self._config.outputs_of(self.model, self._y_pred).each[0]
            all_weights = leaves([examples.weights]) or [None]
            paired = [Target(output, output.name, None, 1.0, examples.y, x) for x in all_weights]
        truncate, loses_target = truncation.truncate_targets(
            paired, self._micro_batch.truncations, self._config.has_own_compute_loss
        )
        y, weights = truncate(examples.y), truncate(examples.weights)
        self._examples = examples._replace(y=y, weights=weights)
        if pairing:
            paired = [
                x._replace(y_true=truncate(x.y_true), weights=truncate(x.weights)) for x in paired
            ]
            self._pairings.append(pairing._replace(y=y, weights=weights, targets=paired))
        return loses_target

    def _apply_class_weights(self) -> Data:
        """Returns the weights for the loss. The metrics do not get `fit(class_weight=)`."""
        class_weights = self._config.class_weights
        if not self._objective.training or class_weights is None:
            return self._examples.weights
        pairing = self._pair_examples()
        expected = "None for a model with several outputs. Give it to the loss of each"
        arguments.check(
            len(pairing.outputs.each) == 1, "class_weight", class_weights.as_given(), expected
        )
        weights = targets.with_class_weights(pairing.targets[0], class_weights)
        weighted = [target._replace(weights=weights) for target in pairing.targets]
        self._pairings.append(pairing._replace(weights=weights, targets=weighted))
        return weights

    def _compute_losses(self) -> tf.Tensor | None:
        """Sets `output_losses`, and returns the scalar of `compute_loss` or of the added losses."""
        inputs = self._examples.y, self._y_pred, self._apply_class_weights()
        if not self._config.has_own_compute_loss:
            self.output_losses, added_losses = (
                self._compute_output_losses(*inputs),
                self.model.losses,
            )
            expected = "given to `compile`, unless the model adds losses"
            arguments.check(self.output_losses or added_losses, "loss", None, expected)
            return sum_losses(added_losses) if added_losses else None
        takes_training = "training" in inspect.signature(self.model.compute_loss).parameters
        options = {"training": self._objective.training} if takes_training else {}
        scalar = self.model.compute_loss(self._examples.x, *inputs, **options)
        is_valid = tf.is_tensor(scalar) or isinstance(scalar, float)
        arguments.check(is_valid, "compute_loss", scalar, "a method that returns the loss")
        # Keras differentiates the sum of a loss that is not a scalar.
        return sum_losses(scalar)

    def _compute_output_losses(
        self, y: Data, y_pred: Nest[DenseOrRagged], weights: Data
    ) -> list[OutputLoss]:
        config, batch = self._config, self._objective.batch
        if not config.each_loss():
            return []

        def get_targets(labels: Data, weights: Data) -> list[Target]:
            *_, outputs, paired = self._pair(labels, y_pred, weights)
            with_loss = (x for x in paired if x.loss)
            return sorted(with_loss, key=lambda x: outputs.rank_in_logs(x.output, config.losses))

        paired = get_targets(y, weights)
        if y is self._examples.y and weights is self._examples.weights:
            for pair in self._fusible:
                fusing.share_sweep(*pair)
        for target in paired if batch.masks_examples else []:
            expected = f"given for {target.output.name!r} too, as other outputs share its labels"
            arguments.check(target.weights is not None, "sample_weight", None, expected)
        dropped: list[Removed | None] = [None] * len(paired)
        if batch.dropped_labels is not None:
            dropped = [self._describe_dropped(x) for x in get_targets(batch.dropped_labels, None)]
        pairs = zip(paired, dropped, strict=True)
        return [compile_losses.compute_output_loss(*pair, self._context) for pair in pairs]

    def _describe_dropped(self, target: Target) -> Removed:
        truncations = self._micro_batch.truncations
        is_truncated = truncations and target.output.value.shape.rank > 1
        length = truncation.get_full_length(target, truncations) if is_truncated else None
        return Removed(target.y_true, self._micro_batch.is_first, length)

    def _get_terms(self, scalar: tf.Tensor | None) -> list[Term]:
        # The scalar of an overridden `compute_loss` has the outputs' losses in it.
        is_in_scalar = self._config.has_own_compute_loss
        terms = [term for x in self.output_losses for term in x.get_objective_terms(is_in_scalar)]
        return (
            terms
            if scalar is None
            else [*terms, reduction.weight_by_examples(self._context, scalar)]
        )

    def _get_sums(self, scalar: tf.Tensor | None, state_sums: Tensors) -> ModelSums:
        context, config = self._context, self._config
        logged = [x.to_logged(context, config.has_own_compute_loss) for x in self.output_losses]
        if scalar is not None:
            logged.append(trackers.log_scalar(context, scalar))
        output_count = len(self._pairings[-1].outputs.each) if self._pairings else 1
        shows_outputs = config.dialect.shows_outputs(output_count, len(self.output_losses))
        scalars = leaves([scalar, *(x.scalar for x in self.output_losses)])
        has_masked = self._examples.valid_mask is not None and not tf.executing_eagerly()
        reads_inputs = has_masked and any(_depends_on(x, self._examples.x) for x in scalars)
        return ModelSums(context.example_count, logged, state_sums, shows_outputs, reads_inputs)


def get_forward_pass(model: Model) -> ForwardPass | None:
    """Returns the forward pass that is calling a method of this model, if one is."""
    context = _context.get_step_context()
    forward_pass = context and context.forward_pass
    return forward_pass if forward_pass and forward_pass.model is model else None


def _depends_on(scalar: tf.Tensor, inputs: Data) -> bool:
    """Returns whether a graph computes `scalar` from any input, which a regularizer is not."""
    input_ids, visited_ids, stack = {id(x) for x in tf.nest.flatten(inputs)}, set(), [scalar]
    while stack:
        x = stack.pop()
        if id(x) in input_ids:
            return True
        if id(x) not in visited_ids and tf.is_symbolic_tensor(x):
            visited_ids.add(id(x))
            stack += x.op.inputs
    return False
