"""Value and gradients of the fused head, beside a dense product with Keras's loss."""

import functools
import multiprocessing

import keras
import tensorflow as tf

import tfweighted as tfw
from benchmarks import memory
from benchmarks.timing import Row, bind, eager, fitting, graph, race, seconds, with_gradient, xla

STOCK = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def dense(labels, features, kernel, weights):
    return STOCK(labels, features @ kernel, weights)


def gathered(labels, features, kernel, weights):
    kept = tf.where(weights != 0)[:, 0]
    return STOCK(tf.gather(labels, kept), tf.gather(features, kept) @ kernel)


def step(head, mode, tokens, width, classes, kept):
    labels = tf.random.uniform([tokens], 0, classes, tf.int32)
    features, kernel = (
        tf.random.normal([tokens, width]),
        tf.random.normal([width, classes], 0, 0.05),
    )
    weights = tf.cast(tf.random.shuffle(tf.range(tokens)) < int(kept * tokens), tf.float32)
    return bind(mode, with_gradient(head, 1, 2), labels, features, kernel, weights)


def speed(select):
    main = 4096, 256, 32_000
    cases = [(f"head, {kept:.0%} kept", graph, *main, kept) for kept in (1, 0.5, 0.15)]
    cases += [(f"head, 50% kept, {mode.__name__}", mode, *main, 0.5) for mode in (eager, xla)]
    cases += [(f"head, {kept:.0%} kept", graph, 2500, 192, 30_522, kept) for kept in (1, 0.5, 0.15)]
    others = (16_384, 64, 1000), (3000, 768, 8000), (1500, 128, 128_000)
    cases += [("head, 50% kept, other shapes", graph, *shape, 0.5) for shape in others]

    @functools.cache
    def baseline(*shape):
        """The faster of graph and XLA. Its time does not depend on the weights."""
        steps = {f"dense {mode.__name__}": step(dense, mode, *shape, 0.5) for mode in (graph, xla)}
        for each in steps.values():
            each()
        return dict([min(steps.items(), key=lambda item: seconds(item[1], 1))])

    for group, mode, *shape in cases:
        ours = step(tfw.linear_cross_entropy, mode, *shape)
        yield race(group, str(tuple(shape[:3])), ours, baseline(*shape[:3]), 3)
        if group.endswith("kept") and tuple(shape[:3]) == main:
            careful = {"gathered": step(gathered, graph, *shape)}
            yield race("head, beside gathering first", group[6:], ours, careful, 3)


def peak_memory(select):
    def peak(head, tokens):
        return memory.extra_peak(step(head, graph, tokens, 256, 32_000, 1))

    baseline = peak(dense, 8192)
    for tokens in 8192, 81_920:
        ours = peak(tfw.linear_cross_entropy, tokens)
        detail = f"ours {ours:.0f} MiB, dense {baseline:.0f} MiB at 8192 tokens"
        yield Row(f"head, memory, {tokens} tokens", "(256, 32000)", [baseline / ours], detail)


def process_peak(head, tokens=8192):
    """The most MiB that this process has held after one step, the frameworks included."""
    step(head, graph, tokens, 256, 32_000, 1)()
    return memory.resident("VmHWM")


def process_memory(select):
    context = multiprocessing.get_context("spawn")
    with context.Pool(1, maxtasksperchild=1) as pool:
        ours, peer = pool.map(process_peak, [tfw.linear_cross_entropy, dense], chunksize=1)
    detail = f"ours {ours:.0f} MiB, dense {peer:.0f} MiB"
    yield Row("head, memory, whole process", "(8192, 256, 32000)", [peer / ours], detail)


def dense_model(is_exact, kept, jit_compile=False):
    """An epoch of a stock model that ends in a wide `Dense`."""
    layers = [keras.layers.Dense(256, "relu"), keras.layers.Dense(32_000)]
    model = keras.Sequential([keras.Input([128, 64]), *layers])
    model = tfw.exact(model) if is_exact else model
    model.compile("sgd", STOCK, weighted_metrics=["accuracy"], jit_compile=jit_compile)
    labels = tf.random.uniform([32, 128], 0, 32_000, tf.int32)
    weights = tf.cast(tf.range(128) < tf.fill([32, 1], int(128 * kept)), tf.float32)
    data = tf.data.Dataset.from_tensors((tf.random.normal([32, 128, 64]), labels, weights))
    return fitting(model, data)


def existing_model(select):
    peers = {"graph": dense_model(False, 1), "XLA": dense_model(False, 1, True)}
    for kept in 1, 0.25:
        ours = dense_model(True, kept)
        yield race(f"fit, Dense head, {kept:.0%} kept", "(4096, 256, 32000)", ours, peers, 3)
    yield memory.race("fit, Dense head, memory", dense_model(True, 1), peers)


def dense_in_batch(queries, keys):
    return STOCK(tf.range(queries.shape[0]), tf.matmul(queries, keys, transpose_b=True))


def in_batch(select):
    towers = [tf.random.normal([16_384, 128], 0, 0.1) for _ in range(2)]
    ours = bind(graph, with_gradient(tfw.in_batch_softmax, 0, 1), *towers)
    peers = {
        x.__name__: bind(x, with_gradient(dense_in_batch, 0, 1), *towers) for x in (graph, xla)
    }
    yield race("in-batch softmax", "(16384, 128)", ours, peers, 3)
    yield memory.race("in-batch softmax, memory", ours, peers)


SUITES = {
    "head": speed,
    "head_memory": peak_memory,
    "head_process": process_memory,
    "head_in_fit": existing_model,
    "in_batch": in_batch,
}
