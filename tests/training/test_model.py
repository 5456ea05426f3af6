"""What users of Keras expect of a model."""

import pickle

import pytest
import tensorflow as tf

import tfweighted as tfw
from tests.helpers import close, f32, mirrored
from tests.processes import python
from tfweighted import losses

X = f32([[1], [2], [6]])
ZEROS = 0 * X


def named_outputs(line, ours, structure):
    x = line.Input((1,))
    return ours.Model(
        x, structure(*(line.layers.Rescaling(k, name=n)(x) for k, n in [(1, "a"), (2, "b")]))
    )


@pytest.mark.parametrize("structure", [lambda a, b: [a, b], lambda a, b: {"a": a, "b": b}])
def test_outputs_by_name(line, ours, structure):
    model = named_outputs(line, ours, structure)
    model.compile("sgd", {"b": "mse", "a": "mae"}, loss_weights={"a": 10, "b": 1})
    y, w = structure(ZEROS, ZEROS), structure(f32([1, 1, 1]), f32([1, 0, 0]))
    logs = model.evaluate(X, y, 2, 0, w, return_dict=True)
    close(logs, {"loss": 30 + 4, "a_loss": 3, "b_loss": 4})


def test_an_output_without_a_loss(line, ours):
    model = named_outputs(line, ours, lambda a, b: [a, b])
    labels = (
        [ZEROS] if line.__name__ == "keras" else [ZEROS, ZEROS]
    )  # tf-keras's metrics need both.
    for loss, y in ([None, "mae"], labels), ({"b": "mae"}, {"b": ZEROS}):
        model.compile("sgd", loss)
        # tf-keras also lists the loss of that output.
        close(model.evaluate(X, y, verbose=0), 6 if line.__name__ == "keras" else [6, 6])


def test_subclassed_and_functional_models_side_by_side(line, ours):
    class Wired(ours.Model):
        def __init__(self):
            x = line.Input((1,))
            super().__init__(inputs=x, outputs=line.layers.Dense(1)(x))

    class Lazy(ours.Model):
        def __init__(self):
            super().__init__()
            self.dense = line.layers.Dense(1)

        def call(self, x):
            self.add_loss(tf.reduce_sum(tf.square(self.dense(x) * 0)) + 1)
            return [self.dense(x), x]

    for model, y in (Wired(), ZEROS), (Lazy(), [ZEROS, ZEROS]), (Wired(), ZEROS):
        assert isinstance(model, ours.Model)
        model.compile(line.optimizers.SGD(0.01), losses.MeanSquaredError(), micro_batches=2)
        history = model.fit(X, y, epochs=3, verbose=0).history["loss"]
        assert history[-1] < history[0]
        model.set_weights(model.get_weights())
        assert len(model.weights) == 2


def test_a_functional_model_pickles(line, ours):
    model = named_outputs(line, ours, lambda a, b: b)
    twin = pickle.loads(pickle.dumps(model))
    assert isinstance(twin, ours.Model)
    close(twin(X), 2 * X)


def test_single_batches_are_shared_between_replicas(line, ours):
    with mirrored(2).scope():
        layer = ours.StreamingNormalization(center=False, scale=False)
        model = ours.Sequential([line.Input((1,)), layer])
        model.compile("sgd", losses.MeanAbsoluteError(reduction="sum"))
    close([model.train_on_batch(X, ZEROS), model.test_on_batch(X, ZEROS, f32([1, 1, 0]))], [9, 3])
    close(layer.normalizer.count, [3])


def test_added_losses_alone(line, ours):
    dense = line.layers.Dense(1, kernel_initializer="ones", kernel_regularizer="l2")
    model = ours.Sequential([line.Input((1,)), dense])
    model.compile(line.optimizers.SGD(1.0), micro_batches=2)
    close(model.fit(X, verbose=0).history["loss"], [0.01])
    close(model.get_weights()[0], [[0.98]])


def test_metrics_and_callbacks(line, ours):
    model = ours.Sequential([line.Input((1,)), line.layers.Dense(1, kernel_initializer="ones")])
    model.compile(
        line.optimizers.SGD(0.0),
        losses.MeanAbsoluteError(),
        metrics=["mse"],
        weighted_metrics=[line.metrics.MeanAbsoluteError("weighted")],
        micro_batches=2,
    )
    stop, w = line.callbacks.EarlyStopping("val_loss"), f32([3, 1, 0])
    data = {"sample_weight": w, "validation_data": (X, ZEROS, w), "verbose": 0}
    history = model.fit(X, ZEROS, epochs=9, callbacks=[stop], **data).history
    for name, value in {"loss": 2.5, "mse": 5 / 2, "weighted": 1.25}.items():
        close(history[name] + history[f"val_{name}"], [value] * 4)
    close(model.evaluate(X, ZEROS, sample_weight=w, verbose=0), [2.5, 5 / 2, 1.25])


def test_a_train_step_of_the_users_own_still_logs(line, ours):
    class Custom(ours.Sequential):
        def train_step(self, data):
            return line.Model.train_step(self, data)

    model = Custom([line.Input((1,)), line.layers.Dense(1, kernel_initializer="ones")])
    model.compile(line.optimizers.SGD(0.0), "mae")
    history = model.fit(X, ZEROS, epochs=2, validation_data=(X, X + 1), verbose=0).history
    close(history, {"loss": [3, 3], "val_loss": [1, 1]})


@pytest.mark.parametrize(
    "stock",
    [
        lambda line: "mse",
        lambda line: "huber",
        lambda line: "kld",
        lambda line: line.losses.binary_crossentropy,
        lambda line: line.losses.Huber(delta=0.1),
        lambda line: line.losses.CosineSimilarity(),
        lambda line: line.losses.BinaryFocalCrossentropy(True, gamma=1.0),
        lambda line: line.losses.CategoricalCrossentropy(True, 0.1, reduction="sum"),
    ],
)
def test_a_stock_loss_keeps_its_meaning_without_counting_padding(line, ours, stock):
    x, y, w = f32([[0.2, 0.8], [0.6, 0.4], [0.5, 0.5]]), f32([[0.1, 0.9]] * 3), f32([2, 0, 1])
    values = []
    for cls, rows, batch_size in (line.Sequential, [0, 2], 2), (ours.Sequential, [0, 1, 2], 2):
        model = cls([line.Input((2,)), line.layers.Activation("linear")])
        model.compile("sgd", stock(line), run_eagerly=True)
        values.append(model.evaluate(x[rows], y[rows], batch_size, 0, w[rows]))
    close(*values)


def test_what_cannot_be_exact_is_refused(line, ours):
    model = ours.Sequential([line.Input((1,)), line.layers.Dense(1)])
    with pytest.raises(ValueError, match="`reduction` must be"):
        model.compile("sgd", losses.Huber(reduction="none"))
    with pytest.raises(ValueError, match="`micro_batches` must be"):
        model.compile("sgd", "mse", micro_batches=0)
    model.compile("sgd", {"typo": "mse"})
    with pytest.raises(ValueError, match="typo"):
        model.fit(X, ZEROS, verbose=0)
    if line.__name__ == "keras":
        with pytest.raises(ValueError, match="micro_batches"):
            model.compile(line.optimizers.SGD(gradient_accumulation_steps=2), "mse")


LOAD = """
import sys
import numpy as np
import tfweighted as tfw
line = __import__(sys.argv[1])
ours = getattr(tfw, sys.argv[1])

@line.utils.register_keras_serializable("mine")
class Mine(ours.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = line.layers.Dense(1)
    def call(self, x):
        return self.dense(x)

for name in "functional", "sequential", "subclassed":
    model = line.models.load_model(f"{sys.argv[2]}/{name}.keras")
    assert isinstance(model, ours.Model | ours.Sequential)
    assert model.get_compile_config()["micro_batches"] == 2
    x = np.float32([[1], [2], [6]])
    print(*model.train_on_batch(x, 0 * x), model.get_weights()[0].item())
"""


def test_saved_models_go_on_training_in_a_new_process(line, ours, tmp_path):
    @line.utils.register_keras_serializable("mine")
    class Mine(ours.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.dense = line.layers.Dense(1)

        def call(self, x):
            return self.dense(x)

    x, expected = line.Input((1,)), []
    for name, model in {
        "functional": ours.Model(x, line.layers.Dense(1)(x)),
        "sequential": ours.Sequential([line.Input((1,)), line.layers.Dense(1)]),
        "subclassed": Mine(),
    }.items():
        metrics = [ours.LossMetric(losses.Huber(0.1))]
        model.compile(line.optimizers.Adam(0.1), losses.Huber(2), metrics=metrics, micro_batches=2)
        model.fit(X, X**2, verbose=0)
        model.save(tmp_path / f"{name}.keras")
        expected += [*model.train_on_batch(X, ZEROS), model.get_weights()[0].item()]
    close(f32(python("-c", LOAD, line.__name__, tmp_path).split()), expected)


def test_objects_of_the_other_line_name_the_right_import(line, tmp_path):
    other = tfw.tf_keras if line.__name__ == "keras" else tfw.keras
    right = rf"tfweighted\.{line.__name__}"

    class Holder(line.Model):
        def call(self, x):
            return layer(x)

    layer, model = other.StreamingNormalization(), line.Sequential([line.layers.Dense(1)])
    for mistake in [
        lambda: layer(line.Input((1,))),
        lambda: line.Sequential([line.Input((1,)), layer]),
        lambda: Holder()(X),
        lambda: (
            model.compile("sgd", "mse"),
            model.fit(X, X, callbacks=[other.NormalizerSummary(tmp_path)]),
        ),
        lambda: (
            model.compile("sgd", "mse", metrics=[other.LossMetric(losses.Huber())]),
            model.fit(X, X),
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=right):
            mistake()


def test_a_generator_loses_no_batch_under_a_strategy(line, ours):
    with mirrored(2).scope():
        model = ours.Sequential([line.Input((1,)), line.layers.Activation("linear")])
        model.compile("sgd", losses.MeanAbsoluteError(reduction="sum"))
    close(model.evaluate(((X, ZEROS) for _ in range(20)), verbose=0), 180)


def test_a_step_that_feeds_every_metric_logs_the_loss_once(line, ours):
    class Custom(ours.Sequential):
        def train_step(self, data):
            loss = self.compute_loss(data[0], data[1], self(data[0]))
            for metric in self.metrics:
                metric.update_state(loss)
            return self.get_metrics_result()

    model = Custom([line.Input((1,)), line.layers.Activation("linear")])
    model.compile("sgd", "mae")
    model.evaluate(X, ZEROS, verbose=0)
    close(model.fit(X, ZEROS, verbose=0).history["loss"], [3])


def test_logs_have_the_names_that_keras_gives_them(line, ours):
    names = []
    for models in line, ours:
        model = named_outputs(line, models, lambda a, b: {"y": a, "z": b})
        model.compile("sgd", {"y": "mse", "z": "mse"})
        names.append(set(model.evaluate(X, {"y": X, "z": X}, verbose=0, return_dict=True)))
    assert names[0] == names[1]


@pytest.mark.filterwarnings("ignore:`compile..` was not called")
def test_a_scalar_input_and_a_compile_of_the_users_own(line, ours):
    class Custom(ours.Model):
        def compile(self, rate):
            super().compile(line.optimizers.SGD(rate), "mae")

        def call(self, inputs):
            self.add_loss(tf.identity(inputs["a"]))
            return inputs["x"]

    model = Custom()
    model.compile(0.1)
    close(model.evaluate(tf.data.Dataset.from_tensors(({"a": 2.0, "x": X}, ZEROS)), verbose=0), 5)
    loaded = Custom()
    loaded.compile_from_config(model.get_compile_config())
    assert getattr(loaded, "optimizer", None) is None  # As in Keras, it is left uncompiled.
