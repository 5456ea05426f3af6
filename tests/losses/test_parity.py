"""Same-named classes are drop-ins for Keras 3's and for `tf.compat.v1.losses`."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import registry
from tests.helpers import close, newest_keras, with_gradient
from tfweighted import losses

SHARED = [
    entry
    for entry in registry.LOSSES
    if hasattr(keras.losses, entry.cls.__name__)
    and not {"log_input"} & set(entry.options)
    and entry.maker is not registry.soft_rows
]
each_shared = pytest.mark.parametrize("entry", SHARED, ids=str)


def compare(name, data, **options):
    ours, theirs = (with_gradient(getattr(x, name)(**options)) for x in (losses, keras.losses))
    data = [tf.constant(x) for x in data]
    close(ours(*data), theirs(*data), 2e-5)


def test_nothing_is_missing():
    classes = {name for name in dir(keras.losses) if inspect.isclass(getattr(keras.losses, name))}
    assert classes - set(losses.__all__) <= {"Circle"}


@newest_keras
@each_shared
def test_arguments_and_name(entry):
    def arguments(cls):
        parameters = inspect.signature(cls).parameters.values()
        positional = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        return [(p.name, p.name in ("name", "reduction") or p.default) for p in positional]

    stock = getattr(keras.losses, entry.cls.__name__)
    assert arguments(entry.cls) == arguments(stock)
    assert entry.cls().name == stock().name


@newest_keras
@each_shared
@pytest.mark.parametrize(
    "reduction", ["sum_over_batch_size", "mean_with_sample_weight", "sum", None]
)
def test_reductions(entry, reduction):
    # Keras's default for the overlap losses pools the batch.
    axis = {"axis": (1, 2)} if entry.cls in (losses.Dice, losses.Tversky) else {}
    compare(entry.cls.__name__, entry.data(), reduction=reduction, **entry.options, **axis)


@newest_keras
@pytest.mark.parametrize(
    ("name", "maker", "options"),
    [
        ("BinaryFocalCrossentropy", "bit_chances", {"apply_class_balancing": True, "gamma": 0.5}),
        ("BinaryFocalCrossentropy", "bits", {"from_logits": True, "label_smoothing": 0.2}),
        ("CategoricalFocalCrossentropy", "row_chances", {"alpha": [0.1, 0.2, 0.3, 0.4]}),
        ("CategoricalFocalCrossentropy", "rows", {"from_logits": True, "label_smoothing": 0.2}),
        ("SparseCategoricalFocalCrossentropy", "id_chances", {"alpha": [0.1, 0.2, 0.3, 0.4]}),
        ("SparseCategoricalCrossentropy", "ids", {"from_logits": True, "ignore_class": 1}),
        ("SparseCategoricalCrossentropy", "ids", {"from_logits": True, "label_smoothing": 0.2}),
        ("Dice", "bit_chances", {"axis": 1}),
        (
            "BinaryFocalCrossentropy",
            "bit_chances",
            {"apply_class_balancing": True, "alpha": np.float32([0.1, 0.2, 0.3, 0.4])},
        ),
    ],
)
def test_options(name, maker, options):
    y, p, _ = registry.entry(None, getattr(registry, maker), None).data((5, 3, 4))
    compare(name, (y, p), reduction="mean", **options)


@newest_keras
@pytest.mark.parametrize(
    "entry", [e for e in SHARED if e.cls().get_config().get("axis") == -1], ids=str
)
def test_channels_first(entry):
    y, p, w = entry.data((2, 3, 5, 4))
    first = [x.transpose(0, 3, 1, 2) if x.ndim == 4 else x for x in (y, p)]
    stock = getattr(keras.losses, entry.cls.__name__)(reduction=None, **entry.options)
    close(entry.make(reduction=None, axis=1)(*first, w), stock(y, p, w))
    if entry.make()._describe_labels().pools:
        for weights in w[..., None], w[:, None]:
            close(entry.make(reduction=None, axis=1)(*first, weights), stock(y, p, w))


@pytest.mark.parametrize("shapes", [((4, 3), (4, 3, 1)), ((4, 3, 1), (4, 3)), ((4,), (4, 1))])
def test_trailing_ones(shapes):
    y, p = (tf.random.stateless_normal(shape, [i, 0]) for i, shape in enumerate(shapes))
    compare("MeanSquaredError", (y, p), reduction=None)


def test_ctc_on_longer_sequences():
    data = registry.entry(None, registry.transcripts, None, per_example=True).data((6, 20, 5))
    compare("CTC", data, reduction="sum")


@pytest.mark.parametrize(
    ("ours", "theirs", "maker"),
    [
        (losses.MeanAbsoluteError(), "absolute_difference", registry.reals),
        (losses.MeanSquaredError(), "mean_squared_error", registry.reals),
        (losses.Huber(), "huber_loss", registry.reals),
        (losses.LogLoss(), "log_loss", registry.bit_chances),
        (losses.SparseCategoricalCrossentropy(True), "sparse_softmax_cross_entropy", registry.ids),
    ],
)
def test_compat_v1(mode, ours, theirs, maker):
    y, p, w = registry.entry(None, maker, None).data()
    w = w[..., None] if y.ndim == 3 else w
    reference = with_gradient(getattr(tf.compat.v1.losses, theirs))(y, tf.constant(p), w)
    close(mode(with_gradient(ours))(y, p, w), reference)


@pytest.mark.parametrize("axis", [(1, 2), (3, 1)])
@pytest.mark.parametrize("name", ["CosineSimilarity", "BinaryCrossentropy"])
def test_several_axes(name, axis):
    y, p, _ = registry.entry(None, registry.bit_chances, None).data((2, 3, 4, 5))
    for reduction in None, "sum", "sum_over_batch_size":
        compare(name, (y, p, np.float32([[2], [3]])), reduction=reduction, axis=axis)
