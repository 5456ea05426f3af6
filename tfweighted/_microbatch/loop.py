"""Runs a function on each micro-batch, and sums its results."""

import functools
from typing import cast

import tensorflow as tf

from tfweighted._compat import tf_internals
from tfweighted._core.types import Size
from tfweighted._distribute import replicas
from tfweighted._microbatch.accumulators import Accumulator, Sums
from tfweighted._microbatch.partitioning import Partition, Segment
from tfweighted._microbatch.tracing import MicroBatchFunction, TracedFunction
from tfweighted._microbatch.xla import XlaPolicy


def sum_micro_batches[Result](
    function: MicroBatchFunction[Result], partition: Partition, xla: XlaPolicy | None = None
) -> Result:
    """Returns the sum of each tensor in the function's results. Other leaves are the first's."""
    if partition.is_split and isinstance(function, TracedFunction):
        return _sum_in_graph_loops(function, partition, xla)
    if partition.is_split:
        return _sum_in_python_loop(function, partition)
    if xla:
        return xla.call_checked(function, partition.first, lambda result: result)
    return function(partition.first)


def _sum_in_graph_loops[Result](
    function: TracedFunction[Result], partition: Partition, xla: XlaPolicy | None
) -> Result:
    """Calls one trace in a `tf.while_loop`, so the graph does not grow with the micro-batches."""
    # XLA has no list of tensors whose lengths vary, so sparse gradients are joined outside it.
    # They must stay sparse, since Keras 3's optimizers square each slice, and not their sum.
    template = function.peek(partition.first)
    has_sparse = any(isinstance(x, tf.IndexedSlices) for x in tf.nest.flatten(template))
    accumulator = Accumulator(template, keeps_sparse=not tf_internals.in_xla_context())

    def run_micro_batch(segment: Segment, index: Size, sums: Sums) -> tuple[Size, Sums]:
        micro_batch = partition.get_micro_batch(index, segment)
        add = functools.partial(accumulator.add, sums, index)
        if not xla:
            return index + 1, add(function(micro_batch))
        if has_sparse:
            return index + 1, add(xla.call_checked(function, micro_batch, lambda result: result))
        return index + 1, xla.call_checked(function, micro_batch, add)

    def run_segments(segments: list[Segment], *state: object) -> tuple[object, ...]:
        for segment in segments:
            state = tf.while_loop(
                lambda index, _, stop=segment.stop: index < stop,
                functools.partial(run_micro_batch, segment),
                state,
                # A micro-batch must not start before the memory of the last one is free.
                parallel_iterations=1,
            )
        return state

    state: tuple[object, ...] = tf.constant(0), accumulator.make_zeros()
    for is_needed, segments in partition.groups:
        run = functools.partial(run_segments, segments, *state)
        state = run() if is_needed is True else tf.cond(is_needed, run, lambda x=state: x)
    return accumulator.get_result(cast(Sums, state[1]))


def _sum_in_python_loop[Result](
    function: MicroBatchFunction[Result], partition: Partition
) -> Result:
    """Runs each micro-batch inline. On replicas an empty one runs too, to join the collectives."""
    skips_empty = tf.executing_eagerly() and replicas.count() == 1
    first_result = function(partition.get_inline_micro_batch(0))
    accumulator = Accumulator(first_result, keeps_sparse=not tf_internals.in_xla_context())
    sums = accumulator.add(accumulator.make_zeros(), 0, first_result)
    del first_result
    for index in range(1, int(partition.count_non_empty()) if skips_empty else partition.count):
        with tf.control_dependencies(accumulator.get_tensors(sums)):
            micro_batch = partition.get_inline_micro_batch(index)
        sums = accumulator.add(sums, index, function(micro_batch))
    return accumulator.get_result(sums)
