"""The global settings of Keras that bear on the library."""

import keras
import tf_keras

DEFAULT_EPSILON = 1e-7


def epsilon() -> float:
    """Keras's fuzz factor. A loss belongs to both lines, so it follows the one that was changed."""
    of_keras_3 = keras.config.epsilon()
    return tf_keras.backend.epsilon() if of_keras_3 == DEFAULT_EPSILON else of_keras_3


def require_tensorflow_backend() -> None:
    """Raises if Keras 3 runs on anything but TensorFlow."""
    if (backend := keras.backend.backend()) != "tensorflow":
        raise RuntimeError(
            f"tfweighted needs Keras's TensorFlow backend, but the backend is {backend!r}. "
            "Set the environment variable KERAS_BACKEND=tensorflow before importing Keras."
        )


def is_half_precision() -> bool:
    """Whether new layers of either line compute in float16 or bfloat16."""
    return any("16" in line.mixed_precision.global_policy().name for line in (keras, tf_keras))
