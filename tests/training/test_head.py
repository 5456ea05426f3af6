"""A small language model on real text, through the fused head and through plain logits."""

import pydoc_data.topics
import re

import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests.helpers import close, mirrored
from tests.processes import python

# Sentences of the Python language reference, as it ships with Python.
SENTENCES = [re.findall("[a-z]+", s)[:12] for s in pydoc_data.topics.topics["objects"].split(".")]
WORDS = ["", *sorted({word for sentence in SENTENCES for word in sentence})]
IDS = tf.ragged.constant([[WORDS.index(word) for word in s] for s in SENTENCES]).to_tensor().numpy()
# Whole batches spare each test the tracing of a second step.
IDS = IDS[: len(IDS) // 16 * 16]
X, Y = IDS[:, :-1], IDS[:, 1:]


class Naive(tfw.losses.SparseCategoricalCrossentropy):
    """A subclass may change the formula, so it is given real logits."""


def language_model(line, ours, loss, tied, cls=None, **options):
    line.utils.set_random_seed(0)
    head = ours.VocabularyHead(
        len(WORDS), tied_width=8 if tied else None, mask_zero=tied, softcap=9
    )
    ids = line.Input((None,), dtype="int32")
    embedded = head(ids, embed=True) if tied else line.layers.Embedding(len(WORDS), 8)(ids)
    model = (cls or ours.Model)(ids, head(line.layers.Dense(8, "tanh")(embedded)))
    model.compile(line.optimizers.SGD(5.0), loss(from_logits=True, ignore_class=0), **options)
    return model


def curve(model):
    return model.fit(X, Y, batch_size=16, epochs=4, shuffle=False, verbose=0).history["loss"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tied", "replicas", "options"),
    [(False, 1, {"micro_batches": 2}), (True, 1, {"jit_compile": True}), (True, 2, {})],
    ids=str,
)
def test_the_training_curve_is_the_naive_one(line, ours, tied, replicas, options):
    expected = curve(language_model(line, ours, Naive, tied))
    assert expected[-1] < expected[0] - 0.1
    with (mirrored(2) if replicas == 2 else tf.distribute.get_strategy()).scope():
        model = language_model(
            line, ours, tfw.losses.SparseCategoricalCrossentropy, tied, **options
        )
    close(curve(model), expected, 1e-4)


@pytest.mark.parametrize(("policy", "stock"), [("float32", True), ("mixed_bfloat16", False)])
def test_training_does_not_compute_the_logits(line, ours, monkeypatch, policy, stock):
    line.mixed_precision.set_global_policy(policy)
    einsum = tf.einsum
    monkeypatch.setattr(tf, "einsum", lambda *args: einsum(*args) * np.nan)
    loss, cls = tfw.losses.SparseCategoricalCrossentropy, line.Model if stock else None
    model = language_model(line, ours, loss, tied=True, cls=cls)
    losses = curve(model)
    assert losses[-1] < losses[0]
    assert np.isnan(model.predict(X, verbose=0)).all()


def test_the_embedding_masks_padding(line, ours):
    model = language_model(line, ours, Naive, tied=True)
    close(model(X)._keras_mask, X != 0)
    with pytest.raises(ValueError, match="integers under `mask_zero`"):
        ours.VocabularyHead(3, tied_width=2, mask_zero=True)(tf.ones([1, 2]), embed=True)


LOAD = """
import sys
import numpy as np
import tfweighted
folder = sys.argv[2]
x, y = np.load(f"{folder}/data.npy")
for tied in False, True:
    model = __import__(sys.argv[1]).models.load_model(f"{folder}/{tied}.keras")
    model.train_on_batch(x, y)
    np.save(f"{folder}/{tied}", model.predict(x, verbose=0))
"""


def test_saves_and_loads(line, ours, tmp_path):
    expected = {}
    for tied in False, True:
        model = language_model(line, ours, tfw.losses.SparseCategoricalCrossentropy, tied)
        model.save(tmp_path / f"{tied}.keras")
        model.train_on_batch(X, Y)
        expected[tied] = model.predict(X, verbose=0)
    np.save(tmp_path / "data", [X, Y])
    python("-c", LOAD, line.__name__, tmp_path)
    for tied, logits in expected.items():
        assert logits.shape == (*X.shape, len(WORDS))
        close(np.load(tmp_path / f"{tied}.npy"), logits)


def test_logits_keep_the_kernel_that_made_them(ours):
    head, loss = ours.VocabularyHead(7), tfw.losses.SparseCategoricalCrossentropy(True)
    logits = head(tf.eye(2))
    head.kernel.assign(0 * head.kernel)
    close(loss([1, 2], logits), loss([1, 2], tf.identity(logits)))


def test_ragged_features(ours):
    head, loss = ours.VocabularyHead(7), tfw.losses.SparseCategoricalCrossentropy(True)
    labels = tf.ragged.constant([[1, 2], [3]])
    logits = head(labels.with_flat_values(tf.eye(3)))
    close(loss(labels, logits), loss([1, 2, 3], tf.identity(head(tf.eye(3)))))
    close(logits.flat_values, head(tf.eye(3)))


def test_a_wrong_width_is_refused(ours):
    with pytest.raises(ValueError, match="`tied_width` must be"):
        ours.VocabularyHead(7, tied_width=0)
    with pytest.raises(ValueError, match=r"features.shape=\(2, 2\)"):
        ours.VocabularyHead(7, tied_width=3)(tf.eye(2))
