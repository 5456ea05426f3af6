"""The mean and the deviation of one global batch, with their gradients."""

import functools

import tensorflow as tf

from tfweighted import _jit
from tfweighted._compat import keras_tensors
from tfweighted._core import assertions
from tfweighted._core.extrema import at_least
from tfweighted._core.moments import Moments
from tfweighted._core.tally import Reduction, Tally, WeightedValues, Weighting
from tfweighted._core.tensors import convert
from tfweighted._core.types import DenseOrRagged, TensorLike
from tfweighted._core.weights import Names, repeats
from tfweighted._distribute import collectives
from tfweighted._distribute.reduction import needs_all_reduce
from tfweighted.normalize.scaling import Scaling, Terms
from tfweighted.normalize.state import FLOAT32_ROUNDING, FLOAT64_ROUNDING, State

_NAMES = Names("weights", "values")
_BEFORE_THE_CUT = "Call it on the whole batch first, and pass the result in with the data."
# A batch of `_LARGE` elements or more guesses its mean from about `_SAMPLE` of them.
_LARGE, _SAMPLE = 1 << 17, 1024
_MEAN = Reduction.MEAN_WITH_SAMPLE_WEIGHT


@tf.autograph.experimental.do_not_convert
def global_mean(values: TensorLike, weights: TensorLike | None = None) -> tf.Tensor:
    """`Σ weights·values / Σ weights` over all replicas, and the same on each; 0 if nothing counts.

    Its gradient is that of the sum of the replicas' objectives. For a term of the loss, which must
    be a replica's share, use `compute_weighted_loss`.

    Args:
        values: dense or ragged, of any shape. Their Keras mask, if they have one, is honoured.
        weights: matched to the leading axes. What a weight of zero marks may hold anything.

    >>> float(tfw.global_mean([1.0, 4.0, float("nan")], [2, 1, 0]))
    2.0
    """
    given = WeightedValues.read(values, weights, _NAMES, mask=keras_tensors.mask_of(values))
    if not needs_all_reduce("global_mean", _BEFORE_THE_CUT):
        return _jit.run(_mean, *given)
    return _quotient(Tally(*collectives.all_sum_with_gradient(_jit.run(_tally, *given))))


@tf.autograph.experimental.do_not_convert
def standardize(values: TensorLike, weights: TensorLike | None = None) -> DenseOrRagged:
    """Centres and scales by the mean and sample deviation of all values, on all replicas.

    The result is 0 where absent. Without a spread, it is only centred. It has the gradient that
    the whole batch would have on one device.

    Args:
        values: dense or ragged, of any shape. Their Keras mask, if they have one, is honoured.
        weights: matched to the leading axes, and not negative. Zero marks what is absent.

    >>> tfw.standardize([1.0, 2.0, 3.0, float("nan")], [1, 1, 1, 0]).numpy().tolist()
    [-1.0, 0.0, 1.0, 0.0]
    """
    converted = convert(values, "values")
    given = WeightedValues.read(converted, weights, _NAMES, mask=keras_tensors.mask_of(values))
    if needs_all_reduce("standardize", _BEFORE_THE_CUT):
        own = tf.stack(_jit.run(_moments, *given))
        shares = collectives.all_gather([own], sum_up=collectives.all_sum_with_gradient)[0]
        whole = functools.reduce(Moments.merge, (Moments(*tf.unstack(x)) for x in shares))
        result = _jit.run(_standardized, tf.stack(whole), *given)
    else:
        result = _jit.run(_standardized, None, *given)
    if isinstance(converted, tf.Tensor):
        return result
    is_padded = given.is_real is not None
    flat = result[given.is_real] if is_padded else result[(0,) * converted.ragged_rank]
    return converted.with_flat_values(flat)


def _tally(*given: tf.Tensor) -> Tally:
    values, weighting = WeightedValues(*given).weigh(_NAMES)
    return weighting.tally(values, _MEAN)


def _quotient(tally: Tally) -> tf.Tensor:
    return assertions.nan_if_any([tally.total], tally.result())


def _mean(*given: tf.Tensor) -> tf.Tensor:
    return _quotient(_tally(*given))


def _weighed(given: WeightedValues) -> tuple[tf.Tensor, Weighting]:
    """The values as floats, and their weighting, whose weights are checked."""
    if given.values.dtype.is_integer:
        given = given._replace(values=tf.cast(given.values, tf.float64))
    values, weighting = given.weigh(_NAMES)
    if given.weights is None:
        return values, weighting
    if given.weights.dtype == tf.bool:
        return values, Weighting(mask=weighting.present())
    message = "`weights` must be finite and not negative."
    weights = assertions.bounded(weighting.masked_weights(), 0, values.dtype.max, message)
    return values, Weighting(weights)


def _moments(*given: tf.Tensor) -> Moments:
    """Unlike `Moments.of`, this pools all elements, has a gradient, and lets a NaN show."""
    values, weighting = _weighed(WeightedValues(*given))
    is_large = (values.shape.num_elements() or 0) >= _LARGE
    # The mean of a few elements is mostly near enough, which saves a large batch one pass.
    sample_of = _leading_sample if is_large else tf.identity
    guess = weighting.map(sample_of).tally(sample_of(values), _MEAN).result()
    about_guess = _moments_about(guess, values, weighting)
    if not is_large:
        return about_guess

    def about_mean() -> tf.Tensor:
        mean = weighting.tally(values, _MEAN).result()
        return tf.stack(_moments_about(mean, values, weighting))

    # XLA runs one branch alone only if the other merely hands back a single tensor.
    packed = tf.stack(about_guess)
    miss = about_guess.mean - tf.cast(guess, tf.float64)
    is_near = about_guess.weight * tf.square(miss) <= about_guess.m2
    is_finite = tf.reduce_all(tf.math.is_finite(packed))
    chosen = tf.cond(is_near & is_finite, lambda: packed, about_mean)
    return Moments(*tf.unstack(chosen, len(Moments._fields)))


def _leading_sample(x: tf.Tensor) -> tf.Tensor:
    """The first elements of a tensor along each axis, or of weights that are aligned with it."""
    rank = x.shape.rank
    return x[(slice(round(_SAMPLE ** (1 / rank))),) * rank] if rank else x


def _moments_about(origin: tf.Tensor, values: tf.Tensor, weighting: Weighting) -> Moments:
    """The moments in one pass, which keeps their digits if `origin` is near the mean."""
    origin, weights, present = tf.stop_gradient(origin), weighting.weights, weighting.present()
    deviations = weighting.keep(values - origin)
    weighted = deviations if weights is None else deviations * weights
    # Floats are summed twice as fast, and the count's last digits do not matter.
    samples = weight = _total(tf.cast(True if present is None else present, values.dtype), values)
    if weights is not None:
        weight = _total(weighting.keep(weights), values)
    linear, squares = _total(weighted, values), _total(weighted * deviations, values)
    offset = tf.math.divide_no_nan(linear, weight)
    m2 = assertions.nan_where(tf.math.is_inf(squares), at_least(squares - linear * offset, 0))
    return Moments(samples, weight, tf.cast(origin, tf.float64) + offset, m2)


def _total(x: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """The sum of `x` once it is broadcast to `values`, in float64."""
    return tf.cast(tf.reduce_sum(x), tf.float64) * tf.cast(repeats(x, values), tf.float64)


def _standardized(whole: tf.Tensor | None, *given: tf.Tensor) -> tf.Tensor:
    """Standardises by the stacked moments of the `whole` batch, or else by the values' own."""
    moments = _moments(*given) if whole is None else Moments(*tf.unstack(whole))
    original = WeightedValues(*given).values.dtype
    values, weighting = _weighed(WeightedValues(*given))
    rounding = FLOAT64_ROUNDING if values.dtype == tf.float64 else FLOAT32_ROUNDING
    state = State.of(moments, tf.constant(rounding, tf.float64))
    offset, divisor = Terms.of(Scaling(center=True, scale=True, clip=None), state)
    terms = Terms(offset, assertions.nan_where(tf.math.is_nan(moments.m2), divisor))
    result = weighting.keep(terms.apply(weighting.keep(values)))
    return tf.cast(result, original if original.is_floating else tf.float32)
