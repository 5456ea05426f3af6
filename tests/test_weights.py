import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tfweighted as tfw
from tests import modes
from tests.helpers import close

MISMATCH = "weights can not be broadcast to values"
STRICT = [tfw.assert_broadcastable, tfw.broadcast_weights]
BAD = [((1, 3), (3, 1)), ((2,), (4,)), ((3, 2), (2, 3)), ((2, 3, 2), (2, 3)), ((0,), (1,))]


def ones(*shapes):
    return [np.ones(shape, np.float32) for shape in shapes]


@pytest.fixture(params=["eager", "graph", "xla", "dynamic", "unknown_rank"])
def shape_mode(request):
    return getattr(modes, request.param)


@pytest.mark.parametrize("shape", [(), (1, 1), (2, 1), (1, 3), (2, 3)])
def test_broadcast(shape_mode, shape):
    weights = np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)
    result = shape_mode(tfw.broadcast_weights)(weights, *ones((2, 3)))
    close(result, np.broadcast_to(weights, (2, 3)))


@pytest.mark.parametrize(
    ("given", "aligned"),
    [((), (1, 1)), ((2,), (2, 1)), ((2, 2), (2, 2)), ((2, 2, 1), (2, 2)), ((1, 2), (1, 2))],
)
def test_align_matches_leading_axes(shape_mode, given, aligned):
    weights = np.arange(np.prod(given), dtype=np.float32).reshape(given)
    result = shape_mode(tfw.align_weights)(weights, *ones((2, 2)))
    close(result, weights.reshape(aligned))


@pytest.mark.parametrize("function", [*STRICT, tfw.align_weights])
@pytest.mark.parametrize(("weights", "values"), BAD)
def test_static_mismatch(mode, function, weights, values):
    with pytest.raises(ValueError, match=f"^{MISMATCH}") as error:
        mode(function)(*ones(weights, values))
    assert str(weights) in str(error.value)
    assert str(values) in str(error.value)


@pytest.mark.parametrize("function", [*STRICT, tfw.align_weights])
@pytest.mark.parametrize(("weights", "values"), BAD)
def test_run_time_mismatch(function, weights, values):
    for mode in modes.dynamic, modes.unknown_rank:
        if mode is modes.dynamic and len(weights) != len(values):
            continue
        with pytest.raises(tf.errors.InvalidArgumentError, match=MISMATCH):
            mode(function)(*ones(weights, values))
    with pytest.raises(tf.errors.InvalidArgumentError):
        modes.unknown_rank(function, jit_compile=True)(*ones(weights, values))


@pytest.mark.parametrize("function", STRICT)
def test_strict_functions_do_not_align(function):
    with pytest.raises(ValueError, match=MISMATCH):
        function(*ones((2,), (2, 2)))
    with pytest.raises(tf.errors.InvalidArgumentError, match=MISMATCH):
        modes.unknown_rank(function)(*ones((2,), (2, 2)))


@given(st.lists(st.integers(0, 3), max_size=3), st.lists(st.integers(0, 3), max_size=3))
def test_static_and_run_time_rules_agree(weights, values):
    valid = not weights or (
        len(weights) == len(values) and all(w in (1, v) for w, v in zip(weights, values))  # noqa: B905
    )
    for mode in modes.eager, modes.unknown_rank:
        if valid:
            assert mode(tfw.broadcast_weights)(*ones(weights, values)).shape == values
        else:
            with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=MISMATCH):
                mode(tfw.broadcast_weights)(*ones(weights, values))


def test_num_present(shape_mode):
    def counts(losses, weights):
        return tfw.num_present(losses, weights), tfw.num_present(losses, weights, per_batch=True)

    losses = np.ones((2, 3, 2), np.float32)
    close(shape_mode(counts)(losses, np.array([[1, 0, -2], [0, 0, 0]])), (4, [4, 0]))
    close(shape_mode(counts)(losses, np.array(True)), (12, [6, 6]))
    close(shape_mode(counts)(losses[:0], np.ones(0)), (0, np.zeros(0)))


def test_counts_pass_float32s_last_exact_integer():
    weights = tf.ones([2**24 + 2], tf.bool)
    assert tfw.num_present(weights, weights) == 2**24 + 2


def test_ragged_padding_is_absent():
    values = tf.ragged.constant([[1.0, 2.0], [3.0]])
    close(tfw.num_present(values, [1, 1], per_batch=True), [2, 1])
    close(tfw.broadcast_weights([[2], [3]], values), [[2, 2], [3, 0]])


def test_weights_take_the_float_type_of_the_values():
    assert tfw.broadcast_weights(True, tf.ones([2], tf.float16)).dtype == tf.float16
    assert tfw.align_weights(0.1, np.ones(1)).numpy() == [0.1]
    close(tfw.broadcast_weights(0.5, [1, 2]), [0.5, 0.5])


@pytest.mark.parametrize("weights", ["heavy", [[1], [1, 2]], None, 1j])
def test_weights_that_are_not_numbers(weights):
    with pytest.raises(ValueError, match="`weights` must be"):
        tfw.broadcast_weights(weights, [1.0])


@pytest.mark.parametrize("convert", [list, np.array, tf.constant])
def test_moments_match_weights_to_the_leading_axes(convert):
    moments = tfw.Moments.of(convert([[1.0, 2.0], [3.0, 4.0]]), convert([1, 0]))
    close((moments.count, moments.mean), ([1, 1], [1, 2]))
