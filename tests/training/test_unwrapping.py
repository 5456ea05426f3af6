"""`unwrap_model` gives a model that Keras alone can load and train."""

import json

import keras
import numpy as np
import pytest

import tfweighted as tfw
from tests.helpers import ROOT, close, f32
from tests.processes import python_without_package
from tests.stored import write_exact
from tests.training.stepping import Way, weights_of

X, Y = f32(np.random.default_rng(0).normal(size=(2, 6, 2)))

DEFINITIONS = """
class Regressor(keras_module.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.dense = keras_module.layers.Dense(2)

    def call(self, x):
        return self.dense(x)

    def get_config(self):
        return {}

class CubedError(keras_module.losses.Loss):
    def call(self, y_true, y_pred):
        return abs(y_pred - y_true) ** 3

def compute_error(y_true, y_pred):
    return (y_pred - y_true) ** 4

custom_objects = {x.__name__: x for x in (Regressor, CubedError, compute_error)}
"""
RESUME_TRAINING = """
import json, pathlib
import numpy as np
results = {}
for path in pathlib.Path(directory).glob("*.keras"):
    model = keras_module.models.load_model(path, custom_objects)
    logs = model.train_on_batch(np.float32(X), np.float32(Y), return_dict=True)
    predictions = np.array(model(np.float32(X))).tolist()
    results[path.stem] = [{name: float(x) for name, x in logs.items()}, predictions]
print(json.dumps(results))
"""


def define_custom_objects(keras_module):
    namespace = {"keras_module": keras_module, "__name__": "__main__"}
    exec(DEFINITIONS, namespace)
    return namespace["custom_objects"]


def build_sequential(keras_module):
    return keras_module.Sequential([keras_module.Input([2]), keras_module.layers.Dense(2)])


@pytest.mark.filterwarnings("ignore:.*build")
@pytest.mark.parametrize("is_reloaded", [False, True])
def test_unwrapped_model_resumes_training_without_package(line, tmp_path, is_reloaded):
    custom_objects, x = define_custom_objects(line), line.Input([2])
    cases = {
        "sequential": (build_sequential(line), line.losses.Huber(0.25)),
        "functional": (line.Model(x, line.layers.Dense(2)(x)), custom_objects["CubedError"]()),
        "subclassed": (custom_objects["Regressor"](), custom_objects["compute_error"]),
        "nested": (line.Sequential([line.Input([2]), tfw.exact(build_sequential(line))]), "mse"),
    }
    expected = {}
    for name, (model, loss) in cases.items():
        original_class, path = type(model), tmp_path / f"{name}.keras"
        options = {"metrics": ["mae"], "micro_batches": 2, "run_eagerly": True}
        tfw.exact(model).compile(line.optimizers.Adam(0.1), loss, **options)
        model.train_on_batch(X, Y)
        model.save(path)
        reference = line.models.load_model(path, custom_objects)
        model = line.models.load_model(path, custom_objects) if is_reloaded else model
        expected[name] = reference.train_on_batch(X, Y, return_dict=True), reference(X)
        assert tfw.unwrap_model(model) is model
        assert type(model) is original_class
        model.save(path)

    variables = f"directory, X, Y = {(str(tmp_path), X.tolist(), Y.tolist())}"
    program = [f"import {line.__name__} as keras_module", variables, DEFINITIONS, RESUME_TRAINING]
    results = json.loads(python_without_package("\n".join(program)))
    close({name: tuple(result) for name, result in results.items()}, expected)


def test_unwrap_model_keeps_compile_arguments(line):
    with Way(2).scope():
        model, loss = tfw.exact(build_sequential(line)), line.losses.MeanSquaredError()
        model.compile(line.optimizers.SGD(0.1, 0.9), loss, loss_weights=[3], micro_batches=2)
    model.fit(X, Y, verbose=0)
    optimizer, weights = model.optimizer, weights_of(model)
    tfw.unwrap_model(tfw.unwrap_model(model))
    assert (model.optimizer, model.loss, int(optimizer.iterations.numpy())) == (optimizer, loss, 1)
    assert "micro_batches" not in model.get_compile_config()
    close(weights_of(model), weights)
    close(model.evaluate(X, Y, verbose=0), 3 * np.mean((model(X) - Y) ** 2))
    tfw.exact(model).fit(X, Y, verbose=0)
    assert optimizer.iterations.numpy() == 2


def test_unwrap_model_accepts_uncompiled_and_directly_built_models(line, ours):
    x = line.Input([2])
    for model in ours.Sequential([line.layers.Dense(1)]), ours.Model(x, line.layers.Dense(1)(x)):
        assert type(tfw.unwrap_model(model)).__module__.startswith(line.__name__)
        assert not model.get_compile_config()


def test_unwrap_model_names_dependencies_and_changes_nothing(line, ours):
    class Scaler(line.layers.Layer):
        def __init__(self):
            super().__init__()
            self.normalize = tfw.StreamingNormalize(0.0, name="statistics")

    layers = [ours.StreamingNormalization(name="inputs"), Scaler()]
    model = ours.Sequential(layers)
    model.compile("sgd", tfw.losses.Pinball(), metrics=[ours.R2Score()], micro_batches=2)
    names = "layer 'inputs'", "module 'statistics'", "loss 'pinball'", "metric 'r2_score'"
    with pytest.raises(ValueError, match="cannot be loaded without tfweighted") as error:
        tfw.unwrap_model(model)
    assert [name for name in names if name not in str(error.value)] == []
    assert (type(model), model.get_compile_config()["micro_batches"]) == (ours.Sequential, 2)

    class Derived(ours.Model):
        pass

    with pytest.raises(ValueError, match=r"\(Derived\)"):
        tfw.unwrap_model(Derived())
    with pytest.raises(TypeError, match="must be a model"):
        tfw.unwrap_model(line.layers.Dense(1))


def test_released_file_unwraps_after_compile(line):
    model = line.models.load_model(ROOT / f"tests/stored/exact_v1/{line.__name__}_subclassed.keras")
    with pytest.raises(ValueError, match="MeanSquaredError"):
        tfw.unwrap_model(model)
    model.compile(model.optimizer, "mse")
    assert type(tfw.unwrap_model(model)) is write_exact.USER_CLASSES[line][0]
    assert model.optimizer.iterations.numpy() == 1


def test_save_to_preset_records_original_class():
    class Task(keras.Sequential):
        def save_to_preset(self, configs):
            configs.append(keras.saving.serialize_keras_object(self))

    model, configs = tfw.exact(Task([keras.Input([2]), tfw.exact(build_sequential(keras))])), []
    exact_classes = type(model), type(model.layers[0])
    model.save_to_preset(configs)
    assert "tfweighted" not in json.dumps(configs)
    assert (type(model), type(model.layers[0])) == exact_classes
