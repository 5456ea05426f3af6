"""One step of an exact model, from a replica's batch to the updated variables.

`_microbatch/passes.py` runs the micro-batches, and `forward.py` is what it runs on each.
"""

import tensorflow as tf

from tfweighted._compat import tf_internals
from tfweighted._compat.keras_objects import Model
from tfweighted._core import assertions
from tfweighted._core.gradients import leaves
from tfweighted._core.slicing import Data
from tfweighted._distribute import collectives, merging, replicas
from tfweighted._microbatch import passes
from tfweighted._microbatch.partitioning import Partition
from tfweighted._microbatch.passes import PassResult
from tfweighted._microbatch.rollback import Snapshot
from tfweighted._microbatch.xla import XlaPolicy
from tfweighted._training import (
    masked_examples,
    optimizers,
    probing,
    regularizers,
    sequences,
    state,
)
from tfweighted._training.forward import ModelObjective
from tfweighted._training.masked_examples import StepBatch
from tfweighted._training.objective import Objective


@tf_internals.as_written
def run_step(
    model: Model, config: Objective, data: Data, training: bool, jit_compile: bool
) -> None:
    """Trains or evaluates a model on one replica's batch.

    Args:
        model: a compiled model.
        config: what it was compiled with.
        data: `x`, or a tuple of `x`, `y` and optionally `sample_weight`.
        training: whether the step updates the weights and the layers' state.
        jit_compile: whether the user has asked for XLA.
    """
    micro_batch_count, padding_mask = config.cutting
    if not training and not padding_mask:
        # Evaluation keeps no activations, so it is split only to truncate.
        micro_batch_count = 1
    is_split = micro_batch_count > 1 or padding_mask is not None or replicas.count() > 1
    examples, valid_mask = masked_examples.read_examples(config, data)
    uses_xla = jit_compile and _supports_xla(examples)
    if is_split or uses_xla or valid_mask is not None:
        # The state variables must exist before the forward pass saves them.
        probing.build_layers(model, config, examples.x)
    if is_split:
        regularizers.require_means(model)
    reads_padding = sequences.check_padding(model, config, examples, valid_mask, training)

    with tf.control_dependencies(leaves([reads_padding])):
        batch = masked_examples.drop_masked_examples(model, config, examples, valid_mask)
        objective = ModelObjective(model, config, training, batch, is_split)
        padding = sequences.find_padding(model, config, batch.examples)
        partition = Partition(batch.examples, micro_batch_count, padding, rounds_shapes=uses_xla)
        xla = _make_xla_policy(config, batch, objective) if uses_xla else None
        snapshot = Snapshot(
            objective.layer_state.variables if tf_internals.in_xla_context() else []
        )
        result = passes.run_passes(objective, partition, xla)

    # The totals depend on every check, so no variable changes if one raises.
    with tf.control_dependencies([term.tally.total for term in result.terms]):
        has_examples = result.sums.example_count > 0 if objective.may_be_empty else True
        objective.layer_state.commit(result.sums.state, result.state, result.sums.example_count)
        is_applied = has_examples
        if tf_internals.in_xla_context():
            result, has_failed = _check_without_assertions(
                model, batch, result, reads_padding, training
            )
            is_applied = ~has_failed & has_examples
            snapshot.restore_unless(is_applied)
        config.trackers.record(
            result.sums.logged, result.sums.example_count, result.sums.shows_outputs
        )
        if result.gradients:
            # After truncation, a sparse gradient has too many sizes to compile an update for each.
            has_sparse = any(isinstance(x, tf.IndexedSlices) for x in result.gradients)
            is_compiled = xla.is_enabled if xla and not (padding and has_sparse) else False
            optimizers.apply_gradients(
                model, config.dialect, result.gradients, is_applied, is_compiled
            )


def _supports_xla(examples: masked_examples.Examples) -> bool:
    """Returns whether the step can apply XLA itself, which has no ragged or string tensors."""
    is_dense = all(isinstance(x, tf.Tensor) and x.dtype != tf.string for x in leaves(examples))
    return is_dense and not tf.executing_eagerly() and not tf_internals.in_xla_context()


def _make_xla_policy(config: Objective, batch: StepBatch, objective: ModelObjective) -> XlaPolicy:
    """Compiles each batch without masked examples, and the first few sizes of the others."""
    size = batch.examples.get_batch_size()
    is_enabled = size > 0
    if batch.has_dropped is not None:
        admitted = config.compiled_sizes[objective.training].admit_size(
            tf.where(batch.has_dropped, size, 0)
        )
        is_enabled = tf.where(batch.has_dropped, admitted, is_enabled)
    return XlaPolicy(is_enabled, objective.get_state_variables)


def _check_without_assertions(
    model: Model,
    batch: StepBatch,
    result: PassResult,
    reads_padding: tf.Tensor | None,
    training: bool,
) -> tuple[PassResult, tf.Tensor]:
    """Returns the result and whether a check has failed, under a caller's XLA, as on a TPU.

    Nothing can raise there, so the logged losses of a failed step become NaN.
    """
    has_failed = tf.constant(False) if reads_padding is None else reads_padding
    has_state = training and (state.moving(model) or state.of_normalizers(model))
    if batch.has_copies and (result.sums.reads_inputs or has_state):
        # Copies of an example have no effect only if no example can affect another.
        copy_count = tf.reduce_sum(tf.cast(~batch.examples.valid_mask, tf.float32))  # type: ignore[operator]
        (copy_count,) = collectives.all_sum([copy_count], "")
        has_failed |= (copy_count > 0) & (result.sums.example_count > 0)
    logged = merging.map_tensors(lambda x: assertions.nan_where(has_failed, x), result.sums.logged)
    has_nan = tf.reduce_any([tf.math.is_nan(term.tally.total) for term in result.terms])
    return result._replace(sums=result.sums._replace(logged=logged)), has_failed | has_nan
