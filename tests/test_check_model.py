"""`check_model` finds each kind of fault, passes exact models, and changes nothing."""

import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests.helpers import close, f32, mirrored
from tests.training.stepping import weights_of
from tfweighted.testing import check_model

IDS = np.array([[1, 2, 3, 1], [2, 3, 0, 0], [3, 0, 0, 0], [1, 1, 2, 0]])
W = f32(IDS != 0)


def tagger(line, *layers, mask_zero=False):
    embedding = line.layers.Embedding(4, 3, mask_zero=mask_zero)
    parts = [line.Input([None], dtype="int32"), embedding, *layers, line.layers.Dense(4, "softmax")]
    model = line.Sequential(parts)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def findings(*args):
    with pytest.raises(AssertionError) as caught:
        check_model(*args)
    return str(caught.value)


def test_a_stock_model_and_the_same_model_made_exact(line, ours):
    model = tagger(line, ours.StreamingNormalization(), line.layers.Dropout(0.5))
    before = weights_of(model), model.optimizer
    found = findings(model, IDS, IDS, W)
    assert "'loss' depends on the number of rows of weight zero" in found
    assert "gradient depends on the amount of padding in each row" in found
    assert "depends on the labels of weight zero" in found
    close(weights_of(model), before[0], 0)
    assert (model.optimizer, model.optimizer.iterations.numpy()) == (before[1], 0)
    assert not model.run_eagerly
    assert not np.allclose(model(IDS, training=True), model(IDS, training=True))

    check_model(tfw.exact(tagger(line, line.layers.Dropout(0.5))), IDS.tolist(), IDS, W)


def test_the_size_of_a_difference(line):
    model = line.Sequential([line.Input([1]), line.layers.Dense(1, kernel_initializer="zeros")])
    model.compile("sgd", "mae")
    expected = "rows of weight zero. It differs by 1.5, where its own size is 3."
    assert expected in findings(model, np.ones([2, 1]), [2.0, 4.0])


def test_a_layer_that_mixes_rows_or_reads_its_padding(line):
    model = tfw.exact(tagger(line, line.layers.BatchNormalization()))
    found = findings(model, IDS, IDS, W)
    assert "gradient depends on how the batch is cut" in found
    assert "layers' state depends on the amount of padding in each row" in found
    assert "weight zero" not in found


def test_a_lost_mask(line):
    class Drops(line.layers.Layer):
        def compute_mask(self, x, mask=None):
            return None

        def call(self, x):
            return x + 0

    check_model(tfw.exact(tagger(line, mask_zero=True)), IDS, IDS)
    model = tfw.exact(tagger(line, Drops(), mask_zero=True))
    assert "a Keras mask is lost" in findings(model, IDS, IDS)
    check_model(model, IDS, IDS, W)


def test_several_outputs_on_two_replicas(line, ours):
    with mirrored(2).scope():
        x = line.Input([4])
        normal = ours.StreamingNormalization()(x)
        model = ours.Model(x, {name: line.layers.Dense(1, name=name)(normal) for name in "ab"})
        model.compile("sgd", {"a": "mse", "b": tfw.losses.Huber(reduction="mean")})
    check_model(model, f32(IDS), {"a": W[:, 1], "b": W[:, 2]}, {"a": W[:, 2], "b": W[:, 1]})


def test_bad_input(line):
    with pytest.raises(ValueError, match="`model` must be compiled"):
        check_model(line.Sequential(), IDS, IDS)
    with pytest.raises(ValueError, match="two or more rows"):
        check_model(tagger(line), IDS[:1], IDS[:1])
    with pytest.raises(ValueError, match="`y` must be dense"):
        check_model(tagger(line), IDS, tf.RaggedTensor.from_tensor(IDS))
    noise = line.layers.Lambda(lambda x: x + tf.random.normal([]), output_shape=lambda x: x)
    with pytest.raises(ValueError, match="another gradient at each step"):
        check_model(tagger(line, noise), IDS, IDS)
