"""Puts exact steps in the place of Keras's, under whatever a model's own class adds to them."""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any, ClassVar, cast

import tensorflow as tf

from tfweighted._batch.class_weights import ClassWeights
from tfweighted._compat import compile_state, keras_models, tf_internals
from tfweighted._compat.keras_objects import Metric
from tfweighted._compat.model_views import ModelView
from tfweighted._compat.patches import StaysExact
from tfweighted._core import arguments
from tfweighted._core.gradients import leaves
from tfweighted._core.slicing import Data
from tfweighted._microbatch.padding import PaddingMask
from tfweighted._training import forward, lines, optimizers, overrides, twins
from tfweighted._training.cutting import UNCUT, Cutting
from tfweighted._training.dialect import Dialect, Logs
from tfweighted._training.lines import Bound
from tfweighted._training.objective import Objective
from tfweighted._training.step import run_step
from tfweighted._training.trackers import Trackers

STEPS = ("train_step", "test_step")
# The key in a compile config under which `unwrap_model` finds the losses that the user passed.
_ORIGINAL_LOSSES = "original_losses"


class ExactSteps(Bound, StaysExact, overrides.ChecksSteps):
    """Mixin that replaces a model's steps and its loss trackers. It stands just above Keras's.

    It shares its instance with a class that anyone may have written, so it adds few names.
    """

    _exact_dialect: ClassVar[Dialect]
    # Whether `exact` has dropped the class's own steps.
    _replaces_steps: ClassVar[bool] = False
    # Identifies the call of Keras's `compile` that the objective belongs to.
    _exact_compile_token: object = None

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if cls.compile is not ExactSteps.compile:
            cls.compile = _add_compile_options(cls)  # type: ignore[assignment]
        for name in STEPS:
            if (step := getattr(cls, name)) is not getattr(ExactSteps, name):
                setattr(cls, name, overrides.add_step_check(step, name))

    def compile(
        self,
        *args: object,
        micro_batches: int | None = None,
        padding_mask: PaddingMask | None = None,
        **kwargs: object,
    ) -> None:
        """Takes Keras's arguments, and two more. Neither changes the update.

        Args:
            micro_batches: each batch, or each replica's share of it, runs in that many parts; by
                default in one. The activations held at once are those of one part.
            padding_mask: maps the inputs to a bool `[B, T]` mask of the real tokens, or to a dict
                of those by input. Rows are sorted by length, and each part is cut to its longest.
        """
        self._require_backend()
        call = inspect.signature(super().compile).bind(*args, **kwargs)
        given, cutting = call.arguments, UNCUT.updated(micro_batches, padding_mask)
        given |= _get_retained_arguments(self, given)
        optimizers.check(given.get("optimizer"))
        convert = functools.partial(twins.exact_loss, line=self._line)
        losses = tf.nest.map_structure(convert, given.get("loss"))
        given["loss"] = tf.nest.map_structure(lambda x: x and (x.loss or x.name), losses)
        super().compile(*call.args, **call.kwargs)
        if not (metrics := leaves([given.get("metrics"), given.get("weighted_metrics")])):
            compile_state.remove_metrics_container(self)
        object.__setattr__(self, "_exact_compile_token", compile_state.get_compile_token(self))
        self._exact_objective = Objective(
            self._line,
            self._exact_dialect,
            losses,
            given.get("loss_weights"),
            metrics,
            cutting,
            Trackers(lines.CLASSES[self._line]["LossTracker"]),
            has_own_compute_loss=type(self).compute_loss is not ExactSteps.compute_loss,
            has_own_compute_metrics=type(self).compute_metrics is not ExactSteps.compute_metrics,
            prefers_logits=self._replaces_steps,
        )

    def fit(self, *args: object, **kwargs: object) -> object:
        return _taking_class_weight(self, super().fit, *args, **kwargs)

    def train_on_batch(self, *args: object, **kwargs: object) -> object:
        return _taking_class_weight(self, super().train_on_batch, *args, **kwargs)

    def train_step(self, data: Data) -> Logs:
        overrides.record_step(self, "train_step")
        return _step(self, data, training=True)

    def test_step(self, data: Data) -> Logs:
        overrides.record_step(self, "test_step")
        return _step(self, data, training=False)

    def compute_loss(
        self,
        x: Data = None,
        y: Data = None,
        y_pred: Data = None,
        sample_weight: Data = None,
        training: bool = True,
    ) -> tf.Tensor:
        if keras_models.is_only_building():
            return tf.zeros([])
        if forward_pass := forward.get_forward_pass(self):
            return forward_pass.compute_compiled_loss(y, y_pred, sample_weight)
        return super().compute_loss(x, y, y_pred, sample_weight)

    def compute_metrics(self, x: Data, y: Data, y_pred: Data, sample_weight: Data = None) -> Logs:
        if keras_models.is_only_building():
            return overrides.PendingLogs()
        if not (forward_pass := forward.get_forward_pass(self)):
            return super().compute_metrics(x, y, y_pred, sample_weight)
        forward_pass.update_compiled_metrics(y, y_pred, sample_weight)
        return overrides.PendingLogs()

    def make_train_function(self, force: bool = False) -> object:
        _update_objective(self)
        return _call_without_xla(super().make_train_function, force)

    def make_test_function(self, force: bool = False) -> object:
        _update_objective(self)
        return _call_without_xla(super().make_test_function, force)

    @property
    def metrics(self) -> list[Metric]:
        own = self._exact_objective.trackers.logged if self._exact_objective else []
        others = [x for x in super().metrics if x.name not in {tracker.name for tracker in own}]
        # Keras 3 has one metric for all that were compiled, right after the total loss.
        early = [x for x in others[:1] if x.name == "compile_metrics"]
        return [*own[:1], *early, *own[1:], *others[len(early) :]]

    def get_metrics_result(self) -> Logs:
        if forward.get_forward_pass(self):
            # Reading the metrics in each part would cost an all-reduce each.
            return overrides.PendingLogs()
        logs = super().get_metrics_result()
        # A step that a subclass wrote may feed Keras's trackers instead of ours. Ours then stay at
        # zero, and Keras's values are logged in their place.
        has_own = any(getattr(type(self), x) is not getattr(ExactSteps, x) for x in STEPS)
        for tracker in _hidden_trackers(self) if has_own else []:
            ours = tf.convert_to_tensor(logs[tracker.name], self._line.backend.floatx())
            fed = tf.where(ours == 0, tf.cast(tracker.result(), ours.dtype), ours)
            logs[tracker.name] = float(fed) if tf.executing_eagerly() else fed
        return logs

    def reset_metrics(self) -> None:
        super().reset_metrics()
        own = self._exact_objective.trackers.each() if self._exact_objective else []
        for tracker in [*own, *_hidden_trackers(self)]:
            tracker.reset_state()

    def get_compile_config(self) -> dict[str, object] | None:
        config = super().get_compile_config()
        if not config:
            return config
        objective = _objective_of(self)
        originals = [twins.serialize_original(x, self._line) for x in objective.each_loss()]
        return config | objective.cutting.as_config() | {_ORIGINAL_LOSSES: originals}

    def compile_from_config(self, config: Mapping[str, object]) -> None:
        given = dict(config)
        cutting, originals = Cutting.popped_from(given), given.pop(_ORIGINAL_LOSSES, ())
        given = self._line.utils.deserialize_keras_object(given)
        try:
            self.compile(**given, **cutting._asdict())
        except TypeError:
            if type(self).compile is ExactSteps.compile:
                raise
            # A subclass has arguments of its own. Keras warns, and leaves it uncompiled.
            super().compile_from_config(config)
            return
        if self._exact_objective and originals:
            configs = iter(cast(list[object], originals))
            self._exact_objective.losses = tf.nest.map_structure(
                lambda x: x and twins.restore_original(x, next(configs, None), self._line),
                self._exact_objective.losses,
            )
        if self.built and hasattr(self.optimizer, "build"):
            self.optimizer.build(self.trainable_variables)


@tf_internals.as_written
def _step(model: ExactSteps, data: Data, training: bool) -> Logs:
    objective = _objective_of(model)
    objective.promised_logs.clear()
    run_step(model, objective, data, training, overrides.requests_xla(model))
    logs = model.get_metrics_result()
    overrides.require_logged(objective.promised_logs, [*logs, *(x.name for x in model.metrics)])
    return model._exact_dialect.step_logs(logs, model.distribute_strategy)


def _objective_of(model: ExactSteps) -> Objective:
    if model._exact_objective is None:
        raise RuntimeError("Call `compile` before training or evaluating the model.")
    return model._exact_objective


def _add_compile_options(cls: type[ExactSteps]) -> Callable[..., object]:
    """Lets a subclass's `compile` take `micro_batches` and `padding_mask` without knowing them.

    They apply after it has returned. A class that was written as an exact one receives those that
    it names as parameters.
    """
    method: Callable[..., object] = cls.compile
    own_names = () if cls._requires_exact_steps else tuple(inspect.signature(method).parameters)

    @functools.wraps(method)
    def compile_with_options(model: ExactSteps, *args: object, **kwargs: Any) -> object:
        options = {x: None if x in own_names else kwargs.pop(x, None) for x in Cutting._fields}
        requested, token = UNCUT.updated(**options), compile_state.get_compile_token(model)
        result = method(model, *args, **kwargs)
        if compile_state.get_compile_token(model) is token:
            expected = f"left out, as `{type(model).__name__}.compile` never calls Keras's"
            for name, value, default in zip(Cutting._fields, requested, UNCUT, strict=True):
                arguments.check(value == default, name, value, expected)
            return result
        _update_objective(model)
        objective = _objective_of(model)
        objective.cutting = objective.cutting.updated(**options)
        return result

    return compile_with_options


def _update_objective(model: ExactSteps) -> None:
    """Repeats a call of Keras's `compile` that has bypassed the exact one."""
    is_current = compile_state.get_compile_token(model) is model._exact_compile_token
    if not is_current and (given := keras_models.compile_arguments(model)) is not None:
        keras_models.recompile(model, ExactSteps.compile, given)


def _get_retained_arguments(model: ExactSteps, given: Mapping[str, object]) -> dict[str, object]:
    """Returns the earlier arguments of `compile` that stay in effect, as the user passed them."""
    retained = compile_state.get_retained_arguments(model, given)
    if "loss" in retained and model._exact_objective:
        originals = {id(x.loss): x.original for x in model._exact_objective.each_loss()}
        retained["loss"] = tf.nest.map_structure(
            lambda x: x and originals.get(id(x), x), retained["loss"]
        )
    return retained


def _hidden_trackers(model: ExactSteps) -> list[Metric]:
    """Keras's own loss trackers, in whose place ours are logged."""
    shown = {id(metric) for metric in model.metrics}
    return [metric for metric in super(ExactSteps, model).metrics if id(metric) not in shown]


def _taking_class_weight(
    model: ExactSteps, method: Callable[..., object], *args: object, **kwargs: object
) -> object:
    """Calls a method without `class_weight`, of which Keras would make weights that remove rows."""
    _update_objective(model)
    call, objective = inspect.signature(method).bind(*args, **kwargs), model._exact_objective
    if objective:
        given = call.arguments.pop("class_weight", None)
        weights = ClassWeights.of(given) if given is not None and len(given) else None
        if weights != objective.class_weights:
            objective.class_weights, model.train_function = weights, None
    return method(*call.args, **call.kwargs)


def _call_without_xla(make_function: MethodType, force: bool) -> object:
    """Has Keras make a step's function without XLA, which an exact step applies itself."""
    return make_function.__func__(ModelView(make_function.__self__, jit_compile=False), force)
