"""`fit` of a small transformer on padded text, and of models in many micro-batches."""

import collections
import re
from pydoc_data import topics

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import tfweighted as tfw
from benchmarks.timing import fitting, race

BATCH, LENGTH, WIDTH, WORDS, STEPS = 64, 128, 64, 1000, 4


def paragraphs():
    """Ids of the words of Python's language reference, a paragraph to a row, padded with 0."""
    texts = "\n\n".join(topics.topics.values()).lower().split("\n\n")
    rows = [words[: LENGTH + 1] for x in texts if len(words := re.findall(r"\w+", x)) > 4]
    common = collections.Counter(word for row in rows for word in row).most_common(WORDS - 2)
    ids = {word: i for i, (word, _) in enumerate(common, 2)}
    chosen = np.random.default_rng(0).choice(len(rows), BATCH * STEPS, replace=False)
    encoded = [[ids.get(word, 1) for word in rows[i]] for i in chosen]
    return keras.utils.pad_sequences(encoded, LENGTH + 1, padding="post")


def transformer(line):
    layers, ids = line.layers, line.Input([None], dtype="int32")
    x = layers.Embedding(WORDS, WIDTH)(ids)
    for _ in range(2):
        attended = layers.MultiHeadAttention(4, WIDTH // 4)(x, x, use_causal_mask=True)
        x = layers.LayerNormalization()(x + attended)
        fed = layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "relu")(x))
        x = layers.LayerNormalization()(x + fed)
    return line.Model(ids, layers.Dense(WORDS)(x))


def epoch(line, data, is_exact, **options):
    model = tfw.exact(transformer(line)) if is_exact else transformer(line)
    model.compile("adam", line.losses.SparseCategoricalCrossentropy(from_logits=True), **options)
    return fitting(model, data)


def next_words(batches):
    def split(ids):
        return ids[:, :-1], ids[:, 1:], tf.cast(ids[:, 1:] != 0, tf.float32)

    return batches.map(split).cache()


def padded_text(select):
    text = paragraphs()
    rows = tf.data.Dataset.from_tensor_slices(text)
    padded = next_words(rows.batch(BATCH))
    full = next_words(rows.map(lambda x: tf.maximum(x, 1)).batch(BATCH))
    bounds = [17, 33, 65, LENGTH + 2]
    bucketed = next_words(
        rows.map(lambda x: x[x != 0]).bucket_by_sequence_length(
            tf.size, bounds, [BATCH] * 5, pad_to_bucket_boundary=True
        )
    )
    cutting = {"micro_batches": 4, "padding_mask": lambda ids: ids != 0}
    for mode, jit_compile in ("graph", False), ("XLA", True):
        cases = [
            (f"fit, padded text, {mode}", f"{np.mean(text == 0):.0%} padding", padded, padded),
            ("fit, padded text, beside bucketing", mode, padded, bucketed),
            ("fit, padding_mask without padding", mode, full, full),
        ]
        for group, case, data, theirs in cases:
            ours = epoch(keras, data, True, jit_compile=jit_compile, **cutting)
            peers = {"keras": epoch(keras, theirs, False, jit_compile=jit_compile)}
            if not jit_compile:
                peers["tf_keras"] = epoch(tf_keras, theirs, False)
            yield race(group, case, ours, peers, 9, warm_up=2)


def many_parts(select):
    def heads(micro_batches):
        x = hidden = keras.Input([256])
        for _ in range(4):
            hidden = keras.layers.Dense(512, "relu")(hidden)
        model = tfw.exact(keras.Model(x, [keras.layers.Dense(1)(hidden) for _ in range(12)]))
        model.compile("adam", ["mse"] * 12, micro_batches=micro_batches)
        batch = tf.random.normal([1024, 256]), (tf.zeros([1024, 1]),) * 12
        data = tf.data.Dataset.from_tensors(batch).repeat(8)
        return fitting(model, data)

    def embedding(micro_batches):
        layers = [keras.layers.Embedding(100_000, 64), keras.layers.Dense(8)]
        model = tfw.keras.Sequential([keras.Input([64], dtype="int32"), *layers])
        model.compile("adam", "mse", micro_batches=micro_batches)
        batch = tf.random.uniform([1024, 64], 0, 100_000, tf.int32), tf.zeros([1024, 64, 8])
        data = tf.data.Dataset.from_tensors(batch).repeat(4)
        return fitting(model, data)

    yield race("fit, 12 outputs in 2 parts", "", heads(2), {"1 part": heads(1)}, 5)
    for n in 16, 64, 256:
        yield race("fit, an embedding in parts", str(n), embedding(n), {"1 part": embedding(1)}, 5)


SUITES = {"padding": padded_text, "parts": many_parts}
