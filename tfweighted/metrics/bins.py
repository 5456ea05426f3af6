"""The bins that scores are counted in. Higher scores get higher bins, and NaN gets any."""

import dataclasses
import math

import tensorflow as tf

from tfweighted._core.extrema import at_least, clip

# One curve gets this many bins. The errors of several curves average out, so they share them.
_MOST_BINS, _FEWEST_BINS = 1 << 16, 1 << 11
# Half of the bins are for logits within this distance of 0.
_MIDDLE = 8.0
# A float32's bits, read as an integer, grow by this much each time that it doubles.
_BITS_PER_DOUBLING = 1 << 23
_BITS_OF_HALF = 126 * _BITS_PER_DOUBLING
_SMALLEST_NORMAL = 2.0**-126
# Up to this logit, the distance of a sigmoid from 1 is a normal float32.
_MAX_SIGMOID_LOGIT = 80.0


@dataclasses.dataclass(frozen=True)
class ByLogit:
    """Bins of equal width in `z / (8 + |z|)`, where z is the logit. They cover every score.

    Every step is rounded alike on any engine, so equal scores always share a bin.
    """

    count: int

    def of(self, scores: tf.Tensor, is_logit: bool) -> tf.Tensor:
        logits = clip(tf.cast(scores, tf.float32), -1e30, 1e30) if is_logit else _near_logit(scores)
        half = self.count // 2
        from_middle = tf.floor(half * logits / (_MIDDLE + tf.abs(logits)))
        return _bounded(from_middle, -half, half - 1) + half

    def of_threshold(self, probabilities: tf.Tensor, is_logit: bool) -> tf.Tensor:
        """The first bin of the scores from each probability on."""
        logits = tf.math.log(probabilities / (1 - probabilities))
        return self.of(logits if is_logit else probabilities, is_logit)


@dataclasses.dataclass(frozen=True)
class Even:
    """Bins of equal width in the probability. Each ends with its threshold, as in Keras."""

    count: int

    def of(self, scores: tf.Tensor, is_logit: bool) -> tf.Tensor:
        probabilities = tf.sigmoid(scores) if is_logit else scores
        return _bounded(tf.math.ceil(probabilities * self.count), 1, self.count) - 1

    def of_threshold(self, probabilities: tf.Tensor, is_logit: bool) -> tf.Tensor:
        return self.of(probabilities, is_logit=False)


@dataclasses.dataclass(frozen=True)
class Given:
    """The bins between ascending thresholds on the probability. Each ends with its threshold."""

    thresholds: tuple[float, ...]

    @property
    def count(self) -> int:
        return len(self.thresholds) + 1

    def of(self, scores: tf.Tensor, is_logit: bool) -> tf.Tensor:
        flat = tf.reshape(tf.sigmoid(scores) if is_logit else scores, [-1])
        found = tf.searchsorted(tf.constant(self.thresholds, scores.dtype), flat, side="left")
        return tf.reshape(found, tf.shape(scores))

    def of_threshold(self, probabilities: tf.Tensor, is_logit: bool) -> tf.Tensor:
        return self.of(probabilities, is_logit=False)


type Bins = ByLogit | Even | Given


def by_logit(curves: int) -> ByLogit:
    """The default bins for each of so many curves."""
    return ByLogit(max(_MOST_BINS >> math.ceil(math.log2(curves)), _FEWEST_BINS))


def rescale_like_probabilities(logits: tf.Tensor) -> tf.Tensor:
    """Returns logits for which `ByLogit` gives the bins of their sigmoids, without saturating."""
    magnitudes = tf.abs(tf.cast(logits, tf.float32))
    doublings = -_near_logit(tf.sigmoid(-clip(magnitudes, 0, _MAX_SIGMOID_LOGIT)))
    doublings += at_least(magnitudes - _MAX_SIGMOID_LOGIT, 0) / math.log(2)
    return tf.where(logits > 0, doublings, -doublings)


def _near_logit(probabilities: tf.Tensor) -> tf.Tensor:
    """About the logit in base 2, read from a float's bits, as engines round `log` differently."""
    is_high = probabilities > 0.5
    distance = tf.cast(tf.where(is_high, 1 - probabilities, probabilities), tf.float32)
    bits = tf.bitcast(at_least(distance, _SMALLEST_NORMAL), tf.int32)
    doublings = tf.cast(_BITS_OF_HALF - bits, tf.float32) / _BITS_PER_DOUBLING
    return tf.where(is_high, doublings, -doublings)


def _bounded(whole: tf.Tensor, low: int, high: int) -> tf.Tensor:
    # The cast comes first, since NaN may become any integer.
    return tf.clip_by_value(tf.cast(whole, tf.int32), low, high)
