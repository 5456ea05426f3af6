"""Losses from plain functions, and the rest of what `keras.losses` offers."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests import modes, oracles, registry
from tests.helpers import NAN, close, cut, f32, on_replicas, refused, spoiled, with_gradient
from tfweighted import losses

Y, P, W = f32([[1, 2], [0, 0], [3, 1]]), f32([[2, 4], [1, 1], [3, 5]]), f32([2, 0, 1])
SQUARES = ((P - Y) ** 2).mean(-1)


def scalar_mse(y_true, y_pred):
    return keras.ops.mean(keras.ops.square(y_pred - y_true))


@pytest.mark.parametrize(
    ("name", "maker", "formula"),
    [
        ("binary_crossentropy", registry.bit_chances, lambda y, p: oracles.binary(y, p).mean(-1)),
        ("sparse_categorical_crossentropy", registry.id_chances, oracles.sparse),
    ],
)
def test_kerass_own_functions(line, mode, name, maker, formula):
    entry = registry.entry(None, maker, formula)
    y, p, w = entry.data()
    run = mode(with_gradient(losses.from_function(getattr(line.losses, name))))
    close(run(spoiled(y, w, NAN), spoiled(p, w, NAN), w), entry.expected(y, p, w))


@pytest.mark.parametrize(
    ("name", "activation", "slope"),
    [
        ("binary_crossentropy", "sigmoid", [-0.5, 0.5]),
        ("categorical_crossentropy", "softmax", [-1, 1]),
    ],
)
def test_a_saturated_activation_keeps_its_gradient(line, mode, name, activation, slope):
    loss = losses.from_function(getattr(line.losses, name))
    run = mode(with_gradient(lambda y, x, w: loss(y, line.activations.get(activation)(x), w)))
    _, gradient = run(f32([[1, 0], [NAN, NAN]]), f32([[-100, 100], [NAN, 1]]), f32([1, 0]))
    close(gradient, [slope, [0, 0]])


def test_a_function_may_take_the_mask_and_a_kind():
    def listwise(y_true, y_pred, mask):
        return registry.Listwise.call(None, y_true, y_pred, mask)

    loss = losses.from_function(listwise, ignore_class=-1)
    close(loss([[1, 0, -1]], [[2.0, 1.0, 5.0]]), 0.31326)
    assert loss.name == "listwise"
    picked = losses.from_function(
        lambda y, p: tf.gather(p, y, batch_dims=1), "class_ids", class_weight=[1, 3]
    )
    close(picked([1.0], [[5.0, 2.0]]), 6)


def test_a_scalar_is_taken_as_it_is_on_a_whole_batch(mode):
    for reduction in "mean", "sum":
        run = mode(with_gradient(losses.from_function(scalar_mse, reduction=reduction)))
        close(run(Y, P), (SQUARES.mean(), (P - Y) / 3))


def test_a_scalar_is_refused_where_it_cannot_be_exact():
    loss, masked = losses.from_function(scalar_mse), tf.constant(P)
    masked._keras_mask = W != 0
    for obstacle, use in [
        ("weights", lambda: loss(Y, P, W)),
        ("masks", lambda: loss(Y, masked)),
        ("ignored labels", lambda: losses.from_function(scalar_mse, ignore_nan=True)(Y, P)),
        ("replicas", lambda: on_replicas(loss, cut((Y, P), [1, 2]), modes.eager)),
        (
            "micro-batches",
            lambda: tfw.accumulate_gradients(lambda x: loss.tally(*x), (Y, P), [], 2),
        ),
        ("'none'", lambda: losses.from_function(scalar_mse, reduction="none")(Y, P)),
    ]:
        with pytest.raises(ValueError, match=f"returns a scalar.*{obstacle}.*mean_over_rows=True"):
            use()


@modes.each(*modes.USER_MODES, modes.any_batch)
def test_a_mean_over_rows_takes_weights_per_row(mode):
    loss = losses.from_function(scalar_mse, mean_over_rows=True)
    run = mode(with_gradient(loss))
    close(
        run(spoiled(Y, W, NAN), spoiled(P, W, NAN), W), (SQUARES @ W / 2, (P - Y) * W[:, None] / 2)
    )
    close(run(Y[:0], P[:0], W[:0]), (0, P[:0]))
    refused(mode, loss, Y, P, f32([[1, 0]] * 3), match="depends on masked positions")


def test_a_mean_over_rows_under_any_cut():
    for reduction in "sum_by_nonzero_weights", "sum", "none":
        loss = losses.from_function(scalar_mse, mean_over_rows=True, reduction=reduction)
        close(loss(Y, P), oracles.reduce(SQUARES, 1, reduction))
        tfw.testing.check_loss(loss, Y, P)
    loss = losses.from_function(scalar_mse, mean_over_rows=True)
    close(sum(on_replicas(loss, cut((Y, P), [1, 0, 2]))), SQUARES.mean())


def test_in_stock_and_exact_models(line, ours):
    def squares(y_true, y_pred):
        return tf.reduce_mean(tf.square(y_pred - y_true), -1)

    for models, loss in (line, losses.from_function(squares)), (ours, squares):
        model = models.Sequential([line.Input((2,)), line.layers.Activation("linear")])
        model.compile("sgd", loss)
        close(model.evaluate(P, spoiled(Y, W, NAN), sample_weight=W, verbose=0), SQUARES @ W / 2)


def test_bad_arguments():
    for options, match in [
        ({"fn": keras.losses.Huber()}, "`fn` must be a function"),
        ({"fn": "mse"}, "`fn` must be a function"),
        ({"label_kind": "ids"}, "`label_kind` must be"),
        ({"class_weight": [1, 2]}, "`class_weight` must be None unless"),
    ]:
        with pytest.raises(ValueError, match=match):
            losses.from_function(**{"fn": scalar_mse} | options)


def test_get(line):
    own = losses.Huber(3)
    assert (losses.get(own), losses.get(None), losses.Loss) == (own, None, losses.WeightedLoss)
    for identifier in (
        "mae",
        "MAE",
        "MeanAbsoluteError",
        line.losses.MeanAbsoluteError,
        line.losses.get("mae"),
    ):
        assert type(losses.get(identifier)) is losses.MeanAbsoluteError
    stock = line.losses.Huber(delta=3.0)
    bare = {"class_name": "Huber", "config": {"delta": 3}}
    for identifier in stock, bare, losses.serialize(own), line.losses.serialize(own):
        twin = losses.get(identifier)
        assert (type(twin), twin.delta) == (losses.Huber, 3)
    assert type(losses.deserialize(line.losses.serialize(line.losses.Hinge()))) is losses.Hinge
    assert losses.get(scalar_mse).fn is scalar_mse
    with pytest.raises(ValueError, match="`identifier` must be"):
        losses.get("typo")


def test_deserialize_takes_custom_objects():
    config = losses.serialize(registry.CubedError() + losses.from_function(scalar_mse))
    objects = {"CubedError": registry.CubedError, "scalar_mse": scalar_mse}
    close(losses.deserialize(config, objects)([0.0], [2.0]), 12)
    with pytest.raises((TypeError, ValueError), match="scalar_mse"):
        losses.deserialize(config, {"CubedError": registry.CubedError})


def test_the_name_of_a_function_of_keras_gives_its_class(line):
    functions = {name for name in dir(line.losses) if name.islower() or name.isupper()}
    others = {"CTC", "circle", "deserialize", "get", "serialize", "cosine_proximity"}
    for name in {
        x for x in functions - others if callable(getattr(line.losses, x)) and x[0] != "_"
    }:
        with pytest.raises(AttributeError, match=r"Use the class `[A-Z]"):
            getattr(losses, name)
    with pytest.raises(ImportError, match="cannot import name 'mse'"):
        from tfweighted.losses import mse  # noqa: F401
    assert not hasattr(losses, "typo")
    assert np.isfinite(losses.Huber(reduction=losses.Reduction.NONE)(Y, P)).shape == (3,)


def test_the_kind_of_labels_whose_shape_is_unknown():
    loss = losses.from_function(lambda y, p: tf.abs(y - p))
    run = tf.function(
        loss.__call__, [tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None, 1])]
    )
    close(run([[1], [2]], tf.zeros([2, 1])), 1.5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="pass `label_kind`"):
        run([[1, 2]], tf.zeros([1, 1]))
