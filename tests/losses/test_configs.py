"""A user's loss is the same loss after saving, cloning and copying, or saving raises."""

import copy
import functools
import pickle

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import close
from tfweighted import losses


class Percent(losses.WeightedLoss):
    def __init__(self, share=50, **options):
        super().__init__(**options)
        self.share = share / 100

    def call(self, y_true, y_pred):
        return self.share * y_pred


class Private(losses.WeightedLoss):
    def __init__(self, penalty=2.0):
        super().__init__(reduction="sum")
        self._penalty = penalty

    def call(self, y_true, y_pred):
        return tf.cast(self._penalty, y_pred.dtype) * y_pred


class Wide(losses.Huber):
    def __init__(self, width, *args, **options):
        super().__init__(2 * width, *args, **options)


class Holder(losses.WeightedLoss):
    def __init__(self, inner, table, **options):
        super().__init__(**options)
        self.inner, self.table = inner, table

    def call(self, y_true, y_pred):
        return self.inner.call(y_true, y_pred) * self.table.sum()


class Hidden(losses.WeightedLoss):
    def __init__(self, power=1, **options):
        super().__init__(**options)
        self._formula = lambda x: x**power

    def call(self, y_true, y_pred):
        self.last_width = y_pred.shape[-1]
        return self._formula(y_pred)


def cubed(y_true, y_pred):
    return (y_pred - y_true) ** 3


def changed(loss, **attributes):
    for name, value in attributes.items():
        setattr(loss, name, value)
    return loss


CASES = {
    "transformed": lambda: Percent(30),
    "transformed, then changed": lambda: changed(Percent(30), reduction="sum", name="other"),
    "held by a closure": lambda: Hidden(3),
    "renamed": lambda: Private(5.0),
    "an array": lambda: Private(np.float32([1, 3])),
    "a fixed option of the base": lambda: Wide(3, "sum", ignore_nan=True),
    "another loss": lambda: Holder(Percent(10), np.float32([1, 2])),
    "a function": lambda: losses.from_function(cubed, "elements", reduction="sum"),
    "a sum": lambda: Percent(30) + 2 * losses.from_function(cubed),
}
OBJECTS = {x.__name__: x for x in (Percent, Private, Wide, Holder, Hidden, cubed)}
DATA = np.zeros((2, 2), np.float32), np.float32([[1, 2], [3, 9]])


@pytest.mark.parametrize("case", CASES)
def test_a_keras_file(line, case, tmp_path):
    loss, model = CASES[case](), line.Sequential([line.Input((1,)), line.layers.Dense(1)])
    model.compile("sgd", loss)
    loss(*DATA)
    model.save(tmp_path / "model.keras")
    loaded = line.models.load_model(tmp_path / "model.keras", OBJECTS).loss
    close(loaded(*DATA), loss(*DATA))
    assert loaded.name == loss.name


@pytest.mark.parametrize("case", CASES)
def test_clones_and_copies(line, case):
    loss = CASES[case]()
    with line.utils.custom_object_scope(OBJECTS):
        clone = type(loss).from_config(loss.get_config())
    pickled = [] if isinstance(loss, Hidden) else [pickle.loads(pickle.dumps(loss))]
    for twin in clone, copy.copy(loss), copy.deepcopy(loss), *pickled:
        close(twin(*DATA), loss(*DATA))


def scaled(factor):
    def formula(y_true, y_pred):
        return factor * y_pred

    return formula


class Trained(losses.WeightedLoss):
    def __init__(self):
        super().__init__()
        self.scale = tf.Variable(1.0)


class Careless(Percent):
    def get_config(self):
        return {"share": self.share}


def trained():
    loss = Trained()
    loss.scale.assign(2.0)
    return loss


@pytest.mark.parametrize(
    ("make", "match"),
    [
        (lambda: changed(Percent(30), share=0.7), r"attributes \['share'\] would differ"),
        (lambda: changed(Private(), _penalty=3.0), "_penalty"),
        (lambda: Private({1: 2.0}), "_penalty"),
        (trained, "scale"),
        (lambda: changed(Hidden(), _formula=tf.square), "_formula"),
        (lambda: changed(Careless(30), share=0.7), "share"),
        (lambda: losses.from_function(lambda y, p: p), "`fn` cannot be saved"),
        (lambda: losses.from_function(scaled(2)), "`fn` cannot be saved"),
        (lambda: losses.from_function(functools.partial(cubed)), "`fn` cannot be saved"),
    ],
)
def test_what_would_load_as_another_loss_is_not_saved(line, make, match, tmp_path):
    model = line.Sequential([line.Input((1,)), line.layers.Dense(1)])
    model.compile("sgd", make())
    with pytest.raises(ValueError, match=match):
        model.save(tmp_path / "model.keras")


def test_config_holds_constructor_arguments_and_changed_options():
    assert Percent().get_config() == {"share": 50}
    loss = changed(Percent(30, dtype=tf.float64), ignore_nan=True)
    assert loss.get_config() == {"share": 30, "dtype": "float64", "ignore_nan": True}


def test_config_holds_class_weight_with_numpy_keys():
    class Balanced(losses.BinaryCrossentropy):
        def __init__(self, class_weight):
            super().__init__(class_weight=class_weight)

    loss = Balanced(dict(zip(np.arange(2), [1.0, 3.0], strict=True)))
    assert Balanced.from_config(loss.get_config()).class_weight == {0: 1, 1: 3}


def test_subclass_without_constructor_has_config_of_base_class():
    class Renamed(losses.Huber):
        pass

    assert Renamed(2.0, name="huber_loss").get_config() == losses.Huber(2.0).get_config()


def test_a_copy_keeps_what_no_config_could():
    close(copy.deepcopy(changed(Percent(30), share=0.7))([0.0], [1.0]), 0.7)


def test_a_class_may_write_its_own_config():
    class Careful(Percent):
        def get_config(self):
            return super().get_config() | {"share": 100 * self.share}

    loss = changed(Careful(30), share=0.7)
    close(Careful.from_config(loss.get_config())([0.0], [1.0]), 0.7)


def test_a_function_may_be_registered_with_either_line(line):
    function = line.utils.register_keras_serializable("tests", line.__name__)(scaled(3))
    close(losses.deserialize(losses.serialize(losses.from_function(function)))([0.0], [1.0]), 3)


def test_a_stock_model_saves_after_training(line, tmp_path):
    """tf-keras notes something on the loss when it first uses it."""
    model = line.Sequential([line.Input((2,)), line.layers.Dense(2)])
    model.compile("sgd", Percent(30))
    model.train_on_batch(*DATA)
    model.save(tmp_path / "model.keras")
    assert line.models.load_model(tmp_path / "model.keras", OBJECTS).loss.share == 0.3
