"""Writes exact models, metric state, `PopArt` and `ReturnScaler` as a release stores them.

Usage: `python -m tests.stored.write_exact tests/stored/exact_vN`, on the oldest supported
TensorFlow. `expected.npz` holds the results of the next update after each object was saved.
"""

import pathlib
import sys

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import tfweighted as tfw

KERAS_MODULES = keras, tf_keras
rng = np.random.default_rng(0)
FEATURES, TARGETS = np.float32(rng.normal(size=(2, 6, 3)))
CLASS_IDS = np.array([0, 2, 1, 1, 0, 2])
TOKEN_IDS = np.array([[1, 2, 3, 1], [2, 0, 0, 0], [3, 1, 0, 0], [1, 1, 2, 0]])
WEIGHTS = np.float32([1, 2, 0, 1, 0.5, 3])
PROBABILITIES = np.float32(rng.dirichlet(np.ones(3), size=(2, 6)))
REWARDS, DONE = np.float32(rng.normal(size=(2, 2, 4))), np.array([[0, 1, 0, 0], [0, 0, 0, 1]], bool)


def register(obj):
    for keras_module in KERAS_MODULES:
        keras_module.utils.register_keras_serializable("stored")(obj)
    return obj


@register
def compute_quartic_error(y_true, y_pred):
    return tf.reduce_mean((y_pred - y_true) ** 4, -1)


@register
def compute_mean_error(y_true, y_pred):
    return tf.reduce_mean(tf.abs(y_pred - y_true))


@register
def is_underestimate(y_true, y_pred):
    return y_pred < y_true


@register
def get_padding_mask(token_ids):
    return token_ids != 0


@register
class PowerError(tfw.losses.WeightedLoss):
    def __init__(self, power=2.0, **options):
        super().__init__(**options)
        self.power = power

    def call(self, y_true, y_pred):
        return tf.abs(y_pred - y_true) ** self.power


def define_classes(keras_module):
    """Returns a subclassed model and a `Loss` that know nothing of tfweighted."""
    register_class = keras_module.utils.register_keras_serializable(keras_module.__name__)

    @register_class
    class Regressor(keras_module.Model):
        def __init__(self, units=3, **options):
            super().__init__(**options)
            self.units, self.dense = units, keras_module.layers.Dense(units)

        def call(self, x):
            return self.dense(x)

        def get_config(self):
            return {"units": self.units}

    @register_class
    class ScaledError(keras_module.losses.Loss):
        def __init__(self, scale=1.0, **options):
            super().__init__(**options)
            self.scale = scale

        def call(self, y_true, y_pred):
            return self.scale * tf.reduce_mean(tf.square(y_pred - y_true), -1)

        def get_config(self):
            return super().get_config() | {"scale": self.scale}

    return Regressor, ScaledError


USER_CLASSES = {keras_module: define_classes(keras_module) for keras_module in KERAS_MODULES}
REGRESSION_BATCH = FEATURES, TARGETS, WEIGHTS
MODEL_BATCHES = {
    "functional": (TOKEN_IDS, TOKEN_IDS, np.float32(TOKEN_IDS != 0)),
    "sequential": (FEATURES, np.float32(TARGETS > 0), WEIGHTS),
    "subclassed": REGRESSION_BATCH,
    "loss_sum": REGRESSION_BATCH,
    "keras_loss": REGRESSION_BATCH,
    "loss_function": REGRESSION_BATCH,
    "pop_art": REGRESSION_BATCH,
}


def build_model(name, keras_module):
    """Returns the exact model `name`, and its arguments for `compile`."""
    layers, bindings = keras_module.layers, getattr(tfw, keras_module.__name__)
    regressor_class, loss_class = USER_CLASSES[keras_module]
    if name == "functional":
        token_ids = keras_module.Input([None], dtype="int32")
        model = keras_module.Model(token_ids, layers.Dense(4)(layers.Embedding(4, 3)(token_ids)))
        loss = keras_module.losses.SparseCategoricalCrossentropy(from_logits=True)
        options = {"loss": loss, "metrics": ["accuracy"], "padding_mask": get_padding_mask}
        return tfw.exact(model), options | {"micro_batches": 2}
    if name == "subclassed":
        return tfw.exact(regressor_class()), {"loss": "mse", "metrics": ["mae"], "micro_batches": 3}
    if name == "sequential":
        last_layer = layers.Dense(3, "sigmoid")
        metrics = [bindings.BinaryAccuracy(), bindings.Recall(0.4), bindings.F1Score("micro")]
        options = {"loss": "binary_crossentropy", "weighted_metrics": metrics}
    elif name == "pop_art":
        last_layer, options = bindings.PopArt(3, decay=0.9), {"loss": "mse"}
        last_layer.update(10 * TARGETS + 5)
    else:
        mean_error = tfw.losses.from_function(compute_mean_error, mean_over_rows=True)
        losses = {
            "loss_sum": tfw.losses.Huber(0.5) + 0.25 * PowerError(3.0) + 2 * mean_error,
            "keras_loss": loss_class(scale=3.0, reduction="sum"),
            "loss_function": compute_quartic_error,
        }
        last_layer = layers.Dense(3)
        options = {"loss": losses[name], "metrics": [compute_quartic_error]}
    return tfw.exact(keras_module.Sequential([keras_module.Input([3]), last_layer])), options


def build_metrics(keras_module):
    """Returns one metric for each kind of state, with its labels."""
    bindings = getattr(tfw, keras_module.__name__)
    loss_sum = tfw.losses.MeanAbsoluteError() + 0.5 * tfw.losses.Huber()
    return {
        "tally": (bindings.SparseCategoricalAccuracy(), CLASS_IDS),
        "binary_tally": (bindings.BinaryAccuracy(), TARGETS > 0),
        "count": (bindings.ConditionCount(is_underestimate), TARGETS),
        "loss_sum": (bindings.LossMetric(loss_sum), TARGETS),
        "class_counts": (bindings.F1Score(), CLASS_IDS),
        "threshold_counts": (bindings.Precision([0.2, 0.4]), TARGETS > 0),
        "marginals": (bindings.MeanIoU(), CLASS_IDS),
        "distances": (bindings.CohenKappa(weightage="linear"), CLASS_IDS),
        "confusion_matrix": (bindings.ConfusionMatrix(), CLASS_IDS),
        "histogram": (bindings.AUC(num_thresholds=20, multi_label=True), CLASS_IDS),
        "moments": (bindings.R2Score(), TARGETS),
        "co_moments": (bindings.PearsonCorrelation(), TARGETS),
    }


def build_checkpoint(metrics):
    return tf.train.Checkpoint(**{name: metric for name, (metric, _) in metrics.items()})


def train_model(model, name):
    """Takes one step, and returns its logs and the predictions after it."""
    x, y, sample_weight = MODEL_BATCHES[name]
    logs = model.train_on_batch(x, y, sample_weight=sample_weight, return_dict=True)
    return {**logs, "predictions": np.asarray(model(x))}


def update_metrics(metrics, batch_index):
    return {
        name: metric(labels, PROBABILITIES[batch_index], WEIGHTS).numpy()
        for name, (metric, labels) in metrics.items()
    }


def update_scaler(scaler, batch_index):
    return {"scaled": scaler(REWARDS[batch_index], DONE), "returns": scaler.returns}


def write_fixtures(output_directory):
    output_directory.mkdir()
    expected = {}
    for keras_module in KERAS_MODULES:
        keras_module.utils.set_random_seed(0)
        prefix = keras_module.__name__
        for name in MODEL_BATCHES:
            model, options = build_model(name, keras_module)
            model.compile(keras_module.optimizers.Adam(0.1), **options)
            train_model(model, name)
            model.save(output_directory / f"{prefix}_{name}.keras")
            expected[f"{prefix}_{name}"] = train_model(model, name)
        metrics = build_metrics(keras_module)
        update_metrics(metrics, 0)
        build_checkpoint(metrics).write(str(output_directory / f"{prefix}_metrics"))
        expected[f"{prefix}_metrics"] = update_metrics(metrics, 1)

    scaler = tfw.ReturnScaler(num_envs=2, gamma=0.9)
    update_scaler(scaler, 0)
    tf.train.Checkpoint(scaler=scaler).write(str(output_directory / "return_scaler"))
    expected["return_scaler"] = update_scaler(scaler, 1)
    arrays = {
        f"{name}:{key}": x for name, results in expected.items() for key, x in results.items()
    }
    np.savez_compressed(output_directory / "expected.npz", **arrays)


if __name__ == "__main__":
    write_fixtures(pathlib.Path(sys.argv[1]))
