"""Dice and Tversky on real maps: void pixels, classes, channel orders and the whole batch."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special

import tfweighted as tfw
from tests import modes, oracles
from tests.helpers import IS_NEWEST_KERAS, NAN, close, cut, f32, on_replicas, refused, with_gradient
from tfweighted import losses


def maps(*shape):
    rng = np.random.default_rng(0)
    return np.uint8(rng.integers(shape[-1], size=shape[:-1])), f32(rng.normal(size=shape))


IDS, LOGITS = maps(4, 3, 2, 3)
MASKS, CHANCES = f32(np.eye(3)[IDS]), special.softmax(LOGITS, -1)


@pytest.mark.parametrize("shape", [(3, 3, 2, 3), (2, 2, 3, 2, 3)], ids=["2-D", "3-D"])
@pytest.mark.parametrize("axis", [-1, 1], ids=["channels last", "channels first"])
def test_void_pixels_and_class_weights(mode, shape, axis):
    ids, logits = maps(*shape)
    is_void = np.random.default_rng(1).random(ids.shape) < 0.3
    is_void[-1] = True
    options = {"from_logits": True, "alpha": 0.3, "beta": 0.7, "smooth": 0.5}

    def value(p):
        scores = oracles.sparse_tversky(ids, p, weights=~is_void[..., None], **options)
        return (scores[:-1] * [1, 0, 4]).sum() / (2 * len(scores[:-1]))

    loss = losses.SparseTversky(axis=axis, ignore_class=255, class_weight={1: 0, 2: 4}, **options)
    spoiled = np.moveaxis(f32(np.where(is_void[..., None], NAN, logits)), -1, axis)
    result, gradient = mode(with_gradient(loss))(np.where(is_void, np.uint8(255), ids), spoiled)
    close(
        (result, np.moveaxis(gradient, axis, -1)), (value(logits), oracles.gradient(value, logits))
    )


def test_class_weights_do_not_cancel_beside_a_void_mask():
    loss, p = losses.SparseDice(class_weight=[1, 10], ignore_class=255), [[[0.8, 0.2], [0.6, 0.4]]]
    close(loss([[0, 1]], p), 8 / 3)
    close(loss([[0, 1]], p, [[1, 1]]), 8 / 3)


def test_an_ignored_class_gets_no_score():
    scores = losses.SparseDice(ignore_class=0, reduction="none")(
        [[0, 1]], [[[0.8, 0.2], [0.4, 0.6]]]
    )
    close(scores, [[0, 0.25]])
    close(losses.SparseDice(ignore_class=0)([[0, 1]], [[[0.8, 0.2], [0.4, 0.6]]]), 0.25)


@pytest.mark.parametrize("whole_batch", [False, True])
def test_an_empty_mask(mode, whole_batch):
    run, empty = mode(with_gradient(losses.Dice(whole_batch=whole_batch))), f32([[0, 0]])
    close(run(empty, empty), (0, empty))
    close(run(empty, empty + 1e-20)[0], 1)


def test_dense_logits_and_smoothing(mode):
    options = {"from_logits": True, "smooth": 1.0, "alpha": 0.2}

    def value(p):
        return oracles.tversky(MASKS, p, **options).mean()

    actual = mode(with_gradient(losses.Tversky(**options)))(MASKS, LOGITS)
    close(actual, (value(LOGITS), oracles.gradient(value, LOGITS)))


@pytest.mark.parametrize(
    ("name", "options"), [("Dice", {}), ("Tversky", {"alpha": 0.3, "beta": 0.8})]
)
@modes.each(*modes.USER_MODES, modes.eager_compiled)
def test_the_whole_batch_is_kerass_under_any_cut(mode, name, options):
    # Keras before 3.16 has `alpha` and `beta` the wrong way round.
    stock = (
        options if IS_NEWEST_KERAS else dict(zip(options, reversed(options.values()), strict=True))
    )
    expected = modes.eager(with_gradient(getattr(keras.losses, name)(**stock)))(MASKS, CHANCES)
    dense = getattr(losses, name)(whole_batch=True, **options)
    close(mode(with_gradient(dense))(MASKS, CHANCES), expected)
    if mode is modes.eager:
        sparse = getattr(losses, f"Sparse{name}")(whole_batch=True, **options)
        close(modes.eager(with_gradient(sparse))(IDS, CHANCES), expected)
        shares = on_replicas(with_gradient(dense), cut((MASKS, CHANCES), [3, 0, 1]))
        values, gradients = zip(*shares, strict=True)
        close((sum(values), np.concatenate(gradients)), expected)


def test_the_whole_batch_is_smoothed_once_and_weighs_inside_its_sums():
    w = f32([2, 0, 1, 1])
    loss = losses.SparseDice(smooth=3.0, whole_batch=True, class_weight=[1, 2, 0])
    weights = w[:, None, None, None] * [1, 2, 0]
    close(
        loss(IDS, CHANCES, w),
        oracles.tversky(MASKS[None], CHANCES[None], weights=weights, smooth=3)[0],
    )
    tfw.testing.check_loss(loss, IDS, CHANCES, w)
    tfw.testing.check_loss(losses.Dice(smooth=3.0, whole_batch=True), MASKS, CHANCES, w)


@pytest.mark.parametrize("stock", [keras.losses.Tversky(0.3, 0.8), "dice"], ids=["object", "name"])
def test_an_exact_model_takes_kerass_own(stock):
    found = []
    for models, options in (keras, {}), (tfw.keras, {"micro_batches": 3}):
        dense = keras.layers.Dense(3, "softmax", kernel_initializer="identity")
        model = models.Sequential([keras.Input((3, 2, 3)), dense])
        model.compile(keras.optimizers.SGD(1.0), stock, **options)
        found.append((model.train_on_batch(LOGITS, MASKS), *model.get_weights()))
    close(*found)


def test_bad_input(mode):
    refused(mode, losses.SparseDice(True), IDS + 1, LOGITS, match="out of range")
    refused(mode, losses.SparseDice(whole_batch=True), IDS, LOGITS, match="from_logits=True")


def test_bad_options():
    whole = losses.Dice(whole_batch=True)
    for mistake, match in [
        (lambda: losses.Dice(smooth=-1), "`smooth` must be"),
        (lambda: losses.Dice(whole_batch=True, axis=1), "`axis` must be None"),
        (
            lambda: losses.SparseDice(whole_batch=True, reduction="none"),
            "`reduction` must be a mean",
        ),
        (lambda: whole(MASKS, CHANCES, denominator=1), "`denominator` must be None"),
        (lambda: losses.SparseDice()([0, 1], tf.eye(2)), "axes of pixels"),
    ]:
        with pytest.raises(ValueError, match=match):
            mistake()


@pytest.mark.usefixtures("strict_autograph")
def test_a_subclass_builds_on_the_scores_of_its_base(mode):
    class Squared(losses.SparseDice):
        def call(self, y_true, y_pred, mask):
            return super().call(y_true, y_pred, mask) ** 2

    y, p = np.array([[0, 1, 255]]), f32([[[0.8, 0.2], [0.6, 0.4], [NAN, NAN]]])
    close(mode(Squared(class_weight=[1, 10], ignore_class=255))(y, p), (8 / 3) ** 2)
    with pytest.raises(ValueError, match="`whole_batch` must be False"):
        Squared(whole_batch=True)(y[:, :2], p[:, :2])


def test_only_the_weights_of_whole_scores_may_be_negative(mode):
    loss, y, p = losses.Dice(ignore_class=9), f32([[1, 1, 9]]), f32([[1, 0, 1]])
    close(mode(loss)(y, p, f32([-3])), -1)
    close(mode(loss)(y, p, f32([[1, 1, -1]])), 1 / 3)
    refused(mode, loss, y, p, f32([[-1, -1, 1]]), match="must not be negative")


@pytest.mark.parametrize("loss", [losses.Dice(), 1.0 * losses.Dice()], ids=["alone", "in a sum"])
def test_weights_per_example_beside_a_keras_mask_in_a_stock_model(line, loss):
    p, w = f32([[0.5, 0.25, 0], [1, 0, 0]])[..., None], f32([3, 1])
    y = np.ones_like(p)
    model = line.Sequential([line.Input([3, 1]), line.layers.Masking()])
    model.compile("sgd", loss)
    close(model.evaluate(p, y, sample_weight=w, verbose=0), 3 * (1 - 1.5 / 2.75) / 2)
