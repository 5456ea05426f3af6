import numpy as np
import pytest
import tensorflow as tf

from tests import modes, registry
from tests.helpers import NAN, f32, refused
from tfweighted import losses


def each(*makers):
    entries = [e for e in registry.LOSSES if e.maker in makers and e.cls is not losses.Contrastive]
    return pytest.mark.parametrize("entry", entries, ids=str)


@registry.eagerly_and_each_kind_in(modes.dynamic, modes.on_demand)
def test_shapes_never_broadcast(entry, mode):
    y, p, w = entry.data()
    run, error = mode(entry.make()), tf.errors.InvalidArgumentError
    for data, name in ((y[:2], p, w), "y_true"), ((y, p, w[:2]), "sample_weight"):
        with pytest.raises(ValueError if mode is modes.eager else error, match=name):
            run(*data)


@registry.each_kind
def test_a_graph_for_all_lengths_words_a_wrong_shape_as_the_first_call_does(entry):
    y, p, w = entry.data()
    run = modes.eager_traced(entry.make())
    run(y, p, w)
    for data, name in ((y[:2], p, w), "y_true"), ((y, p, w[:2]), "sample_weight"):
        with pytest.raises(ValueError, match=name):
            run(*data)


@registry.each(
    registry.rows, registry.row_chances, registry.soft_rows, registry.ids, registry.id_chances
)
@modes.each(modes.eager, modes.dynamic)
def test_a_single_class_is_refused(entry, mode):
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="two or more classes"):
        mode(entry.make())(*entry.data((4, 3, 1)))


def test_shapes_never_broadcast_under_xla():
    specs = [tf.TensorSpec([None, None])] * 2
    loss = tf.function(losses.Huber().__call__, input_signature=specs, jit_compile=True)
    with pytest.raises(tf.errors.InvalidArgumentError):
        loss(tf.ones([3, 1]), tf.ones([3, 3]))


@each(registry.ids, registry.id_chances, registry.transcripts)
@pytest.mark.parametrize(("label", "match"), [(3, "out of range"), (0.5, "whole class ids")])
@modes.each(modes.eager, modes.xla)
def test_bad_class_ids(entry, mode, label, match):
    y, p, _ = entry.data()
    y = y.astype(type(label))
    y[0, 0] = label
    refused(mode, entry.make(), y, p, match=match)


@pytest.mark.parametrize("label", [-1, 2**32, NAN])
def test_bad_class_ids_on_every_path(any_mode, label):
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, class_weight=[0, 1])
    refused(any_mode, loss, np.array([1, label]), f32(np.zeros((2, 2))), match="class id")


@each(registry.bit_chances, registry.id_chances, registry.row_chances)
@modes.each(modes.eager, modes.xla)
def test_logits_passed_as_probabilities(entry, mode):
    y, p, _ = entry.data()
    p[0, 0, 0] = 1.5
    refused(mode, entry.make(), y, p, match=r"(?s)If these are logits.*1\.5")


@pytest.mark.parametrize(
    ("loss", "label", "hint"),
    [
        (losses.BinaryCrossentropy(), 1.03, r"clip_by_value\(y_true, 0, 1\)"),
        (losses.Dice(), -0.03, r"clip_by_value\(y_true, 0, 1\)"),
        (losses.Hinge(), -1.03, r"clip_by_value\(y_true, -1, 1\)"),
        (losses.BinaryCrossentropy(), -1, "ignore_class"),
        (losses.BinaryCrossentropy(), 255, "ignore_class"),
    ],
)
def test_binary_label_hint_depends_on_the_value(any_mode, loss, label, hint):
    # Each message has one hint, right after the range.
    match = rf"to 1\. [^`]*`(tf\.)?{hint}`\."
    refused(any_mode, loss, f32([[0.3, label]]), f32([[0.5, 0.5]]), match=match)


def test_the_remedy_for_logits_is_named_on_every_path(any_mode):
    refused(any_mode, losses.BinaryCrossentropy(), f32([1]), f32([1.5]), match="from_logits")


@pytest.mark.parametrize(
    ("loss", "y", "p", "match"),
    [
        (losses.BinaryCrossentropy(), [2], [0.5], "labels from 0 to 1"),
        (losses.Hinge(), [2], [0.5], "labels from -1 to 1"),
        (losses.Poisson(), [1], [-1], "rates"),
        (losses.Tweedie(), [1], [0], "`y_pred` must be above 0"),
        (losses.Tweedie(2), [0], [1], "`y_true` must not be negative"),
        (losses.GaussianNLL(), [0], [[0, -1]], "log_variance=True"),
        (losses.CTC(), [[1, 1]], np.zeros((1, 2, 2)), "no path"),
    ],
)
def test_values_outside_the_domain(mode, loss, y, p, match):
    refused(mode, loss, f32(y), f32(p), match=match)


@pytest.mark.parametrize(
    ("loss", "y", "p", "match"),
    [
        (losses.SparseCategoricalCrossentropy(), (4, 3), (4, 3), "for one-hot labels"),
        (losses.CategoricalCrossentropy(), (4,), (4, 3), "use a sparse loss"),
        (losses.CategoricalCrossentropy(), (4,), (4, 1), "use a sparse loss"),
        (losses.CategoricalCrossentropy(axis=(1, 2)), (4, 3, 2), (4, 3, 2), "must be an axis"),
        (losses.CosineSimilarity(axis=(1, -1)), (4, 3), (4, 3), "must be distinct axes"),
        (losses.CategoricalCrossentropy(), (3,), (3,), "batch axis"),
        (losses.CategoricalCrossentropy(axis=2), (4, 3), (4, 3), "`axis` must be"),
        (losses.CategoricalCrossentropy(ignore_class=3), (4, 3), (4, 3), "`ignore_class`"),
        (losses.CategoricalCrossentropy(class_weight={3: 1}), (4, 3), (4, 3), "does not exist"),
        (losses.BinaryCrossentropy(class_weight=[1, 2, 3]), (4,), (4,), "one entry per class"),
        (losses.BinaryCrossentropy(pos_weight=[1, 2]), (4, 3), (4, 3), "`pos_weight`"),
        (losses.Pinball([0.1, 0.9]), (4,), (4, 3), "one prediction per quantile"),
        (losses.GIoU(), (4, 3), (4, 3), "corners"),
        (losses.Dice(axis=(0, 1)), (4, 3), (4, 3), "each example is scored alone"),
        (losses.Dice(axis=(1, -3)), (2, 2, 2, 2), (2, 2, 2, 2), "must be distinct axes"),
        (losses.CosineSimilarity(axis=0), (4, 3), (4, 3), "other than the batch's"),
        (losses.BinaryCrossentropy(axis=-2, reduction="sum"), (4, 3), (4, 3), "the batch's"),
        (losses.CTC(), (4, 3), (4, 3), "frames"),
    ],
)
def test_wrong_form(loss, y, p, match):
    with pytest.raises(ValueError, match=match):
        loss(np.zeros(y), np.zeros(p))


@pytest.mark.parametrize(
    ("cls", "name", "value"),
    [
        (losses.Huber, "delta", 0),
        (losses.Huber, "delta", np.inf),
        (losses.Tweedie, "power", np.inf),
        (losses.Hinge, "class_weight", [[1], [1, 2]]),
        (losses.Huber, "reduction", "median"),
        (losses.Huber, "ignore_class", 0.5),
        (losses.Pinball, "quantile", [0.5, 2]),
        (losses.Tweedie, "power", 0.5),
        (losses.Dice, "ignore_class", 0),
        (losses.BinaryCrossentropy, "pos_weight", -2),
        (losses.BinaryFocalCrossentropy, "alpha", [0.5, 2]),
        (losses.GIoU, "mode", "diou"),
        (losses.CategoricalCrossentropy, "label_smoothing", 1.5),
        (losses.Hinge, "class_weight", {"cat": 1}),
        (losses.Hinge, "class_weight", {0.5: 1}),
        (losses.Hinge, "class_weight", [1, NAN]),
        (losses.Hinge, "class_weight", "balanced"),
        (losses.SparseCategoricalCrossentropy, "z_loss", 0.1),
    ],
)
def test_bad_options(cls, name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        cls(**{name: value})


@pytest.mark.parametrize("mode", [modes.eager, modes.eager_traced, modes.eager_compiled])
def test_a_class_axis_cannot_be_partly_absent(mode):
    ragged = tf.ragged.constant([[0.5, 0.5], [1.0]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="ragged or masked along an axis"):
        mode(losses.CategoricalCrossentropy())(ragged, ragged)
    with pytest.raises(ValueError, match="sample_weight"):
        losses.CategoricalCrossentropy()(np.eye(2), np.eye(2), np.eye(2))


def test_narrow_ids_are_refused_when_the_class_count_is_dynamic():
    loss, ids = losses.SparseCategoricalCrossentropy(True), np.ones(2, np.float16)
    for mode in modes.dynamic, modes.eager_traced:
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="integer labels"):
            mode(loss)(ids, np.zeros((2, 3000), np.float32))


def test_there_is_no_tally_without_a_sum():
    with pytest.raises(ValueError, match="`reduction` must be one that sums"):
        losses.Huber(reduction="none").tally([1.0], [1.0])


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_an_ignored_label_that_has_been_rounded_is_refused(dtype):
    with pytest.raises(ValueError, match="`ignore_class` must be a number that"):
        losses.MeanAbsoluteError(ignore_class=-9999)(tf.constant([1, -9999], dtype), [0.0, 0.0])
    assert losses.MeanAbsoluteError(ignore_class=-99)(tf.constant([1, -99], dtype), [0.0, 0.0]) == 1


def test_class_weights_are_refused_where_they_would_have_no_effect():
    class Custom(losses.CategoricalCrossentropy):
        label_kind = "custom"

    assigned = losses.from_function(lambda y, p: tf.abs(y - p))
    assigned.class_weight = [1, 5]
    for loss in Custom(class_weight=[1, 5]), assigned:
        with pytest.raises(ValueError, match="`class_weight` must be None unless"):
            loss([[0.0, 1.0]], [[0.5, 0.5]])


def test_slips_in_making_a_loss_are_named():
    with pytest.raises(ValueError, match="`coefficients` must be one number for each"):
        losses.Sum([losses.Huber()], 2.0)
    with pytest.raises(ValueError, match="must return its losses"):
        losses.from_function(lambda y, p: None)([1.0], [0.0])
