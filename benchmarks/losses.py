"""Value and gradient of every loss, with about 30% of the weights zero."""

import functools

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import tfweighted as tfw
from benchmarks import memory
from benchmarks.timing import Row, bind, eager, graph, race, two_replicas, with_gradient, xla
from tests import modes
from tests.registry import LOSSES, OWN_LOSSES, Listwise
from tfweighted._core import assertions

SMALL, MEDIUM, LARGE = (8, 6, 10), (96, 150, 80), (32, 300, 1000)


class Formula(keras.losses.Loss):
    """The peer of a loss that Keras lacks: our unchecked formula in Keras's pipeline."""

    def __init__(self, ours):
        super().__init__()
        self.ours = ours

    def call(self, y_true, y_pred):
        with assertions.deferred():
            terms = [(c, self.formula(loss, y_true, y_pred)) for c, loss in self.ours._addends()]
        values = terms[0][1] if len(terms) == 1 else tf.add_n([c * x for c, x in terms])
        return tf.reduce_mean(values, -1) if values.shape.rank == y_pred.shape.rank else values

    @staticmethod
    def formula(loss, y_true, y_pred):
        if loss.label_kind == "class_ids":
            return loss.call(tf.cast(y_true, tf.int32), y_pred)
        if isinstance(loss, Listwise):
            return loss.call(y_true, y_pred, tf.ones_like(y_pred, tf.bool))
        if loss._users_formula is None:
            y_true, y_pred = loss._describe_labels().match(y_true, y_pred)
        return loss.call(y_true, y_pred)


def peers(entry):
    name = entry.cls.__name__
    options = entry.options | ({"axis": (1, 2)} if name in ("Dice", "Tversky") else {})
    found = {}
    for line in keras, tf_keras:
        cls = getattr(line.losses, name, None)
        if cls and set(options) <= set(cls().get_config()):
            found[line.__name__] = cls(**options)
    return found or {"formula": Formula(entry.make())}


def cases(shapes, select):
    """Yields each loss's entry, inputs, peers, group suffix and case name."""
    for shape in shapes:
        for entry in filter(lambda entry: select in str(entry), LOSSES + OWN_LOSSES):
            # Keras's CTC would take most of the run's time on the largest shape.
            if entry.cls is tfw.losses.CTC and shape == LARGE:
                continue
            # Pairs and boxes have a last axis of their own, so they get more positions.
            width = entry.data((1, 1, shape[-1]))[1].shape[-1]
            data = entry.data((shape[0], shape[1] * shape[-1] // width, width))
            others = peers(entry)
            suffix = " (not in Keras)" if "formula" in others else ""
            if entry in OWN_LOSSES:
                suffix = " (own, compiled)" if entry.make().jit_compile else " (own formula)"
            yield entry, list(map(tf.constant, data)), others, suffix, f"{entry} {data[1].shape}"


def suite(group, mode, shapes, warm_up=1, rounds=7):
    def run(select):
        for entry, data, others, suffix, case in cases(shapes, select):
            steps = {
                name: bind(mode, with_gradient(loss, 1), *data)
                for name, loss in ({"ours": entry.make()} | others).items()
            }
            yield race(group + suffix, case, steps.pop("ours"), steps, rounds, warm_up)

    return run


def dynamic(function):
    """A graph that does not know the batch size, as in `fit` with an uneven last batch."""

    @functools.cache
    def traced(*specs):
        return graph(function, input_signature=specs)

    return lambda *args: traced(*(tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in args))(
        *args
    )


def distributed(function):
    strategy = two_replicas()

    def step(*args):
        halves = strategy.experimental_distribute_values_from_function(
            lambda context: [tf.split(x, 2)[context.replica_id_in_sync_group] for x in args]
        )
        return strategy.run(function, halves)

    return graph(step)


def common(select):
    """The losses that stand for the rest where a case is slow to run."""
    names = "MeanSquaredError", "BinaryCrossentropy-from", "SparseCategoricalCrossentropy-from"
    return [e for e in LOSSES if str(e).startswith(names) and select in str(e)]


def replicas(select):
    for entry in common(select):
        for shape in SMALL, MEDIUM:
            data = list(map(tf.constant, entry.data(shape)))
            # tf-keras refuses its mean reductions in a custom loop.
            ours, stock = (
                bind(distributed, with_gradient(loss, 1), *data)
                for loss in (entry.make(), peers(entry)["keras"])
            )
            yield race("loss, two replicas", f"{entry} {shape}", ours, {"keras": stock})


def new_lengths(select):
    """300 batches, each of a new length, from a cold start."""
    for entry in common(select):
        lengths = np.random.default_rng(0).permutation(300) + 20
        batches = [list(map(tf.constant, entry.data((16, n, 40)))) for n in lengths]
        specs = [tf.TensorSpec([16, None, *x.shape[2:]], x.dtype) for x in batches[0]]
        for name, mode in {
            "eager": eager,
            "input_signature": functools.partial(graph, input_signature=specs),
            "reduce_retracing": functools.partial(graph, reduce_retracing=True),
        }.items():

            def epoch(loss, mode=mode, batches=batches):
                modes.forget_kernels()
                step = mode(with_gradient(loss, 1))
                for batch in batches:
                    step(*batch)

            steps = {key: functools.partial(epoch, loss) for key, loss in peers(entry).items()}
            ours, before = functools.partial(epoch, entry.make()), memory.resident()
            row = race("loss, new length each batch", f"{entry} {name}", ours, steps, 3, 0)
            row.detail += f", memory {memory.resident() - before:+.0f} MiB"
            yield row


def scaling(select):
    """Ten runs on an input against one run on ten times that input."""
    for entry in common(select):
        loss, case = with_gradient(entry.make(), 1), f"{entry} 4M to 40M"
        data = entry.data((400, 100, 100))
        small, large = (bind(graph, loss, *(tf.concat([x] * n, 0) for x in data)) for n in (1, 10))
        tenfold = {"10 small": lambda small=small: [small() for _ in range(10)]}
        yield race("ten times the input, time", case, large, tenfold, 3)
        before, after = memory.extra_peak(small), memory.extra_peak(large)
        detail = f"{before:.0f} to {after:.0f} MiB"
        yield Row("ten times the input, memory", case, [10 * before / after], detail)


def segmentation(select):
    """Cross-entropy plus Dice on class ids, beside the usual Keras code on one-hot labels."""
    logits = tf.random.normal([8, 256, 256, 21])
    ids = tf.random.uniform(logits.shape[:-1], 0, 21, tf.int32)
    loss = tfw.losses.SparseCategoricalCrossentropy(True) + tfw.losses.SparseDice(True)

    def by_hand(line):
        crossentropy = line.losses.CategoricalCrossentropy(from_logits=True)

        def call(y, logits):
            p = tf.nn.softmax(logits)
            overlap, sizes = (tf.reduce_sum(x, [1, 2]) for x in (y * p, y + p))
            return crossentropy(y, logits) + tf.reduce_mean(1 - 2 * overlap / sizes)

        # The peer is handed its one-hot labels, and does not pay for making them.
        return bind(graph, with_gradient(call, 1), tf.one_hot(ids, 21), logits)

    ours = bind(graph, with_gradient(loss, 1), ids, logits)
    others, case = {line.__name__: by_hand(line) for line in (keras, tf_keras)}, str(logits.shape)
    yield race("segmentation, time", case, ours, others)
    used, least = memory.extra_peak(ours), min(map(memory.extra_peak, others.values()))
    yield Row(
        "segmentation, memory", case, [least / used], f"ours {used:.0f} MiB, peer {least:.0f} MiB"
    )


def helpers(select):
    from tensorflow.python.ops.weights_broadcast_ops import broadcast_weights

    def average(losses, weights):
        return tf.nn.compute_average_loss(tf.reduce_mean(losses, 1), weights[:, 0])

    def aggregate(losses, weights):
        return tfw.aggregate_losses(losses, weights).total_loss

    functions = {
        "aggregate_losses": [with_gradient(f, 0) for f in (aggregate, average)],
        "compute_weighted_loss": [
            with_gradient(module.compute_weighted_loss, 0) for module in (tfw, tf.compat.v1.losses)
        ],
        "broadcast_weights": [
            lambda x, w, f=f: f(w, x) for f in (tfw.broadcast_weights, broadcast_weights)
        ],
    }
    for mode, shape in (eager, (48, 12)), (graph, (48, 12)), (graph, (9000, 300)):
        weights = tf.cast(tf.random.uniform([shape[0], 1]) > 0.3, tf.float32)
        for name in filter(lambda name: select in name, functions):
            ours, stock = (
                bind(mode, f, tf.random.uniform(shape), weights) for f in functions[name]
            )
            yield race(f"helpers, {mode.__name__}", f"{name} {shape}", ours, {"tf": stock}, 9, 20)


SUITES = {
    "eager": suite("loss, eager, small", eager, [SMALL], warm_up=12),
    "eager_large": suite("loss, eager, 1M", eager, [MEDIUM], warm_up=7, rounds=5),
    "graph_small": suite("loss, graph, small", graph, [SMALL], warm_up=5, rounds=11),
    "graph": suite("loss, graph, 1M to 10M", graph, [MEDIUM, LARGE], rounds=5),
    "dynamic": suite("loss, graph, 1M, batch unknown", dynamic, [MEDIUM], rounds=5),
    "xla": suite("loss, XLA, 1M", xla, [MEDIUM], rounds=5),
    "replicas": replicas,
    "lengths": new_lengths,
    "scaling": scaling,
    "segmentation": segmentation,
    "helpers": helpers,
}
