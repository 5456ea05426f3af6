"""The Keras layer and its callback."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests.helpers import NAN, close, events, f32, mirrored
from tests.processes import python

X = f32(np.random.default_rng(0).normal(5000, 2, (7, 3, 2)))
ROWS = X.reshape(-1, 2).astype(float)
EXPECTED = (X - ROWS.mean(0)) / ROWS.std(0, ddof=1)


def build(line, ours, **options):
    layer = ours.StreamingNormalization(name="sensors", **options)
    model = line.Sequential([line.Input((3, 2)), layer, line.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model, layer


def fit(model, **options):
    model.fit(X, X[..., :1] * 0, batch_size=4, verbose=0, **options)


@pytest.mark.parametrize(("policy", "replicas"), [("float32", 2), ("mixed_bfloat16", 1)])
def test_updates_in_training_only(line, ours, policy, replicas):
    line.mixed_precision.set_global_policy(policy)
    with mirrored(replicas).scope():
        model, layer = build(line, ours)
    fit(model, validation_data=(X + 9, X[..., :1]))
    model.predict(X + 9, verbose=0)
    close((layer.normalizer.count, layer.normalizer.variance), ([21, 21], ROWS.var(0, ddof=1)))
    assert layer(X).dtype == layer.compute_dtype
    close(layer(X), EXPECTED, 1e-5 if policy == "float32" else 1e-2)


def test_not_trainable(line, ours):
    model, layer = build(line, ours, trainable=False)
    layer.adapt(X, verbose=False)
    fit(model)
    close(layer.normalizer.count, [21, 21])


def test_masks(line, ours):
    layer = ours.StreamingNormalization()
    model = line.Sequential([line.Input((3, 1)), line.layers.Masking(-1.0), layer])
    result = model(f32([[[1], [3], [-1]], [[5], [-1], [-1]]]), training=True)
    close(result[..., 0], [[-1, 0, 0], [1, 0, 0]])
    close(result._keras_mask, [[1, 1, 0], [1, 0, 0]])
    close(
        layer(f32([[[7], [NAN], [NAN]]]), mask=tf.constant([[True, False, False]])),
        [[[2], [0], [0]]],
    )


def test_ragged_input_and_missing_values(line, ours):
    layer = ours.StreamingNormalization(fill_missing=True)
    result = layer(
        tf.ragged.constant([[[1.0], [NAN], [3.0]], [[5.0]]], ragged_rank=1), training=True
    )
    assert result.to_list() == [[[-1], [0], [0]], [[1]]]


@pytest.mark.parametrize(("axis", "pooled"), [(None, (0, 1, 2)), (1, (0, 2)), ((1, 2), (0,))])
@pytest.mark.parametrize(
    "wrap",
    [
        np.ndarray.tolist,
        lambda x: tf.data.Dataset.from_tensor_slices(x).batch(3),
        lambda x: iter(np.array_split(x, 3)),
    ],
)
def test_axis_and_adapt(ours, axis, pooled, wrap):
    layer, x = ours.StreamingNormalization(axis), X.astype(float)
    layer.adapt(wrap(X), verbose=False)
    close(layer(X), (x - x.mean(pooled, keepdims=True)) / x.std(pooled, ddof=1, keepdims=True))


@pytest.mark.parametrize(
    "wrap", [np.asarray, lambda x: tf.data.Dataset.from_tensor_slices(x).batch(3)]
)
def test_adapt_moves_weights_with_their_axes(ours, wrap):
    layer = ours.StreamingNormalization(axis=1)
    layer.adapt(wrap(X), wrap(np.tile([0, 1, 1], (7, 1))), verbose=False)
    close(layer.normalizer.count, [0, 14, 14])


def read_once(shape):
    stream = iter(np.split(X, [4]))
    return tf.data.Dataset.from_generator(lambda: stream, output_signature=tf.TensorSpec(shape))


@pytest.mark.parametrize("shape", [[None, 3, 2], [None, None, 2], [None] * 3, None], ids=str)
def test_adapt_loses_no_batch_of_a_stream(ours, shape):
    layer = ours.StreamingNormalization()
    layer.adapt(read_once(shape))
    close(layer.normalizer.mean, ROWS.mean(0))
    close(layer.normalizer.count, [len(ROWS)] * 2)


def test_adapt_builds_from_a_distributed_stream_without_reading_it(ours):
    strategy = mirrored(2)
    with strategy.scope():
        layer = ours.StreamingNormalization()
        with pytest.raises(ValueError, match="of known feature sizes"):
            layer.adapt(strategy.experimental_distribute_dataset(read_once([None] * 3)))
        layer.adapt(strategy.experimental_distribute_dataset(read_once([None, None, 2])))
    close(layer.normalizer.mean, ROWS.mean(0))
    close(layer.normalizer.count, [len(ROWS)] * 2)


def test_adapt_refuses_an_endless_dataset_of_unknown_shape(ours):
    endless = tf.data.Dataset.from_tensors(X).repeat()
    hidden = endless.map(lambda x: tf.compat.v1.placeholder_with_default(x, None))
    with pytest.raises(ValueError, match="must be finite"):
        ours.StreamingNormalization().adapt(hidden)


def test_adapt_cannot_build_from_no_batches(ours):
    with pytest.raises(ValueError, match="`data` must be one batch or more"):
        ours.StreamingNormalization().adapt(iter([]))


def test_bad_arguments(ours):
    for mistake, match in [
        (lambda: ours.StreamingNormalization(decay=2), "`decay` must be"),
        (lambda: ours.StreamingNormalization(3).build((None, 2)), "`axis` must be"),
        (lambda: ours.StreamingNormalization().build((None, None)), "of known size"),
        (
            lambda: ours.StreamingNormalization().adapt(tf.data.Dataset.from_tensors((X, X))),
            "labels",
        ),
        (lambda: ours.NormalizerSummary("logs", "often"), "`update_freq` must be"),
    ]:
        with pytest.raises(ValueError, match=match):
            mistake()


LOAD = """
import sys
import numpy as np, tensorflow as tf
import tfweighted as tfw
line, folder = __import__(sys.argv[1]), sys.argv[2]
x = np.load(f"{folder}/x.npy")

whole = line.models.load_model(f"{folder}/model.keras")
weights, checkpoint = (line.Sequential.from_config(whole.get_config()) for _ in range(2))
for model in weights, checkpoint:
    if not model.built:
        model.build_from_config({"input_shape": (None, 3, 2)})
weights.load_weights(f"{folder}/model.weights.h5")
tf.train.Checkpoint(model=checkpoint).read(f"{folder}/checkpoint").assert_existing_objects_matched()
models = [whole, weights, checkpoint]
assert all(m.layers[0].normalizer.frozen and m.layers[0].normalizer.count[0] == 21 for m in models)
exported = tf.saved_model.load(f"{folder}/exported")
np.save(f"{folder}/results", [m(x) for m in [*models, exported.serve]])
"""


def test_state_survives_every_format(line, ours, tmp_path):
    layer = ours.StreamingNormalization(clip=1.5)
    model = line.Sequential([line.Input((3, 2)), layer])
    model(X, training=True)
    layer.normalizer.freeze()
    np.save(tmp_path / "x", X)
    model.save(tmp_path / "model.keras")
    model.save_weights(str(tmp_path / "model.weights.h5"))
    tf.train.Checkpoint(model=model).write(str(tmp_path / "checkpoint"))
    model.export(str(tmp_path / "exported"))
    python("-c", LOAD, line.__name__, tmp_path)
    close(np.load(tmp_path / "results.npy"), [EXPECTED.clip(-1.5, 1.5)] * 4)


@pytest.mark.parametrize(
    ("replicas", "frequency", "counts"), [(2, "epoch", {0: 21, 1: 42}), (1, 3, {3: 33})]
)
def test_the_callback_reports_nested_layers(line, ours, tmp_path, replicas, frequency, counts):
    with mirrored(replicas).scope():
        second = ours.StreamingNormalization(name="second")
        model = line.Sequential([line.Input((3, 2)), build(line, ours)[0], second])
        model.compile("sgd", "mse")
    fit(model, epochs=2, callbacks=[ours.NormalizerSummary(tmp_path, frequency)])
    found = events(tmp_path)
    for name in "sensors", "second":
        assert [(step, x) for step, _, x in found[f"{name}/count"]] == list(counts.items())
        assert found[f"{name}/mean"][0][1] == "histograms"


@pytest.mark.parametrize(("replicas", "eagerly"), [(1, True), (2, False)])
def test_micro_batches_find_a_layer_that_build_creates(line, ours, replicas, eagerly):
    class Lazy(ours.Model):
        def build(self, shape):
            self.normalize = ours.StreamingNormalization()

        def call(self, x, training=False):
            return self.normalize(x, training=training)

    with mirrored(replicas).scope():
        model = Lazy()
        model.compile("sgd", "mae", micro_batches=2, run_eagerly=eagerly)
    close(model.fit(X, 0 * X, verbose=0).history["loss"], [abs(EXPECTED).mean()])
    close(model.normalize.normalizer.count, [21, 21])


def test_dict_inputs(line, ours, tmp_path):
    x = {"m/s": X, "age": X[:, 0, 0], "id": np.arange(7, dtype="int32")}
    inputs = {
        key: line.Input(value.shape[1:], dtype=value.dtype.name, name=key.replace("/", ""))
        for key, value in x.items()
    }
    layer = ours.StreamingNormalization({"m/s": -1, "age": None})
    model = line.Model(inputs, layer(inputs))
    age = x["age"].astype(float)
    expected = {"m/s": EXPECTED, "age": (age - age.mean()) / age.std(ddof=1), "id": x["id"]}
    close(model(x, training=True), expected)
    model.save(tmp_path / "model.keras")
    close(line.models.load_model(tmp_path / "model.keras")(x), expected)

    for data in x, tf.data.Dataset.from_tensor_slices(x).batch(3):
        layer = ours.StreamingNormalization(1)
        layer.adapt(data, verbose=False)
        close(layer.normalizer.mean, {"m/s": X.mean((0, 2), float), "age": age.mean(), "id": 3})


def test_an_inverted_layer_learns_from_adapt_alone(line, ours):
    line.mixed_precision.set_global_policy("mixed_bfloat16")
    layer = ours.StreamingNormalization(invert=True, ddof=0)
    layer.adapt(X, verbose=False)
    close(layer(f32([[[50, -1]]]), training=True), [[ROWS.mean(0) + [50, -1] * ROWS.std(0)]])
    close(layer.normalizer.count, [21, 21])


def test_a_half_precision_model_without_an_input(line, ours, mode):
    line.mixed_precision.set_global_policy("mixed_bfloat16")

    class Model(line.Model):
        def __init__(self):
            super().__init__()
            self.normalize = ours.StreamingNormalization()

        def call(self, x, training=False):
            return self.normalize(x, training=training)

    for model in Model(), line.Sequential([ours.StreamingNormalization()]):
        model(X)
        close(mode(lambda x, model=model: model(x, training=True))(X), EXPECTED, 1e-2)


def holding(line):
    class Holder(line.layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.normalizers = [tfw.StreamingNormalize(X[0, 0], name="held")]
            self.scaler = tfw.ReturnScaler(2)

        def call(self, x, training=False):
            if training:
                self.normalizers[0].update(x)
            return self.normalizers[0].transform(x)

    model = line.Sequential([line.Input((3, 2)), Holder(name="holder"), line.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def test_a_normaliser_that_a_layer_holds_is_among_its_weights(line, ours, tmp_path):
    online, target, loaded = (holding(line) for _ in range(3))
    online.layers[0].scaler([1.0, 3.0], [0, 0])
    fit(online, callbacks=[ours.NormalizerSummary(tmp_path, feature_names={"held": ["x", "y"]})])
    assert {"held/shift/y", "returns/count"} <= set(events(tmp_path))
    assert line is not keras or all(x.path for x in online.weights)
    online.summary(print_fn=lambda *_, **__: None)
    online.save_weights(path := str(tmp_path / "model.weights.h5"))
    loaded.load_weights(path)
    target.set_weights(online.get_weights())
    for model in target, loaded:
        scaler = model.layers[0].scaler
        close((model.layers[0](X), scaler.returns, scaler.normalizer.mean), (EXPECTED, [1, 3], 2))


def test_the_callback_counts_batches_and_not_executions(line, ours, tmp_path):
    model = line.Sequential([line.Input([1]), ours.StreamingNormalization(), line.layers.Dense(1)])
    model.compile("sgd", "mse", steps_per_execution=2)
    x, callback = np.ones([4, 1]), ours.NormalizerSummary(tmp_path, 4)
    model.fit(x, x, batch_size=1, epochs=2, callbacks=[callback], verbose=0)
    assert [len(written) for written in events(tmp_path).values()][:1] == [2]
