"""Reports a normaliser's state, and its latest batch, to TensorBoard."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfweighted._core import arguments
from tfweighted.normalize.monitor import Reading
from tfweighted.normalize.state import State
from tfweighted.normalize.template import Path

type Step = int | tf.Tensor | None


class _Symptom(NamedTuple):
    """One measure of the latest batch for each feature, where it is `known`, and how bad it is."""

    name: str
    values: tf.Tensor
    known: tf.Tensor
    badness: tf.Tensor


def checked_names(given: Sequence[str] | None, shape: Sequence[int], name: str) -> list[str] | None:
    """Validates the names of one tensor's features, and makes them fit for tags."""
    if given is None:
        return None
    names = [_tag(str(x)) for x in np.ravel(given)]
    valid = len(set(names)) == len(names) == math.prod(shape)
    arguments.check(valid, name, given, f"{math.prod(shape)} different names, one for each feature")
    return names


def write(
    path: Path, state: State, latest: Reading, ddof: int, names: list[str] | None, step: Step
) -> None:
    """Writes the summaries of one tensor of the template, under its `path`."""
    moments, stddev = state.moments, tf.sqrt(state.variance(ddof))
    # The trailing slash makes the scope absolute, so tags do not depend on the caller's.
    with tf.name_scope(_tag("/".join(map(str, path))) + "/"):
        _distribution("mean", moments.mean, moments.count >= 1, step)
        _distribution("stddev", stddev, moments.count >= 2, step)
        with _only_if(moments.count >= 1):
            features_seen = tf.reduce_sum(tf.sign(moments.count))
            tf.summary.scalar("value", tf.reduce_sum(state.latest) / features_seen, step)
        tf.summary.scalar("count", tf.reduce_max(moments.count), step)
        tf.summary.scalar("skipped", tf.reduce_sum(state.skipped), step)
        for symptom in _symptoms(state, stddev, latest, ddof):
            _write_symptom(symptom, names, step)


def _symptoms(state: State, stddev: tf.Tensor, latest: Reading, ddof: int) -> Iterator[_Symptom]:
    batch, is_scaled = latest.state.moments, state.has_spread()
    shift = tf.math.divide_no_nan(batch.mean - state.moments.mean, stddev)
    yield _Symptom("shift", shift, is_scaled & (batch.count > 0), tf.abs(shift))
    spread = tf.math.divide_no_nan(tf.sqrt(latest.state.variance(ddof)), stddev)
    yield _Symptom("spread", spread, is_scaled & (batch.count > 1), tf.abs(tf.math.log(spread)))
    offered = batch.count + latest.state.skipped
    for name, count in ("clipped", latest.clipped), ("missing", latest.state.skipped):
        share = tf.math.divide_no_nan(count, offered)
        yield _Symptom(name, share, offered > 0, share)
    present = tf.math.divide_no_nan(offered, latest.rows)
    yield _Symptom("present", present, latest.rows > 0, -present)


def _write_symptom(symptom: _Symptom, names: list[str] | None, step: Step) -> None:
    """Writes it for each named feature, or without names for the worst one."""
    by_feature = symptom.values, symptom.known, symptom.badness
    values, known, badness = (tf.reshape(x, [-1]) for x in by_feature)
    if names is None:
        with _only_if(known):
            worst = tf.argmax(tf.where(known, badness, -math.inf))
            tf.summary.scalar(symptom.name, values[worst], step)
    for i, name in enumerate(names or []):
        with _only_if(known[i]):
            tf.summary.scalar(f"{symptom.name}/{name}", values[i], step)


def _distribution(name: str, values: tf.Tensor, known: tf.Tensor, step: Step) -> None:
    with _only_if(known):
        if values.shape.rank:
            tf.summary.histogram(name, values[known], step)
        else:
            tf.summary.scalar(name, values, step)


def _only_if(known: tf.Tensor) -> contextlib.AbstractContextManager[None]:
    return tf.summary.record_if(tf.summary.should_record_summaries() & tf.reduce_any(known))


def _tag(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_./-]", "_", name)
