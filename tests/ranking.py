"""The losses and metrics of keras-rs in exact models. Run by `make test-models`."""

import keras
import keras_rs
import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests.helpers import close, f32, with_gradient
from tests.losses.test_user_defined import build_ranker
from tests.training import stepping

LOSSES = [
    keras_rs.losses.PairwiseHingeLoss,
    keras_rs.losses.PairwiseLogisticLoss,
    keras_rs.losses.PairwiseMeanSquaredError,
    keras_rs.losses.PairwiseSoftZeroOneLoss,
    keras_rs.losses.ListMLELoss,
]
METRICS = [
    keras_rs.metrics.DCG,
    keras_rs.metrics.NDCG,
    keras_rs.metrics.MeanAveragePrecision,
    keras_rs.metrics.MeanReciprocalRank,
    keras_rs.metrics.PrecisionAtK,
    keras_rs.metrics.RecallAtK,
]
ITEM_IDS = np.array(
    [[1, 2, 3, 4, 0], [2, 4, 0, 0, 0], [3, 1, 2, 0, 0], [4, 0, 0, 0, 0], [4, 1, 0, 0, 0]]
)
GRADES = f32([[2, 0, 1, 3, 0], [0, 1, 0, 0, 0], [1, 2, 0, 0, 0], [1, 0, 0, 0, 0], [0, 0, 0, 0, 0]])
VALID = ITEM_IDS != 0
STEP_CONFIGS = {
    "graph": (stepping.GRAPH, {}),
    "xla": (stepping.XLA, {}),
    "replicas": (stepping.EAGERLY_CUT, {}),
    "micro_batches": (stepping.Way(1, 2), {}),
    "padding_mask": (stepping.Way(1, 2), {"padding_mask": lambda x: x != 0}),
}
# Each gives `y` and `sample_weight`. The model also has a Keras mask.
TARGETS = {
    "label_and_weight": (f32(np.where(VALID, GRADES, -1)), f32(VALID)),
    "keras_mask_alone": (GRADES, None),
}


def get_lists(table):
    """Yields the grades and scores of each unpadded list, as a batch of one."""
    for item_ids, grades, valid in zip(ITEM_IDS, GRADES, VALID, strict=True):
        yield grades[None, valid], tf.gather(table[:, 0], item_ids[None, valid])


@pytest.mark.parametrize("padding_length", [0, 1, 3])
@pytest.mark.parametrize("loss_class", [LOSSES[1], LOSSES[4]])
def test_loss_on_padded_list_has_expected_value(mode, loss_class, padding_length):
    y_true, y_pred = f32([[2, 0] + [-1] * padding_length]), f32([[1, 2] + [9] * padding_length])
    loss = with_gradient(tfw.losses.get(loss_class(reduction="sum")))
    gradient = [[-0.731059, 0.731059] + [0] * padding_length]
    close(mode(loss)(y_true, y_pred, f32(y_true >= 0)), (1.313262, gradient))


@pytest.mark.parametrize("config", STEP_CONFIGS)
@pytest.mark.parametrize("targets", TARGETS)
@pytest.mark.parametrize("loss_class", LOSSES)
def test_step_on_padded_lists_equals_unpadded(loss_class, targets, config):
    way, options = STEP_CONFIGS[config]
    metrics = {cls.__name__: cls(k=2, name=cls.__name__) for cls in METRICS}
    with way.scope():
        compiled_metrics = [cls(k=2, name=cls.__name__) for cls in METRICS]
    key = "metrics" if loss_class in LOSSES[::2] else "weighted_metrics"
    options = options | {key: compiled_metrics}
    model = stepping.compiled(keras, lambda: build_ranker(keras), way, loss_class(), **options)

    table, unreduced = tf.constant(model.get_weights()[0]), loss_class(reduction="none")
    with tf.GradientTape() as tape:
        tape.watch(table)
        losses = [tf.reshape(unreduced(*pair), [-1]) for pair in get_lists(table)]
        loss = tf.reduce_mean(tf.concat(losses, 0))
    for pair in get_lists(table):
        for metric in metrics.values():
            metric.update_state(*pair)
    expected_logs = {"loss": loss} | {name: metric.result() for name, metric in metrics.items()}

    y, sample_weight = TARGETS[targets]
    logs = model.evaluate(ITEM_IDS, y, 2, sample_weight=sample_weight, return_dict=True, verbose=0)
    close(logs, expected_logs)
    logs, weights = stepping.step(model, ITEM_IDS, y, sample_weight)
    close((logs, weights[0]), (expected_logs, table - 0.1 * tape.gradient(loss, table)))


@pytest.mark.parametrize("loss_class", LOSSES)
def test_loss_accepts_labels_with_mask_and_passes_check_loss(loss_class):
    scores = f32(np.random.default_rng(0).normal(size=GRADES.shape))
    loss, y_true = tfw.losses.get(loss_class(reduction="sum")), {"labels": GRADES, "mask": VALID}
    close(loss(y_true, scores, VALID), loss_class(reduction="sum")(y_true, scores))
    tfw.testing.check_loss(loss, GRADES, scores, VALID)
