"""Finds the padded sequences among a model's inputs, and checks that their padding can be cut."""

import functools
from collections.abc import Mapping

import tensorflow as tf

from tfweighted._compat import keras_models, keras_objects
from tfweighted._compat.keras_objects import Model
from tfweighted._context import StepContext
from tfweighted._core import arguments, slicing
from tfweighted._core.gradients import Tensors, leaves
from tfweighted._core.slicing import Data
from tfweighted._distribute import replicas
from tfweighted._microbatch import rollback
from tfweighted._microbatch.objective import run_forward
from tfweighted._microbatch.padding import Padding
from tfweighted._microbatch.partitioning import MicroBatch
from tfweighted._training import probing, state
from tfweighted._training.forward import ModelObjective
from tfweighted._training.masked_examples import Examples, StepBatch
from tfweighted._training.objective import Objective


def find_padding(model: Model, config: Objective, examples: Examples) -> Padding | None:
    """Returns the sequences that the model's `padding_mask` names, if it has one."""
    if not (padding_mask := config.cutting.padding_mask):
        return None
    return Padding.from_function(padding_mask, examples.x, _of_fixed_width(model, examples.x))


def check_padding(
    model: Model,
    config: Objective,
    examples: Examples,
    valid_mask: tf.Tensor | None,
    training: bool,
) -> tf.Tensor | None:
    """Raises if the model reads the padding that its `padding_mask` is going to truncate.

    Args:
        model: a compiled model.
        config: what it was compiled with.
        examples: this replica's batch.
        valid_mask: which examples are valid; by default, all.
        training: whether the step trains.

    Returns:
        Whether it does, for XLA, which cannot raise; or None without a `padding_mask`.
    """
    if not config.cutting.padding_mask:
        return None
    _require_any_length(model)
    # Batch normalization reads the padding only in training, so that mode is checked too. A
    # synchronized one cannot be: it needs all replicas, and each checks at a time of its own.
    layers = keras_objects.layers_of(model)
    has_collective = replicas.count() > 1 and any(getattr(x, "synchronized", False) for x in layers)
    modes = [False, True] if training and state.moving(model) and not has_collective else [False]
    objectives = [
        ModelObjective(model, config, x, StepBatch(examples), True, may_fuse=False) for x in modes
    ]

    def measure(micro_batch: MicroBatch) -> Tensors:
        return [
            x
            for objective in objectives
            for x in _compute_tallies_and_outputs(objective, micro_batch)
        ]

    padding = find_padding(model, config, examples)
    assert padding is not None
    _require_whole_features(model, examples.x, padding)
    is_half = any("16" in str(x.compute_dtype) for x in layers)
    state_variables = objectives[0].get_state_variables()
    return config.padding_checks[training].run(
        measure, examples, padding, is_half, valid_mask, state_variables
    )


def _compute_tallies_and_outputs(objective: ModelObjective, micro_batch: MicroBatch) -> Tensors:
    count_examples = functools.partial(objective.count_examples, micro_batch.data)
    context = StepContext(count_examples, is_split=True, defers_reduction=True, pending_writes=[])
    result = run_forward(objective, micro_batch, context)
    terms = [term for logged in result.sums.logged for term in logged.terms]
    outputs = [x.target.output.value for x in context.forward_pass.output_losses]
    return [*leaves([x.tally for x in terms]), *(x for x in outputs if isinstance(x, tf.Tensor))]


def _of_fixed_width(model: Model, x: Data) -> list[tf.Tensor]:
    """The inputs whose second axis the model declares, which may equal the mask's by chance."""
    declared = leaves([getattr(model, "inputs", None)])
    if len(declared) < 2:
        return []
    if isinstance(x, Mapping):
        named = model.input if isinstance(model.input, Mapping) else {i.name: i for i in declared}
        keys = [key for key in x if key in named]
        declared, x = leaves([named[key] for key in keys]), [x[key] for key in keys]
    pairs = zip(declared, leaves([x]), strict=False)
    return [given for spec, given in pairs if len(spec.shape) > 1 and spec.shape[1] is not None]


def _require_any_length(model: Model) -> None:
    """Refuses a model whose sequences cannot be cut."""
    declared = [x.shape for x in leaves([getattr(model, "inputs", None)]) if len(x.shape) > 1]
    # A `Sequential` without an `Input` declares the shape of whatever batch came first.
    is_fixed = declared and all(x[0] is None and x[1] is not None for x in declared)
    expected = "None for inputs of a fixed length. Declare them as `Input([None, ...])`"
    arguments.check(not is_fixed, "padding_mask", f"a model of the inputs {declared}", expected)
    expected = "None for a stateful model, whose rows must keep their places"
    arguments.check(not state.is_stateful(model), "padding_mask", "one", expected)


def _require_whole_features(model: Model, x: Data, padding: Padding) -> None:
    """Refuses to cut features that are as wide as a mask, where no `Input` tells them apart."""
    given = tf.nest.flatten(x)
    followers = {i: given[i] for i in padding.sequence_of}
    shares_a_mask = len(followers) > len(padding.widths)
    may_be_features = any(y.dtype.is_floating and y.shape[1] for y in followers.values())
    if getattr(model, "inputs", None) or not (shares_a_mask and may_be_features):
        return
    row = slicing.take(x, tf.range(tf.minimum(slicing.rows(x), 1)))
    snapshot = rollback.Snapshot(state.of_metrics(keras_models.metrics_of_layers(model)))
    narrower = [
        y[:, :-1] if i in followers and y.shape[1] != 1 else y
        for i, y in enumerate(tf.nest.flatten(row))
    ]
    try:
        probing.output_shapes(model, tf.nest.pack_sequence_as(x, narrower))
    except (ValueError, tf.errors.InvalidArgumentError) as error:
        shapes = [y.shape.as_list() for y in followers.values()]
        raise ValueError(
            "`padding_mask` cuts each input that is as wide as its mask, which this model does not "
            f"take. Received inputs of the shapes {shapes}. Return "
            "masks in the structure of the inputs, for the sequences alone."
        ) from error
    finally:
        snapshot.restore()
