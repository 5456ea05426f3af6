"""Merges tallies over the replicas, and gives each part its share of their gradient."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from tfweighted._core.gradients import attach
from tfweighted._core.tally import Tally
from tfweighted._core.terms import Term, weighted_sum
from tfweighted._distribute import collectives, replicas


def all_sum_nest[Result](nest: Result, hint: str) -> Result:
    """Sums the tensors of a nest over the replicas, in one all-reduce without gradient."""
    if replicas.count() == 1:
        return nest
    tensors = [x for x in tf.nest.flatten(nest) if isinstance(x, tf.Tensor)]
    sums = iter(collectives.all_sum(tensors, hint))
    return map_tensors(lambda _: next(sums), nest)


def map_tensors[Result](function: Callable[[tf.Tensor], tf.Tensor], nest: Result) -> Result:
    """Applies a function to the leaves of a nest that are dense tensors."""
    return tf.nest.map_structure(lambda x: function(x) if isinstance(x, tf.Tensor) else x, nest)


def with_gradient_of(value: tf.Tensor, source: tf.Tensor) -> tf.Tensor:
    """A scalar that equals `value`, and is differentiated as if it were `source`."""
    (result,) = attach([value], [source], lambda upstream: [upstream])
    return result


def contribution(local: Sequence[Term], whole: Sequence[Term]) -> tf.Tensor:
    """A scalar whose gradients, summed over the parts, are the gradient of the whole objective."""
    return weighted_sum(local, [_contribution(*pair) for pair in zip(local, whole, strict=True)])


def _contribution(local: Term, whole: Term) -> tf.Tensor:
    total, denominator = local.tally
    if denominator is None or total is whole.tally.total:
        return local.smoothed().result()
    constant = Tally(*map(tf.stop_gradient, whole.smoothed()))
    # This is the quotient rule. Its second term matters where the denominator has a gradient.
    return Tally(total - constant.result() * denominator, constant.denominator).result()
