"""The callbacks that report a model's normalisers and metrics to TensorBoard."""

import collections
import os
from collections.abc import Iterator, Mapping, Sequence

import tensorflow as tf

from tfweighted._compat.keras_objects import Layer, Metric
from tfweighted._core import arguments
from tfweighted._distribute import replicas
from tfweighted._training import state
from tfweighted._training.lines import Bound
from tfweighted.metrics import summary
from tfweighted.metrics.agreement import ConfusionMatrix
from tfweighted.metrics.curves import AUC
from tfweighted.normalize.normalizer import FeatureNames

type Logs = Mapping[str, float]


class _Summary(Bound):
    """A callback that writes to a folder. With several workers, only the first writes."""

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        super().__init__()
        self.log_dir = os.fspath(log_dir)

    def set_model(self, model: Layer) -> None:
        self._require_own_line(model)
        super().set_model(model)

    def _open(self, *subfolders: str) -> tf.summary.SummaryWriter:
        if not replicas.is_chief(self.model.distribute_strategy):
            return tf.summary.create_noop_writer()
        return tf.summary.create_file_writer(os.path.join(self.log_dir, *subfolders))


class NormalizerSummary(_Summary):
    """Writes the summaries of every normaliser in a model, under its name or its layer's.

    Args:
        log_dir: where TensorBoard looks. With several workers, only the first writes.
        update_freq: "epoch", or a number of batches. The step is the epoch or the batch.
        feature_names: by the name of a normaliser, the names to give to its `summary`.

    >>> model = tfw.keras.Sequential([tfw.keras.StreamingNormalization(), keras.layers.Dense(1)])
    >>> model.compile("sgd", tfw.losses.Huber())
    >>> callback = tfw.keras.NormalizerSummary("logs")
    >>> _ = model.fit(tf.ones([4, 2]), tf.ones([4]), callbacks=[callback], verbose=0)
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str],
        update_freq: str | int = "epoch",
        feature_names: Mapping[str, FeatureNames] | None = None,
    ) -> None:
        super().__init__(log_dir)
        valid = update_freq == "epoch" or (isinstance(update_freq, int) and update_freq > 0)
        arguments.check(valid, "update_freq", update_freq, "'epoch' or a positive integer")
        self.update_freq, self.feature_names = update_freq, dict(feature_names or {})
        self._batches = self._batches_before_epoch = 0

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._writer = self._open()

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._batches_before_epoch = self._batches

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        # Under `steps_per_execution`, one call stands for several batches.
        earlier, self._batches = self._batches, self._batches_before_epoch + batch + 1
        every = self.update_freq
        if isinstance(every, int) and self._batches // every > earlier // every:
            self._write(self._batches)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if self.update_freq == "epoch":
            self._write(epoch)

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._writer.close()

    def _write(self, step: int) -> None:
        found = state.normalizers(self.model)
        uses = collections.Counter(x._prefix for _, x in found)
        valid = self.feature_names.keys() <= uses.keys()
        arguments.check(valid, "feature_names", list(self.feature_names), f"keyed by {list(uses)}")
        with self._writer.as_default():
            for layer, normalizer in found:
                name = normalizer._prefix
                # Normalisers of one name are told apart by their layers.
                path = (layer.name, name) if uses[name] > 1 else (name,)
                normalizer._summary(path, step, self.feature_names.get(name))


class MetricSummary(_Summary):
    """Writes each `ConfusionMatrix` of a model as an image, and each `AUC` as a PR curve.

    It does so after each epoch, in the folders "train" and "validation" as Keras's `TensorBoard`
    does, and after `evaluate`.

    Args:
        log_dir: where TensorBoard looks. With several workers, only the first writes.
        class_names: label the rows and columns of the matrices with that many classes.

    >>> model = keras.Sequential([keras.layers.Dense(1, "sigmoid")])
    >>> model.compile("sgd", "bce", metrics=[tfw.keras.ConfusionMatrix(), tfw.keras.AUC()])
    >>> callback = tfw.keras.MetricSummary("logs", class_names=["ham", "spam"])
    >>> _ = model.fit(np.eye(2), np.arange(2), callbacks=[callback], verbose=0)
    """

    def __init__(
        self, log_dir: str | os.PathLike[str], class_names: Sequence[str] | None = None
    ) -> None:
        super().__init__(log_dir)
        valid = not isinstance(class_names, str)
        arguments.check(valid, "class_names", class_names, "one name for each class")
        self.class_names = None if class_names is None else list(map(str, class_names))
        self._writers: dict[str, tf.summary.SummaryWriter] = {}
        self._epoch, self._is_fitting = 0, False
        # This is true while the metrics hold a training epoch that has yet to be written.
        self._holds_training = False

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._is_fitting = True

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._epoch, self._holds_training = epoch, True

    def on_test_begin(self, logs: Logs | None = None) -> None:
        # Validation is about to reset the metrics.
        self._write_training()

    def on_test_end(self, logs: Logs | None = None) -> None:
        self._write("validation")
        if not self._is_fitting:
            self._close()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._write_training()

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._is_fitting = False
        self._close()

    def _write_training(self) -> None:
        if self._holds_training:
            self._holds_training = False
            self._write("train")

    def _write(self, folder: str) -> None:
        drawn = [
            x for x in _with_nested(self.model.metrics) if isinstance(x, ConfusionMatrix | AUC)
        ]
        expected = "compiled with a tfweighted `ConfusionMatrix` or `AUC`, for `MetricSummary`"
        arguments.check(drawn, "model", self.model.name, expected)
        sizes = {x._columns for x in drawn if isinstance(x, ConfusionMatrix)}
        valid = not sizes or self.class_names is None or len(self.class_names) in sizes
        arguments.check(valid, "class_names", self.class_names, f"as many as the classes, {sizes}")
        if folder not in self._writers:
            self._writers[folder] = self._open(folder)
        earlier = collections.Counter[str]()
        # Every worker reads the metrics, since reading sums over all of them.
        with self._writers[folder].as_default(), tf.summary.record_if(True):
            for metric in drawn:
                # The metrics of several outputs may share a name.
                number = earlier[metric.name]
                earlier[metric.name] += 1
                self._write_metric(f"{metric.name}_{number}" if number else metric.name, metric)
        self._writers[folder].flush()

    def _write_metric(self, tag: str, metric: ConfusionMatrix | AUC) -> None:
        if isinstance(metric, AUC):
            summary.write_curve(tag, metric, self._epoch)
            return
        matrix, names = metric._in_float64().numpy(), self.class_names or []
        names = names if len(names) == len(matrix) else list(map(str, range(len(matrix))))
        summary.write_matrix(tag, matrix, names, self._epoch)

    def _close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()


def _with_nested(metrics: Sequence[Metric]) -> Iterator[Metric]:
    """The metrics and those within them. Keras 3 wraps all that `compile` was given in one."""
    for metric in metrics:
        yield metric
        yield from _with_nested(getattr(metric, "metrics", []))
