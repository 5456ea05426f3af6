import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import hypothesis
import keras
import pytest
import tensorflow as tf
import tf_keras

import tfweighted
from tests import isolation, modes, speed

speed.switch_off_autotuning()
speed.switch_off_call_stacks()
speed.switch_off_idle_seconds()

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3
)

# Every op of a graph records the call stack, which the filters would make twice as deep.
tf.debugging.disable_traceback_filtering()
keras.config.disable_traceback_filtering()

# Tracing makes objects by the million, and the default collector keeps walking all of them.
gc.freeze()
gc.set_threshold(200_000, 20, 50)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    config.pluginmanager.register(isolation)


@pytest.fixture(params=modes.USER_MODES, ids=lambda mode: mode.__name__)
def mode(request):
    """Eager, graph and XLA mode: `mode(function)(*arrays)`."""
    return request.param


@pytest.fixture(
    params=[*modes.USER_MODES, modes.dynamic, *modes.KERNEL_MODES], ids=lambda mode: mode.__name__
)
def any_mode(request):
    """Like `mode`, and also each fast path that the library may choose by itself."""
    return request.param


@pytest.fixture(
    params=[keras, pytest.param(tf_keras, marks=pytest.mark.slow)], ids=["keras3", "tf_keras"]
)
def line(request):
    """Each Keras package, with its default precision restored afterwards. tf-keras is slow."""
    request.param.utils.set_random_seed(0)
    yield request.param
    request.param.mixed_precision.set_global_policy("float32")


@pytest.fixture
def ours(line):
    """`tfweighted.keras` or `tfweighted.tf_keras`, to match `line`."""
    return getattr(tfweighted, line.__name__)


@pytest.fixture
def strict_autograph(monkeypatch):
    """Raises where AutoGraph would warn the user of code that it cannot convert."""
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")
