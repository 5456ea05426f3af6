"""`compile`, recompiling and cloning give an exact model the results of a built-in one."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tfweighted as tfw
from tests.helpers import NAN, close, f32
from tests.training.stepping import seeded, weights_of

X, Y = f32(np.random.default_rng(0).normal(size=(2, 8, 2)))
WEIGHTS = f32([1, 2, 3, 1, 2, 1, 3, 2])


def create_model(line, cls=None, output_count=1):
    if output_count == 1:
        layers = [line.Input([2]), line.layers.Dense(2), line.layers.Dense(2)]
        return seeded((cls or line.Sequential)(layers))
    x = line.Input([2])
    return seeded(line.Model(x, [line.layers.Dense(2, name=name)(x) for name in "ab"]))


def train_and_evaluate(model):
    """Returns the logs of four steps, those of an evaluation, and the weights."""
    y = Y if len(model.outputs) == 1 else (Y, -Y)
    weights = tf.nest.map_structure(lambda _: WEIGHTS, y)
    history = model.fit(X, y, 2, sample_weight=weights, shuffle=False, verbose=0).history
    logs = model.evaluate(X, y, 4, sample_weight=weights, verbose=0, return_dict=True)
    return history, logs, weights_of(model)


def get_settings(model):
    step_count = int(tf.convert_to_tensor(model.steps_per_execution))
    modes = bool(model.run_eagerly), bool(model.jit_compile)
    return type(model.optimizer), int(model.optimizer.iterations.numpy()), step_count, *modes


def assert_matches_keras(create, *actions):
    """Applies `actions` to a built-in model, and to one that is converted after each prefix."""

    def run(conversion_index):
        model = create()
        for index, action in enumerate([*actions, lambda _: None]):
            if index == conversion_index:
                tfw.exact(model)
            action(model)
        return train_and_evaluate(model), get_settings(model)

    expected, expected_settings = run(None)
    for conversion_index in range(len(actions) + 1):
        actual, settings = run(conversion_index)
        assert settings == expected_settings
        close(actual, expected)


def compile_with(optimizer="sgd", loss="mse", **options):
    options = {"run_eagerly": True} | options
    return lambda model: model.compile(optimizer=optimizer, loss=loss, **options)


def assign(name, value):
    return lambda model: setattr(model, name, value)


ARGUMENTS = {
    "optimizer": ["adam"],
    "loss": [["mae", None], {"a": "huber", "b": "mae"}],
    "loss_weights": [[2.0, 0.5], {"a": 3.0, "b": 1.0}],
    "metrics": [None, [], [[], []], {}, {"b": ["mae"]}, [["mae", "mse"], []]],
    "weighted_metrics": [[], {"a": "mse"}],
    "run_eagerly": [False],
    "steps_per_execution": [3],
    "jit_compile": [False, True],
    "auto_scale_loss": [False, True],
    "pss_evaluation_shards": [0],
}


def test_every_compile_argument_has_cases(line):
    assert set(inspect.signature(line.Model.compile).parameters) - set(ARGUMENTS) <= {
        "self",
        "kwargs",
    }


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        pytest.param(module, name, value, id=f"{module.__name__}-{name}={value}")
        for module in (keras, tf_keras)
        for name, values in ARGUMENTS.items()
        if name in inspect.signature(module.Model.compile).parameters
        for value in values
    ],
    indirect=["line"],
)
def test_compile_argument_matches_keras(line, name, value):
    options = {"loss": ["mse", "mae"], "run_eagerly": name != "jit_compile", name: value}
    assert_matches_keras(lambda: create_model(line, output_count=2), compile_with(**options))


def test_empty_metrics_of_single_output_match_keras(line):
    assert_matches_keras(lambda: create_model(line), compile_with(metrics=[]))


@pytest.mark.parametrize(
    ("name", "value"),
    [("run_eagerly", True), ("jit_compile", True), ("steps_per_execution", 2), ("loss", "mae")],
)
def test_assigned_setting_matches_keras(line, name, value):
    compile_model = compile_with(run_eagerly=name in ("steps_per_execution", "loss"))
    assert_matches_keras(lambda: create_model(line), compile_model, assign(name, value))


def test_assigned_optimizer_matches_keras(line):
    def assign_optimizer(model):
        model.optimizer = line.optimizers.Adam(0.1)

    assert_matches_keras(lambda: create_model(line), compile_with(), assign_optimizer)


@pytest.mark.parametrize("auto_scale_loss", [False, True])
def test_auto_scale_loss_matches_keras_in_mixed_precision(auto_scale_loss):
    def create():
        model = create_model(keras)
        model.dtype_policy = "mixed_float16"
        return model

    assert_matches_keras(create, compile_with(auto_scale_loss=auto_scale_loss))


@pytest.mark.parametrize(
    "options",
    [{}, {"metrics": []}, {"metrics": ["mse"]}, {"weighted_metrics": ["mse"]}, {"loss": "huber"}],
    ids=str,
)
def test_recompiling_matches_keras(line, options):
    first = compile_with(metrics=["mae"], loss_weights=[2.0])
    assert_matches_keras(
        lambda: create_model(line), first, train_and_evaluate, compile_with(**options)
    )


def test_recompiling_without_loss_matches_keras(line):
    def create():
        # tf-keras drops the earlier loss, and then needs an added one.
        dense = line.layers.Dense(2, kernel_regularizer="l2", bias_regularizer="l2")
        return seeded(line.Sequential([line.Input([2]), dense]))

    first, second = compile_with(loss="mae", loss_weights=[2.0]), compile_with("adam", None)
    assert_matches_keras(create, first, train_and_evaluate, second)
    model = tfw.exact(create())
    first(model)
    second(model)
    assert tfw.unwrap_model(model).loss == ("mae" if line is keras else {})


def test_recompiling_resets_micro_batches(line):
    model = tfw.exact(create_model(line))
    compile_with(micro_batches=2)(model)
    compile_with()(model)
    assert model.get_compile_config()["micro_batches"] == 1


@pytest.mark.filterwarnings("ignore:.*trainable")
def test_freezing_after_compile_matches_keras(line):
    def freeze(model):
        # tf-keras trains what was trainable at `compile`. Keras 3 needs some trainable weight.
        (model.layers[0] if line is keras else model).trainable = False

    assert_matches_keras(lambda: create_model(line), compile_with(), freeze)


def assert_is_exact(model, micro_batches):
    assert model.get_compile_config()["micro_batches"] == micro_batches
    y = np.vstack([Y, Y])[:, : model.output_shape[-1]]
    logs = model.train_on_batch(np.vstack([X, NAN * X]), y, np.repeat([1, 0], 8))
    assert np.isfinite(logs).all()


@pytest.mark.parametrize("is_converted", [False, True])
def test_overridden_compile_may_call_keras_directly(line, ours, is_converted):
    class Custom(line.Sequential if is_converted else ours.Sequential):
        def compile(self, learning_rate, **kwargs):
            line.Model.compile(self, line.optimizers.SGD(learning_rate), "mae", **kwargs)

    model, expected = tfw.exact(create_model(line, Custom)), create_model(line)
    model.compile(0.1, run_eagerly=True, metrics=["mse"], micro_batches=2)
    compile_with(line.optimizers.SGD(0.1), "mae", metrics=["mse"])(expected)
    close(train_and_evaluate(model), train_and_evaluate(expected))
    assert_is_exact(model, micro_batches=2)


def test_keras_compile_called_from_outside_takes_effect(line):
    def compile_directly(model):
        line.Model.compile(model, "sgd", "mae", metrics=["mse"], run_eagerly=True)

    assert_matches_keras(lambda: create_model(line), compile_with(), compile_directly)


def test_overridden_compile_receives_options_that_it_names(line, ours):
    class Custom(ours.Sequential):
        def compile(self, micro_batches=2, **kwargs):
            super().compile(micro_batches=micro_batches + 1, **kwargs)

    model = create_model(line, Custom)
    for options, expected in ({}, 3), ({"micro_batches": 4}, 5):
        compile_with(**options)(model)
        assert_is_exact(model, expected)


@pytest.mark.parametrize("options", [{"micro_batches": 2}, {"padding_mask": tf.math.is_finite}])
def test_options_raise_if_compile_never_calls_keras(line, options):
    class Custom(line.Sequential):
        def compile(self):
            pass

    model = tfw.exact(create_model(line, Custom))
    model.compile()
    with pytest.raises(ValueError, match=f"`{next(iter(options))}` must be left out"):
        model.compile(**options)


def test_invalid_option_leaves_overridden_compile_uncalled(line):
    class Custom(line.Sequential):
        def compile(self):
            pytest.fail("`compile` was called")

    with pytest.raises(ValueError, match="`micro_batches` must be"):
        tfw.exact(create_model(line, Custom)).compile(micro_batches=0)


@pytest.mark.parametrize("output_count", [1, 2], ids=["sequential", "functional"])
def test_clone_of_compiled_model_matches_keras(line, output_count):
    results = []
    for convert, options in (lambda model: model, {}), (tfw.exact, {"micro_batches": 2}):
        model = convert(create_model(line, output_count=output_count))
        compile_model = compile_with("adam", ["mae"] * output_count, **options)
        compile_model(model)
        clone = seeded(line.models.clone_model(model))
        is_compiled = getattr(clone, "optimizer", None) is not None
        if not is_compiled:
            compile_model(clone)
        results.append((is_compiled, train_and_evaluate(clone)))
    close(*results)
    assert clone.optimizer is not model.optimizer
    assert clone.get_compile_config()["micro_batches"] == 2


def test_scikit_learn_wrapper_trains_an_exact_clone():
    model = tfw.exact(keras.Sequential([keras.Input([2]), keras.layers.Dense(1)]))
    compile_with(metrics=["mae"], micro_batches=2)(model)
    regressor = keras.wrappers.SKLearnRegressor(model).fit(X, Y[:, 0], verbose=0)
    assert regressor.model_ is not model
    assert regressor.predict(X).shape == (8,)
    assert_is_exact(regressor.model_, micro_batches=2)
