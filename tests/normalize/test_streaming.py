"""The normaliser's interface, on inputs whose answers can be worked out on paper."""

import collections
import copy
import functools

import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests import modes
from tests.helpers import INF, NAN, close, f32, refused


def stats(normalize):
    return normalize.count, normalize.mean, normalize.variance


def state(normalize):
    return [x.numpy().tolist() for x in normalize.variables]


def trained(values=(1.0, 3.0, 5.0), **options):
    """Mean 3 and standard deviation 2, by default."""
    normalize = tfw.StreamingNormalize(0.0, **options)
    normalize.update(f32(values))
    return normalize


def test_merge_formula(any_mode):
    normalize = tfw.StreamingNormalize(0.0)
    for batch in [1, 2], [], [3, 6]:
        any_mode(normalize.update)(f32(batch))
    close(stats(normalize), (4, 3, 14 / 3), 1e-12)


def test_missing_values_are_skipped_per_feature(any_mode):
    normalize = tfw.StreamingNormalize([0.0, 0.0])
    any_mode(normalize.update)(f32([[1, INF], [NAN, -INF], [3, 7]]))
    close((*stats(normalize), normalize.skipped), ([2, 1], [2, 7], [2, 0], [1, 2]))


@pytest.mark.parametrize("unit", [1, 1e-30])
def test_weights(mode, unit):
    normalize = tfw.StreamingNormalize(0.0)
    mode(normalize.update)(f32([0, 4, NAN]), unit * np.array([3, 1, 0]))
    close((*stats(normalize), normalize.skipped), (2, 1, 6, 0))


def test_forgetting(mode):
    normalize = tfw.StreamingNormalize(0.0, decay=0.5)
    for batch in [0], [], [NAN], [6]:
        mode(normalize.update)(f32(batch))
    close(stats(normalize), (2, 4, 16))


def test_freezing_holds_in_traced_functions(mode):
    normalize = tfw.StreamingNormalize(0.0)
    update = mode(normalize.update)
    update(f32([1, 3]))
    normalize.freeze()
    update(f32([100, 100]))
    normalize.merge(trained())
    close(stats(normalize), (2, 2, 2))
    with pytest.raises(RuntimeError, match="unfreeze"):
        normalize.adapt([1.0])
    normalize.unfreeze()
    update(f32([2, 2]))
    assert normalize.count == 4


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [2, -10]),
        ({"clip": None}, [2, -51.5]),
        ({"clip": 0}, [2, -51.5]),
        ({"center": False}, [3.5, -10]),
        ({"scale": False, "clip": 200}, [4, -103]),
        ({"epsilon": 12}, [1, -10]),
    ],
    ids=str,
)
@modes.each(modes.eager, modes.eager_compiled, modes.graph)
def test_transform_and_inverse(mode, options, expected):
    normalize = trained(**options)
    close(mode(normalize.transform)(f32([7, -100])), expected)
    close(mode(normalize.inverse)(f32(expected[0])), 7)


@pytest.mark.parametrize("values", [[], [5], [0.1] * 7, [0.3, np.nextafter(f32(0.3), 1)]], ids=str)
def test_features_without_spread_are_not_scaled(values):
    normalize = trained(values)
    close(normalize.transform(normalize.mean + 2), 2)


def test_gradients_pass_through_transform_but_not_update(any_mode):
    normalize = trained([1, 5])

    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            normalize.update(x[:1])
            y = normalize.transform(x)
        return tape.gradient(y, x)

    close(any_mode(gradient)(f32([3, 100])), [0.5, 0])


def test_non_finite_results(any_mode):
    refused(any_mode, trained().transform, f32([1, NAN]), match="fill_missing")
    close(any_mode(trained().transform)(f32([INF])), [10])
    for center, mean in (True, 0), (False, 1.5):
        fill = functools.partial(trained(center=center).transform, fill_missing=True)
        close(any_mode(fill)(f32([NAN])), [mean])
    with pytest.raises(tf.errors.InvalidArgumentError, match="inf"):
        trained(clip=None).transform(INF)


@pytest.mark.parametrize(
    ("given", "returned"),
    [(tf.uint8, tf.float32), (tf.int64, tf.float32)]
    + [(dtype, dtype) for dtype in (tf.float16, tf.bfloat16, tf.float64)],
)
def test_output_type(given, returned):
    for value in tf.constant(7, given), np.array(7, given.as_numpy_dtype):
        result = trained().transform(value)
        assert (result.dtype, float(result)) == (returned, 2)


def test_python_numbers_keep_their_digits():
    normalize = tfw.StreamingNormalize(0.0)
    normalize.update([1e9 + 1, 1e9 + 3, 1e9 + 5])
    result = normalize.transform(1e9 + 7)
    assert (result.dtype, result) == (tf.float32, 2)


def test_reset_merge_and_copy():
    normalize, other = trained([1, 2], decay=0.5), trained([3, 6])
    normalize.merge(other)
    close((stats(copy.deepcopy(normalize)), stats(other)), ((4, 3, 14 / 3), (2, 4.5, 4.5)))
    normalize.reset()
    assert state(normalize) == state(tfw.StreamingNormalize(0.0))


def test_state_is_float64_and_not_trainable():
    assert {(x.dtype, x.trainable) for x in trained().variables} == {(tf.float64, False)}


Pair = collections.namedtuple("Pair", ["left", "right"])
TEMPLATE = {"image": tf.TensorSpec([2, 2], tf.uint8), "pair": Pair(0.0, [0.0, 0.0])}
BATCH = {
    "image": np.arange(12, dtype=np.uint8).reshape(3, 2, 2),
    "pair": Pair(f32([1, 3, 9]), f32([[0, 1], [2, 5], [9, 9]])),
}


def test_nests(mode):
    normalize = tfw.StreamingNormalize(TEMPLATE)
    batch = tf.nest.map_structure(tf.constant, BATCH)
    mode(normalize.update)(batch, np.array([True, True, False]))
    close(normalize.mean, {"image": [[2, 3], [4, 5]], "pair": (2, [1, 3])})
    result = mode(normalize.transform)(batch)
    close(result["pair"].left, f32([-1, 1, 7]) / np.sqrt(2))
    close(normalize.inverse(result), BATCH)


def test_weights_per_leaf_and_per_feature():
    normalize = tfw.StreamingNormalize(TEMPLATE)
    normalize.update(BATCH, {"image": 0, "pair": (None, [[1, 0], [1, 1], [0, 0]])})
    close(normalize.count, {"image": np.zeros((2, 2)), "pair": (3, [2, 1])})


@pytest.mark.parametrize("mode", [modes.eager, modes.graph], ids=lambda mode: mode.__name__)
@pytest.mark.parametrize("ragged_rank", [1, 2])
def test_ragged(mode, ragged_rank):
    value = tf.ragged.constant([[[1.0, 0], [3, 0]], [], [[5, 6]]], ragged_rank=ragged_rank)
    for weights, mean in [
        (None, [3, 2]),
        (f32([1, 1, 0]), [2, 0]),
        (tf.ragged.constant([[0, 1], [], [1]]), [4, 3]),
    ]:
        normalize = tfw.StreamingNormalize([0.0, 0.0], scale=False)
        mode(normalize.update)(value, weights)
        close(normalize.mean, mean)
    assert mode(normalize.transform)(value).to_list() == [[[-3, -3], [-1, -3]], [], [[1, 3]]]


def test_unknown_rank():
    normalize = tfw.StreamingNormalize([0.0, 0.0], scale=False)
    modes.unknown_rank(normalize.update)(f32([[[1, 2], [3, 6], [9, 9]]]), f32([[1, 1, 0]]))
    close(modes.unknown_rank(normalize.transform)(f32([3, 3])), [1, -1])


@pytest.mark.parametrize(
    ("change", "match"),
    [
        ({"pair": (f32([1]), f32([[1, 2, 3]]))}, r"value\['pair'\]\[1\]` must end in .*\(2,\)"),
        ({"pair": f32([1, 2])}, r"value\['pair'\]` must be a sequence of 2"),
        ({"extra": 1}, "must be a dict with the keys"),
        ({"image": "cat"}, "must be bool, integer or float"),
    ],
)
def test_a_bad_value_changes_no_leaf(change, match):
    normalize = tfw.StreamingNormalize(TEMPLATE)
    for method in normalize.update, normalize.transform, normalize.adapt:
        with pytest.raises(ValueError, match=match.replace("value", "(value|dataset)")):
            method(BATCH | change)
    assert state(normalize) == state(tfw.StreamingNormalize(TEMPLATE))


@pytest.mark.parametrize("shape", [(2, 3), (4, 1), ()])
def test_a_bad_shape_at_run_time(shape):
    normalize = tfw.StreamingNormalize([0.0, 0.0])
    for jit_compile in False, True:
        with pytest.raises(tf.errors.InvalidArgumentError):
            modes.unknown_rank(normalize.update, jit_compile)(np.ones(shape, np.float32))
    close(normalize.count, [0, 0])


@pytest.mark.parametrize("bad", [-1, NAN, INF])
@modes.each(*modes.USER_MODES, modes.eager_compiled)
def test_bad_weights(mode, bad):
    normalize = tfw.StreamingNormalize({"a": 0.0, "b": 0.0})
    update = mode(lambda x, w: normalize.update({"a": x, "b": x}, {"a": 1, "b": w}))
    if mode is modes.xla:
        update(f32([1, 9]), f32([1, bad]))
        close((normalize.mean["b"], normalize.skipped["b"]), (1, 1))
        return
    with pytest.raises(tf.errors.InvalidArgumentError, match="`weights` must be finite"):
        update(f32([1, 9]), f32([1, bad]))
    assert not np.any(np.concatenate(state(normalize), axis=None))


@pytest.mark.parametrize(
    "options",
    [
        {"decay": 0},
        {"decay": 1.5},
        {"clip": -1},
        {"epsilon": NAN},
        {"template": tf.TensorSpec([None, 3])},
        {"template": {}},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}` must be"):
        tfw.StreamingNormalize(**{"template": 0.0} | options)


def test_unlike_templates_do_not_merge():
    with pytest.raises(ValueError, match="`other` must be of the template"):
        trained().merge(tfw.StreamingNormalize([0.0]))


def test_a_nan_in_a_large_value_shows_on_every_path(any_mode):
    value = np.ones(5000, np.float32)
    value[7] = NAN
    refused(any_mode, trained().transform, value, match="fill_missing")


def test_missing_targets_stay_missing(any_mode):
    normalize, x = tfw.StreamingNormalize(0.0), f32([1, 2, 3, NAN])
    normalize.update(x)
    kept = any_mode(lambda x: normalize.transform(x, keep_missing=True))(x)
    np.testing.assert_allclose(kept, [-1, 0, 1, NAN])


def test_the_options_for_missing_values():
    normalize = tfw.StreamingNormalize(0.0)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"fill_missing.*keep_missing"):
        normalize.transform([NAN])
    with pytest.raises(ValueError, match="either kept or filled"):
        normalize.transform([NAN], True, keep_missing=True)


def test_the_population_variance():
    normalize = tfw.StreamingNormalize(0.0, ddof=0)
    normalize.update([1, 5])
    close((normalize.variance, normalize.transform([1, 7])), (4, [-1, 2]))
    with pytest.raises(ValueError, match="`ddof` must be 0 or 1"):
        tfw.StreamingNormalize(0.0, ddof=2)


def test_entries_that_pass_through():
    normalize = tfw.StreamingNormalize({"x": 0.0, "text": None, "pair": (None, 0.0)})
    value = {"x": [1, 3, 5], "text": ["a", "b", "c"], "pair": ({"any": 1}, [0, 1, 2])}
    normalize.update(value, {"x": [1, 1, 1], "pair": (None, None)})
    result = normalize.transform(value)
    assert result["text"] is value["text"] and result["pair"][0] is value["pair"][0]
    close((result["x"], normalize.inverse(result)["pair"][1]), ([-1, 0, 1], [0, 1, 2]))
    assert normalize.mean["text"] is None


@pytest.mark.parametrize("size", [4, (4,), {"obs": 4}, tf.TensorShape([4])], ids=repr)
def test_a_size_is_no_template(size):
    with pytest.raises(ValueError, match=r"tf.TensorSpec\(\[4\]\)"):
        tfw.StreamingNormalize(size)


def test_entries_cannot_share_their_statistics():
    with pytest.raises(ValueError, match="`template` must be a nest whose paths differ"):
        tfw.StreamingNormalize({"a.b": 0.0, "a": {"b": 0.0}})
