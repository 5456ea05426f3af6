import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests import modes
from tests.helpers import close, f32, mirrored, nested, on_replicas
from tests.metrics.registry import updater

K = tfw.keras
IDS, BITS, SCORES = np.array([0, 1]), f32([0.2, 0.7]), f32([[0.6, 0.3, 0.1], [0.2, 0.5, 0.3]])
ROWS = f32(np.eye(3)[IDS])

# Each has a good batch, a bad one of the same shapes, and words of the error.
BAD_VALUES = {
    "id": (K.SparseCategoricalAccuracy, (IDS, SCORES), (IDS + 2, SCORES), "`y_true`.*out of range"),
    "id of a count": (K.F1Score, (IDS, SCORES), (IDS - 1, SCORES), "`y_true`.*out of range"),
    "predicted id": (K.MeanIoU, (IDS, IDS), (IDS, IDS + 1), "`y_pred`.*out of range"),
    "label": (K.BinaryAccuracy, (IDS, BITS), (IDS * 255, BITS), "labels from 0 to 1"),
    "noisy label": (K.Recall, (BITS, BITS), (BITS + 0.33, BITS), "clip_by_value"),
    "label of a count": (K.Precision, (IDS, BITS), (IDS * 2, BITS), "class ids need scores"),
    "logit": (K.AUC, (IDS, BITS), (IDS, BITS * 9), "`from_logits=True`"),
    "logit of a pair": (K.CohenKappa, (IDS, BITS), (IDS, -BITS), "`from_logits=True`"),
    "two labels": (K.ConfusionMatrix, (ROWS, SCORES), (1 - ROWS, SCORES), "not name one class"),
    "no label": (K.MeanIoU, (ROWS, SCORES), (0 * ROWS, SCORES), "`sparse_y_true`"),
    "logit of F1": (K.F1Score, (IDS, BITS), (IDS, BITS * 9), "`from_logits=True`"),
    "no column": (lambda: K.Recall(ignore_class=2), (ROWS, SCORES), (1 - ROWS, SCORES), "column"),
}


@pytest.mark.parametrize("case", BAD_VALUES)
@modes.each(
    modes.eager,
    modes.eager_compiled,
    modes.eager_traced,
    modes.graph,
    modes.graph_compiled,
    modes.xla,
)
def test_a_bad_value_leaves_the_state_untouched(case, mode):
    cls, good, bad, words = BAD_VALUES[case]
    metric = cls()
    update = mode(updater(metric))
    update(*good)
    before = [x.numpy() for x in metric.variables]
    if mode is modes.xla:
        update(*bad)
        assert np.isnan(metric.result()).all()
        return
    with pytest.raises(tf.errors.InvalidArgumentError, match=words):
        update(*bad)
    assert all(map(np.array_equal, before, metric.variables))


def test_a_refused_first_batch_does_not_fix_the_classes():
    metric = K.F1Score()
    metric.update_state([], [])
    with pytest.raises(tf.errors.InvalidArgumentError, match="out of range"):
        metric(IDS + 1, SCORES[:, :2])
    close(metric(IDS, SCORES), [1, 1, 0])


@pytest.mark.parametrize("cls", [K.F1Score, K.MatthewsCorrelation, K.R2Score])
@modes.each(modes.eager, modes.dynamic)
def test_another_number_of_classes(cls, mode):
    metric, labels = cls(), ROWS if cls is K.R2Score else IDS
    before = metric(labels, SCORES)
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="must have 3 classes"):
        mode(updater(metric))(labels[..., :2], SCORES[:, :2])
    mode(updater(metric))(labels, SCORES)
    close(metric.result(), before)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: K.F1Score("binary"), "`average` must be"),
        (lambda: K.Precision(class_id=0, average=None), "beside `class_id`"),
        (lambda: K.Precision([]), "`thresholds` must be"),
        (lambda: K.Precision(top_k=1)(IDS, BITS), "None for a single output"),
        (lambda: K.Precision(top_k=4)(IDS, SCORES), "must fit the classes"),
        (lambda: K.Recall(class_id=3)(ROWS, SCORES), "must fit the classes"),
        (lambda: K.Recall()(IDS[:1], SCORES), "`y_true` must have the shape"),
        (lambda: K.Recall()(IDS, SCORES, [1, 2, 3]), "sample_weight.shape"),
        (lambda: K.Mean()(BITS, [1, 2, 3]), "values.shape"),
        (lambda: K.CategoricalAccuracy()(IDS, SCORES), "use a sparse loss or metric"),
        (lambda: K.SparseCategoricalAccuracy()(IDS, BITS[:, None]), "two or more classes"),
        (lambda: K.IoU(3, [3]), "`target_class_ids` must be"),
        (lambda: K.MeanIoU(1), "`num_classes` must be"),
        (lambda: K.MeanIoU(4)(IDS, SCORES), "must have 4 classes"),
        (lambda: K.CohenKappa(weightage="cubic"), "`weightage` must be"),
        (lambda: K.AUC(curve="PRGAIN"), "`curve` must be"),
        (lambda: K.AUC(num_labels=3), "without `multi_label`"),
        (lambda: K.AUC(multi_label=True, num_labels=3, label_weights=[1]), "`label_weights`"),
        (lambda: K.AUC(label_weights=[1, 2])(ROWS, SCORES), "one entry per class"),
        (lambda: K.R2Score("mean"), "`class_aggregation` must be"),
        (lambda: K.PearsonCorrelation(axis=-1)(IDS, BITS), "None to correlate one output"),
        (lambda: K.Mean(ignore_class=0.5), "`ignore_class` must be"),
        (lambda: K.Precision().merge_state([K.Recall()]), "of the class and options"),
        (lambda: K.Precision().merge_state([K.Precision(0.3)]), "of the class and options"),
        (lambda: modes.dynamic(K.F1Score().update_state)(IDS, SCORES), "axis of known length"),
        (lambda: modes.graph(K.F1Score().result)(), "Call `update_state` first"),
        (lambda: modes.dynamic(K.MeanIoU(2).update_state)(ROWS, SCORES), "`sparse_y_true`"),
    ],
)
def test_an_error_names_the_argument(mistake, words):
    with pytest.raises(ValueError, match=words):
        mistake()


def test_moments_refuse_where_replicas_cannot_merge_them():
    shares = [(BITS, BITS)] * 2
    with pytest.raises(RuntimeError, match=r"Create the metric inside `strategy.scope\(\)`"):
        on_replicas(updater(K.PearsonCorrelation()), shares)
    with mirrored(2).scope():
        metric = K.PearsonCorrelation()
    with pytest.raises(RuntimeError, match="Call `update_state` directly"):
        on_replicas(nested(updater(metric), autograph=False), shares)
