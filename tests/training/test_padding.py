"""`padding_mask` gives the update of the uncut run, or an error that names the cause."""

import itertools

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

import tfweighted as tfw
from tests import modes
from tests.helpers import close, cut, f32, mirrored, on_replicas
from tests.training.stepping import EAGER, Way, compiled, each_way, seeded, weights_of
from tfweighted import losses
from tfweighted._microbatch import boundaries

WIDTH, WORDS = 16, 5
PARTS = Way(1, 3, "eager")


def text(lengths, width=WIDTH, seed=0):
    ids = np.random.default_rng(seed).integers(1, WORDS, (len(lengths), width), np.int32)
    return ids * (np.arange(width) < np.array(lengths)[:, None])


IDS = text([2, 16, 5, 1, 3, 9, 2])
W = f32(IDS != 0)


def is_token(x):
    return x != 0


def token_loss(**options):
    return losses.SparseCategoricalCrossentropy(from_logits=True, **options)


def network(line, pooled=False, masks=True, seen=None, head=None, dropout=0.0):
    class Attend(line.layers.Layer):
        def call(self, x, ids):
            if seen is not None:
                seen.append(tuple(ids.shape))
            scores = tf.matmul(x, x, transpose_b=True)
            scores = tf.where((ids != 0)[:, None], scores, -1e9) if masks else scores
            mixed = tf.nn.softmax(scores) @ x
            return mixed[:, 0] if pooled else mixed

    def build():
        ids = line.Input([None], dtype="int32")
        hidden = Attend()(line.layers.Embedding(WORDS, 3)(ids), ids)
        hidden = line.layers.Dropout(dropout)(hidden, training=True) if dropout else hidden
        return line.Model(ids, (head or line.layers.Dense)(WORDS)(hidden))

    return build


def run(model, x, y, w=None):
    """Trains on batches of a size that the graph does not know, and evaluates."""
    rows = len(tf.nest.flatten(x)[0])
    data = tf.data.Dataset.from_tensor_slices((x, y) if w is None else (x, y, w)).batch(rows)
    history = model.fit(data, verbose=0, shuffle=False).history
    logs = model.evaluate(data, verbose=0, return_dict=True)
    return {name: x for name, (x,) in history.items()}, weights_of(model), logs


def assert_as_uncut(line, build, way, data, padding_mask=is_token, **options):
    trimmed = compiled(line, build, way, padding_mask=padding_mask, **options)
    close(run(trimmed, *data), run(compiled(line, build, EAGER, **options), *data))


@hypothesis.settings(max_examples=8)
@hypothesis.given(
    lengths=st.lists(st.integers(0, WIDTH), min_size=1, max_size=9),
    parts=st.integers(1, 5),
    pooled=st.booleans(),
    by_weight=st.booleans(),
    reduction=st.sampled_from(["sum_by_nonzero_weights", "mean_per_example", "sum"]),
)
def test_any_lengths(line, lengths, parts, pooled, by_weight, reduction):
    x = text(lengths)
    w = f32(x != 0) * f32(1 + np.arange(len(x)))[:, None] if by_weight else None
    y, w = (x[:, 0], w if w is None else w[:, 0]) if pooled else (np.roll(x, 1, 0) | 1, w)
    y = y % WORDS if pooled else np.where(x != 0, y % WORDS, -1)
    loss = token_loss(reduction=reduction, ignore_class=None if by_weight else -1)
    way, build = Way(1, parts, "eager"), network(line, pooled)
    assert_as_uncut(line, build, way, (x, y, w), loss=loss, metrics=["accuracy"])


@pytest.mark.slow
@each_way(Way(1, 3), Way(1, 3, "xla"), Way(2, 2), Way(2, 2, "eager"))
def test_modes_and_replicas(line, way):
    options = {"loss": token_loss(), "metrics": ["accuracy"]}
    assert_as_uncut(line, network(line), way, (IDS, IDS, W), **options)


def test_the_network_sees_little_padding(line):
    seen = []
    model = compiled(line, network(line, seen=seen), PARTS, token_loss(), padding_mask=is_token)
    seen.clear()
    model.train_on_batch(IDS, IDS, W)
    assert seen[-6:] == [(1, 16), (1, 16), (1, 1), (1, 16), (2, 9), (4, 3)]
    for _ in range(3):
        seen.clear()
        model.train_on_batch(IDS, IDS, W)
    assert len(seen) == 3


@hypothesis.given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=7),
    st.integers(2, 4),
)
def test_the_cuts_are_those_of_the_least_work(rows, parts):
    lengths = np.int32(sorted(rows, key=sum, reverse=True))

    def work(edges):
        sizes = [
            (b - a) * lengths[a:b].max(0, initial=0).sum() for a, b in itertools.pairwise(edges)
        ]
        return sum(sizes) if max(sizes) <= -(-len(rows) // parts) * 18 else np.inf

    every = itertools.combinations_with_replacement(range(len(rows) + 1), parts - 1)
    least = min(work([0, *inner, len(rows)]) for inner in every)
    assert work(boundaries.find_boundaries(tf.constant(lengths.T), [9, 9], parts).numpy()) == least


@pytest.mark.parametrize(("rows", "parts"), [(1000, 7), (300, 100), (0, 4)])
def test_full_rows_are_cut_equally(rows, parts):
    sizes = np.diff(boundaries.find_boundaries(tf.fill([1, rows], 50), [50], parts))
    assert (sizes.sum(), sizes.max()) == (rows, -(-rows // parts))


@each_way(PARTS, Way(1, 2))
def test_an_encoder_and_a_decoder_with_features_and_two_outputs(line, way):
    class Join(line.layers.Layer):
        def call(self, source, ids, target, features):
            summary = tf.reduce_sum(tf.where((ids != 0)[..., None], source, 0), 1)
            return target + summary[:, None], summary + features[:, :3] + features[:, -3:]

    def build():
        x = {name: line.Input([None], name=name, dtype="int32") for name in ("source", "target")}
        x["features"], embed = line.Input([WIDTH], name="features"), line.layers.Embedding(WORDS, 3)
        join = Join(name="score")
        tokens, whole = join(embed(x["source"]), x["source"], embed(x["target"]), x["features"])
        return line.Model(
            x, {"next": line.layers.Dense(WORDS, name="next")(tokens), "score": whole}
        )

    target = text([4, 1, 12, 2, 2, 3, 7], seed=1)
    x = {"source": IDS, "target": target, "features": f32(text([WIDTH] * 7)) / 4}
    y = {"next": target, "score": W[:, :3]}
    assert_as_uncut(
        *(line, build, way, (x, y)),
        lambda x: {name: x[name] != 0 for name in ("source", "target")},
        loss={"next": token_loss(ignore_class=0), "score": "mse"},
    )


@pytest.mark.parametrize("nest", [tuple, lambda x: dict(zip(["ids", "extra"], x, strict=True))])
def test_features_that_are_as_wide_as_the_mask(line, nest):
    def build():
        x = line.Input([None], dtype="int32"), line.Input([WIDTH])
        extra = line.layers.Reshape([1, WORDS])(line.layers.Dense(WORDS)(x[1]))
        return line.Model(nest(x), line.layers.Embedding(WORDS, WORDS)(x[0]) + extra)

    def mask(x):
        return is_token(x["ids"] if isinstance(x, dict) else x[0])

    data = nest([IDS, f32(text([WIDTH] * 7))]), IDS, W
    assert_as_uncut(line, build, PARTS, data, mask, loss=token_loss())


@each_way(PARTS, Way(1, 2))
def test_features_as_wide_as_the_mask_that_no_input_declares(line, way):
    class Model(line.Model):
        def __init__(self):
            super().__init__()
            self.embed, self.dense = line.layers.Embedding(WORDS, WORDS), line.layers.Dense(WORDS)

        def call(self, x):
            return self.embed(x["ids"]) * x["scale"][..., None] + self.dense(x["extra"])[:, None]

    x = {"ids": IDS, "scale": W / 2, "extra": f32(text([WIDTH] * 7))}

    def build():
        model = Model()
        model(tf.nest.map_structure(tf.constant, x))
        return model

    model = compiled(line, build, way, token_loss(), padding_mask=lambda x: is_token(x["ids"]))
    with pytest.raises(ValueError, match="as wide as its mask"):
        model.train_on_batch(x, IDS, W)

    def masks(x):
        return dict.fromkeys(["ids", "scale"], is_token(x["ids"]))

    assert_as_uncut(line, build, way, (x, IDS, W), masks, loss=token_loss())


@each_way(PARTS, Way(1, 2))
def test_several_float_sequences_under_one_mask(line, way):
    class Model(line.Model):
        def __init__(self):
            super().__init__()
            self.dense = line.layers.Dense(WORDS)

        def call(self, x):
            return self.dense(tf.stack(x, -1))

    x = tf.constant(f32(IDS)), tf.constant(W / 2)

    def build():
        model = Model()
        model(x)
        return model

    assert_as_uncut(line, build, way, (x, IDS, W), lambda x: x[0] != 0, loss=token_loss())


@pytest.mark.slow
def test_the_fused_head_and_absent_rows_that_count(line, ours):
    build, y = network(line, head=ours.VocabularyHead), np.where(IDS != 0, IDS, -1)
    loss = token_loss(ignore_class=-1, reduction="sum_over_batch_size")
    assert_as_uncut(line, build, Way(1, 2), (IDS, y, f32([1, 0, 2, 0, 1, 1, 1])), loss=loss)


def masked_network(line, ours):
    def build():
        layers = [line.layers.Masking(), ours.StreamingNormalization(), line.layers.Dense(WORDS)]
        return line.Sequential([line.Input([None, 2]), *layers])

    return build


@pytest.mark.parametrize("loss", [token_loss(), losses.CTC()], ids=lambda x: x.name)
def test_a_keras_mask_and_a_normaliser(line, ours, loss):
    x = f32(np.stack([IDS, IDS**2], -1))
    y = np.pad(IDS[:, :1], [[0, 0], [0, WIDTH - 1]]) if isinstance(loss, losses.CTC) else IDS
    assert_as_uncut(
        line, masked_network(line, ours), PARTS, (x, y), lambda x: x[..., 0] != 0, loss=loss
    )


def test_a_scalar_of_the_users_own(line):
    class Model(line.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight):
            return tf.sqrt(token_loss(ignore_class=0)(y["ids"], y_pred))

    def build():
        return Model([line.Input([None], dtype="int32"), line.layers.Embedding(WORDS, WORDS)])

    assert_as_uncut(line, build, PARTS, (IDS, {"ids": IDS, "other": W[:, 0]}), loss=None)


def test_only_trailing_padding_is_cut(line):
    x = IDS[:, ::-1].copy()
    x[:3, -4:] = 0
    assert_as_uncut(line, network(line), PARTS, (x, x, f32(x != 0)), loss=token_loss())


@each_way(PARTS, Way(1, 3, "xla"))
def test_a_counted_label_beyond_the_mask(line, way):
    model = compiled(line, network(line), way, token_loss(), padding_mask=is_token)
    x, w = IDS[:6], W[:6].copy()
    model.train_on_batch(x, x, w)
    before, w[0, -1] = weights_of(model), 1
    with pytest.raises(tf.errors.InvalidArgumentError, match="would cut off a position"):
        model.train_on_batch(x, x, w)
    close(weights_of(model), before, 0)


@each_way(PARTS, Way(1, 3))
def test_a_model_that_reads_its_padding(line, way):
    model = compiled(line, network(line, masks=False), way, token_loss(), padding_mask=is_token)
    model.train_on_batch(IDS[1:2], IDS[1:2], W[1:2])
    before = weights_of(model)
    for _ in range(2):
        with pytest.raises(tf.errors.InvalidArgumentError, match="reads the padding"):
            model.train_on_batch(IDS, IDS, W)
    close(weights_of(model), before, 0)


@pytest.mark.parametrize(
    ("padding_mask", "match"),
    [
        (lambda x: x, "bool `.batch, length.` mask.*int32"),
        (lambda x: x[:, 0] != 0, "bool `.batch, length.` mask"),
        (lambda x: x[:, 1:] != 0, "the first two axes of a dense input"),
        (lambda x: x[1:] != 0, "the first two axes of a dense input"),
        (lambda x: {"ids": x != 0}, "keyed by the inputs"),
        (lambda x: None, "no mask"),
        (IDS != 0, "must be a function"),
    ],
)
def test_a_wrong_mask(line, padding_mask, match):
    with pytest.raises(ValueError, match=match):
        model = compiled(line, network(line), PARTS, token_loss(), padding_mask=padding_mask)
        model.train_on_batch(IDS, IDS, W)


def test_a_fixed_length(line):
    def build():
        return line.Sequential([line.Input([WIDTH]), line.layers.Embedding(WORDS, WORDS)])

    with pytest.raises(ValueError, match="inputs of a fixed length"):
        compiled(line, build, PARTS, token_loss(), padding_mask=is_token).train_on_batch(IDS, IDS)


def test_a_registered_mask_is_saved(line, tmp_path):
    named = line.utils.register_keras_serializable("tests")(is_token)
    for given, expected in (named, named), (lambda x: x != 0, None):
        model = tfw.exact(line.Sequential([line.Input([None]), line.layers.Embedding(WORDS, 2)]))
        model.compile("sgd", "mse", padding_mask=given)
        model.save(tmp_path / "model.keras")
        loaded = line.models.load_model(tmp_path / "model.keras")
        assert loaded._exact_objective.cutting.padding_mask is expected


def loop(model, **options):
    def tally(batch):
        return token_loss().tally(batch[0], model(batch[0]), batch[1])

    def step(*data):
        value, gradients = tfw.accumulate_gradients(tally, data, model.trainable_weights, **options)
        return value, *map(tf.convert_to_tensor, gradients)

    return step


TRIMMING = {"micro_batches": 3, "padding_mask": lambda batch: batch[0] != 0}


@modes.each(modes.eager, modes.graph, modes.xla, modes.dynamic)
def test_a_custom_loop(mode):
    model = seeded(network(keras)())
    close(mode(loop(model, **TRIMMING))(IDS[:6], W[:6]), loop(model)(IDS[:6], W[:6]))


def test_a_custom_loop_on_uneven_replicas():
    with mirrored(3).scope():
        model = seeded(network(keras)())
    shares = on_replicas(loop(model, **TRIMMING), cut((IDS, W), [5, 0, 2]))
    close(tuple(map(sum, zip(*shares, strict=True))), loop(model)(IDS, W))


def test_a_custom_loop_that_reads_its_padding(mode):
    step = mode(loop(seeded(network(keras, masks=False)()), **TRIMMING))
    if mode is modes.xla:
        assert all(np.isnan(x).any() for x in step(IDS[:3], W[:3]))
    else:
        with pytest.raises(tf.errors.InvalidArgumentError, match="reads the padding"):
            step(IDS, W)


def test_dropout_does_not_hide_that_a_loop_reads_its_padding(line):
    with pytest.raises(tf.errors.InvalidArgumentError, match="reads the padding"):
        loop(seeded(network(line, masks=False, dropout=0.1)()), **TRIMMING)(IDS, W)


def test_a_metric_counts_no_extra_run():
    model, tokens = seeded(network(keras)()), tfw.keras.ConditionCount()

    def scalar(ids):
        tokens.update_state(ids != 0)
        return tf.sqrt(token_loss(ignore_class=0)(ids, model(ids)))

    tfw.accumulate_gradients(scalar, IDS, model.trainable_weights, 2, padding_mask=is_token)
    assert tokens.result() == W.sum()


LATE_READERS = {
    "once the biases move": lambda line: line.layers.Conv1D(2, 3, padding="same"),
    "in training": lambda line: line.layers.BatchNormalization(),
}


@pytest.mark.parametrize("name", LATE_READERS)
def test_a_layer_that_reads_its_padding_only_later(line, name):
    layers = [line.Input([None, 1]), line.layers.Dense(2), LATE_READERS[name](line)]
    model, x = tfw.exact(line.Sequential(layers)), f32(IDS[..., None])
    model.compile("sgd", "mse", padding_mask=lambda x: x[..., 0] != 0)
    with pytest.raises(tf.errors.InvalidArgumentError, match="reads the padding"):
        model.fit(x, np.tile(x, 2), sample_weight=W, epochs=3, verbose=0)


def test_an_output_of_a_derived_length(line):
    def build():
        layers = [line.layers.Embedding(WORDS, WORDS), line.layers.MaxPooling1D(padding="same")]
        return line.Sequential([line.Input([None]), *layers])

    model = compiled(line, build, PARTS, token_loss(ignore_class=0), padding_mask=is_token)
    with pytest.raises(ValueError, match="Under `padding_mask`, the output"):
        model.train_on_batch(IDS, IDS[:, ::2])
