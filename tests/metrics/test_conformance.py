"""What every metric promises, for each entry of the registry."""

import json

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

import tfweighted as tfw
from benchmarks import metrics as benchmark
from tests import modes
from tests.helpers import NAN, close, cut, f32
from tests.metrics import registry
from tests.metrics.registry import each_class, each_metric, spoiled, updater

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

PUBLIC = {x for x in tfw.keras.__all__ if issubclass(getattr(tfw.keras, x), keras.metrics.Metric)}


def check(entry, metric, data):
    close(metric.result(), entry.expected(*data), entry.tolerance)


def test_every_metric_is_in_the_registry_and_the_benchmark():
    assert {entry.name for entry in registry.METRICS} == PUBLIC == set(benchmark.CASES)


@each_metric
@hypothesis.settings(max_examples=6)
@hypothesis.given(
    seed=st.integers(0, 999),
    sizes=st.lists(st.integers(0, 6), min_size=1, max_size=3),
    length=st.integers(1, 5),
    weighted_by=st.sampled_from(["position", "example", "nothing"]),
    is_masked=st.booleans(),
)
def test_random_weights_masks_and_cuts(entry, seed, sizes, length, weighted_by, is_masked):
    *inputs, w = entry.data(seed, (sum(sizes), length))
    given = {"position": w, "example": w[:, 0], "nothing": np.ones_like(w)}[weighted_by]
    mask = np.random.default_rng(seed).uniform(size=w.shape) < (0.8 if is_masked else 1)
    data = *inputs, (given if given.ndim == 2 else given[:, None]) * mask
    hypothesis.assume(data[-1].any())
    metric = entry.make()

    def update(*share):
        *tensors, weights, present = share
        tensors[-1]._keras_mask = present if is_masked else None
        metric.update_state(*tensors, None if weighted_by == "nothing" else weights)

    for share in cut((*spoiled(data)[:-1], given, mask), sizes):
        modes.eager(update)(*share)
    check(entry, metric, data)


@each_metric
def test_a_graph_for_any_batch_in_tf_keras(entry):
    metric, data = entry.make(tfw.tf_keras), entry.data()
    update = modes.any_batch(updater(metric))
    update(*entry.data(seed=1))
    metric.reset_state()
    for share in cut(spoiled(data), [2, 0, 5]):
        update(*share)
    check(entry, metric, data)


@each_metric
def test_under_xla(entry):
    """The axes are long enough, and odd, for the reductions that are special to XLA."""
    metric, data = entry.make(), entry.data(shape=(35, 37))
    modes.xla(updater(metric))(*spoiled(data))
    check(entry, metric, data)


@each_class
@modes.each(modes.eager_compiled, modes.eager_traced)
def test_a_kernel_adds_each_batch_once_and_shows_nan(entry, mode):
    metric, data = entry.make(), entry.data()
    update = mode(updater(metric))
    for _ in range(2):
        update(*spoiled(data))
    check(entry, metric, [np.concatenate([x, x]) for x in data])
    *labels, predictions, w = data
    if predictions.dtype.kind == "f" and entry.name != "ConditionCount":
        update(*labels, predictions * NAN, w)
        assert np.isnan(metric.result()).any()


@each_metric
def test_one_nan_at_a_present_position_shows(entry):
    data = entry.data()
    position = tuple(np.argwhere(data[-1])[0])
    # A user's condition may be about NaN itself.
    for i in range(len(data) - (3 if entry.name == "ConditionCount" else 0)):
        metric, bad = entry.make(), [x.astype(float) for x in data]
        bad[i][(*position, -1)[: bad[i].ndim]] = NAN
        try:
            modes.eager(updater(metric))(*bad)
        except tf.errors.InvalidArgumentError as error:
            assert "whole class ids" in error.message
            assert not any(x.numpy().any() for x in metric.variables)
        else:
            assert np.isnan(metric.result()).any()


@each_metric
def test_ragged_rows(entry):
    *inputs, w = entry.data()
    lengths, metric = np.array([3, 0, 1, 2, 3, 3, 1]), entry.make()
    # A single output needs no axis of its own here, since a ragged axis cannot be one of classes.
    inputs = [x[..., 0] if x.shape[-1] == 1 else x for x in inputs]
    modes.eager(updater(metric))(*(tf.RaggedTensor.from_tensor(x, lengths) for x in (*inputs, w)))
    check(entry, metric, (*entry.data()[:-1], w * (np.arange(3) < lengths[:, None])))


@each_metric
def test_ignored_labels(entry):
    labels, *others, w = data = entry.data()
    is_kept = np.random.default_rng(0).uniform(size=w.shape) < 0.7
    if entry.maker in (registry.one_hot, registry.one_hot_and_ids):
        ignored, is_kept = [0, 2], is_kept & (labels[..., 0] == 0) & (labels[..., 2] == 0)
        labels = np.where(
            is_kept[..., None] | (labels[..., ::2] == 1).any(-1)[..., None], labels, NAN
        )
    else:
        ignored, labels = [-1, -100], labels.astype(np.result_type(labels, np.float32))
        for marker, rows in (-1, slice(2)), (-100, slice(2, 4)), (NAN, slice(4, 7)):
            labels[rows][~is_kept[rows]] = marker
    metric = entry.make(ignore_class=ignored, ignore_nan=True)
    modes.eager(updater(metric))(labels, *spoiled((*others, is_kept))[:-1], w)
    check(entry, metric, (*data[:-1], w * is_kept))


@each_class
def test_input_as_users_have_it(entry):
    *inputs, w = entry.data()
    for narrow in np.float16, tf.bfloat16.as_numpy_dtype:
        given = [x.astype(narrow if x.dtype.kind == "f" else np.uint8) for x in inputs]
        if entry.maker is not registry.ids:
            metric = entry.make()
            modes.eager(updater(metric))(*given, w != 0)
            same = (y.astype(x.dtype) for x, y in zip(inputs, given, strict=True))
            check(entry, metric, (*same, f32(w != 0)))
    metric = entry.make()
    modes.eager(updater(metric))(*(x.tolist() for x in inputs), w[..., None].tolist())
    check(entry, metric, (*inputs, w))


@each_class
def test_counts_past_two_to_the_31(entry):
    """A float32 state would lose the second batch, and the third could not take the first back."""
    metric, first, second = entry.make(), entry.data(seed=1), entry.data()
    if entry.name in ("R2Score", "PearsonCorrelation", "LossMetric", "Perplexity"):
        whole = [
            np.concatenate(x) for x in zip((*first[:-1], 2**33 * first[-1]), second, strict=True)
        ]
        shares, expected = cut(whole, [7, 7]), whole
    else:
        heavy = (first[-1] != 0) * (2**31 + 1)
        light = *second[:-1], np.ceil(second[-1])
        shares, expected = [(*first[:-1], heavy), light, (*first[:-1], -heavy)], light
    for share in shares:
        modes.eager(updater(metric))(*share)
    check(entry, metric, expected)


@each_class
def test_merging_configs_and_checkpoints(entry, ours, tmp_path):
    data, parts = entry.data(), [entry.make(ours) for _ in range(3)]
    for metric, share in zip(parts, cut(data, [3, 4]), strict=False):
        modes.eager(updater(metric))(*share)
    merged = entry.make(ours)
    merged.merge_state(parts)
    check(entry, merged, data)
    check(entry, parts[0], cut(data, [3, 4])[0])

    path = tf.train.Checkpoint(metric=merged).write(str(tmp_path / "metric"))
    restored = type(merged).from_config(json.loads(json.dumps(merged.get_config())))
    assert restored.get_config() == merged.get_config()
    tf.train.Checkpoint(metric=restored).read(path).assert_consumed()
    check(entry, restored, data)
    restored.reset_state()
    assert not any(x.numpy().any() for x in restored.variables)
    assert (restored.result().numpy() == (entry.name == "Perplexity")).all()
