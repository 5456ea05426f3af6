"""Where a user's model meets an exact step: the result is right, or an error names the remedy."""

import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests.helpers import close, f32
from tests.training.stepping import EAGER, GRAPH, Way, compiled, each_way, step

X = f32(np.arange(8).reshape(4, 2) / 8)
TAGS = f32([[1, 0, 0], [0, 1, 1], [0, 0, 0], [1, 1, 0]])
RARE = {0: 1.0, 1: 5.0}


def dense(line, cls=None, rows=None, **options):
    def build():
        x = line.Input([2], batch_size=rows)
        return (cls or line.Model)(x, line.layers.Dense(3, **options)(x))

    return build


def test_class_weights_under_a_sum_of_binary_losses(line):
    plain = tfw.losses.BinaryCrossentropy(from_logits=True)
    weighted = tfw.losses.BinaryCrossentropy(from_logits=True, class_weight=RARE)
    halves = compiled(line, dense(line), loss=0.5 * plain + 0.5 * plain)
    _, expected = step(compiled(line, dense(line), loss=weighted), X, TAGS)
    close(step(halves, X, TAGS, class_weight=RARE)[1], expected)
    mixed = compiled(line, dense(line), loss=plain + tfw.losses.MeanSquaredError())
    with pytest.raises(ValueError, match="a sum of binary and other losses"):
        step(mixed, X, TAGS, class_weight=RARE)


@each_way(Way(1, 2), Way(2, 1, "eager"))
def test_an_activity_regularizer_in_parts(line, way):
    build = dense(line, activity_regularizer=line.regularizers.L2(1.0))
    model, stock = compiled(line, build, way), compiled(line, build, None)
    stock(np.tile(X, [2, 1]))
    twice = sum(stock.losses)
    stock(X)
    if np.isclose(twice, sum(stock.losses)):
        close(step(model, X, TAGS), step(stock, X, TAGS))
    else:
        with pytest.raises(ValueError, match="Upgrade to Keras"):
            step(model, X, TAGS)


@each_way(EAGER, GRAPH)
def test_an_activity_regularizer_beside_absent_rows_that_must_stay(line, way):
    model = compiled(line, dense(line, rows=4, activity_regularizer="l2"), way)
    _, before = step(model, X, TAGS, f32([1, 2, 3, 4]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="would count a row of weight zero"):
        step(model, X, TAGS, f32([1, 1, 0, 0]))
    close(tuple(model.get_weights()), before, 0)


@pytest.mark.parametrize(
    ("key", "read", "match"),
    [
        ("top", None, None),
        ("peak", None, "No metric logs .'peak'."),
        ("top", "mse", "not known yet"),
    ],
)
def test_the_results_of_compute_metrics(line, key, read, match):
    class Model(line.Model):
        def __init__(self, *args):
            super().__init__(*args)
            self.top = line.metrics.Mean(name="top")

        def compute_metrics(self, x, y, y_pred, sample_weight):
            results = super().compute_metrics(x, y, y_pred, sample_weight)
            self.top.update_state(results[read] if read else tf.reduce_max(y, 1))
            return results | {key: self.top.result()}

    model = compiled(line, dense(line, Model), Way(1, 2), metrics=["mse"])
    if match:
        with pytest.raises((KeyError, ValueError), match=match):
            step(model, X, TAGS)
    else:
        assert step(model, X, TAGS)[0]["top"] == 0.75


def test_class_weights_without_labels(line):
    class Model(line.Model):
        def compute_loss(self, x, y, y_pred, sample_weight):
            return tf.reduce_mean(y_pred)

    with pytest.raises(ValueError, match="`class_weight` must be None without labels"):
        step(compiled(line, dense(line, Model), loss=None), X, None, class_weight=RARE)


def test_weights_that_are_none_for_the_only_output_that_they_name(line):
    def build():
        x = line.Input([2])
        return line.Model(x, {name: line.layers.Dense(3, name=name)(x) for name in "ab"})

    y = {"a": TAGS, "b": TAGS}
    close(step(compiled(line, build), X, y, {"a": None}), step(compiled(line, build), X, y))


def test_a_mode_that_was_set_after_compile(line):
    model = dense(line)()
    model.compile("sgd", "mse")
    model.run_eagerly = True
    assert tfw.exact(model).run_eagerly
