"""Losses from plain functions, such as those written for Keras."""

import inspect
from collections.abc import Mapping
from typing import Self, Unpack

import keras
import tensorflow as tf
import tf_keras

from tfweighted import _context
from tfweighted._batch import Batch, LabelKind
from tfweighted._batch.custom_kinds import Inferred
from tfweighted._compat import keras_tensors
from tfweighted._compat.keras_objects import Loss
from tfweighted._core import arguments, assertions, serialization
from tfweighted._core.serialization import register
from tfweighted._core.tally import Reduction
from tfweighted._core.tensors import at_rank, equal, size
from tfweighted._distribute import replicas
from tfweighted.losses import formula, masking, pooling
from tfweighted.losses.base import CLASS_KINDS, CLASS_WEIGHT, AllLossOptions, WeightedLoss
from tfweighted.losses.formula import Formula, Scores

_INFERRED_FLOAT_LABELS = Inferred(casts_labels=True)


def from_function(
    fn: Formula,
    label_kind: str | None = None,
    *,
    mean_over_rows: bool = False,
    **options: Unpack[AllLossOptions],
) -> WeightedLoss:
    """Makes a loss of a function, which then gets every guarantee. It runs as written.

    Args:
        fn: maps `y_true`, `y_pred` and optionally `mask` to unreduced losses, like
            `WeightedLoss.call`. To be saved, it must have a name that Keras can find it by.
        label_kind: as on `WeightedLoss`. None is `"elements"` if labels and predictions agree in
            shape, up to a trailing 1, and `"custom"` if not.
        mean_over_rows: says that `fn` returns a scalar which is the mean of what it would return
            for each row alone. Without this, a scalar is refused beside weights, masks, replicas
            and micro-batches.
        options: the arguments of `WeightedLoss`.

    >>> loss = tfw.losses.from_function(keras.losses.mean_absolute_error)
    >>> float(loss([0.0, 0.0, float("nan")], [2.0, 4.0, 9.0], sample_weight=[1, 1, 0]))
    3.0
    """
    return FunctionLoss(fn, label_kind, mean_over_rows=mean_over_rows, **options)


@register
class FunctionLoss(WeightedLoss):
    """What `from_function` returns. Two more arguments reproduce what `compile` passes to `fn`.

    Args:
        casts_labels: whether integer labels of any shape become floats, as in Keras 3.
        expands_labels: whether labels `[B]` beside predictions `[B, C]` become `[B, 1]`, as in
            tf-keras.
    """

    jit_compile = False
    class_weight = CLASS_WEIGHT
    _reduces_as_keras = True

    def __init__(
        self,
        fn: Formula,
        label_kind: str | None = None,
        *,
        mean_over_rows: bool = False,
        casts_labels: bool = False,
        expands_labels: bool = False,
        **options: Unpack[AllLossOptions],
    ) -> None:
        is_object = isinstance(fn, keras.losses.Loss | tf_keras.losses.Loss) or inspect.isclass(fn)
        expected = "a function of `y_true` and `y_pred`. For a `Loss`, use `tfweighted.losses.get`"
        arguments.check(callable(fn) and not is_object, "fn", fn, expected)
        if (weights := options.get("class_weight")) is not None:
            expected = f"None unless `label_kind` is one of {CLASS_KINDS}"
            arguments.check(label_kind in CLASS_KINDS, "class_weight", weights, expected)
        self.fn, self.label_kind, self.mean_over_rows = fn, label_kind, bool(mean_over_rows)
        self.casts_labels, self.expands_labels = casts_labels, expands_labels
        name = getattr(fn, "__name__", "")
        options["name"] = options.get("name") or (name if name.isidentifier() else "function_loss")
        super().__init__(**options)

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return self.fn(y_true, y_pred)

    def get_config(self) -> dict[str, object]:
        return super().get_config() | {"fn": serialization.name_of_function(self.fn, "fn")}

    @classmethod
    def from_config(cls, config: Mapping[str, object]) -> Self:
        function = serialization.function_named(str(config["fn"]))
        return super().from_config({**config, "fn": function})

    @property
    def _users_formula(self) -> Formula:
        return self.fn

    def _describe_labels(self) -> LabelKind:
        if self.label_kind is None and self.casts_labels:
            return _INFERRED_FLOAT_LABELS
        return super()._describe_labels()

    def _get_keras_ranks(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tuple[int, int] | None:
        if self.label_kind is not None:
            return None
        ranks = y_true.shape.rank, y_pred.shape.rank
        if self.expands_labels and ranks == (1, 2) and y_pred.shape[-1] != 1:
            return 2, 2
        # Keras removes a trailing 1 from one side as `LabelKind.match` does, but keeps vectors.
        return ranks if ranks == (1, 1) else None

    def _score_batch(self, batch: Batch) -> Scores:
        reduction, y_pred = self.weighted_reduction, batch.y_pred
        needs_rows = batch.is_weighted or reduction is Reduction.NONE
        if self.mean_over_rows and needs_rows and y_pred.shape.num_elements() != 0:
            losses = self._each_row(batch)
        else:
            losses = formula.call_users(self.fn, batch)
        if losses.shape.rank == 0:
            rows = size(y_pred, 0)
            if not self.mean_over_rows:
                self._require_whole_batch(batch.is_weighted)
                # Keras leaves a scalar as it is under "sum" too.
                if not reduction.divides:
                    losses /= tf.cast(rows, losses.dtype)
            # Giving each row the scalar makes it the mean over the rows.
            losses = tf.fill([rows], losses)
        weighting, losses_mask = batch.weighting, keras_tensors.mask_of(losses)
        is_split = replicas.count() > 1 or _context.is_split()
        if batch.is_weighted or is_split or reduction is Reduction.MEAN_PER_EXAMPLE:
            losses, weighting = _align_with_predictions(losses, batch, self.name)
        elif losses.shape.rank is None:
            losses = tf.reshape(losses, [-1])
        if losses_mask is not None:
            rank = max(x.shape.rank for x in (losses, *weighting) if x is not None)
            weighting = weighting.map(lambda x: at_rank(x, rank))
            weighting = weighting.masked(at_rank(tf.cast(losses_mask, tf.bool), rank))
        return Scores(losses, weighting)

    def _each_row(self, batch: Batch) -> tf.Tensor:
        """Applies the function to each row as a batch of its own."""
        mask = batch.weighting.present_in(tf.shape(batch.y_pred))
        logits = keras_tensors.tagged_logits(batch.y_pred)
        columns = batch.y_true, batch.y_pred, mask, () if logits is None else (logits,)

        def one_row(row: tuple[tf.Tensor, ...]) -> tf.Tensor:
            y_true, y_pred, mask, logits = tf.nest.map_structure(lambda x: x[None], row)
            y_pred = keras_tensors.with_logits(y_pred, *logits) if logits else y_pred
            losses = formula.call_with_mask(self.fn, batch.call_ranks, y_true, y_pred, mask)
            return losses[0] if losses.shape.rank else losses

        if tf.executing_eagerly():
            # Vectorising would trace the function.
            return tf.map_fn(one_row, columns, fn_output_signature=batch.y_pred.dtype)
        return tf.vectorized_map(one_row, columns, warn=False)

    def _require_whole_batch(self, is_weighted: bool) -> None:
        """Refuses a scalar of unknown meaning wherever it would have to be weighed or merged."""
        obstacles = {
            "weights, masks or ignored labels": is_weighted,
            "several replicas": replicas.count() > 1,
            "micro-batches": _context.is_split(),
            "reduction='none'": self.weighted_reduction is Reduction.NONE,
        }
        if found := [obstacle for obstacle, applies in obstacles.items() if applies]:
            raise ValueError(
                f"The function of {self.name!r} returns a scalar, which cannot be exact beside "
                f"{found[0]}. Return one loss per example, or if the scalar is a mean over the "
                "rows, use `tfweighted.losses.from_function(fn, mean_over_rows=True)`."
            )


@register
class FromKerasLoss(FunctionLoss):
    """The formula of a `Loss` of either Keras line that has no twin, with that loss's reduction."""

    def __init__(self, loss: Loss, **options: Unpack[AllLossOptions]) -> None:
        self.loss = loss
        # All that can be known of an overridden `__call__` is the scalar that it returns.
        has_stock_call = type(loss).__call__ in (keras.Loss.__call__, tf_keras.losses.Loss.__call__)
        name = loss.name or serialization.snake_case(type(loss).__name__)
        is_keras_3 = isinstance(loss, keras.Loss)
        dtype = loss.dtype if is_keras_3 else None
        given: AllLossOptions = {
            "reduction": loss.reduction,
            "name": name,
            "dtype": dtype,
        } | options
        fn = loss.call if has_stock_call else lambda *pair: loss(*pair)
        super().__init__(fn, casts_labels=is_keras_3, expands_labels=not is_keras_3, **given)

    def _get_keras_ranks(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tuple[int, int]:
        return super()._get_keras_ranks(y_true, y_pred) or (y_true.shape.rank, y_pred.shape.rank)

    def get_config(self) -> dict[str, object]:
        own = ("reduction", "name", "dtype", "ignore_class", "ignore_nan")
        options = {name: x for name, x in self._current_options().items() if name in own}
        return options | {"loss": serialization.serialize(self.loss)}

    @classmethod
    def from_config(cls, config: Mapping[str, object]) -> Self:
        return super(FunctionLoss, cls).from_config(config)


def _align_with_predictions(losses: tf.Tensor, batch: Batch, loss_name: str) -> Scores:
    """Pairs the losses with the batch's weighting, along the leading axes of the predictions.

    Further axes of the losses, such as those of pairs, take the weight of their position. They may
    have an entry for each masked position, so no example may be partly masked then.
    """
    y_pred, weighting = batch.y_pred, batch.weighting
    message = (
        f"With weights, masks, replicas or micro-batches, the function of {loss_name!r} must "
        "return unreduced losses that share the leading axes of `y_pred`. Received: "
        f"{losses.shape} for y_pred.shape={y_pred.shape}"
    )
    rank = formula.get_rank_without_kept_axes(losses, y_pred)
    shared_rank = max(
        i
        for i in range(min(rank, y_pred.shape.rank) + 1)
        if not i or losses.shape[:i].is_compatible_with(y_pred.shape[:i])
    )
    checks = list(assertions.require_shape(shared_rank > 0, message))
    for axis in range(shared_rank):
        if axis == 0 or weighting.varies_over([axis]):
            fits = equal(size(losses, axis), size(y_pred, axis))
            checks += assertions.require_shape(fits, message)
    losses = assertions.after(checks, losses)
    weighted_axes = list(range(1, y_pred.shape.rank))
    reduced_axes = weighted_axes[shared_rank - 1 :]
    if shared_rank == rank:
        needs_pooling = weighting.varies_over(reduced_axes)
        return Scores(at_rank(losses, rank) if needs_pooling else losses, weighting)

    if weighting.varies_over(weighted_axes):
        valid_mask = weighting.present()
        has_valid = tf.reduce_any(valid_mask, weighted_axes, keepdims=True)
        is_partial = has_valid & ~tf.reduce_all(valid_mask, weighted_axes, keepdims=True)
        checks = list(
            assertions.require(~tf.reduce_any(is_partial), masking.format_error(loss_name))
        )
        weighting = weighting.spoiled(assertions.after(checks, is_partial), losses.dtype)
    if weighting.varies_over(reduced_axes):
        weighting = pooling.pool(weighting, reduced_axes, loss_name, True, losses.dtype)
    return Scores(losses, weighting)
