"""Writes the files of a new format version: `python -m tests.stored.write tests/stored/vN`.

Run it on the oldest supported TensorFlow, whose Keras cannot read the files of a newer one. The
files of released versions are never rewritten.
"""

import pathlib
import sys

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import tfweighted as tfw

TEMPLATE = {"reward": 0.0, "position": tf.TensorSpec([2])}
BATCH = {"reward": [1.0, np.nan, 3.0], "position": [[0.0, 1.0], [2.0, 1.0], [10.0, 1.0]]}
X, Y = np.float32([[1, 10], [2, 30], [6, 20]]), np.array([0, 2, 1])


def main(folder):
    folder.mkdir()
    normalize = tfw.StreamingNormalize(TEMPLATE)
    normalize.update(BATCH)
    normalize.freeze()
    tf.train.Checkpoint(normalize=normalize).write(str(folder / "normalize"))

    for line in keras, tf_keras:
        ours, x = getattr(tfw, line.__name__), line.Input((2,))
        normalized = ours.StreamingNormalization(clip=1.5, decay=0.9, name="normalize")(x)
        model = ours.Model(x, ours.VocabularyHead(3, softcap=5)(normalized))
        loss = tfw.losses.SparseCategoricalCrossentropy(
            True, reduction="mean_with_sample_weight", class_weight={2: 3}
        )
        metrics = [ours.LossMetric(loss, "again"), ours.Perplexity(True), ours.RecallAtK(2)]
        model.compile(line.optimizers.Adam(0.1), loss, weighted_metrics=metrics, micro_batches=2)
        model.train_on_batch(X, Y)
        model.save(folder / f"{line.__name__}.keras")
        logs = model.train_on_batch(X, Y)
        np.savez(folder / line.__name__, logs=logs, logits=model(X))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
