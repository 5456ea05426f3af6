"""Accumulation and the normalisation layer, beside their nearest stock relatives."""

import keras
import tensorflow as tf

import tfweighted as tfw
from benchmarks.timing import bind, graph, race, two_replicas


def accumulation(select):
    model = keras.Sequential([keras.Input([256]), *(keras.layers.Dense(256) for _ in range(4))])
    loss, x = tfw.losses.MeanSquaredError(), tf.random.normal([4096, 256])

    def whole(x):
        with tf.GradientTape() as tape:
            value = keras.losses.MeanSquaredError()(x, model(x))
        return value, tape.gradient(value, model.trainable_weights)

    for n in 1, 4:

        def parts(x, n=n):
            variables = model.trainable_weights
            return tfw.accumulate_gradients(lambda x: loss.tally(x, model(x)), x, variables, n)

        peers = {"one pass": bind(graph, whole, x)}
        yield race("accumulation", f"micro_batches={n}", bind(graph, parts, x), peers)


def layer(select):
    """Beside the stock layer that also keeps statistics over all replicas."""
    x, strategy = tf.random.normal([256, 64]), two_replicas()
    for name, each in ("one replica", tf.distribute.get_strategy()), ("two replicas", strategy):
        with each.scope():
            layers = (
                tfw.keras.StreamingNormalization(),
                keras.layers.BatchNormalization(synchronized=True),
            )
            for normalize in layers:
                normalize.build(x.shape)
        ours, peer = (
            bind(graph, lambda x, f=f, each=each: each.run(lambda: f(x, training=True)), x)
            for f in layers
        )
        yield race("normaliser, layer", name, ours, {"BatchNormalization": peer})


SUITES = {"accumulation": accumulation, "layer": layer}
