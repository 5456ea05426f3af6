"""The base class of the losses, and the `Sum` that its operators return."""

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import ClassVar, NamedTuple, Self, TypedDict, cast

import keras
import tensorflow as tf
import tf_keras

from tfweighted import _jit
from tfweighted._batch import Batch, Inputs, LabelKind, LabelOptions
from tfweighted._batch.class_kinds import ClassIds, OneHot
from tfweighted._batch.class_weights import ClassWeight, ClassWeights
from tfweighted._batch.custom_kinds import Custom, Inferred
from tfweighted._compat import keras_tensors, patches
from tfweighted._compat.keras_tensors import Activation
from tfweighted._core import arguments, assertions, keras_settings, serialization
from tfweighted._core.arguments import Labels
from tfweighted._core.serialization import register
from tfweighted._core.tally import DEFAULT, Reduction, Tally
from tfweighted._core.tensors import compute_dtype
from tfweighted._core.terms import AnyTally, CompoundTally, Term, terms_of, weighted_sum
from tfweighted._core.types import DTypeLike, Nest, TensorLike
from tfweighted._distribute.reduction import PendingTally, reduce
from tfweighted.losses import configs, formula, pipeline
from tfweighted.losses.formula import Formula, Scores

_KINDS = {"elements": LabelKind(), "one_hot": OneHot(), "class_ids": ClassIds(), "custom": Custom()}
CLASS_KINDS = ("one_hot", "class_ids")
_OPTIONS_OF_TERMS = {"class_weight", "ignore_class", "ignore_nan", "reduction"}


class LossOptions(TypedDict, total=False):
    """The keyword arguments that every loss hands on to `WeightedLoss`."""

    ignore_class: Labels
    ignore_nan: bool


class ClassLossOptions(LossOptions, total=False):
    """The same for a loss on class labels."""

    class_weight: ClassWeight | None


class AllLossOptions(ClassLossOptions, total=False):
    """All arguments of `WeightedLoss`."""

    reduction: str | None
    name: str | None
    dtype: DTypeLike | None


def _get_class_weight(loss: "WeightedLoss") -> ClassWeight | None:
    """A copy of the class weights. Assign to change them."""
    return None if loss._class_weights is None else loss._class_weights.as_given()


def _set_class_weight(loss: "WeightedLoss", value: ClassWeight | None) -> None:
    loss._class_weights = None if value is None else ClassWeights.of(value)


# Only losses on class labels get this attribute. To any other class, the name is free.
CLASS_WEIGHT = property(_get_class_weight, _set_class_weight)


class Addend(NamedTuple):
    """One term of a sum of losses."""

    coefficient: float
    loss: "WeightedLoss"


class WeightedLoss(keras.losses.Loss, tf_keras.losses.Loss):
    """Base class of the losses, and a native `Loss` of both Keras 3 and tf-keras.

    Override `call` with an unreduced formula. Weights, masks, ragged input and replicas are handled
    here. Losses add up: `a + 0.5 * b` is a `Sum`.

    Args:
        reduction: a `Reduction`, or its name.
        name: defaults to the class name in snake case.
        dtype: the type to compute in. By default float64 predictions stay float64; anything
            narrower is always computed in float32.
        ignore_class: positions with this label, or with any of several, are absent.
        ignore_nan: positions with a NaN label are absent.
        class_weight: for class labels, multiplies each position's weight. It is one weight per
            class, or a dict whose default is 1.

    Attributes:
        label_kind: what `call` gets as labels. `"elements"` are floats shaped like `y_pred`;
            `"one_hot"` are such floats, with the classes on the last axis; `"class_ids"` are
            checked integers, without that axis; `"custom"` labels have any shape, or are a nest.
        jit_compile: whether the library may compile the formula. A subclass's formula runs as
            written unless it sets this, which promises that `call` reads nothing that changes but
            its arguments and the instance's attributes.

    >>> class CubedError(tfw.losses.WeightedLoss):
    ...     def call(self, y_true, y_pred):
    ...         return tf.abs(y_pred - y_true) ** 3
    >>> float(CubedError()([0.0, float("nan")], [2.0, 1.0], sample_weight=[1, 0]))
    8.0
    """

    label_kind: str | None = "elements"
    jit_compile: bool = False
    # A built-in formula may take the logits behind this activation instead of its output.
    _recovered_activation: ClassVar[Activation | None] = None
    _class_weights: ClassWeights | None = None
    _constructor_call: configs.ConstructorCall | None = None
    # Whether the unreduced losses are reduced as Keras reduces the result of `Loss.call`.
    _reduces_as_keras: bool = False

    # Keras would copy and pickle a loss through its config, which cannot hold every attribute.
    __reduce__ = object.__reduce__
    # NumPy would otherwise take `np.float32(0.5) * loss` for a product of arrays.
    __array_ufunc__ = None

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        # Built-in formulas are compiled by default, but a user's class does not inherit that.
        declared_by = next(base for base in cls.__mro__ if "jit_compile" in vars(base))
        if formula.is_built_in(declared_by) and declared_by is not cls:
            cls.jit_compile = formula.is_built_in(cls)
        if cls.label_kind in CLASS_KINDS and not hasattr(cls, "class_weight"):
            cls.class_weight = CLASS_WEIGHT
        if formula.is_built_in(cls):
            return
        if cls.label_kind != super(cls, cls).label_kind:
            # The user's choice also replaces that of a built-in base class.
            cls._describe_labels = WeightedLoss._describe_labels  # type: ignore[method-assign]
        wrappers: dict[str, Callable[..., object]] = {
            "__init__": configs.noting_arguments,
            "get_config": configs.verifying,
        }
        for name, wrap in wrappers.items():
            if name in vars(cls):
                setattr(cls, name, wrap(vars(cls)[name]))

    def __init__(
        self,
        reduction: str | None = DEFAULT,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        *,
        ignore_class: Labels = None,
        ignore_nan: bool = False,
        class_weight: ClassWeight | None = None,
    ) -> None:
        tf_keras.losses.Loss.__init__(self, name=name)
        name = name or serialization.snake_case(type(self).__name__)
        keras.losses.Loss.__init__(self, name=name, dtype=dtype)
        self.reduction = reduction
        self.ignore_class = arguments.labels("ignore_class", ignore_class)
        self.ignore_nan = bool(ignore_nan)
        self._forced_dtype = None if dtype is None else compute_dtype(tf.as_dtype(self.dtype))
        self._analyzed_kinds: dict[Hashable, LabelKind] = {}
        self._require_known_label_kind()
        if self._scores_examples:
            patches.MASK_PRODUCT.install()
        if class_weight is not None:
            has_classes = self.label_kind in CLASS_KINDS or hasattr(type(self), "class_weight")
            expected = f"None unless `label_kind` is one of {CLASS_KINDS}"
            arguments.check(has_classes, "class_weight", class_weight, expected)
            _set_class_weight(self, class_weight)

    @property
    def reduction(self) -> str | None:
        """What Keras is told: "sum" for any scalar result, lest it divide by the replicas again.

        The reduction in use is `weighted_reduction`. Setting this property sets that one.
        """
        return "none" if self.weighted_reduction is Reduction.NONE else "sum"

    @reduction.setter
    def reduction(self, value: str | None) -> None:
        self.weighted_reduction = Reduction.of(value)

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        """The formula: one loss per element of `y_pred`, or per position on its leading axes.

        `y_pred` is a float tensor, of rank 2 or more unless the labels are `"custom"`. A formula
        that has a third argument named `mask` gets a bool tensor of that shape, true where present.
        It needs one to reduce an axis that is partly absent.

        Args:
            y_true: labels, as `label_kind` says, and harmless wherever they are absent.
            y_pred: predictions, likewise.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `call(y_true, y_pred)`.")

    @tf.autograph.experimental.do_not_convert
    def __call__(
        self,
        y_true: Nest[TensorLike],
        y_pred: TensorLike,
        sample_weight: TensorLike | None = None,
        *,
        denominator: TensorLike | None = None,
    ) -> tf.Tensor:
        """Returns the loss; inside `strategy.run`, this replica's share of the global loss.

        Args:
            y_true: labels.
            y_pred: predictions. Their Keras mask, if they have one, is honoured.
            sample_weight: per example, per position or per element, matched to the leading axes.
            denominator: the sum over the replicas of `tally(...).denominator`, if you know it.
                Saves the all-reduce.
        """
        if self._denominator_smooth is not None:
            expected = "None for a score over the whole batch, whose denominator has a gradient"
            arguments.check(denominator is None, "denominator", denominator, expected)
        pending = self._plan_tally(y_true, y_pred, sample_weight)
        return reduce(pending, self.weighted_reduction, denominator)

    @tf.autograph.experimental.do_not_convert
    def tally(
        self, y_true: Nest[TensorLike], y_pred: TensorLike, sample_weight: TensorLike | None = None
    ) -> AnyTally:
        """Returns this replica's `Tally`, without any collective.

        Args:
            y_true: labels.
            y_pred: predictions.
            sample_weight: as in `__call__`.
        """
        reduction = self.weighted_reduction.value
        arguments.check(reduction != "none", "reduction", reduction, "one that sums, for a tally")
        return self._plan_tally(y_true, y_pred, sample_weight).compute()

    def __add__(self, other: "WeightedLoss") -> "Sum":
        return Sum([self, other], [1, 1])

    def __radd__(self, other: "WeightedLoss | int") -> "Sum":
        # Python's `sum` starts from 0.
        is_start = isinstance(other, int) and other == 0
        return Sum([self] if is_start else [cast(WeightedLoss, other), self])

    def __sub__(self, other: "WeightedLoss") -> "Sum":
        return Sum([self, other], [1, -1])

    def __mul__(self, coefficient: float) -> "Sum":
        return Sum([self], [coefficient])

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Sum":
        return self * (1 / arguments.number("divisor", divisor, bool, "other than zero"))

    def __neg__(self) -> "Sum":
        return self * -1

    def get_config(self) -> dict[str, object]:
        """Returns the constructor's arguments for an equal loss, or raises if there are none."""
        if formula.is_built_in(type(self)):
            return self._current_options()
        config = configs.build_config(self, type(self)._current_options)
        # A class that has its own `get_config` may add what is missing.
        if type(self).get_config is WeightedLoss.get_config:
            configs.check_round_trip(self, config)
        return config

    @classmethod
    def from_config(cls, config: Mapping[str, object]) -> Self:
        """The inverse of `get_config`, also for a config that has been through a file.

        Args:
            config: what `get_config` has returned.
        """
        options = {name: serialization.deserialize(value) for name, value in config.items()}
        return cls(**options)  # type: ignore[arg-type]

    def _current_options(self) -> dict[str, object]:
        """The constructor's arguments that are kept as attributes of the same name."""
        options = serialization.options_of(self, WeightedLoss)
        if "reduction" in options:
            options["reduction"] = self.weighted_reduction.value
        if "dtype" in options:
            options["dtype"] = None if self._forced_dtype is None else self._forced_dtype.name
        if self._class_weights and isinstance(weights := options.get("class_weight"), dict):
            options["class_weight"] = {str(key): value for key, value in weights.items()}
        return options

    def _addends(self) -> list[Addend]:
        """Returns the terms, of which a plain loss has one."""
        return [Addend(1.0, self)]

    def _also_ignoring(self, options: LabelOptions) -> "WeightedLoss":
        """A copy for which the labels that `options` ignore are absent too."""
        loss = copy.copy(self)
        loss.ignore_class = (*self._label_options.ignored_classes, *options.ignored_classes)
        loss.ignore_nan |= options.ignore_nan
        return loss

    def _require_known_label_kind(self) -> None:
        valid = self.label_kind is None or self.label_kind in tuple(_KINDS)
        arguments.check(valid, "label_kind", self.label_kind, f"one of {list(_KINDS)}, or None")

    def _describe_labels(self) -> LabelKind:
        """How this loss's labels relate to its predictions."""
        self._require_known_label_kind()
        return Inferred() if self.label_kind is None else _KINDS[self.label_kind]

    def _get_keras_ranks(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tuple[int, int] | None:
        """Returns the ranks at which Keras would pass these inputs to the user's function."""
        return None

    def _preferring_logits(self, y_pred: tf.Tensor, from_logits: bool) -> tuple[tf.Tensor, bool]:
        """What a cross-entropy's `call` computes from, and whether those are logits.

        A subclass that hands its predictions on to that `call` thus keeps a saturated gradient.
        """
        logits = keras_tensors.noted_logits(y_pred, self._recovered_activation)
        if logits is not None:
            return logits, True
        return y_pred, from_logits or self.from_logits

    def _score_batch(self, batch: Batch) -> Scores | Tally | None:
        """Replaces `call` in a built-in loss whose weights act inside its formula."""
        return None

    @property
    def _scores_examples(self) -> bool:
        """Whether the class has a `_score_batch`, which may look at whole examples."""
        return type(self)._score_batch is not WeightedLoss._score_batch

    @property
    def _denominator_smooth(self) -> float | None:
        """If the loss is one ratio of sums over the whole batch, what its denominator gains."""
        return None

    @property
    def _users_formula(self) -> Formula | None:
        """The formula if a user has written it, and None if it is the library's."""
        return None if formula.is_built_in(self.call) else self.call

    def _plan_tally(
        self, y_true: Nest[TensorLike], y_pred: TensorLike, sample_weight: TensorLike | None
    ) -> PendingTally:
        """Reads the arguments, and runs the steps that cannot be compiled with the sum."""
        spec, kind, logits = self._build_spec(), self._describe_labels(), self._find_logits(y_pred)
        given = pipeline.read_arguments(spec, kind, y_true, y_pred, sample_weight, logits)
        if isinstance(given.inputs.y_true, tf.Tensor) and (snapshot := self._take_snapshot()):
            flat_arguments = snapshot, given.kind, given.from_logits, given.logits, *given.inputs
            return PendingTally(_run_pipeline, flat_arguments, self)
        return pipeline.prepare_and_score(spec, given)

    def _build_spec(self) -> pipeline.LossSpec:
        return pipeline.LossSpec(
            name=self.name,
            reduction=self.weighted_reduction,
            label_options=self._label_options,
            call=self.call,
            score_batch=self._score_batch if self._scores_examples else None,
            user_formula=self._users_formula,
            denominator_smooth=self._denominator_smooth,
            reduces_as_keras=self._reduces_as_keras,
            recovered_activation=self._recovered_activation,
            get_keras_ranks=self._get_keras_ranks,
            # A loss that is restored from a snapshot has no cache.
            analyzed_kinds=vars(self).get("_analyzed_kinds", {}),
            owner=self,
        )

    def _take_snapshot(self) -> "_jit.Snapshot[WeightedLoss] | None":
        """Returns the current options, or None if the formula must run uncompiled."""
        if not self.jit_compile:
            return None
        return _jit.Snapshot.of(self, configs.BOOKKEEPING, _frozen_epsilon=self._keras_epsilon)

    def _find_logits(self, y_pred: TensorLike) -> tf.Tensor | None:
        """Returns the logits behind an activation, for a cross-entropy to compute from.

        Probabilities that have rounded to 0 or 1 have lost their gradient; their logits have not.
        """
        if self._recovered_activation is None:
            return None if self._users_formula is None else keras_tensors.logits_for_keras(y_pred)
        # Logits that happen to come from an activation are still logits, unless Keras marked them.
        if self.from_logits and keras_tensors.tagged_logits(y_pred) is None:
            return None
        return keras_tensors.logits_of(y_pred, self._recovered_activation, self.axis)

    @property
    def _label_options(self) -> LabelOptions:
        ignored = arguments.as_tuple(self.ignore_class)
        return LabelOptions(ignored, self.ignore_nan, self._class_weights, self._forced_dtype)

    @property
    def _keras_epsilon(self) -> float:
        """Keras's fuzz factor. A snapshot keeps the one that it was taken under."""
        return vars(self).get("_frozen_epsilon", keras_settings.epsilon())


def _run_pipeline(
    snapshot: "_jit.Snapshot[WeightedLoss]",
    kind: LabelKind,
    from_logits: bool,
    logits: tf.Tensor | None,
    *inputs: tf.Tensor,
) -> AnyTally:
    """Prepares, scores and sums, as one pure function that can be compiled."""
    given = pipeline.Arguments(kind, from_logits, logits, Inputs(*inputs))
    last_step = pipeline.prepare_and_score(snapshot.restore()._build_spec(), given)
    return last_step.function(*last_step.arguments)


@register
class Sum(WeightedLoss):
    """A weighted sum of losses on the same labels and predictions, as `a + 0.5 * b` makes it.

    Each term keeps its own options and its own denominator. `denominator=` takes one for each.

    Args:
        losses: the terms. Either all have `reduction="none"`, or none has.
        coefficients: one number for each term; by default, 1.
        name: the loss's name.

    >>> loss = tfw.losses.MeanAbsoluteError() + 0.5 * tfw.losses.MeanSquaredError()
    >>> float(loss([0.0, 0.0], [4.0, 9.0], sample_weight=[1, 0]))
    12.0
    """

    def __init__(
        self,
        losses: Sequence[WeightedLoss],
        coefficients: Sequence[float] | None = None,
        name: str | None = None,
    ) -> None:
        valid = isinstance(losses, Sequence) and all(isinstance(x, WeightedLoss) for x in losses)
        expected = "tfweighted losses. `tfweighted.losses.get` converts stock ones and functions"
        arguments.check(valid and losses, "losses", losses, expected)
        if coefficients is None:
            coefficients = [1.0] * len(losses)
        expected = f"one number for each of the {len(losses)} losses"
        arguments.check(isinstance(coefficients, Iterable), "coefficients", coefficients, expected)
        coefficients = list(coefficients)
        arguments.check(len(coefficients) == len(losses), "coefficients", coefficients, expected)
        addends = [
            Addend(arguments.finite("coefficient", outer) * inner, loss)
            for outer, given in zip(coefficients, losses, strict=True)
            for inner, loss in given._addends()
        ]
        self.coefficients = tuple(addend.coefficient for addend in addends)
        self.losses = tuple(addend.loss for addend in addends)
        super().__init__(Reduction.NONE if self._is_unreduced() else Reduction.SUM, name)
        self._sum_is_built = True

    def __setattr__(self, name: str, value: object) -> None:
        # The constructors of the base classes set these too, which does no harm.
        is_for_terms = name in _OPTIONS_OF_TERMS and hasattr(self, "_sum_is_built")
        expected = "set on the terms of a `Sum`, which each have their own"
        arguments.check(not is_for_terms, name, value, expected)
        super().__setattr__(name, value)

    @tf.autograph.experimental.do_not_convert
    def __call__(
        self,
        y_true: Nest[TensorLike],
        y_pred: TensorLike,
        sample_weight: TensorLike | None = None,
        *,
        denominator: TensorLike | None = None,
    ) -> tf.Tensor:
        if denominator is None and not self._terms_with_own_call() and not self._is_unreduced():
            return super().__call__(y_true, y_pred, sample_weight)
        values = []
        for loss, given in zip(self.losses, self._denominators(denominator), strict=True):
            # A term's own `__call__` need not take a denominator.
            options = {} if given is None else {"denominator": given}
            values.append(loss(y_true, y_pred, sample_weight, **options))
        terms = [Term(c, Tally(x, None)) for c, x in zip(self.coefficients, values, strict=True)]
        _require_one_shape(values)
        return weighted_sum(terms, values)

    def get_config(self) -> dict[str, object]:
        losses = [serialization.serialize(loss) for loss in self.losses]
        return {"losses": losses, "coefficients": list(self.coefficients), "name": self.name}

    def _addends(self) -> list[Addend]:
        return [Addend(*pair) for pair in zip(self.coefficients, self.losses, strict=True)]

    def _also_ignoring(self, options: LabelOptions) -> "Sum":
        return Sum([x._also_ignoring(options) for x in self.losses], self.coefficients, self.name)

    def _plan_tally(
        self, y_true: Nest[TensorLike], y_pred: TensorLike, sample_weight: TensorLike | None
    ) -> PendingTally:
        if names := self._terms_with_own_call():
            raise ValueError(
                f"The terms {names} override `__call__`, so they have no tally for a metric, an "
                "exact model or micro-batches. Move that code into `call`, or into another term."
            )
        # The terms share one kernel. Each tensor goes in once, so they also share what they derive.
        positions: dict[int, int] = {}
        tensors: list[tf.Tensor] = []

        def shared(argument: tf.Tensor | Hashable) -> Hashable:
            if not isinstance(argument, tf.Tensor):
                return argument
            if id(argument) not in positions:
                positions[id(argument)] = len(tensors)
                tensors.append(argument)
            return _Shared(positions[id(argument)])

        calls = []
        for coefficient, loss in self._addends():
            pending = loss._plan_tally(y_true, y_pred, sample_weight)
            layout = tuple(shared(x) for x in pending.arguments)
            calls.append(_TermCall(coefficient, pending.function, layout))
        return PendingTally(_all_terms, (tuple(calls), *tensors), self)

    def _terms_with_own_call(self) -> list[str]:
        return [x.name for x in self.losses if type(x).__call__ is not WeightedLoss.__call__]

    def _is_unreduced(self) -> bool:
        unreduced = [loss.name for loss in self.losses if loss.weighted_reduction is Reduction.NONE]
        if 0 < len(unreduced) < len(self.losses):
            raise ValueError(
                "A loss with `reduction='none'` cannot be added to a reduced one. Give every term "
                f"a reduction, or none. Received unreduced terms: {unreduced}"
            )
        return bool(unreduced)

    def _denominators(self, given: TensorLike | None) -> Sequence[TensorLike | None]:
        if given is None:
            return [None] * len(self.losses)
        if not isinstance(given, list | tuple) or len(given) != len(self.losses):
            raise arguments.error("denominator", given, "a list with one entry for each term")
        return given


class _Shared(NamedTuple):
    """Stands for one of the tensors that the terms share."""

    position: int


class _TermCall(NamedTuple):
    """A term's pending tally, with a `_Shared` in place of each tensor."""

    coefficient: float
    function: Callable[..., AnyTally]
    arguments: tuple[Hashable, ...]


def _all_terms(calls: tuple[_TermCall, ...], *tensors: tf.Tensor) -> CompoundTally:
    terms = []
    for call in calls:
        given = [tensors[x.position] if isinstance(x, _Shared) else x for x in call.arguments]
        terms += terms_of(call.function(*given), call.coefficient)
    return CompoundTally(tuple(terms))


def _require_one_shape(values: Sequence[tf.Tensor]) -> None:
    message = (
        "The terms of a `Sum` must give losses of one shape under `reduction='none'`. Reduce them, "
        f"or call each by itself. Received: {[tuple(x.shape) for x in values]}"
    )
    compatible = all(x.shape.is_compatible_with(values[0].shape) for x in values)
    # Where only the run shows a mismatch, `tf.add_n` raises, since it never broadcasts.
    assertions.require_shape(compatible, message)
