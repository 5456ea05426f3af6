"""The normaliser's behaviour, on variables that its owner creates."""

import functools
from collections.abc import Callable, Hashable, Sequence

import tensorflow as tf

from tfweighted import _jit
from tfweighted._compat.keras_objects import Variable
from tfweighted._core import arguments, assertions
from tfweighted._core.gradients import Tensors
from tfweighted._core.tally import WeightedValues
from tfweighted._core.tensors import compute_dtype, convert, op_for_session
from tfweighted._core.types import DenseOrRagged, Nest, TensorLike
from tfweighted._distribute import collectives, replicas, shares, variables
from tfweighted._microbatch import normalizer_updates
from tfweighted.normalize import adaptation, batches, measurement, scaling, summary
from tfweighted.normalize.batches import Share, Source
from tfweighted.normalize.measurement import Leaf, Measured
from tfweighted.normalize.monitor import Monitor, Reading
from tfweighted.normalize.scaling import Missing, Scaling
from tfweighted.normalize.state import ROWS, State
from tfweighted.normalize.storage import Storage
from tfweighted.normalize.template import Example, Path, Template, label

type FeatureNames = Nest[Sequence[str]]

_REMEDIES = variables.Remedies(
    "normalizer",
    "Call `adapt` on the coordinator before training, and give a layer `trainable=False`.",
    "Call `update` inside `strategy.run`, or `adapt` on a distributed dataset.",
)


class Normalizer:
    """Running statistics, as `StreamingNormalize` describes them, in a module or a Keras layer.

    The owner's `add_variable(name, shape)` must return a variable of float64 zeros.
    """

    def __init__(
        self,
        template: Example,
        scaling: Scaling,
        decay: float | None,
        name: str,
        add_variable: Callable[[str, Sequence[int]], Variable],
    ) -> None:
        self._template = Template(template)
        self.center, self.scale, self.clip, self.epsilon, self.ddof = scaling
        self.decay = decay
        self._prefix = name
        self._strategy = replicas.current_strategy()
        # The keys are paths, so that a checkpoint cannot restore one leaf into another.
        named = zip(self._template.names, self._template.shapes, strict=True)
        self._states = {key: add_variable(key, (len(ROWS), *shape)) for key, shape in named}
        self._frozen = add_variable("frozen", ())
        self._monitor = Monitor(self._template.shapes)

    @property
    def count(self) -> Nest[tf.Tensor]:
        """How many samples with non-zero weight each feature has seen."""
        return self._statistic(lambda state: state.moments.count)

    @property
    def mean(self) -> Nest[tf.Tensor]:
        """The weighted mean of each feature."""
        return self._statistic(lambda state: state.moments.mean)

    @property
    def variance(self) -> Nest[tf.Tensor]:
        """The weighted variance of each feature, as `ddof` says; 0 below two samples."""
        return self._statistic(lambda state: state.variance(self.ddof))

    @property
    def stddev(self) -> Nest[tf.Tensor]:
        """The square root of `variance`."""
        return self._statistic(lambda state: tf.sqrt(state.variance(self.ddof)))

    @property
    def skipped(self) -> Nest[tf.Tensor]:
        """How many NaN or infinite values each feature has skipped."""
        return self._statistic(lambda state: state.skipped)

    @property
    def frozen(self) -> tf.Tensor:
        """Whether `update` is switched off."""
        return tf.not_equal(tf.convert_to_tensor(self._frozen), 0)

    @tf.autograph.experimental.do_not_convert
    def update(
        self, value: Nest[TensorLike], weights: Nest[TensorLike] | None = None
    ) -> tf.Operation | None:
        """Adds a batch; inside `strategy.run`, the shares of all replicas.

        Elements that are not finite are skipped and counted. Like the other methods that change the
        state, it returns an op only for a `Session`.

        Args:
            value: like the template, with any batch axes in front.
            weights: matched to the leading axes of each tensor. A dict template also takes a dict
                of weights.
        """
        write = functools.partial(self._update, value, weights)
        if normalizer_updates.intercept_update(self, self._storage().states, write):
            # This is one of several micro-batches, whose updates are made as one.
            return None
        return write()

    def _update(
        self, value: Nest[TensorLike], weights: Nest[TensorLike] | None
    ) -> tf.Operation | None:
        guards = variables.require_exclusive_write(self._strategy, "`update`", _REMEDIES)
        batch = self._leaves(Share(value, weights))
        bad_weights = None
        if any(leaf.given.weights is not None for leaf in batch):
            bad_weights = functools.reduce(tf.add, (leaf.count_bad_weights(self) for leaf in batch))
        if replicas.count() > 1:
            own = Measured(self._storage().measure(batch, self), bad_weights)
            return self._add(own.of_all_replicas(), guards)
        with tf.control_dependencies([*guards, *measurement.require_no_bad_weights(bad_weights)]):
            return op_for_session(self._storage().measure_and_add(batch, self.decay or 1, self))

    @tf.autograph.experimental.do_not_convert
    def transform(
        self, value: Nest[TensorLike], fill_missing: bool = False, *, keep_missing: bool = False
    ) -> Nest[DenseOrRagged]:
        """Centres, scales and clips. A NaN raises, unless one of the options says otherwise.

        Args:
            value: like the template, with any batch axes in front.
            fill_missing: treats NaN as the mean, as suits inputs.
            keep_missing: leaves NaN as it is, as suits targets for a loss with `ignore_nan`.
        """
        return self._transform(value, Missing.of(fill_missing, keep_missing), is_narrow=False)

    @tf.autograph.experimental.do_not_convert
    def inverse(self, value: Nest[TensorLike]) -> Nest[DenseOrRagged]:
        """Undoes `transform`, apart from its clipping.

        Args:
            value: normalised, and like the template, with any batch axes in front.
        """
        return self._map(scaling.inverse, lambda name: (self._scaling(),), value)

    def adapt(self, dataset: Source, weights: Source | None = None, verbose: bool = True) -> None:
        """Adds a whole data set as one update, in constant memory.

        Args:
            dataset: arrays, a `tf.data.Dataset`, a distributed one, or an iterator of batches.
            weights: arrays for arrays, and otherwise a dataset or iterator of matching batches.
            verbose: whether to show a progress bar.
        """
        if not tf.executing_eagerly():
            raise RuntimeError("`adapt` runs eagerly. In a graph, call `update` on each batch.")
        if self.frozen:
            raise RuntimeError("This normalizer is frozen. Call `unfreeze` before `adapt`.")
        strategy = self._strategy
        between_workers = shares.is_distributed(dataset) and replicas.spans_workers(strategy)
        if not between_workers:
            variables.require_exclusive_write(strategy, "`adapt`", _REMEDIES)

        stream = batches.of(dataset, weights, self._template)
        seen = adaptation.measure(stream, self._leaves, self._storage(), verbose, owner=self)
        if between_workers:
            seen = collectives.once_per_worker(strategy, Measured.of_all_replicas, seen)
        self._add(seen)

    def merge(self, other: "Normalizer") -> tf.Operation | None:
        """Adds the data that `other` has seen, with no decay. `other` is left as it is.

        Args:
            other: a normaliser of the same template.
        """
        arguments.check(isinstance(other, Normalizer), "other", other, "a normalizer")
        ours, theirs = self._template.shapes_by_path(), other._template.shapes_by_path()
        arguments.check(ours == theirs, "other", theirs, f"of the template {ours}")
        if other._strategy is not self._strategy or replicas.count() > 1:
            variables.require_exclusive_write(self._strategy, "`merge`", _REMEDIES)
        return op_for_session(self._storage().add(other._storage().read(), decay=1))

    def reset(self) -> tf.Operation | None:
        """Forgets all data. A frozen normaliser stays frozen."""
        states = *self._storage().states, *self._monitor.variables
        return op_for_session([variables.assign(x, tf.zeros(x.shape, tf.float64)) for x in states])

    def freeze(self) -> tf.Operation | None:
        """Makes `update` and `merge` do nothing, also in functions that are already traced."""
        return op_for_session([self._frozen.assign(tf.ones([], tf.float64))])

    def unfreeze(self) -> tf.Operation | None:
        """Undoes `freeze`."""
        return op_for_session([self._frozen.assign(tf.zeros([], tf.float64))])

    @tf.autograph.experimental.do_not_convert
    def summary(
        self, step: int | tf.Tensor | None = None, feature_names: FeatureNames | None = None
    ) -> None:
        """Writes the statistics, and how the latest batch compares, to the default summary writer.

        Args:
            step: by default, that of `tf.summary.experimental.set_step`.
            feature_names: one for each feature, to report on each rather than on the worst. For a
                dict template, a dict of such lists, which need not have every key.
        """
        self._summary((self._prefix,), step, feature_names)

    def _summary(
        self, prefix: Path, step: int | tf.Tensor | None, feature_names: FeatureNames | None
    ) -> None:
        template, storage = self._template, self._storage()
        given = template.spread_some(feature_names, "feature_names")
        names = [
            summary.checked_names(x, shape, label("feature_names", path))
            for x, shape, path in zip(given, template.shapes, template.paths, strict=True)
        ]
        entries = zip(template.paths, storage.read(), storage.readings, names, strict=True)
        for path, packed, latest, own_names in entries:
            state, reading = State.unpack(packed), Reading.unpack(variables.read_own(latest))
            summary.write((*prefix, *path), state, reading, self.ddof, own_names, step)

    @tf.autograph.experimental.do_not_convert
    def _transform(
        self, value: Nest[TensorLike], missing: Missing, is_narrow: bool
    ) -> Nest[DenseOrRagged]:
        options = self._scaling(), missing, is_narrow
        return self._map(scaling.transform, lambda name: (*options, name), value)

    def _scaling(self) -> Scaling:
        return Scaling(self.center, self.scale, self.clip, self.epsilon, self.ddof)

    def _storage(self) -> Storage:
        states = [self._states[name] for name in self._template.names]
        return Storage(self._frozen, states, self._monitor.variables, self._strategy)

    def _transients(self) -> Sequence[tf.Variable]:
        return self._monitor.variables

    def _read(self) -> Tensors:
        """The packed states. A micro-batch sees them as the whole batch's update leaves them."""
        return normalizer_updates.get_recorded_state(self) or self._storage().read()

    def _statistic(self, function: Callable[[State], tf.Tensor]) -> Nest[tf.Tensor]:
        return self._template.pack([function(State.unpack(x)) for x in self._read()])

    def _leaves(self, share: Share) -> list[Leaf]:
        """Checks a batch against the template, and pairs each tensor with its weights."""
        template, batch = self._template, []
        tensors, weights = template.convert(share.value), template.spread(share.weights)
        for shape, x, w in zip(template.shapes, tensors, weights, strict=True):
            if w is None:
                given = WeightedValues(getattr(x, "flat_values", x), None, None)
            else:
                given = WeightedValues.read(x, convert(w, "weights", tf.float64), measurement.NAMES)
            batch.append(Leaf(shape, self._scaling(), given))
        return batch

    def _add(self, measured: Measured, guards: assertions.Checks = ()) -> tf.Operation | None:
        checks = measurement.require_no_bad_weights(measured.bad_weights)
        with tf.control_dependencies([*guards, *checks]):
            return op_for_session(self._storage().add_readings(measured.readings, self.decay or 1))

    def _map(
        self,
        function: Callable[..., tf.Tensor],
        options_for: Callable[[str], Sequence[Hashable]],
        value: Nest[TensorLike],
    ) -> Nest[DenseOrRagged]:
        """Applies `function(*options_for(name), packed state, tensor)` to each tensor."""
        template, results = self._template, []
        originals, tensors = template.flatten(value), template.convert(value)
        entries = zip(self._read(), template.paths, template.specs, originals, tensors, strict=True)
        for packed, path, spec, original, x in entries:
            flat = getattr(x, "flat_values", x)
            result = _jit.run(
                function,
                *options_for(label("value", path)),
                packed,
                flat,
                owner=self,
                has_rows=measurement.pays_to_branch(),
            )
            if not hasattr(original, "dtype"):
                # Python numbers were read as float64 to keep their digits, and are now narrowed.
                result = tf.cast(result, compute_dtype(spec.dtype))
            results.append(result if flat is x else x.with_flat_values(result))
        return template.pack(results, value)
