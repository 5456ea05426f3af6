import collections
import types

import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests.helpers import close, f32, mirrored
from tfweighted.normalize import batches

X = f32(np.random.default_rng(0).normal(5, 2, (103, 2)))
W = f32(np.arange(103) % 3)
slices = tf.data.Dataset.from_tensor_slices


@pytest.fixture(autouse=True)
def many_batches(monkeypatch):
    monkeypatch.setattr(batches, "_ELEMENTS", 40)


def check(normalize, x=X):
    x = x.astype(float)
    close(
        (normalize.count, normalize.mean, normalize.variance),
        ([len(x)] * 2, x.mean(0), x.var(0, ddof=1)),
    )


@pytest.mark.parametrize(
    "source",
    [
        lambda: X,
        lambda: X.tolist(),
        lambda: tf.constant(X)[None],
        lambda: tf.RaggedTensor.from_row_lengths(X, [100, 0, 3]),
        lambda: slices(X),
        lambda: slices(X).batch(10).filter(lambda _: True),
        lambda: slices(tf.RaggedTensor.from_row_lengths(X, [100, 0, 3])).batch(2),
        lambda: iter(np.array_split(X, 5)),
        lambda: mirrored(2).experimental_distribute_dataset(slices(X).batch(6)),
    ],
)
def test_sources(source):
    normalize = tfw.StreamingNormalize(X[0], decay=0.5)
    normalize.adapt(source(), verbose=False)
    check(normalize)


def test_adds_to_what_was_seen_under_a_strategy():
    with mirrored(2).scope():
        normalize = tfw.StreamingNormalize(X[0])
    normalize.update(X[:50])
    normalize.adapt(mirrored(2).experimental_distribute_dataset(slices(X[50:]).batch(4)))
    check(normalize)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: slices(x).batch(8)])
def test_nests_and_weights(wrap):
    normalize = tfw.StreamingNormalize({"a": X[0], "b": 0.0})
    data = {"a": X, "b": X[:, 0]}
    normalize.adapt(wrap(data), wrap(W))
    close(normalize.mean, {key: np.average(x, 0, W) for key, x in data.items()})
    normalize.reset()
    normalize.adapt(wrap(data))
    close(normalize.mean["b"], X[:, 0].mean())


def test_each_entry_keeps_its_weights_in_any_kind_of_mapping():
    normalize = tfw.StreamingNormalize({"a": 0.0, "b": 0.0})
    weights = types.MappingProxyType({"a": f32([1, 0]), "b": f32([0, 1])})
    normalize.adapt({"a": f32([1, 3]), "b": f32([1, 3])}, weights, verbose=False)
    close(normalize.mean, {"a": 1, "b": 3})


def test_a_dataset_of_named_tuples():
    step = collections.namedtuple("Step", ["reward", "action"])
    normalize = tfw.StreamingNormalize(step(0.0, None))
    normalize.adapt(slices(step([1.0, 3.0], [5, 6])), verbose=False)
    close(normalize.mean.reward, 2)


def test_arrays_are_read_a_slice_at_a_time(capsys):
    class Watched(np.ndarray):
        def __getitem__(self, index):
            lengths.append(index.stop - index.start)
            return np.asarray(self)[index]

    lengths = []
    tfw.StreamingNormalize(X[0]).adapt(X.view(Watched))
    assert lengths == [20] * 6
    assert "6/6" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("data", "weights", "match"),
    [
        (X, np.where(np.arange(103) == 102, -1, 1), "`weights` must be finite"),
        (X, W[:50], "weights.shape"),
        (iter([X, X[:, :1]]), None, "template's shape"),
        (slices(X).repeat(), None, "finite"),
        (slices((X, W)).batch(4), None, "`dataset` must be like the template"),
        (slices(X), W, "`weights` must be a dataset"),
    ],
)
def test_a_failure_changes_nothing(data, weights, match):
    normalize = tfw.StreamingNormalize(X[0])
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=match):
        normalize.adapt(data, weights)
    close(normalize.count, [0, 0])


def test_labels_are_not_taken_for_samples():
    with pytest.raises(ValueError, match="`dataset` must be like the template"):
        tfw.StreamingNormalize(0.0).adapt(slices((W, W)).batch(4), verbose=False)
