"""Runs a model's own steps on trial, and leaves the model as it was."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import cast

import numpy as np
import tensorflow as tf

from tfweighted._compat import keras_models, keras_objects
from tfweighted._compat.keras_objects import Model, Variable
from tfweighted._core import slicing
from tfweighted._core.gradients import leaves
from tfweighted._core.types import Gradient
from tfweighted._training import lines, state
from tfweighted._training.exact_steps import ExactSteps
from tfweighted._training.masked_examples import Examples
from tfweighted._training.objective import Objective
from tfweighted.testing.comparison import Results


class Trials:
    """Evaluates and differentiates a built model, each time from the state that it has now."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._gradients: dict[int, np.ndarray] = {}
        kept = [*model.variables, *state.of_metrics(model.metrics), *state.streams(model)]
        self._saved = [(x, x.numpy()) for x in [*kept, *state.of_normalizers(model)]]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Within this, steps run eagerly and without random draws, and apply no gradient."""
        model = self._model
        with model.distribute_strategy.scope():
            recorder = lines.line_of(model).optimizers.SGD()
        recorder.apply_gradients = self._record
        replacements = {"jit_compile": False, "run_eagerly": True, "optimizer": recorder}
        replacements |= {"train_function": None, "test_function": None}
        with contextlib.ExitStack() as stack:
            stack.callback(self._restore)
            for name, value in replacements.items():
                stack.enter_context(_replaced(model, name, value))
            if objective := getattr(model, "_exact_objective", None):
                stack.enter_context(_replaced(objective, "class_weights", None))
            for layer in filter(keras_models.draws_at_random, keras_objects.layers_of(model)):
                stack.enter_context(_replaced(layer, "call", _in_inference(layer.call)))
            yield

    def evaluate(self, data: Examples, batch_size: int | None = None) -> Results:
        """The logs of `evaluate`."""
        self._restore()
        size = batch_size or data.count_valid()
        logs = self._model.evaluate(
            data.x, data.y, size, sample_weight=data.weights, verbose=0, return_dict=True
        )
        return {f"logged {name!r}": value for name, value in logs.items()}

    def train(self, data: Examples, parts: int = 1) -> Results:
        """The gradient of a step in so many parts. An exact model cuts the batch by itself."""
        if isinstance(self._model, ExactSteps):
            objective = cast(Objective, self._model._exact_objective)
            with _replaced(objective, "cutting", objective.cutting._replace(micro_batches=parts)):
                return self._step(data)
        if parts == 1:
            return self._step(data)
        pieces = [cast(Examples, slicing.part(data, i, parts)) for i in range(parts)]
        gradients = [self._step(piece)["gradient"] for piece in pieces]
        return {"gradient": np.average(gradients, 0, [piece.count_valid() for piece in pieces])}

    def masks(self, data: Examples) -> list[tf.Tensor]:
        """The Keras masks that the model's layers make of these inputs."""
        found: list[tf.Tensor] = []

        def noting(compute: Callable[..., tf.Tensor], *args: object, **kwargs: object) -> tf.Tensor:
            mask = compute(*args, **kwargs)
            found.extend(leaves([mask]))
            return mask

        with contextlib.ExitStack() as stack:
            for layer in keras_objects.layers_of(self._model):
                method = functools.partial(noting, layer.compute_mask)
                stack.enter_context(_replaced(layer, "compute_mask", method))
            keras_models.call(self._model, data.x, training=False)
        return [x for x in found if isinstance(x, tf.Tensor)]

    def _step(self, data: Examples) -> Results:
        self._restore()
        model = self._model
        self._gradients = {id(x): np.zeros(tuple(x.shape)) for x in model.trainable_variables}
        model.train_on_batch(data.x, data.y, sample_weight=data.weights)
        statistics = [x.numpy() for x in (*state.moving(model), *state.of_normalizers(model))]
        return {"gradient": _joined(self._gradients.values()), "layers' state": _joined(statistics)}

    def _record(self, pairs: Iterable[tuple[Gradient, Variable]], **_: object) -> None:
        # Each replica calls this with its share.
        for gradient, variable in pairs:
            if gradient is not None:
                self._gradients[id(variable)] += tf.convert_to_tensor(gradient).numpy()

    def _restore(self) -> None:
        self._model.reset_metrics()
        for variable, value in self._saved:
            variable.assign(value)


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute for a while, out of the sight of Keras's tracking."""
    is_method = name not in vars(owner) and callable(getattr(type(owner), name, None))
    earlier = getattr(owner, name)
    object.__setattr__(owner, name, value)
    try:
        yield
    finally:
        object.__setattr__(owner, name, earlier)
        if is_method:
            object.__delattr__(owner, name)


def _in_inference(call: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(call)
    def without_draws(*args: object, **kwargs: object) -> object:
        if "training" in kwargs:
            kwargs["training"] = False
        return call(*args, **kwargs)

    return without_draws


def _joined(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *map(np.ravel, arrays)])
