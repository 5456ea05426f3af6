"""A loss on a nest of sequence outputs does not depend on the padding."""

import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests.helpers import NAN, close, f32
from tests.training.stepping import EAGER, GRAPH, compiled, each_way, step, weights_of

IDS = np.array([[1, 2, 0, 0], [3, 0, 0, 0], [4, 5, 6, 0], [1, 1, 0, 0]], "int32")
rng = np.random.default_rng(0)
TOKEN_LABELS, POOLED_LABELS = f32(rng.normal(size=(4, 4, 3))), f32(rng.normal(size=(4, 4)))


def make_builder(line, mask_zero=True, pooled_width=None):
    def build():
        ids = line.Input([None], dtype="int32")
        hidden = line.layers.Embedding(9, 4, mask_zero=mask_zero)(ids)
        second = line.layers.GlobalAveragePooling1D()(hidden) if pooled_width else hidden
        first = line.layers.Dense(3, name="first")(hidden)
        second = line.layers.Dense(pooled_width or 3, name="second")(second)
        return line.Model(ids, {"pair": [first, second]})

    return build


def pad(x, count, value=0):
    return np.pad(x, [(0, 0), (0, count), *[(0, 0)] * (x.ndim - 2)], constant_values=value)


def compute_pair_error(y_true, y_pred, mask):
    token_error = tf.reduce_mean((y_true[0] - y_pred[0]) ** 2, -1)
    return token_error + tf.reduce_mean((y_true[1] - y_pred[1]) ** 2, -1)[:, None]


@each_way(EAGER, GRAPH)
@pytest.mark.parametrize("padding_mask", [None, lambda x: x != 0], ids=["padded", "truncated"])
def test_pooled_output_as_wide_as_sequence_is_not_masked(line, way, padding_mask):
    build = make_builder(line, pooled_width=IDS.shape[1])
    model = compiled(line, build, way, {"pair": compute_pair_error}, padding_mask=padding_mask)
    tokens, pooled = (np.float64(x) for x in model(IDS)["pair"])
    errors = ((TOKEN_LABELS - tokens) ** 2).mean(-1)
    errors += ((POOLED_LABELS - pooled) ** 2).mean(-1, keepdims=True)
    labels = np.where(IDS[..., None] != 0, TOKEN_LABELS, NAN)
    logs, weights = step(model, IDS, {"pair": [labels, POOLED_LABELS]})
    close(logs["loss"], errors[IDS != 0].mean())

    longer = compiled(line, build, EAGER, {"pair": compute_pair_error})
    close(weights, step(longer, pad(IDS, 1), {"pair": [pad(labels, 1), POOLED_LABELS]})[1])


@pytest.mark.parametrize("padding_mask", [None, lambda x: x != 0], ids=["padded", "truncated"])
def test_metrics_skip_labels_that_shared_loss_ignores(line, padding_mask):
    loss = tfw.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
    model = compiled(
        line,
        make_builder(line, mask_zero=False),
        EAGER,
        {"pair": loss},
        metrics={"pair": [[line.metrics.SparseCategoricalAccuracy(name=x)] for x in "ab"]},
        padding_mask=padding_mask,
    )
    labels = np.where(IDS != 0, IDS % 3, -1)
    expected = [(np.argmax(x, -1) == labels)[IDS != 0].mean() for x in model(IDS)["pair"]]
    y = {"pair": [pad(labels, 4, -1)] * 2}
    logs = model.evaluate(pad(IDS, 4), y, verbose=0, return_dict=True)
    close([next(v for name, v in logs.items() if name[-1] == x) for x in "ab"], expected)


@each_way(EAGER, GRAPH)
def test_stacked_loss_counts_dropped_examples_under_truncation(line, way):
    loss = {"pair": tfw.losses.MeanSquaredError(reduction="sum_over_batch_size")}
    data = IDS, {"pair": [TOKEN_LABELS] * 2}, f32([1, 0, 1, 1])
    truncated = compiled(line, make_builder(line), way, loss, padding_mask=lambda x: x != 0)
    logs, weights = step(truncated, *data)
    expected_logs, expected_weights = step(compiled(line, make_builder(line), EAGER, loss), *data)
    close((logs["loss"], weights), (expected_logs["loss"], expected_weights))


def test_zero_loss_weight_gives_each_output_a_zero_gradient(line):
    """Weight decay skips a variable whose gradient is None."""
    model = compiled(
        line,
        make_builder(line),
        EAGER,
        {"pair": "mse"},
        loss_weights={"pair": 0.0},
        optimizer=line.optimizers.AdamW(0.1, weight_decay=1.0),
    )
    expected = tuple(0.9 * x for x in weights_of(model))
    close(step(model, IDS, {"pair": [TOKEN_LABELS] * 2})[1], expected)
