"""Every loss survives its config, a `.keras` file and a SavedModel."""

import json

import numpy as np
import tensorflow as tf

from tests import registry
from tests.helpers import close, with_gradient
from tests.processes import python
from tests.registry import each_loss
from tfweighted import losses

LOAD = """
import json, pathlib, sys
import numpy as np
import tfweighted
line = __import__(sys.argv[1])
results = {}
for path in pathlib.Path(sys.argv[2]).glob("*.keras"):
    model = line.models.load_model(path)
    value = model.loss(*np.load(path.with_suffix(".npz")).values())
    results[path.stem] = [float(value), model.loss.get_config()]
print(json.dumps(results))
"""


def unusual(entry):
    options = {"class_weight": {1: 2.5}} if hasattr(entry.cls, "class_weight") else {}
    return entry.make(reduction="mean_per_example", name="mine", ignore_nan=True, **options)


@each_loss
def test_config(entry):
    loss = unusual(entry)
    twin = type(loss).from_config(json.loads(json.dumps(loss.get_config())))
    assert twin.get_config() == loss.get_config()
    assert twin(*entry.data()) == loss(*entry.data())


def test_keras_files_load_in_a_new_process(line, tmp_path):
    cases = {str(entry): (unusual(entry), entry.data()) for entry in registry.LOSSES}
    cases["paper"] = losses.Huber(delta=2), ([0.0], [5.0])
    for name, (loss, data) in cases.items():
        assert isinstance(loss, line.losses.Loss)
        model = line.Sequential([line.Input((1,)), line.layers.Dense(1)])
        model.compile("sgd", loss)
        model.save(tmp_path / f"{name}.keras")
        np.savez(tmp_path / name, *data)

    loaded = json.loads(python("-c", LOAD, line.__name__, tmp_path))
    assert loaded["paper"][0] == 8
    for name, (loss, data) in cases.items():
        close(loaded[name][0], loss(*data))
        assert loaded[name][1] == json.loads(json.dumps(loss.get_config()))


def test_a_saved_model_keeps_compiled_kernels_and_their_gradients(tmp_path):
    entry = next(entry for entry in registry.LOSSES if entry.maker is registry.ids)
    data = [tf.constant(x) for x in entry.data((64, 64, 32))]
    module = tf.Module()
    module.loss = tf.function(entry.make().__call__, [tf.TensorSpec.from_tensor(x) for x in data])
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    close(with_gradient(loaded.loss)(*data), with_gradient(entry.make())(*data))
