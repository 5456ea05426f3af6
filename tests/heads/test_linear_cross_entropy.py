"""The fused head against its naive twin."""

import functools
import re

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tfweighted as tfw
from tests import modes, oracles
from tests.helpers import INF, NAN, close, cut, f32, on_replicas, refused

rng = np.random.default_rng(0)
LABELS, FEATURES = rng.integers(7, size=(4, 5)), f32(rng.normal(size=(4, 5, 3)))
KERNEL, BIAS = f32(rng.normal(size=(3, 7))), f32(rng.normal(size=7))
WEIGHTS = f32(rng.uniform(0.5, 2, (4, 5)) * (np.arange(5) < [[5], [0], [2], [4]]))
DATA = LABELS, FEATURES, KERNEL, BIAS, WEIGHTS


def fused(labels, x, kernel, bias, weights, **options):
    options.setdefault("chunk_size", 8)
    return tfw.linear_cross_entropy(labels, x, kernel, weights, bias=bias, **options)


def naive(labels, x, kernel, bias, weights, transpose_kernel=False, softcap=None, **options):
    logits = tf.matmul(x, kernel, transpose_b=transpose_kernel) + bias
    logits = softcap * tf.tanh(logits / softcap) if softcap else logits
    return tfw.losses.SparseCategoricalCrossentropy(True, **options)(labels, logits, weights)


def with_gradients(head, **options):
    def call(labels, *sources):
        with tf.GradientTape() as tape:
            tape.watch(sources)
            value = head(labels, *sources, **options)
            # Uneven, so that "none" has an upstream gradient that differs by token.
            objective = tf.reduce_sum(tf.square(value))
        return value, *tape.gradient(objective, sources)

    return call


def twin(*data, **options):
    return modes.eager(with_gradients(naive, **options))(*data)


@pytest.mark.parametrize(
    ("mode", "reduction"),
    [
        *((modes.eager, reduction) for reduction in oracles.REDUCTIONS),
        (modes.graph, "mean_per_example"),
        (modes.xla, "none"),
        (modes.dynamic, "none"),
        (modes.eager_compiled, "sum"),
    ],
)
def test_reductions(mode, reduction):
    absent = WEIGHTS == 0
    spoiled = np.where(absent, -5, LABELS), f32(np.where(absent[..., None], NAN, FEATURES))
    actual = mode(with_gradients(fused, reduction=reduction))(*spoiled, *DATA[2:])
    close(actual, twin(*DATA, reduction=reduction))


@modes.each(*modes.USER_MODES, modes.graph_compiled)
def test_options_together(mode):
    options = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 2.0, "ignore_class": 3}
    data = LABELS, FEATURES, KERNEL.T, BIAS, WEIGHTS
    actual = mode(with_gradients(fused, transpose_kernel=True, **options))(*data)
    close(actual, twin(*data, transpose_kernel=True, **options))

    logits = 2 * np.tanh((FEATURES.astype(float) @ KERNEL + BIAS) / 2)
    values = oracles.sparse(LABELS, logits, 0.01, from_logits=True, label_smoothing=0.1)
    close(actual[0], oracles.reduce(values, WEIGHTS * (LABELS != 3), "sum_by_nonzero_weights"))


@settings(max_examples=30)
@given(kept=st.integers(0, 20), chunk_size=st.none() | st.integers(1, 25))
def test_any_chunk_size_and_number_of_tokens(kept, chunk_size):
    data = *DATA[:4], f32(np.random.default_rng(kept).permutation(20).reshape(4, 5) < kept)
    close(modes.eager(with_gradients(fused, chunk_size=chunk_size))(*data), twin(*data))


@modes.each(modes.eager, modes.xla, modes.dynamic)
def test_nothing_present(mode):
    for data in (*DATA[:4], 0 * WEIGHTS), (LABELS[:0], FEATURES[:0], KERNEL, BIAS, WEIGHTS[:0]):
        close(mode(with_gradients(fused))(*data), (0, *(0 * x for x in data[1:])))


@pytest.mark.parametrize("sizes", [[3, 1], [0, 1, 3]], ids=str)
def test_replicas(sizes):
    def step(labels, x, weights):
        kernel = tf.constant(KERNEL)
        with tf.GradientTape() as tape:
            tape.watch(kernel)
            value = fused(labels, x, kernel, BIAS, weights)
        return value, tape.gradient(value, kernel)

    shares = on_replicas(step, cut((LABELS, FEATURES, WEIGHTS), sizes))
    value, _, gradient, *_ = twin(*DATA)
    close(tuple(map(sum, zip(*shares, strict=True))), (value, gradient / (2 * value)))


def test_plain_inputs_and_a_given_denominator():
    labels, x = (tf.RaggedTensor.from_tensor(x, [5, 0, 2, 4]) for x in (LABELS, FEATURES))
    expected = naive(LABELS, FEATURES, KERNEL, 0, WEIGHTS != 0)
    close(tfw.linear_cross_entropy(labels, x, KERNEL.tolist()), expected)
    close(tfw.linear_cross_entropy(labels, x, tf.Variable(KERNEL), denominator=22), expected / 2)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float64], ids=lambda x: x.name)
def test_types(dtype, mode):
    given = [x.astype(dtype.as_numpy_dtype) for x in DATA[1:]]
    value, *gradients = mode(with_gradients(fused))(LABELS, *given)
    expected, *expected_gradients = twin(LABELS, *(x.astype(float) for x in given))
    assert value.dtype == (tf.float64 if dtype == tf.float64 else tf.float32)
    assert {x.dtype for x in gradients} == {dtype}
    close(value, expected)
    close(tuple(gradients), tuple(expected_gradients), 1e-2)


def test_a_bias_can_forbid_a_class(mode):
    data = np.maximum(LABELS, 1), FEATURES, KERNEL, f32([-INF, *BIAS[1:]]), WEIGHTS
    close(mode(with_gradients(fused))(*data), twin(*data))


@pytest.mark.parametrize(
    ("mode", "reduction"),
    [
        (modes.eager, "none"),
        (modes.eager_compiled, "sum"),
        (modes.graph, "mean_with_sample_weight"),
    ],
)
def test_second_derivatives(mode, reduction):
    def second(head):
        def call(labels, *sources):
            with tf.GradientTape() as tape:
                tape.watch(sources)
                _, *first = with_gradients(head, reduction=reduction)(labels, *sources)
                size = sum(tf.reduce_sum(tf.square(x)) for x in first)
            return tape.gradient(size, sources)

        return call

    close(mode(second(fused))(*DATA), modes.eager(second(naive))(*DATA), 1e-4)


def products_under_xla(function):
    compiled = tf.function(function, jit_compile=True)
    hlo = compiled.experimental_get_compiler_ir(*map(tf.constant, DATA))(stage="optimized_hlo")
    return len(re.findall(r" dot\(", hlo))


def products_in_a_graph(function):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        feed = {tf.compat.v1.placeholder(x.dtype, x.shape): x for x in DATA}
        options = tf.compat.v1.RunOptions(output_partition_graphs=True)
        run = tf.compat.v1.RunMetadata()
        session.run(tf.function(function)(*feed), feed, options, run)
    return sum("MatMul" in node.op for graph in run.partition_graphs for node in graph.node)


@pytest.mark.parametrize("products", [products_under_xla, products_in_a_graph])
def test_evaluation_takes_one_matrix_product_and_training_three(products):
    evaluation = products(functools.partial(fused, chunk_size=16))
    assert evaluation > 0
    assert products(with_gradients(fused, chunk_size=16)) == 3 * evaluation


def test_one_compilation_serves_any_number_of_tokens():
    step = tf.function(with_gradients(fused), jit_compile=True)
    programs = set()
    for kept in 0, 1, 5:
        data = [tf.constant(x) for x in (*DATA[:4], f32(np.arange(5) < np.full((4, 1), kept)))]
        close(step(*data), twin(*data))
        programs.add(step.experimental_get_compiler_ir(*data)())
    assert len(programs) == 1


def test_bad_ids(mode):
    refused(mode, fused, LABELS + 1, *DATA[1:], match="out of range")


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({"kernel": KERNEL.T}, "`kernel` must be .*transpose_kernel"),
        ({"kernel": BIAS}, "`kernel` must be"),
        ({"bias": BIAS[:1]}, "`bias` must have one entry per class"),
        ({"labels": LABELS[:1]}, "must have the shape"),
        ({"sample_weight": WEIGHTS.T}, "weights can not be broadcast"),
        ({"softcap": 0}, "`softcap` must be"),
        ({"chunk_size": 0}, "`chunk_size` must be"),
    ],
)
def test_bad_arguments(changes, match):
    with pytest.raises(ValueError, match=match):
        tfw.linear_cross_entropy(
            **{"labels": LABELS, "features": FEATURES, "kernel": KERNEL} | changes
        )


def test_forward_mode_is_refused():
    x = tf.constant(FEATURES)
    with tf.autodiff.ForwardAccumulator(x, x), pytest.raises(NotImplementedError, match="Tape"):
        fused(LABELS, x, *DATA[2:])


@pytest.mark.parametrize("mode", modes.USER_MODES, ids=lambda mode: mode.__name__)
def test_inside_recompute_grad(mode):
    def recomputed(labels, *sources):
        return tf.recompute_grad(functools.partial(fused, labels))(*sources)

    close(mode(with_gradients(recomputed))(*DATA), modes.eager(with_gradients(naive))(*DATA))
