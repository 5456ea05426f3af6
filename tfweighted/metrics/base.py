"""The base class of the metrics: their options, and the way from a batch to their state."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Hashable, Iterable
from typing import ClassVar, Literal, TypedDict

import tensorflow as tf

from tfweighted import _batch, _jit
from tfweighted._batch import Batch, Inputs, LabelKind, LabelOptions
from tfweighted._compat import keras_tensors
from tfweighted._compat.keras_objects import KerasClass
from tfweighted._core import arguments, assertions
from tfweighted._core.arguments import Labels
from tfweighted._core.gradients import Tensors
from tfweighted._core.serialization import snake_case
from tfweighted._core.tally import Tally, Weighting
from tfweighted._core.tensors import op_for_session
from tfweighted._core.types import DTypeLike, TensorLike
from tfweighted._distribute import replicas
from tfweighted.heads import projection
from tfweighted.heads.chunks import Formula
from tfweighted.metrics import sums
from tfweighted.metrics.layouts import Layout
from tfweighted.metrics.scores import RAW, ScoreFormat
from tfweighted.metrics.storage import Measure, Merge, Storage

type Shape = tuple[int, ...]

# Options by these names do not decide what a batch adds.
_NOT_FOR_KERNELS = ("name", "dtype")
# Several threads may bring a first batch at once, and only one may create the state.
_creation_lock = threading.Lock()


class MetricOptions(TypedDict, total=False):
    """The keyword arguments that every metric hands on to `Metric`."""

    ignore_class: Labels
    ignore_nan: bool


class IgnoreNan(TypedDict, total=False):
    """`MetricOptions`, for a metric that has `ignore_class` among its positional arguments."""

    ignore_nan: bool


class Metric(KerasClass):
    """A metric whose float64 state merges exactly, so that the cut of the data cannot matter.

    A subclass keeps each argument as an attribute of the same name, before it calls this
    constructor. It says how to read its inputs in `_lay_out`, what a batch adds in `_measure`, and
    what the state means in `_score`.

    Args:
        name: its name in the logs.
        dtype: the type of the result.
        ignore_class: positions with this label, or with any of several, are absent.
        ignore_nan: positions with a NaN label are absent.
    """

    # Keras's callbacks read this to know which way is better, under `mode="auto"`.
    _direction: ClassVar[Literal["up", "down"]]
    _state_names: ClassVar[tuple[str, ...]] = ("state",)
    # This kind converts the inputs, before `_lay_out` has seen them.
    _reading_kind: ClassVar[LabelKind] = LabelKind()
    # Python floats are read in this type. None stands for that of the predictions.
    _reading_dtype: ClassVar[tf.DType | None] = None
    # A state may have a last axis with a column for each class. If only the data can show how many
    # there are, this is None until the first batch has come, and there are no variables yet.
    _columns: int | None = 1

    def __init__(
        self,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        *,
        ignore_class: Labels = None,
        ignore_nan: bool = False,
    ) -> None:
        self.ignore_class = arguments.labels("ignore_class", ignore_class)
        self.ignore_nan = bool(ignore_nan)
        super().__init__(name=name, dtype=dtype)
        self._strategy = replicas.current_strategy()
        if self._columns is not None:
            self._create_state(self._columns)

    @tf.autograph.experimental.do_not_convert
    def update_state(
        self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike | None = None
    ) -> tf.Operation | None:
        """Adds a batch. For a `Session`, returns the op that does so.

        Args:
            y_true: labels.
            y_pred: predictions. Their Keras mask, if they have one, is honoured.
            sample_weight: per example, per position or per element, matched to the leading axes.
        """
        mask, dtype = keras_tensors.mask_of(y_pred), self._reading_dtype
        if (fused := projection.of_logits(y_pred)) and (formula := self._token_formula):
            values, weighting = fused.read(
                formula, y_true, sample_weight, mask, self._label_options
            )
            return self._measure_and_add(_mean, values, *weighting)
        given = y_true, y_pred, sample_weight, mask
        inputs = _batch.read(self._reading_kind, *given, dtype, self._own_axes())
        if inputs.y_pred.shape == [0] and tf.executing_eagerly() and replicas.count() == 1:
            # An empty list has no axis of classes, and must not be taken for a single output.
            return None
        layout = self._lay_out(inputs)
        layout = layout.with_score_format(self._resolve_score_format(layout, y_pred))
        call = _prepare_and_measure, self._snapshot(), layout, *inputs
        if self._columns is not None:
            return self._measure_and_add(*call)
        if layout.columns is None:
            raise ValueError(
                "`y_pred` must have a last axis of known length, since the metric keeps a state "
                "for each of its entries. Set it with `tf.ensure_shape`; for a sequence of single "
                f"outputs, append an axis of 1. Received: y_pred.shape={inputs.y_pred.shape}"
            )
        # A batch that is refused must not decide the number of columns.
        measured = _jit.run(*call, owner=self)
        self._ensure_state(layout.columns)
        return op_for_session(self._storage().add(measured))

    @tf.autograph.experimental.do_not_convert
    def result(self) -> tf.Tensor:
        """The value over all batches since the last reset; 0 if there is nothing to divide by."""
        return tf.cast(self._in_float64(), self.dtype)

    def merge_state(self, metrics: Iterable["Metric"]) -> tf.Operation | None:
        """Adds what other metrics have seen, which are left as they are.

        Args:
            metrics: metrics of this class, with the same options.
        """
        others = list(metrics)
        for other in others:
            valid = isinstance(other, Metric) and other._identity() == self._identity()
            expected = f"of the class and options of this one, {dict(self._snapshot().attributes)}"
            arguments.check(valid, "metrics", other, expected)
        columns = {x._columns for x in (self, *others) if x._columns is not None}
        arguments.check(len(columns) < 2, "metrics", columns, "of one number of classes")
        if not columns:
            return None
        self._ensure_state(columns.pop())
        states = [x._storage().read() for x in others if x._columns is not None]
        return op_for_session(self._storage().absorb(states))

    @property
    def _token_formula(self) -> Formula | None:
        """The function of class ids and logits whose weighted mean the state is, if any."""
        return None

    def _own_axes(self) -> int | None:
        """`LabelKind.own_axes`, at a time when any last axis may still prove to be classes."""
        is_last = getattr(self, "axis", -1) == -1
        return 1 if is_last and self._reading_kind.own_axes() is not None else None

    def _lay_out(self, inputs: Inputs) -> Layout:
        """How to read inputs of these static shapes and types."""
        return Layout(self._reading_kind)

    def _resolve_score_format(self, layout: Layout, y_pred: TensorLike) -> ScoreFormat:
        """Returns how to read the values of `y_pred`, the object that `update_state` received."""
        return RAW

    def _measure(self, batch: Batch, layout: Layout) -> tf.Tensor | Tally:
        """The state of one batch. It runs on a snapshot, which has the options alone."""
        raise NotImplementedError

    def _score(self, *state: tf.Tensor) -> tf.Tensor:
        """The result that a state stands for."""
        raise NotImplementedError

    def _state_shape(self, columns: int) -> Shape:
        """The shape of each variable."""
        return ()

    @property
    def _merge(self) -> Merge | None:
        """Joins two states, of which zeros are the empty one. None stands for their sum."""
        return None

    @property
    def _label_options(self) -> LabelOptions:
        ignored = arguments.as_tuple(self.ignore_class)
        return LabelOptions(ignored, self.ignore_nan, has_gradient=False)

    @classmethod
    def _default_name(cls) -> str:
        return snake_case(cls.__name__)

    def _in_float64(self) -> tf.Tensor:
        """The result, before it is rounded to the metric's `dtype`."""
        if self._columns is None:
            if not tf.executing_eagerly():
                raise ValueError(
                    f"{self.name!r} takes the number of classes from its first batch, so a graph "
                    "cannot read it before then. Call `update_state` first."
                )
            return tf.zeros([], tf.float64)
        state = self._storage().read()
        # A quotient by zero, or a class that is left out, must not hide a NaN.
        return assertions.nan_where(tf.math.is_nan(tf.reduce_sum(state[0])), self._score(*state))

    def _measure_and_add(
        self, measure: Measure, *given: tf.Tensor | Hashable
    ) -> tf.Operation | None:
        return op_for_session(self._storage().measure_and_add(measure, given, owner=self))

    @property
    def _has_own_update(self) -> bool:
        """Whether a user's subclass overrides `update_state`."""
        owner = next(x for x in type(self).__mro__ if "update_state" in vars(x))
        return not owner.__module__.startswith("tfweighted.")

    def _storage(self) -> Storage:
        variables = [getattr(self, name) for name in self._state_names]
        return Storage(variables, self._merge, self._strategy)

    def _ensure_state(self, columns: int) -> None:
        with _creation_lock:
            if self._columns is None:
                self._create_state(columns)

    def _create_state(self, columns: int) -> None:
        self._strategy = self._strategy or replicas.current_strategy()
        with contextlib.ExitStack() as stack:
            # The first batch may come outside the scope in which the metric was created.
            if self._strategy and not tf.distribute.has_strategy():
                stack.enter_context(self._strategy.scope())
            shape, is_sum = self._state_shape(columns), self._merge is None
            for name in self._state_names:
                # A metric from a SavedModel has been given its variable already.
                if not hasattr(self, name):
                    setattr(self, name, self._create_variable(name, shape, is_sum))
        self._columns = columns

    def _snapshot(self) -> "_jit.Snapshot[Metric]":
        """The library's own class and the options, which is all that a kernel may depend on."""
        cls, names = _own_class_and_options(type(self).__mro__)
        options = {name: getattr(self, name) for name in names}
        constants = {k: tuple(x) if isinstance(x, list | tuple) else x for k, x in options.items()}
        return _jit.Snapshot.with_attributes(cls, constants)

    def _identity(self) -> object:
        """What two metrics must agree on for their states to merge."""
        snapshot = self._snapshot()
        return snapshot.cls, snapshot.attributes


class TallyMetric(Metric):
    """A metric whose state is one `Tally`."""

    _state_names = ("total", "denominator")

    def _own_axes(self) -> int | None:
        return self._reading_kind.own_axes()

    def _score(self, *state: tf.Tensor) -> tf.Tensor:
        return Tally(*state).result()

    def _in_float64(self) -> tf.Tensor:
        return self._score(*self._storage().read())


def _mean(values: tf.Tensor, weights: tf.Tensor | None, mask: tf.Tensor | None) -> Tensors:
    return list(sums.mean(values, Weighting(weights, mask)))


def _prepare_and_measure(
    snapshot: "_jit.Snapshot[Metric]", layout: Layout, *inputs: tf.Tensor
) -> Tensors:
    metric = snapshot.restore()
    batch = layout.prepare(metric._label_options, *inputs)
    return tf.nest.flatten(metric._measure(batch, layout))


@functools.lru_cache(maxsize=256)
def _own_class_and_options(bases: tuple[type, ...]) -> tuple[type[Metric], tuple[str, ...]]:
    """The first of `bases` that is from this package, and the names of its options."""
    own = [base for base in bases if base.__module__.startswith("tfweighted.metrics.")]
    constructors = [vars(base)["__init__"] for base in own if "__init__" in vars(base)]
    names = {
        parameter.name: None
        for constructor in constructors
        for parameter in list(inspect.signature(constructor).parameters.values())[1:]
        if parameter.kind is not parameter.VAR_KEYWORD and parameter.name not in _NOT_FOR_KERNELS
    }
    return own[0], tuple(names)
