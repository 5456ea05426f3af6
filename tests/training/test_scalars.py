"""A user's own scalar is that of the whole batch, under replicas and micro-batches."""

import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests import modes, oracles
from tests.helpers import close, cut, f32, mirrored, on_replicas
from tests.training.stepping import EAGER, EAGERLY_CUT, Way, compiled, each_way, step
from tfweighted import losses

rng = np.random.default_rng(0)
X, Y = f32(rng.normal(size=(7, 3, 2))), f32(rng.normal(size=(7, 3, 2)))
W = f32(np.arange(3) < np.array([3, 1, 2, 3, 1, 1, 3])[:, None])
mse = losses.MeanSquaredError()


def masked_mean(x, w):
    return tf.reduce_sum(x * w[..., None]) / (tf.reduce_sum(w) * x.shape[-1])


def dense_model(line, cls=None, *layers):
    return lambda: (cls or line.Sequential)([line.Input([3, 2]), line.layers.Dense(2), *layers])


def added(line, reduce):
    """A layer that adds a loss on its positive inputs, under a root and a trained coefficient."""

    class Added(line.layers.Layer):
        def build(self, shape):
            self.coefficient = self.add_weight(name="coefficient", shape=())

        def call(self, x):
            mean = reduce(tf.square(x), tf.cast(x[..., 0] > 0, tf.float32))
            self.add_loss(tf.exp(self.coefficient) * tf.sqrt(mean) + tf.reduce_mean(x))
            return x

    return lambda: dense_model(line, None, Added())()


def reference(line, build, loss=None):
    """Stock Keras on the whole batch, with the masked mean written out."""
    loss = loss or (lambda y, p: masked_mean(tf.square(p - y), W))
    return step(compiled(line, build, None, loss), X, Y)


@each_way(EAGER, EAGERLY_CUT, Way(2, 2), Way(1, 2, "xla"))
def test_add_loss(line, way):
    model = compiled(line, added(line, tfw.compute_weighted_loss), way)
    close(step(model, X, Y, W), reference(line, added(line, masked_mean)))


@each_way(EAGER, Way(1, 2, "eager"))
def test_on_paper_and_over_an_epoch(line, ours, way):
    class Added(line.layers.Layer):
        def call(self, x):
            self.add_loss(2 * losses.MeanAbsoluteError()(0 * x, x, x != 0) + 1)
            return x

    x = f32([[1, 2], [8, 0]])
    model = compiled(line, lambda: line.Sequential([line.Input([2]), Added()]), way, None)
    close(step(model, x, None)[0]["loss"], 2 * 11 / 3 + 1)
    close(model.evaluate(x, batch_size=1, verbose=0), 2 * 11 / 3 + 1)


@each_way(EAGER, EAGERLY_CUT, Way(1, 2))
def test_an_overridden_compute_loss(line, way):
    """It distils from a teacher, with a loss of ours, the compiled one, and a tracker."""
    teacher = line.layers.Dense(2, kernel_initializer="ones")
    teacher.build(X.shape)

    class Student(line.Sequential):
        def __init__(self, *args):
            super().__init__(*args)
            self.rows = line.metrics.Sum(name="rows")

        def compute_loss(self, x, y, y_pred, sample_weight):
            self.rows.update_state(tf.shape(x)[0])
            own = super().compute_loss(x, y, y_pred, sample_weight)
            return own * tf.sqrt(mse(tf.stop_gradient(teacher(x)), y_pred, sample_weight))

    def written_out(y, p):
        return masked_mean((p - y) ** 2, W) * tf.sqrt(masked_mean((p - teacher(X)) ** 2, W))

    logs, weights = step(compiled(line, dense_model(line, Student), way), X, Y, W)
    assert logs.pop("rows") == 7
    close((logs, weights), reference(line, dense_model(line), written_out))


def test_stock_losses_inside_compute_loss_are_not_divided_by_the_replicas(line):
    class Model(line.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight):
            if line.__name__ == "keras":
                return line.losses.MeanSquaredError()(y, y_pred) + self.losses[0]
            return self.compiled_loss(y, y_pred, regularization_losses=self.losses)

    def build(cls):
        dense = line.layers.Dense(2, kernel_regularizer="l2")
        return lambda: cls([line.Input([3, 2]), dense])

    expected = step(compiled(line, build(line.Sequential), None), X, Y)
    close(step(compiled(line, build(Model), EAGERLY_CUT), X, Y), expected)


@each_way(EAGER, EAGERLY_CUT)
@pytest.mark.parametrize("in_a_sum", [False, True])
def test_a_loss_whose_call_adds_a_term(line, way, in_a_sum):
    class Penalised(losses.MeanSquaredError):
        def __call__(self, y_true, y_pred, sample_weight=None):
            return super().__call__(y_true, y_pred, sample_weight) + tf.reduce_mean(y_pred)

    def written_out(y, p):
        return (1 + in_a_sum) * masked_mean((p - y) ** 2, W) + tf.reduce_mean(p)

    model = compiled(line, dense_model(line), way, Penalised() + mse if in_a_sum else Penalised())
    whole = model.evaluate(X, Y, 7, 0, W)
    close(model.evaluate(X, Y, 2, 0, W), whole)
    close(step(model, X, Y, W), reference(line, dense_model(line), written_out))


def cubed(y_true, y_pred):
    return tf.reduce_mean(tf.abs(y_pred - y_true) ** 3, -1)


@pytest.mark.parametrize("kind", ["function", "class"])
def test_a_function_or_a_loss_of_keras(line, kind, tmp_path):
    @line.utils.register_keras_serializable(f"tests of {line.__name__}")
    class Cubed(line.losses.Loss):
        def call(self, y_true, y_pred):
            return cubed(y_true, y_pred)

    loss = line.utils.register_keras_serializable("tests")(cubed) if kind == "function" else Cubed()
    compiled(line, dense_model(line), Way(1, 3, "eager"), loss).save(tmp_path / "model.keras")
    model = line.models.load_model(tmp_path / "model.keras")
    expected = reference(line, dense_model(line), lambda y, p: masked_mean(abs(p - y) ** 3, W))
    close(step(model, X, np.where(W[..., None], Y, np.nan), W), expected)


def test_the_fused_head_in_compute_loss(line):
    ids = rng.integers(2, size=(7, 3))

    class Tied(line.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight):
            return tfw.linear_cross_entropy(y, y_pred, self.layers[0].kernel, sample_weight)

    class Plain(line.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight):
            logits = y_pred @ self.layers[0].kernel
            return masked_mean(
                tf.nn.sparse_softmax_cross_entropy_with_logits(ids, logits)[..., None], W
            )

    expected = step(compiled(line, dense_model(line, Plain), None, None), X, ids)[1]
    close(step(compiled(line, dense_model(line, Tied), EAGERLY_CUT, None), X, ids, W)[1], expected)


@modes.each(modes.eager, modes.graph)
@pytest.mark.parametrize(("sizes", "micro_batches"), [([7], 1), ([7], 3), ([5, 0, 2], 2)])
def test_a_scalar_returned_to_accumulate_gradients(mode, sizes, micro_batches):
    with mirrored(len(sizes)).scope():
        scale = tf.Variable(0.5)

    def objective(part):
        x, y, w = part
        by_rows = tfw.aggregate_losses(tf.abs(scale * x), regularization_loss=scale**2).total_loss
        given = tfw.compute_weighted_loss(scale * x, denominator=4.0)
        return [tf.sqrt(mse(y, scale * x, w)) + by_rows + given, mse.tally(y, scale * x)]

    def value(s):
        errors = (s * X.astype(float) - Y) ** 2
        root = np.sqrt(oracles.reduce(errors, W, "sum_by_nonzero_weights"))
        return root + np.abs(s * X).mean() + s**2 + s * X.sum(dtype=float) / 4 + errors.mean()

    def run(*share):
        total, (gradient,) = tfw.accumulate_gradients(objective, share, [scale], micro_batches)
        return tf.stack([total, gradient])

    summed = np.sum(on_replicas(run, cut((X, Y, W), sizes), mode), 0)
    close(summed, [value(0.5), oracles.gradient(value, 0.5)], 1e-4)


def test_what_parts_cannot_merge_is_refused():
    def in_a_branch(x):
        return tf.cond(x[0, 0, 0] > 0, lambda: mse(x, 2 * x), lambda: 0.0)

    def now_and_then(x):
        return mse(x, 2 * x) if len(x) == 4 else tf.reduce_mean(x)

    modes.graph(lambda x: tfw.accumulate_gradients(in_a_branch, x, []))(X)
    with pytest.raises(ValueError, match="cannot be merged over replicas"):
        modes.graph(lambda x: tfw.accumulate_gradients(in_a_branch, x, [], 2))(X)
    with pytest.raises(ValueError, match="the same losses in the same order"):
        tfw.accumulate_gradients(now_and_then, X, [], 2)
