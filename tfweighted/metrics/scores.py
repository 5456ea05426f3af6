"""Resolves a metric's `from_logits`, and compares scores with thresholds accordingly."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import tensorflow as tf

from tfweighted import _context
from tfweighted._batch import Batch
from tfweighted._core import arguments
from tfweighted.metrics import choices

DEFAULT_THRESHOLD = 0.5
_RANGE_HINT = (
    "For logits, pass `from_logits=True`; to compare raw scores with the threshold, "
    "`from_logits=False`."
)


class ScoreFormat(NamedTuple):
    """What the values of `y_pred` are.

    Attributes:
        name: "raw" scores are compared as they are, and "probabilities" after a range check.
            "sigmoid" and "softmax" are the logits of that activation. "ambiguous" means that an
            output's loss does not determine the format.
        axis: the axis of the softmax, counted from the end.
        reason: why the format is ambiguous.
    """

    name: Literal["raw", "probabilities", "sigmoid", "softmax", "ambiguous"]
    axis: int = -1
    reason: str = ""

    @property
    def is_logits(self) -> bool:
        """Whether an activation maps the scores to probabilities."""
        return self.name in ("sigmoid", "softmax")


RAW, PROBABILITIES = ScoreFormat("raw"), ScoreFormat("probabilities")
SIGMOID, SOFTMAX = ScoreFormat("sigmoid"), ScoreFormat("softmax")


class _ModelOutput(NamedTuple):
    y_pred: object
    # This is called on demand, since most metrics do not depend on the format.
    infer_format: Callable[[], ScoreFormat]


@contextlib.contextmanager
def declare_model_output(y_pred: object, infer_format: Callable[[], ScoreFormat]) -> Iterator[None]:
    """Declares the format of `y_pred` to the metrics that a step updates inside this scope.

    The metric objects stay unchanged, so outputs of different formats can share one.
    """
    context = _context.get_step_context()
    assert context is not None
    context.model_output = _ModelOutput(y_pred, infer_format)
    try:
        yield
    finally:
        context.model_output = None


def get_declared_format(y_pred: object) -> ScoreFormat:
    """Returns the format of `y_pred` according to its loss; outside a model, `PROBABILITIES`."""
    context = _context.get_step_context()
    if context is None or (output := context.model_output) is None:
        return PROBABILITIES
    declared = output.infer_format()
    # A user's `update_state` that passes on another tensor may have applied the activation itself.
    return declared if y_pred is output.y_pred or declared == RAW else PROBABILITIES


def check_from_logits(
    from_logits: bool | None, name: str = "threshold", thresholds: arguments.Floats | None = None
) -> bool | None:
    """Returns the argument `from_logits`, checked against the thresholds in the argument `name`."""
    if from_logits is None:
        return None
    is_valid = isinstance(from_logits, int | np.bool_) and from_logits in (0, 1)
    arguments.check(is_valid, "from_logits", from_logits, "True, False or None")
    if from_logits and thresholds is not None:
        expected = "from 0 to 1 with `from_logits=True`, which compares probabilities"
        arguments.check(all(0 <= x <= 1 for x in np.ravel(thresholds)), name, thresholds, expected)
    return bool(from_logits)


def is_default_threshold(thresholds: float | Sequence[float] | None) -> bool:
    """Returns whether `thresholds` is None, or holds no value other than 0.5."""
    return thresholds is None or all(x == DEFAULT_THRESHOLD for x in np.ravel(thresholds))


def resolve_format(
    from_logits: bool | None,
    thresholds: float | Sequence[float] | None,
    y_pred: object,
    has_class_ids: bool = False,
) -> ScoreFormat:
    """Returns the format in which a threshold metric with these options reads `y_pred`.

    Raises:
        ValueError: if `from_logits` is None, and the output's loss does not determine the format.
    """
    if from_logits is None and is_default_threshold(thresholds):
        return require_unambiguous(get_declared_format(y_pred))
    if not from_logits:
        return RAW
    declared = get_declared_format(y_pred)
    return declared if declared.is_logits else SOFTMAX if has_class_ids else SIGMOID


def require_unambiguous(score_format: ScoreFormat) -> ScoreFormat:
    """Returns `score_format`, or raises `ValueError` if it is ambiguous."""
    expected = f"True or False on a tfweighted metric of this output, because {score_format.reason}"
    arguments.check(score_format.name != "ambiguous", "from_logits", None, expected)
    return score_format


def convert_for_comparison(
    batch: Batch, score_format: ScoreFormat, thresholds: Sequence[float], hint: str = ""
) -> tuple[tf.Tensor, tuple[float, ...]]:
    """Returns the scores and the thresholds on one scale.

    Under XLA, a score that fails the range check becomes NaN. `hint` is appended to its error.
    """
    match score_format.name:
        case "probabilities":
            return choices.probabilities(batch, _RANGE_HINT + hint), tuple(thresholds)
        case "softmax":
            return tf.nn.softmax(batch.y_pred, score_format.axis), tuple(thresholds)
        case "sigmoid":
            # Converting the thresholds avoids the rounding of a sigmoid near 0, 0.5 and 1.
            return batch.y_pred, tuple(map(_compute_logit, thresholds))
    return batch.y_pred, tuple(thresholds)


def _compute_logit(probability: float) -> float:
    if 0 < probability < 1:
        return math.log(probability / (1 - probability))
    return math.inf if probability >= 1 else -math.inf
