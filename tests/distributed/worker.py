"""One of two real workers. Usage: worker.py FOLDER PHASE, with TF_CONFIG set."""

import json
import os
import pathlib
import signal
import sys

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import tfweighted as tfw
from tests import two_heads
from tests.heads import test_in_batch as in_batch_cases
from tests.helpers import cut, f32
from tests.metrics import registry

folder, phase = pathlib.Path(sys.argv[1]), sys.argv[2]
strategy = tf.distribute.MultiWorkerMirroredStrategy()
index = strategy.cluster_resolver.task_id
results = {}


def sharded(dataset):
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return dataset.with_options(options)


def state(model):
    normalizer = model.get_layer("normalize").normalizer
    statistics = normalizer.count, normalizer.mean, normalizer.variance
    return {"parameters": two_heads.parameters_of(model), "normalizer": np.stack(statistics)}


def train(line):
    """Two epochs on batches of 5, 5 and 1, which the workers split unevenly."""
    with strategy.scope():
        model = two_heads.build(line, micro_batches=2 if line is keras else 1)
    data = sharded(two_heads.dataset())
    callback = getattr(tfw, line.__name__).NormalizerSummary(folder / "logs" / line.__name__)
    history = model.fit(data, epochs=2, callbacks=[callback], verbose=0).history
    training = {name: values[-1] for name, values in history.items()}
    validation = model.evaluate(data, verbose=0, return_dict=True)
    return state(model) | {"training": training, "validation": validation}


def train_with_backups(line, dies):
    def before_batch(batch, logs):
        if dies and index == 1 and batch == 1 and model.optimizer.iterations.numpy() > 3:
            os.kill(os.getpid(), signal.SIGKILL)

    with strategy.scope():
        model = two_heads.build(line)
    # tf-keras shares one folder between the workers; Keras 3 needs one for each.
    backup = folder / line.__name__ / (str(index) if line is keras else "")
    callbacks = [
        line.callbacks.BackupAndRestore(str(backup)),
        line.callbacks.LambdaCallback(on_train_batch_begin=before_batch),
    ]
    history = model.fit(sharded(two_heads.dataset()), epochs=2, callbacks=callbacks, verbose=0)
    return state(model) | {"epochs": history.epoch}


def custom_loop():
    with strategy.scope():
        normalize, scale = tfw.StreamingNormalize(0.0), tf.Variable(1.0)
    loss = tfw.losses.MeanAbsoluteError()

    def tally(x):
        return loss.tally(0 * x, scale * x)

    def step(x):
        normalize.update(x)
        value, (gradient,) = tfw.accumulate_gradients(tally, x, [scale], micro_batches=2)
        return tf.stack([value, gradient, loss(0 * x, x), tfw.aggregate_losses(x).total_loss])

    share = strategy.experimental_distribute_values_from_function(
        lambda _: tf.constant(f32([[0, 2], [10]][index]))
    )
    sums = tf.function(lambda: strategy.reduce("SUM", strategy.run(step, [share]), None))()
    found = {"sums": sums, "updated": [normalize.count, normalize.mean, normalize.variance]}
    for name, method in ("update", normalize.update), ("adapt", normalize.adapt):
        try:
            method([1.0])
        except RuntimeError as error:
            found[f"{name} outside run"] = str(error)
    normalize.reset()
    data = sharded(tf.data.Dataset.from_tensor_slices(f32([0, 2, 10])).batch(2))
    normalize.adapt(strategy.experimental_distribute_dataset(data), verbose=False)
    return found | {"adapted": [normalize.count, normalize.mean, normalize.variance]}


def in_batch():
    """Shares of two rows and five, and then of none and seven."""
    step = in_batch_cases.with_gradients(symmetric=True)

    def summed(sizes):
        value, _, for_keys, for_temperature = step(*cut_tensors(sizes))
        return tf.stack([value, tf.reduce_sum(for_keys**2), for_temperature])

    def cut_tensors(sizes):
        return map(tf.constant, cut(in_batch_cases.GARBLED, sizes)[index])

    run = tf.function(lambda x: strategy.reduce("SUM", strategy.run(lambda: summed(x)), None))
    return [run([2, 5]), run([0, 7])]


def metrics():
    """One of each state, in both lines. The first worker has two rows, and the second has five."""
    with strategy.scope():
        made = [(x.make(ours), x) for x in registry.STATES for ours in (tfw.keras, tfw.tf_keras)]

    def step():
        for metric, entry in made:
            metric.update_state(*cut(entry.data(), [2, 5])[index])

    tf.function(lambda: strategy.run(step), autograph=False)()
    return [metric.result() for metric, _ in made]


if phase == "unbroken":
    results = {
        "loop": custom_loop(),
        "in batch": in_batch(),
        "metrics": metrics(),
        "keras": train(keras),
        "tf_keras": train(tf_keras),
    }
else:
    results = train_with_backups(__import__(sys.argv[3]), dies=phase == "dies")
(folder / f"{index}.json").write_text(json.dumps(results, default=lambda x: np.asarray(x).tolist()))
