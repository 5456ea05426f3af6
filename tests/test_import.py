"""What importing the package does, and does not do."""

import keras
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests.processes import python, python_from_scratch

QUIET = """
import contextlib, io
import keras, tensorflow as tf, tf_keras
with contextlib.redirect_stderr(io.StringIO()) as errors:
    import tfweighted
assert not errors.getvalue()
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
"""

LEGACY = """
import tensorflow as tf, tf_keras
import tfweighted as tfw
assert tf.keras.Model is tf_keras.Model
for cls in tf.keras.Sequential, tfw.tf_keras.Sequential:
    model = cls([tfw.tf_keras.StreamingNormalization(trainable=False, clip=None)])
    model.compile("sgd", tfw.losses.MeanAbsoluteError())
    x, w = tf.constant([[2.0], [4.0], [9.0]]), tf.constant([1, 1, 0])
    print(model.evaluate(x, 0 * x, sample_weight=w, verbose=0))
"""


def test_prints_nothing_and_touches_no_device():
    assert python_from_scratch(QUIET) == ""


FRAMEWORK_ATTRIBUTES = """
import importlib, sys
import keras, numpy as np, tensorflow as tf, tf_keras

def get_attributes():
    packages = "keras", "tf_keras", "tensorflow"
    modules = [x for name, x in list(sys.modules.items()) if name.split(".")[0] in packages]
    classes = [x for module in modules for x in vars(module).values() if issubclass(type(x), type)]
    return {
        (owner.__name__, id(owner), name): x
        for owner in [*modules, *classes]
        for name, x in vars(owner).items()
        if callable(x) or isinstance(x, property)
    }

def print_changes(before):
    after = get_attributes()
    changed = [key for key, x in before.items() if after.get(key) is not x]
    added = [key for key, x in after.items() if key not in before and is_patched(x)]
    print(sorted({name for *_, name in changed + added}))
    return after

def is_patched(x):
    function = x.fget if type(x) is property else x
    return type(function) is type(is_patched) and "/tfweighted/" in function.__code__.co_filename

before = get_attributes()
import tfweighted as tfw
print_changes(before)

scale = tf.Variable(1.0)
for run in lambda f: f, tf.function:
    run(lambda x: tfw.accumulate_gradients(
        lambda x: tf.sqrt(tfw.compute_weighted_loss(scale * x, x != 0)), x, [scale], 2,
        padding_mask=lambda x: x != 0,
    ))(tf.constant([[1.0, 0.0], [2.0, 3.0]]))
print_changes(before)

tfw.StreamingNormalize(0.0)
before = print_changes(before)
for name in "patching", "patches":
    importlib.reload(sys.modules[f"tfweighted._compat.{name}"])
layer = keras.layers.Identity()
layer.normalize = tfw.StreamingNormalize(0.0)
print_changes(before)
print(len(layer.weights))
"""


def test_patches_are_scoped_or_installed_on_use_and_survive_reload():
    after_import, after_step, after_use, after_reload, weight_count = python(
        "-c", FRAMEWORK_ATTRIBUTES
    ).splitlines()
    assert after_import == after_step == after_reload == "[]"
    assert (after_use, weight_count) == ("['_is_keras_trackable', 'weights']", "2")


RELOAD = """
import importlib, sys
import keras, numpy as np, tf_keras
import tfweighted as tfw

def train(line, is_exact):
    ours = getattr(tfw, line.__name__)
    model = line.Sequential([line.Input([1]), ours.StreamingNormalization(), line.layers.Dense(1)])
    model.normalize = tfw.StreamingNormalize(0.0)
    model = line.models.clone_model(tfw.exact(model) if is_exact else model)
    model.compile("sgd", "mse", metrics=[ours.MeanAbsoluteError()], run_eagerly=True)
    line.utils.serialize_keras_object(model)
    x = np.ones([2, 1], np.float32)
    print(np.isfinite(model.train_on_batch(x, x)).all(), hasattr(model, "_exact_objective"))

def train_all():
    for line in keras, tf_keras:
        for is_exact in False, True:
            train(line, is_exact)

train_all()
# A module moves to the end of `sys.modules` once it has run, so its imports come before it.
for name in [x for x in sys.modules if x.partition(".")[0] == "tfweighted"]:
    importlib.reload(sys.modules[name])
train_all()
"""


def test_models_train_after_reloading_every_module():
    assert python("-c", RELOAD).splitlines() == ["True False", "True True"] * 4


def test_legacy_keras():
    assert python_from_scratch(LEGACY, TF_USE_LEGACY_KERAS="1").split() == ["3.0", "3.0"]


def test_another_backend_is_refused_where_it_matters(monkeypatch):
    loss, model = tfw.losses.MeanAbsoluteError(), tfw.keras.Sequential()
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")  # JAX is too large to install.
    for use in [
        lambda: loss([0.0], [1.0]),
        lambda: model.compile("sgd", loss),
        tfw.keras.StreamingNormalization,
        tfw.keras.Perplexity,
    ]:
        with pytest.raises(RuntimeError, match="KERAS_BACKEND=tensorflow"):
            use()
    assert loss([0.0], tf.ones([1])) == 1  # TensorFlow's own tensors need no backend.
