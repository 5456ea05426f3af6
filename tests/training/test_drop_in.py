"""An exact model beside a stock one, wherever Keras is right."""

import collections
import copy
import gc
import json
import weakref

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import strategies as st

import tfweighted as tfw
from tests.helpers import NAN, close, f32
from tests.processes import python
from tests.training.stepping import (
    EAGER,
    GRAPH,
    XLA,
    Way,
    compiled,
    each_way,
    seeded,
    step,
    weights_of,
)
from tfweighted import losses

rng = np.random.default_rng(0)
X = f32(rng.normal(size=(6, 2)))
Pair = collections.namedtuple("Pair", "z a")

# Each puts three entries, of which it may drop some, in a structure.
STRUCTURES = {
    "single": lambda p, q, r: p,
    "list": lambda p, q, r: [p, q, r],
    "tuple": lambda p, q, r: (p, q),
    "namedtuple": lambda p, q, r: Pair(p, q),
    "dict": lambda p, q, r: {"z": p, "a": q, "m": r},
    "dict of one": lambda p, q, r: {"z": p},
    "ordered": lambda p, q, r: collections.OrderedDict(z=p, a=q),
    "list in dict": lambda p, q, r: {"z": [p, q], "a": r},
    "dict in dict": lambda p, q, r: {"z": {"y": p, "b": q}, "a": r},
    "dict in list": lambda p, q, r: [p, {"z": q, "a": r}],
}
LOSSES = "mse", "mae", "huber"


def structured(line, structure, is_subclassed):
    def outputs(x, layers):
        return structure(*(layer(x) for layer in layers))

    class Subclassed(line.Model):
        def __init__(self):
            super().__init__()
            self.heads = heads()
            self(X)

        def call(self, x):
            return outputs(x, self.heads)

    def heads():
        return [line.layers.Dense(1, name=name) for name in ("third", "first", "second")]

    def functional():
        x = line.Input([2])
        return line.Model(x, outputs(x, heads()))

    return Subclassed if is_subclassed else functional


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("name", STRUCTURES)
@hypothesis.settings(max_examples=6, phases=[hypothesis.Phase.generate])
@hypothesis.given(
    is_subclassed=st.booleans(),
    losses_as=st.sampled_from(["structure", "flat list", "one"]),
    metrics_as=st.sampled_from([None, "structure", "last alone"]),
    is_weighted=st.booleans(),
)
def test_generated_structures(line, name, is_subclassed, losses_as, metrics_as, is_weighted):
    structure, data = STRUCTURES[name], np.random.default_rng(0)
    count = len(tf.nest.flatten(structure(0, 0, 0)))
    y = structure(*f32(data.normal(size=(3, 6, 1))))
    w = structure(*f32(data.uniform(1, 2, (3, 6)))) if is_weighted else None
    loss = {"structure": structure(*LOSSES), "flat list": list(LOSSES[:count]), "one": "mse"}[
        losses_as
    ]
    metrics = metrics_as and structure(["mae"], ["mse", "mae"], ["mse"])
    if metrics_as == "last alone" and isinstance(metrics, dict):
        metrics = dict(list(metrics.items())[-1:])
    options = {"metrics": metrics, "weighted_metrics": metrics}
    if is_weighted and losses_as == "structure" and count > 1:
        options["loss_weights"] = structure(1.0, 2.0, 3.0)

    def run(way):
        model = compiled(line, structured(line, structure, is_subclassed), way, loss, **options)
        data = tf.nest.map_structure(lambda x: x if x is None else tf.constant(x), (X, y, w))
        logs = model.train_on_batch(*data, return_dict=True)
        # An older stock Keras would report the mean of both batches.
        model.reset_metrics()
        return logs, weights_of(model), model.test_on_batch(*data), model.metrics_names

    try:
        *expected, names = run(None)
    except (ValueError, TypeError, KeyError):
        hypothesis.event("Keras refuses this")
        return
    *actual, _ = run(EAGER)
    if len(set(names)) < len(names):
        # Keras 3 has given several losses one name, and logs only the last.
        close((actual[0]["loss"], actual[1]), (expected[0]["loss"], expected[1]))
    else:
        close(tuple(actual), tuple(expected))


@pytest.mark.parametrize(
    ("classes", "y"), [(1, X[:, :1] > 0), (2, np.arange(6) % 2), (2, np.eye(2)[[0, 1] * 3])]
)
def test_crossentropy_by_shape(line, classes, y):
    def build():
        activation = "softmax" if classes > 1 else "sigmoid"
        return line.Sequential([line.Input([2]), line.layers.Dense(classes, activation)])

    by_name = {"loss": "crossentropy"} if line is keras else {"metrics": ["crossentropy"]}
    options = {"loss": lambda y, p: p[:, 0]} | by_name
    close(*(step(compiled(line, build, way, **options), X, f32(y)) for way in (EAGER, None)))


def classifier(line, shape=(2,)):
    return lambda: line.Sequential([line.Input(shape), line.layers.Dense(2, "softmax")])


@pytest.mark.parametrize("loss", ["sparse_categorical_crossentropy", "mse"])
def test_class_weight_on_rows_is_that_of_keras(line, loss):
    ids = np.array([0, 1, 1, 0, 0, 1])
    y, results = np.eye(2)[ids] if loss == "mse" else ids, []
    for way in GRAPH, None:
        model = compiled(line, classifier(line), way, loss, metrics=["accuracy"])
        first = step(model, X, y, class_weight={0: 1, 1: 4}, validation_data=(X, y))
        results.append((first, step(model, X, y)))
    close(*results)


@each_way(EAGER, Way(2, 2, "eager"))
def test_class_weight_on_sequences_is_that_of_the_loss(line, way):
    x, y = f32(rng.normal(size=(6, 3, 2))), rng.integers(-1, 2, size=(6, 3))

    def run(by_fit, by_loss):
        loss = losses.SparseCategoricalCrossentropy(ignore_class=-1, class_weight=by_loss)
        model = compiled(line, classifier(line, (3, 2)), way, loss, weighted_metrics=["acc"])
        return model.train_on_batch(x, y, class_weight=by_fit), weights_of(model)

    close(run({0: 0, 1: 4}, None), run(None, {0: 0, 1: 4}))


@each_way(EAGER, Way(1, 2, "xla"))
def test_an_output_of_weight_zero_may_be_nan(line, way):
    build, y = structured(line, STRUCTURES["tuple"], False), X[:, :1]
    options = {"loss": ("mse", "mse"), "loss_weights": [1, 0]}
    logs, weights = step(compiled(line, build, way, **options), X, (y, y * NAN))
    expected = step(compiled(line, build, None, **options), X, (y, y))
    close((logs["loss"], weights), (expected[0]["loss"], expected[1]))


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="Keras lacks it")
def test_an_optimizer_of_optimizers():
    def optimizer(**options):
        inner = keras.optimizers.SGD(1.0, **options)
        return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(inner))

    results = []
    for way in Way(2), None:
        with (way or EAGER).scope():
            clipping = optimizer(global_clipnorm=0.01)
        results.append(step(compiled(keras, classifier(keras), way, optimizer=clipping), X, X))
    close(*results)
    with pytest.raises(ValueError, match="micro_batches"):
        compiled(keras, classifier(keras), optimizer=optimizer(gradient_accumulation_steps=2))


def pretrained(line):
    """A functional subclass with tied weights, a method, and a `compile` and a step of its own."""

    @line.utils.register_keras_serializable("tests")
    class Task(line.Model):
        def __init__(self, width=2, **kwargs):
            x, tied = line.Input([width]), line.layers.Dense(width)
            super().__init__(x, tied(tied(x)), **kwargs)
            self.width = width
            self.compile()

        def compile(self, optimizer="sgd", loss="mae", **kwargs):
            super().compile(optimizer=optimizer, loss=loss, **kwargs)

        def train_step(self, data):
            return super().train_step((2 * data[0], *data[1:]))

        def get_config(self):
            return {"width": self.width, "name": self.name}

        def describe(self):
            return f"{type(self).__name__} of {self.width}"

        @classmethod
        def from_config(cls, config):
            return cls(**config)

    return Task


def is_exact(model):
    model.compile(loss="mae", micro_batches=2, run_eagerly=True)
    return np.isfinite(
        step(model, np.vstack([X, X * NAN]), np.vstack([X, X]), np.repeat([1, 0], 6))[0]["loss"]
    )


def test_a_model_that_someone_else_wrote(line):
    cls = pretrained(line)
    model, stock = seeded(cls()), seeded(cls())
    optimizer = model.optimizer
    assert tfw.exact(model) is model is tfw.exact(model)
    assert isinstance(model, cls)
    assert (model.describe(), model.optimizer) == ("Task of 2", optimizer)
    w = f32([1, 1, 1, 0, 0, 0])
    close(step(model, X, X, w), step(stock, X[:3], X[:3]))
    assert type(stock) is type(cls.from_config(model.get_config())) is cls
    assert is_exact(type(model).from_config(model.get_config()))


LOAD = """
import sys
import numpy as np
import tfweighted as tfw
from tests.training.test_drop_in import X, is_exact, pretrained, subclass
line = __import__(sys.argv[1])
pretrained(line)
for name in "task", "subclassed":
    model = line.models.load_model(f"{sys.argv[2]}/{name}.keras", {"Subclass": subclass(line)})
    assert model.get_compile_config()["micro_batches"] == 3
    print(type(model).__name__, np.sum(model(X)), is_exact(model))
"""


def subclass(line):
    class Subclass(line.Model):
        def __init__(self, units, **kwargs):
            super().__init__(**kwargs)
            self.dense = line.layers.Dense(units)

        def get_config(self):
            return {"units": self.dense.units}

        def call(self, x):
            return self.dense(x)

    return Subclass


@pytest.mark.filterwarnings("ignore:.*build")
def test_it_is_still_exact_in_a_new_process(line, tmp_path):
    models = {"task": pretrained(line)(), "subclassed": subclass(line)(2)}
    for name, model in models.items():
        model(X)
        tfw.exact(model).compile(loss="mae", micro_batches=3)
        model.save(tmp_path / f"{name}.keras")
    found = [row.split() for row in python("-c", LOAD, line.__name__, tmp_path).splitlines()]
    for (name, total, exact), model in zip(found, models.values(), strict=True):
        assert (name, exact) == (type(model).__name__, "True")
        close(float(total), np.sum(model(X)))


@pytest.mark.filterwarnings("ignore:.*build")
def test_clones_and_copies_stay_exact(line, tmp_path):
    x, built = line.Input([2]), line.utils.register_keras_serializable("tests")(subclass(line))(2)
    built(X)
    for model in classifier(line)(), line.Model(x, line.layers.Dense(2)(x)), built:
        assert not hasattr(line.models.clone_model(model), "_exact_dialect")
        tfw.exact(model)
        assert is_exact(line.models.clone_model(model))
        assert is_exact(copy.deepcopy(model))
    with pytest.raises(ValueError, match=r"`\.keras` file"):
        tfw.exact(classifier(line)()).save(tmp_path / "model.h5")
    assert not list(tmp_path.iterdir())


def test_only_serialized_config_names_original_class(line):
    cls = line.utils.register_keras_serializable("tests")(subclass(line))
    model = tfw.exact(cls(2))
    assert json.loads(json.dumps(model.get_config())) == {"units": 2}
    serialized = line.utils.serialize_keras_object(model)
    assert serialized["registered_name"] == "tfweighted>Exact"
    assert serialized["config"]["tfweighted_exact"]["as"] == "tests>Subclass"
    assert type(line.utils.deserialize_keras_object(serialized)) is type(model)


def test_tf_keras_saved_model_loads_as_exact(tmp_path):
    model = tf_keras.utils.register_keras_serializable("tests")(subclass(tf_keras))(2)
    tfw.exact(model)(X)
    model.save(tmp_path, save_format="tf")
    assert is_exact(tf_keras.models.load_model(tmp_path))


@pytest.mark.parametrize("kind", ["converted", "functional"])
def test_local_model_class_is_freed(line, ours, kind):
    def create_model():
        class Local(ours.Model if kind == "functional" else line.Model):
            pass

        x = line.Input([2])
        model = tfw.exact(Local(x, line.layers.Dense(2)(x)))
        model.compile("sgd", "mse", micro_batches=2)
        line.utils.serialize_keras_object(model)
        assert type(tfw.exact(Local(x, line.layers.Dense(2)(x)))) is type(model)
        return weakref.ref(Local)

    reference = create_model()
    gc.collect()
    assert reference() is None


def test_a_step_that_never_reaches_that_of_keras(line, ours):
    def own_step(self, data):
        return {}

    def with_logits(base):
        class Own(base):
            train_step = own_step

            def call(self, x):
                return {"logits": x, "cache": (x, x)}

        return Own()

    for base in line.Model, ours.Model:
        with pytest.raises(TypeError, match=r"exact\(model, replace_steps=True\)"):
            is_exact(tfw.exact(with_logits(base)))
    with pytest.raises(TypeError, match="cannot honor `micro_batches`"):
        is_exact(with_logits(ours.Model))
    for base in line.Model, ours.Model:
        assert is_exact(tfw.exact(with_logits(base), replace_steps=True))

    class Sidestep(line.Sequential):
        def train_step(self, data):
            return line.Model.train_step(self, data)

    with pytest.raises(TypeError, match="never calls `super"):
        is_exact(tfw.exact(Sidestep([line.layers.Dense(2)])))
    with pytest.raises(TypeError, match="must be a model"):
        tfw.exact(line.layers.Dense(1))


@each_way(EAGER, GRAPH, XLA, Way(2, 1, "eager"))
@pytest.mark.parametrize("name", ["train_step", "test_step"])
def test_replaced_step_raises_without_changing_variables(line, way, name):
    def replaced_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(self(data[0], training=True) ** 3)
        variables = self.trainable_variables
        self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return {"loss": loss}

    cls = type("Replaced", (line.Sequential,), {name: replaced_step})
    with way.scope():
        optimizer = line.optimizers.SGD(0.1, momentum=0.9)

    def build():
        return cls([line.Input([2]), line.layers.Dense(2), line.layers.BatchNormalization()])

    model = compiled(line, build, way, optimizer=optimizer)
    expected = weights_of(model)
    for _ in range(2):
        with pytest.raises(TypeError, match=rf"Replaced.{name}` never (.|\n)*replace_steps=True"):
            (model.fit if name == "train_step" else model.evaluate)(X, X, verbose=0)
    close(weights_of(model), expected, 0)
    assert not any(np.any(x.numpy()) for x in optimizer.variables if "learning_rate" not in x.name)


def test_step_may_call_super_through_another_function(line):
    def delegate(model, data):
        return super(Indirect, model).train_step(data)

    class Indirect(line.Sequential):
        def train_step(self, data):
            return delegate(self, data)

    assert is_exact(tfw.exact(Indirect([line.layers.Dense(2)])))


@pytest.mark.parametrize("kind", ["inherited", "extended", "replaced"])
def test_jit_compile_is_true_inside_compiled_steps(line, ours, kind):
    settings, in_xla = [], []

    class Model(ours.Model):
        def call(self, x):
            settings.append(self.jit_compile)
            return 0 * x + float(tf.__internal__.get_enclosing_xla_context() is not None)

    class Extended(Model):
        def train_step(self, data):
            settings.append(self.jit_compile)
            in_xla.append(tf.__internal__.get_enclosing_xla_context() is not None)
            return super().train_step(data)

    class Replaced(Model):
        def train_step(self, data):
            settings.append(self.jit_compile)
            # Only XLA reports that it has no kernel for this op.
            return {"loss": tf.numpy_function(np.sum, [data[0]], tf.float32)}

    model = {"inherited": Model, "extended": Extended, "replaced": Replaced}[kind]()
    model.compile("sgd", "mae", jit_compile=True)
    callback = line.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: settings.append(model.jit_compile)
    )
    if kind == "replaced":
        with pytest.raises(tf.errors.InvalidArgumentError, match="XLA_CPU_JIT"):
            step(model, X, 0 * X)
    else:
        assert step(model, X, 0 * X, callbacks=[callback])[0]["loss"] == 1
    assert model.predict(X, verbose=0).all()
    assert set(settings) == {True}
    assert not any(in_xla)


def test_class_weight_raises_beside_replaced_train_step(line, ours):
    class Replaced(ours.Sequential):
        def train_step(self, data):
            return line.Model.train_step(self, data)

    model = Replaced([line.Input([2]), line.layers.Dense(2, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy", run_eagerly=True)
    with pytest.raises(TypeError, match="`class_weight`"):
        step(model, X, np.arange(6) % 2, class_weight={0: 1, 1: 2})


@pytest.mark.parametrize("is_used_first", [False, True])
def test_deriving_from_ours_and_from_a_functional_subclass(line, ours, is_used_first):
    cls, bases = pretrained(line), ours.Model.__bases__
    if is_used_first:
        cls()

    class Both(ours.Model, cls):
        pass

    close(step(seeded(Both()), X, X, f32([1, 1, 1, 0, 0, 0])), step(seeded(cls()), X[:3], X[:3]))
    assert ours.Model.__bases__ == bases
