"""The kind of device that the calling code is going to run on."""

import tensorflow as tf

from tfweighted._distribute import replicas


def is_accelerator() -> bool:
    """Whether that is a GPU or a TPU. Outside a device scope, TensorFlow takes a GPU if it can."""
    if replicas.is_tpu(replicas.current_strategy()):
        return True
    chosen = tf.DeviceSpec.from_string(tf.zeros([]).device).device_type
    return chosen != "CPU" if chosen else bool(tf.config.get_visible_devices("GPU"))
