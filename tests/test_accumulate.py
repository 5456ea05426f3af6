import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests import modes, oracles
from tests.helpers import close, cut, f32, mirrored, on_replicas
from tfweighted._core import slicing

rng = np.random.default_rng(0)
IDS, Y = rng.integers(4, size=(5, 3)), f32(rng.normal(size=(5, 3, 2)))
W = f32([[1, 2, 1], [0, 0, 0], [3, 0, 0], [1, 1, 0], [2, 0, 0]])
TABLE = f32(rng.normal(size=(4, 2)))
HEADS = [tfw.losses.MeanSquaredError(), tfw.losses.MeanAbsoluteError(reduction="sum")]


def expected():
    def value(table):
        errors = table[IDS] - Y
        mean = oracles.reduce(errors**2, W, "sum_by_nonzero_weights")
        return mean + oracles.reduce(abs(errors).mean(-1), W, "sum")

    return value(TABLE), oracles.gradient(value, TABLE)


def step(table, micro_batches):
    def tallies(batch):
        ids, y, w = batch
        return [head.tally(y, tf.gather(table, ids), w) for head in HEADS]

    def run(*batch):
        loss, (gradient,) = tfw.accumulate_gradients(tallies, batch, [table], micro_batches)
        is_for_xla = tf.__internal__.get_enclosing_xla_context() is not None
        assert isinstance(gradient, tf.IndexedSlices) or (is_for_xla and micro_batches > 1)
        return loss, tf.convert_to_tensor(gradient)

    return run


@pytest.mark.parametrize("micro_batches", [1, 7])
@pytest.mark.parametrize("mode", [*modes.USER_MODES, modes.dynamic], ids=lambda m: m.__name__)
def test_gives_the_whole_batch(mode, micro_batches):
    close(mode(step(tf.Variable(TABLE), micro_batches))(IDS, Y, W), expected())


@pytest.mark.parametrize("sizes", [[4, 1], [2, 0, 3]], ids=str)
@pytest.mark.parametrize("mode", [modes.eager, modes.graph], ids=lambda m: m.__name__)
def test_replicas(mode, sizes):
    with mirrored(len(sizes)).scope():
        table = tf.Variable(TABLE)
    shares = on_replicas(step(table, 3), cut((IDS, Y, W), sizes), mode)
    close(tuple(map(sum, zip(*shares, strict=True))), expected())


def test_micro_batches_on_paper():
    errors = tf.ragged.constant([[1.0, 1.0, 1.0], [5.0]])
    scale, unused = tf.Variable(1.0), tf.Variable(1.0)

    def tally(x):
        return tfw.losses.MeanAbsoluteError().tally(0 * x, scale * x)

    loss, gradients = tfw.accumulate_gradients(tally, errors, [scale, unused], 2, loss_scale=8)
    assert (loss, gradients) == (2, [16, None])


def test_sparse_data_and_trained_weights():
    data, weight = tf.sparse.from_dense([[1.0], [5.0]]), tf.Variable(1.0)

    def tally(x):
        x = tf.sparse.to_dense(x)
        return tfw.losses.MeanAbsoluteError("mean_with_sample_weight").tally(0 * x, x, x**weight)

    def value(power):
        return np.average([1, 5], weights=np.power([1, 5], power))

    loss, (gradient,) = modes.graph(lambda x: tfw.accumulate_gradients(tally, x, [weight], 2))(data)
    close((loss, gradient), (value(1), oracles.gradient(value, 1)))


def test_bad_arguments():
    with pytest.raises(ValueError, match="`tally_fn` must be"):
        tfw.accumulate_gradients(tf.square, Y, [], 2)
    with pytest.raises(ValueError, match="`data` must be tensors with one first dimension"):
        tfw.accumulate_gradients(None, (Y, W[:2]), [], 2)
    with pytest.raises(ValueError, match="`micro_batches` must be"):
        tfw.accumulate_gradients(None, Y, [], 1.5)


def test_a_denominator_costs_no_backward_pass():
    scale, passes = tf.Variable(1.0), []

    @tf.custom_gradient
    def model(x):
        return tf.identity(x), lambda upstream: passes.append(1) or upstream

    def tally(x):
        return HEADS[0].tally(0 * x, model(scale * x), x)

    modes.graph_compiled(lambda x: tfw.accumulate_gradients(tally, x, [scale], 2))(W[1:])
    assert len(passes) == 1


def test_unequal_rows_are_refused_at_run_time():
    with pytest.raises(tf.errors.InvalidArgumentError, match="one first dimension"):
        modes.dynamic(step(tf.Variable(TABLE), 2))(IDS[:4], Y, W)


def test_parts_keep_their_keras_masks(line, mode):
    scale, frozen = tf.Variable(1.0), tf.Variable(1.0, trainable=False)

    def run(x):
        def tally(x):
            return HEADS[0].tally(0 * x, frozen * scale * x, x._keras_mask)

        masked = line.layers.Masking()(x)
        loss, (gradient, none) = tfw.accumulate_gradients(tally, masked, [scale, frozen], 2)
        assert none is None
        return loss, gradient

    close(mode(run)(f32([[[1], [0]], [[3], [0]]])), (5, 10))


def test_the_parts_of_forty_million_rows_cover_them():
    """Their bounds must not overflow int32 where the batch size is known only at run time."""
    rows, parts = 40_000_001, 64
    bounds = modes.graph(lambda n: [slicing.bounds(n, i, parts) for i in range(parts)])
    starts, stops = np.transpose(bounds(np.array(rows, np.int32)))
    assert (starts[0], stops[-1]) == (0, rows)
    assert np.array_equal(starts[1:], stops[:-1])
    assert set(stops - starts) == {625_000, 625_001}


def test_a_trace_of_the_whole_batch_is_not_reused_for_a_part(mode):
    scale, values = tf.Variable(1.0), f32([1, 1, 1, 9])

    @tf.function(input_signature=[tf.TensorSpec([None])])
    def mean(x):
        return tfw.compute_weighted_loss(scale * x, x != 1)

    assert mean(values) == 9
    assert mode(lambda x: tfw.accumulate_gradients(mean, x, [scale])[0])(values) == 9
    with pytest.raises(ValueError, match="cannot be merged over replicas or micro"):
        mode(lambda x: tfw.accumulate_gradients(mean, x, [scale], 2))(values)


def test_a_variable_that_is_not_in_a_list():
    with pytest.raises(ValueError, match="`variables` must be a list"):
        tfw.accumulate_gradients(tf.reduce_mean, f32([1, 2]), tf.Variable([1.0, 2.0]))
