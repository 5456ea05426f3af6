"""Diagnoses tumours from 30 measurements, with a third of the training labels missing.

The data is the Wisconsin breast cancer set (Wolberg, Street and Mangasarian), from scikit-learn.
"""

import os
import sys
import time

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import tfweighted as tfw

LOG_DIR = sys.argv[1] if len(sys.argv) > 1 else time.strftime("logs/demo-%Y%m%d-%H%M%S")
BATCH, EPOCHS = 64, 20

# Two logical CPUs stand in for two accelerators.
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
keras.utils.set_random_seed(0)

features, labels = load_breast_cancer(return_X_y=True)
x, x_test, y, y_test = train_test_split(np.float32(features), np.float32(labels), random_state=0)
known = np.random.default_rng(0).random(len(y)) > 1 / 3
# Missing labels get weight zero, and the rest balance the two classes.
weights = np.float32(known * np.where(y, 0.5 / y.mean(), 0.5 / (1 - y.mean())))
y[~known] = np.nan

# 1. Normalise. The raw features range from thousandths to thousands.
normalize = tfw.StreamingNormalize(x[0], name="features")
writer = tf.summary.create_file_writer(LOG_DIR)
with writer.as_default():
    for step, batch in enumerate(np.array_split(x, 20)):
        normalize.update(batch)
        normalize.summary(step)
x, x_test = normalize.transform(x), normalize.transform(x_test)


def network():
    layers = [keras.Input([30]), keras.layers.Dense(16, "relu"), keras.layers.Dense(1)]
    return keras.Sequential(layers)


def accuracy(model):
    return np.mean((model(x_test).numpy()[:, 0] > 0) == y_test)


# 2. Train with `compile` and `fit`. The NaN labels have weight zero, so they do no harm.
fitted = network()
fitted.compile(keras.optimizers.Adam(0.003), tfw.losses.BinaryCrossentropy(from_logits=True))
fitted.fit(x, y, sample_weight=weights, batch_size=BATCH, epochs=EPOCHS, verbose=0)

# 3. Train in a custom loop. In the last step, one replica gets 32 rows and the other 10.
with strategy.scope():
    looped, optimizer = network(), keras.optimizers.Adam(0.003)
    optimizer.build(looped.trainable_weights)
per_example = tfw.losses.BinaryCrossentropy(from_logits=True, reduction="none", ignore_nan=True)


def replica_step(x, y, weights):
    with tf.GradientTape() as tape:
        loss = tfw.aggregate_losses(per_example(y, looped(x)), weights).total_loss
    optimizer.apply(tape.gradient(loss, looped.trainable_weights), looped.trainable_weights)
    return loss


@tf.function
def train_step(batch):
    return strategy.reduce("SUM", strategy.run(replica_step, batch), axis=None)


dataset = tf.data.Dataset.from_tensor_slices((x, y, weights))
batches = strategy.distribute_datasets_from_function(lambda _: dataset.batch(BATCH // 2))
with writer.as_default():
    for epoch in range(EPOCHS):
        tf.summary.scalar("loss", np.mean([train_step(batch) for batch in batches]), epoch)


# 4. Compare gradients on a batch whose unlabelled rows come last, as padding does.
def gradient_error(loss):
    """How far the gradient on two replicas is from the same loss's gradient on one device."""
    rows = np.argsort(~known[:BATCH], stable=True)
    batch = tf.gather(x, rows), np.nan_to_num(y[rows, None]), weights[rows]  # Keras needs no NaN.

    def gradient(x, y, weights):
        with tf.GradientTape() as tape:
            value = loss(y, looped(x), weights)
        return tape.gradient(value, looped.trainable_weights[0])

    (shares,) = strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensors(batch))
    split = strategy.reduce("SUM", tf.function(strategy.run)(gradient, shares), axis=None)
    whole = gradient(*batch)
    return tf.norm(split - whole) / tf.norm(whole)


options = {"from_logits": True, "reduction": "mean_with_sample_weight"}
print(f"""
Held-out accuracy
  model.fit                     {accuracy(fitted):8.1%}
  custom loop on two replicas   {accuracy(looped):8.1%}
Gradient on two replicas, off from the one-device gradient by
  keras.losses                  {gradient_error(keras.losses.BinaryCrossentropy(**options)):8.3%}
  tfweighted.losses             {gradient_error(tfw.losses.BinaryCrossentropy(**options)):8.3%}

See the logs: {os.path.relpath(os.path.dirname(sys.executable))}/tensorboard --logdir {LOG_DIR}""")
