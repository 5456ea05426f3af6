"""A model that ends in a wide linear layer trains without its logits, to the same weights."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorflow.python.eager import context

import tfweighted as tfw
from tests import modes
from tests.helpers import close, f32
from tests.training.stepping import GRAPH, Way, compiled, each_way, step
from tfweighted import losses
from tfweighted.heads import chunks, recognition

CLASSES = 5
X = np.array([[1, 2, 3, 4], [4, 2, 0, 0], [3, 0, 0, 0], [1, 1, 2, 0]])
Y, W = np.roll(X, 1, 0), f32(X != 0) * f32([[1], [2], [3], [1]])
KERNEL = f32(np.random.default_rng(0).normal(size=(3, CLASSES)))


@pytest.fixture(autouse=True)
def _few_classes_are_enough(monkeypatch):
    monkeypatch.setattr(recognition, "FEWEST_CLASSES", CLASSES)
    # Chunks of one size are quicker to trace.
    monkeypatch.setattr(chunks, "sizes", lambda *_: [3])


def loss(**options):
    return losses.SparseCategoricalCrossentropy(from_logits=True, **options)


def network(line):
    def build():
        layers = [line.layers.Embedding(CLASSES, 3), line.layers.Dense(CLASSES, name="head")]
        return line.Sequential([line.Input([None], dtype="int32"), *layers])

    return build


def products(model):
    """How many products of the `head` layer's own a training step runs, and how many sweeps."""
    specs = [tf.TensorSpec([None, None], x.dtype) for x in (X, Y, W)]
    traced = tf.function(model.train_step, autograph=False).get_concrete_function(tuple(specs))
    context.enable_run_metadata()
    traced(tuple(map(tf.constant, (X, Y, W))))
    run = context.export_run_metadata()
    context.disable_run_metadata()
    nodes = {n.name: n for g in run.function_graphs[-1].partition_graphs for n in g.node}
    # The branch is that of the check which runs one row both ways.
    nodes = [x for name, x in nodes.items() if not name.startswith("cond/")]
    own = sum("MatMul" in x.op and "head" in x.name and "gradient" not in x.name for x in nodes)
    return own, sum(x.op == "TopKV2" and x.attr["T"].type == tf.int32 for x in nodes)


def metrics(line, ours):
    stock = line.metrics.SparseCategoricalAccuracy(name="stock")
    top = ours.SparseTopKCategoricalAccuracy(2, ignore_class=3)
    return {"metrics": ["accuracy", ours.Perplexity(True)], "weighted_metrics": [stock, top]}


@each_way(GRAPH, Way(1, 1, "xla"), Way(2, 2))
def test_the_step_and_its_metrics_are_those_on_logits(line, ours, way):
    def stepped(way):
        with way.scope():
            options = metrics(line, ours)
        own_loss = loss(ignore_class=2, label_smoothing=0.1)
        return step(compiled(line, network(line), way, own_loss, **options), X, Y, W)

    close(stepped(way), stepped(Way(mode="eager")))


def test_one_sweep_serves_the_loss_and_the_metrics(line, ours):
    model = compiled(line, network(line), GRAPH, loss(), **metrics(line, ours))
    assert products(model) == (0, 1)


def test_metrics_count_a_class_that_the_loss_leaves_out(line):
    def stepped(way):
        model = compiled(line, network(line), way, loss(), metrics=["accuracy"])
        return step(model, X, Y, W, class_weight={1: 0, 2: 0, 3: 0})

    close(stepped(GRAPH), stepped(Way(mode="eager")))


def test_trimmed_parts_need_no_logits():
    def build(way):
        return compiled(keras, network(keras), way, loss(), padding_mask=lambda x: x != 0)

    ways = Way(1, 2), Way(1, 2, "eager")
    close(*(step(build(way), X, Y, W) for way in ways))
    assert products(build(ways[0]))[0] == 0


class Own(losses.SparseCategoricalCrossentropy):
    def call(self, y_true, y_pred):
        return 2 * super().call(y_true, y_pred)


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"loss": Own(True)},
        lambda: {"loss": loss() + losses.SparseDice(from_logits=True)},
        lambda: {"loss": loss(), "metrics": [tfw.keras.F1Score("macro")]},
    ],
    ids=["subclass", "term", "metric"],
)
def test_whatever_needs_the_logits_takes_the_ordinary_path(options):
    assert products(compiled(keras, network(keras), GRAPH, **options())) == (1, 0)


@pytest.mark.parametrize(("reads", "expected"), [(False, (0, 2)), (True, (1, 0))])
def test_an_overridden_compute_loss(reads, expected):
    class Model(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight):
            penalty = tf.reduce_mean(y_pred**2) if reads else 0.0
            own = super().compute_loss(x, y, y_pred, sample_weight)
            return own + penalty + super().compute_loss(x, x, y_pred, sample_weight)

    def build(way):
        layers = network(keras)().layers
        model = Model([keras.Input([None], dtype="int32"), *layers])
        return compiled(keras, lambda: model, way, loss(), metrics=["accuracy"])

    close(step(build(GRAPH), X, Y, W), step(build(Way(mode="eager")), X, Y, W))
    assert products(build(GRAPH)) == expected


def reversed_embedding(line, **options):
    layer = line.layers.ReversibleEmbedding(CLASSES, 3, **options)
    return lambda x: layer(x, reverse=True)


def lora(line):
    layer = line.layers.Dense(CLASSES, lora_rank=2)
    layer.build([None, 3])
    layer.lora_kernel_b.assign(KERNEL[:2])
    return layer


LINEAR = {
    "dense": lambda line: line.layers.Dense(CLASSES, bias_initializer="random_normal"),
    "einsum": lambda line: line.layers.EinsumDense("abc,cd->abd", (None, CLASSES), bias_axes="d"),
    "ellipsis": lambda line: line.layers.EinsumDense("...c,dc->...d", CLASSES),
    "list": lambda line: lambda x: tf.matmul(x, [tf.constant(KERNEL.T)], transpose_b=True),
    "lora": lora,
    "tied": reversed_embedding,
    "capped": lambda line: reversed_embedding(line, logit_soft_cap=0.125),
}


def behind(layer):
    """The logits of `layer`, and those of the product that is found behind them."""

    def both(x):
        found = recognition.projection_behind(logits := layer(x))
        return logits, found and found.logits(found.features)

    return modes.any_batch(both)(f32(np.random.default_rng(1).normal(size=(2, 3, 3))))


@pytest.mark.parametrize("name", LINEAR)
def test_the_product_behind_a_linear_layer(line, name):
    is_missing = name in ("tied", "capped") and not hasattr(line.layers, "ReversibleEmbedding")
    if is_missing or (name == "lora" and line is not keras):
        pytest.skip("This version has no such layer.")
    close(*behind(LINEAR[name](line)))


def also_read(x):
    logits = x @ KERNEL
    tf.debugging.check_numerics(logits, "logits")
    return tf.identity(logits)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: tf.nn.relu(x @ KERNEL),
        lambda x: tf.stop_gradient(x @ KERNEL),
        lambda x: tf.grad_pass_through(tf.identity)(x @ KERNEL),
        lambda x: tf.einsum("abc,bd->acd", x, KERNEL),
        lambda x: tf.matmul(x, KERNEL, transpose_a=True),
        lambda x: tf.reshape(x @ KERNEL, [-1, 3 * CLASSES]),
        lambda x: 2 * tf.tanh(x @ KERNEL / 3),
        lambda x: x @ KERNEL + x[..., :1],
        lambda x: x @ KERNEL[:, :-1],
        also_read,
    ],
)
def test_anything_else_is_left_alone(layer):
    assert behind(layer)[1] is None


def test_a_metric_in_a_stock_model_sweeps_by_itself(line, ours):
    head, metric = ours.VocabularyHead(CLASSES), ours.SparseCategoricalAccuracy(ignore_class=0)
    x = f32(np.eye(CLASSES)[X])
    head(x)
    expected = metric(Y, head(x), W)
    metric.reset_state()
    close(modes.graph(lambda x: metric(Y, head(x), W))(x), expected)


def test_ragged_rows_share_a_sweep_with_a_metric():
    def build():
        head = tfw.tf_keras.VocabularyHead(CLASSES)
        return tf_keras.Sequential([tf_keras.Input([None, 4], ragged=True), head])

    def logs(way):
        model = compiled(tf_keras, build, way, loss(), metrics=[tfw.tf_keras.Perplexity(True)])
        return model.test_on_batch(y.with_flat_values(tf.eye(4)), y)

    y = tf.ragged.constant([[1, 2, 0], [2]])
    close(logs(GRAPH), logs(Way(mode="eager")))
