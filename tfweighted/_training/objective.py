"""What a compiled model minimises."""

import dataclasses
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import cast

import tensorflow as tf

from tfweighted._batch.class_weights import ClassWeights
from tfweighted._compat.keras_objects import Model
from tfweighted._core import arguments, assertions, slicing
from tfweighted._core.slicing import Data
from tfweighted._core.tensors import compute_dtype
from tfweighted._core.types import DenseOrRagged, Nest
from tfweighted._microbatch.padding_check import PaddingCheck
from tfweighted._microbatch.xla import CompiledSizes
from tfweighted._training import twins
from tfweighted._training.cutting import Cutting
from tfweighted._training.dialect import Dialect
from tfweighted._training.outputs import (
    Assignment,
    Output,
    Outputs,
    Path,
    flatten_by_path,
    get_at_path,
    is_entry_for,
)
from tfweighted._training.targets import Target, counts_zero_weights
from tfweighted._training.trackers import Trackers
from tfweighted._training.twins import GivenLoss
from tfweighted.losses import nests


@dataclasses.dataclass(eq=False)
class Objective:
    """What `compile` was given. It is no Keras object, so its trackers stay out of the weights."""

    line: ModuleType
    dialect: Dialect
    losses: Nest[GivenLoss | None]
    loss_weights: Nest[float] | None
    # These are the names, functions and objects that were given as metrics.
    metrics: Sequence[object]
    cutting: Cutting
    trackers: Trackers
    has_own_compute_loss: bool
    has_own_compute_metrics: bool
    # This says whether one loss and one tensor of labels are for the entry "logits" of a dict.
    prefers_logits: bool
    # `fit` sets this, and the training function is traced for it.
    class_weights: ClassWeights | None = None
    has_built_layers: bool = False
    # These are the keys that a user's `compute_metrics` has returned in the latest step.
    promised_logs: set[str] = dataclasses.field(default_factory=set)
    # These are by whether the step trains.
    padding_checks: dict[bool, PaddingCheck] = dataclasses.field(
        default_factory=lambda: {False: PaddingCheck(), True: PaddingCheck()}
    )
    compiled_sizes: dict[bool, CompiledSizes] = dataclasses.field(
        default_factory=lambda: {False: CompiledSizes(), True: CompiledSizes()}
    )

    def outputs_of(self, model: Model, y_pred: Nest[DenseOrRagged]) -> Outputs:
        """A model's predictions, flattened and named as its line would."""
        return Outputs.of(
            y_pred, getattr(model, "output_names", None), self.dialect.keeps_dict_order
        )

    def targets(self, outputs: Outputs, y: Data, weights: Data) -> list[Target]:
        """Pairs the outputs with their losses, labels and weights.

        Returns:
            One target for each output, in their order. They are followed by one for each further
            loss of an output, and for each loss that takes a nest of outputs.
        """
        assignments: list[Assignment[GivenLoss | None]] = outputs.assign_losses(self.losses)
        coefficients = self._get_coefficients(outputs, assignments)
        if _is_one_nest(y, outputs.each, assignments[0].entry if assignments else None):
            # Keras 3 repeats an array of weights for each tensor of the labels.
            is_repeated = tf.nest.is_nested(weights) and not is_entry_for(weights, outputs.each[0])
            labels, weights = [y], tf.nest.flatten(weights)[0] if is_repeated else weights
        else:
            labels = _get_entries(outputs, assignments, y, "y")
        columns = outputs.each, labels, _get_entries(outputs, assignments, weights, "sample_weight")
        targets = [
            Target(x, x.name, None, 1.0, y_true, w) for x, y_true, w in zip(*columns, strict=True)
        ]
        for assignment, coefficient in zip(assignments, coefficients, strict=True):
            if assignment.entry is None or not assignment.indices:
                continue
            members = [targets[i] for i in assignment.indices]
            for member in members:
                expected = f"given for the output {member.output.name!r}, which has a loss"
                arguments.check(member.y_true is not None, "y", None, expected)
            predictions = get_at_path(outputs.y_pred, assignment.path)
            is_nest = tf.nest.is_nested(predictions)
            target = _merge_targets(outputs, assignment.path, members, y) if is_nest else members[0]
            first_labels = tf.nest.flatten(target.y_true)[0]
            entry = twins.resolved(assignment.entry, first_labels, target.output.value)
            assert entry.loss is not None
            target = target._replace(
                name=self.dialect.name_in_logs(target.output, entry.name),
                loss=nests.bind_predictions(entry.loss, predictions) if is_nest else entry.loss,
                coefficient=1.0 if coefficient is None else coefficient,
            )
            for i in assignment.indices if is_nest else []:
                targets[i] = targets[i]._replace(shared_loss=entry.loss)
            if is_nest or members[0].loss:
                targets.append(target)
            else:
                targets[assignment.indices[0]] = target
        return targets

    def _get_coefficients(
        self, outputs: Outputs, assignments: list[Assignment[GivenLoss | None]]
    ) -> list[float | None]:
        """Returns the entry of `loss_weights` for each assignment: its own, or its output's."""
        given = self.loss_weights
        indices = [i for x in assignments for i in x.indices]
        if tf.nest.is_nested(given) and not len(assignments) == len(indices) == len({*indices}):
            by_path = flatten_by_path(given)
            if by_path.keys() <= {x.loss_path for x in assignments}:
                return [by_path.get(x.loss_path) for x in assignments]
            if not isinstance(given, Mapping) and len(tf.nest.flatten(given)) == len(assignments):
                return tf.nest.flatten(given)
        by_output = _get_entries(outputs, assignments, given, "loss_weights")
        coefficients = []
        for assignment in assignments:
            entries = tf.nest.flatten([by_output[i] for i in assignment.indices]) or [None]
            valid = all(x is entries[0] or x == entries[0] for x in entries)
            arguments.check(valid, "loss_weights", given, "one number for each loss")
            coefficients.append(entries[0])
        return coefficients

    def weighs_every_output(self, y: Data, weights: Data) -> bool:
        """Whether a row whose `weights` are all zero is absent, as far as the data can tell."""
        given = [x for x in tf.nest.flatten(weights) if x is not None]
        if not given or not all(slicing.is_batched(x) and x.shape.rank for x in given):
            return False
        if not tf.nest.is_nested(weights):
            return True
        weight_paths = flatten_by_path(weights)

        def count_entries(nest: object) -> int:
            """Counts the entries, and those below one tensor of weights as one."""
            if isinstance(nest, Mapping) != isinstance(weights, Mapping) and is_flat:
                # One of the two names the outputs, and the other lists them.
                return len({path[:1] for path in flatten_by_path(nest)})
            return len(
                {
                    next((x for x in weight_paths if path[: len(x)] == x), path)
                    for path in flatten_by_path(nest)
                }
            )

        is_flat = all(len(path) == 1 for path in weight_paths)
        has_nests = any(_takes_nests(x) for x in self.each_loss())
        return len(given) >= max(count_entries(self.losses), 0 if has_nests else count_entries(y))

    def each_loss(self) -> list[GivenLoss]:
        """The losses that were given."""
        return [x for x in tf.nest.flatten(self.losses) if x is not None]

    def counts_absent_rows(self) -> bool:
        """Whether a row of weight zero may add to a denominator."""
        return any(counts_zero_weights(x.loss) for x in self.each_loss() if x.loss)


def _get_entries[Entry](
    outputs: Outputs,
    assignments: list[Assignment[GivenLoss | None]],
    nest: Nest[Entry],
    argument: str,
) -> list[Entry | None]:
    """Returns the entry of `nest` for each output, given the losses that the outputs have."""
    used = [x for x in assignments if x.entry is not None]
    if shared_paths := [x.path for x in used if _is_shared(outputs, x.path, nest)]:
        return outputs.entries(nest, argument, list(dict.fromkeys(shared_paths)))
    indices, output_count = sorted({i for x in used for i in x.indices}), len(outputs.each)
    # A sequence may leave out the outputs that have no loss.
    if isinstance(nest, list | tuple) and len(nest) == len(indices) < output_count:
        # Beside a loss on a nest, nested entries follow the structure of the predictions.
        has_nests = any(len(x.indices) > 1 for x in used) and any(map(tf.nest.is_nested, nest))
        if not has_nests:
            by_index = dict(zip(indices, cast(Sequence[Entry], nest), strict=True))
            return [by_index.get(i) for i in range(output_count)]
    return outputs.entries(nest, argument)


def _is_shared(outputs: Outputs, path: Path, nest: object) -> bool:
    """Returns whether `nest` has one entry for all outputs below `path`, and not one for each."""
    predictions = get_at_path(outputs.y_pred, path)
    if not tf.nest.is_nested(predictions) or (entry := get_at_path(nest, path)) is None:
        return False
    if isinstance(nest, list | tuple) and len(nest) != len(outputs.y_pred):
        # A flat list has an entry for each output, so its indices are no paths.
        return False
    return not flatten_by_path(entry).keys() <= flatten_by_path(predictions).keys()


def _merge_targets(outputs: Outputs, path: Path, members: list[Target], y: Data) -> Target:
    """Returns the target, without a loss, of the nest of outputs at `path`."""
    predictions = get_at_path(outputs.y_pred, path)
    if _is_shared(outputs, path, y) or not tf.nest.is_nested(y):
        y_true = members[0].y_true
    else:
        by_path = {x.output.path: x.y_true for x in members}
        y_true = get_at_path(outputs.pack(by_path.get(x.path) for x in outputs.each), path)
    # Keras 3 names a nest by its key or index, and the outermost one by all of its keys.
    name = "_".join(map(str, path or outputs.y_pred))
    name = str(path[-1]) if path and isinstance(path[-1], int) else name
    output = Output(path, name, nests.get_primary_tensor(predictions))
    weights, values = _merge_weights(members), tuple(x.output.value for x in members)
    return Target(output, output.name, None, 1.0, y_true, weights, member_values=values)


def _merge_weights(members: list[Target]) -> DenseOrRagged | None:
    """Returns the weights of outputs that share a loss, and raises unless they are equal.

    Keras 3 repeats one array of weights for each tensor of the labels.
    """
    weights, *others = (x for member in members for x in tf.nest.flatten(member.weights))
    names = [x.output.name for x in members]
    message = f"`sample_weight` must be equal for the outputs {names}, which share one loss."
    for other in others:
        if other is weights:
            continue
        are_dense = isinstance(weights, tf.Tensor) and isinstance(other, tf.Tensor)
        if not (are_dense and weights.shape.is_compatible_with(other.shape)):
            shapes = [getattr(x, "shape", None) for x in (weights, other)]
            raise ValueError(f"{message} Received: shapes {shapes}")
        differs = tf.reduce_any(weights != tf.cast(other, weights.dtype))
        checked = assertions.after(assertions.require(~differs, message), differs)
        weights = assertions.nan_where(checked, tf.cast(weights, compute_dtype(weights.dtype)))
    return weights


def _is_one_nest(y: Data, outputs: list[Output], given: GivenLoss | None) -> bool:
    """Whether all of `y` is the custom labels of a model's only output."""
    if len(outputs) != 1 or not tf.nest.is_nested(y) or is_entry_for(y, outputs[0]):
        return False
    return given is not None and _takes_nests(given)


def _takes_nests(given: GivenLoss) -> bool:
    return given.loss is not None and nests.takes_nests(given.loss)
