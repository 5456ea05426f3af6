"""Connectionist temporal classification."""

import tensorflow as tf

from tfweighted._batch import Batch, LabelKind
from tfweighted._batch.sequence_kinds import BLANK, Transcripts
from tfweighted._core import assertions
from tfweighted._core.extrema import at_least
from tfweighted._core.serialization import register
from tfweighted._core.tally import Weighting
from tfweighted.losses import numerics
from tfweighted.losses.base import WeightedLoss
from tfweighted.losses.formula import Scores

# This log-probability stands for zero. With -inf the gradients would be NaN.
_IMPOSSIBLE = -1e30


@register
class CTC(WeightedLoss):
    """The negative log-probability of a label sequence, over all its alignments to the frames.

    `y_true` is `[B, L]` class ids, and `y_pred` is `[B, T, C]` logits. Class 0 is the blank,
    and pads the labels. Frames that are masked, ragged padding or of weight zero are skipped,
    and an example's weight is the mean over its other frames.

    >>> print(f"{tfw.losses.CTC()([[1, 0]], tf.zeros([1, 2, 2])):.4f}")  # "1-", "-1" or "11"
    0.2877
    """

    def call(
        self, y_true: tf.Tensor, y_pred: tf.Tensor, mask: tf.Tensor | None = None
    ) -> tf.Tensor:
        frames = None if mask is None else tf.reduce_any(mask, -1, keepdims=True)
        return self._score_batch(Batch(y_true, y_pred, Weighting(mask=frames))).losses

    def _describe_labels(self) -> LabelKind:
        return Transcripts()

    def _score_batch(self, batch: Batch) -> Scores:
        frames = batch.weighting.map(lambda x: x[..., 0])
        present = frames.present_in(tf.shape(batch.y_pred)[:2])
        losses = _negative_log_likelihood(batch.y_true, numerics.log_softmax(batch.y_pred), present)
        losses = assertions.bounded(
            losses,
            _IMPOSSIBLE,
            -_IMPOSSIBLE / 2,
            "`y_true` has a sequence that no path through `y_pred` spells: each label needs a "
            "frame, and each repeat one more. Give such examples a weight of zero.",
        )
        weights = mask = None
        if frames.weights is not None:
            weights = frames.mean_over_last(tf.ones_like(batch.y_pred[..., 0]))
        if frames.mask is not None:
            mask = tf.reduce_any(frames.mask, -1)
        return Scores(losses, Weighting(weights, mask))


def _negative_log_likelihood(ids: tf.Tensor, log_p: tf.Tensor, frames: tf.Tensor) -> tf.Tensor:
    """The forward algorithm of Graves et al. (2006), in plain ops so that it has all derivatives.

    For each prefix of the labels, it tracks the log-probability of having spelled that prefix
    and standing on its last label, or on a blank after it.
    """
    lengths = tf.math.count_nonzero(tf.not_equal(ids, BLANK), -1, dtype=tf.int32)
    # Padding goes to the end, and the empty prefix gets a column at the front.
    order = tf.argsort(tf.cast(tf.equal(ids, BLANK), tf.int32), stable=True)
    ids = tf.pad(tf.gather(ids, order, batch_dims=1), [[0, 0], [1, 0]])
    impossible = tf.constant(_IMPOSSIBLE, log_p.dtype)

    def previous(x: tf.Tensor, fill: float | tf.Tensor) -> tf.Tensor:
        return tf.pad(x[:, :-1], [[0, 0], [1, 0]], constant_values=fill)

    repeated = tf.equal(ids, previous(ids, BLANK))
    emitted = at_least(tf.gather(log_p, ids, axis=2, batch_dims=1), impossible)

    def advance(
        state: tuple[tf.Tensor, tf.Tensor], frame: tuple[tf.Tensor, tf.Tensor]
    ) -> tuple[tf.Tensor, tf.Tensor]:
        (on_label, on_blank), (emit, present) = state, frame
        spelled = _log_add(on_label, on_blank)
        # The same label twice needs a blank between.
        entering = tf.where(repeated, previous(on_blank, impossible), previous(spelled, impossible))
        return (
            tf.where(present, _log_add(on_label, entering) + emit, on_label),
            tf.where(present, spelled + emit[:, :1], on_blank),
        )

    nothing = tf.fill(tf.shape(ids), impossible)
    # Before the first frame, only the empty prefix has been spelled.
    start = (nothing, previous(nothing, 0))
    # One more frame, which is absent, makes the loop run even when there are none.
    emitted = tf.pad(tf.transpose(emitted, [1, 0, 2]), [[0, 1], [0, 0], [0, 0]])
    frames = tf.pad(tf.transpose(frames)[..., None], [[0, 1], [0, 0], [0, 0]])
    on_label, on_blank = tf.foldl(advance, (emitted, frames), start)
    spelled_all = numerics.pick(_log_add(on_label, on_blank), lengths)
    return -tf.reshape(spelled_all, tf.shape(lengths))


def _log_add(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """`ln(exp(a) + exp(b))`."""
    return tf.where(a >= b, a, b) + numerics.softplus_tail(a - b)
