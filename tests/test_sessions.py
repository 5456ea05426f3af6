"""Programs of TensorFlow 1: a `tf.Graph`, placeholders and a `Session`.

The conformance suite runs every loss this way too.
"""

import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from tests import modes, oracles, registry
from tests.helpers import NAN, close, f32
from tests.metrics import registry as metric_registry
from tests.processes import python

v1 = tf.compat.v1


@pytest.fixture
def session():
    with tf.Graph().as_default(), v1.Session() as opened:
        yield opened


def test_a_hinge_label_of_zero():
    close(modes.session(tfw.losses.Hinge())(f32([[0], [1]]), f32([[2], [3]])), 1.5)


@pytest.mark.parametrize("reduction", oracles.REDUCTIONS)
@registry.each_kind
def test_every_reduction(entry, reduction):
    data = entry.data()
    close(modes.session(entry.make(reduction=reduction))(*data), entry.value(*data, reduction))


@registry.each(registry.rows, registry.ids)
def test_options(entry):
    smoothing = {"label_smoothing": 0.2} if "label_smoothing" in entry.make().get_config() else {}
    loss = entry.make(class_weight=[1, 2, 3], ignore_class=0, **smoothing)
    y, p, w = entry.data()
    p[..., 0] = -np.inf
    close(modes.session(loss)(y, p, w), loss(y, p, w))


def test_ragged_input(session):
    loss, errors = tfw.losses.MeanAbsoluteError(), tf.ragged.constant([[1.0, 2.0, 3.0], [6.0]])
    close(session.run(loss(0 * errors, errors)), 3)
    with pytest.raises(tf.errors.InvalidArgumentError, match="same row lengths"):
        session.run(loss(tf.ragged.constant([[0.0], [0.0, 0.0, 0.0]]), errors))


def test_assert_broadcastable_returns_an_op(session):
    weights = v1.placeholder(tf.float32, [None, 1])
    check = tfw.assert_broadcastable(weights, tf.ones([2, 3]))
    session.run(check, {weights: np.ones((2, 1))})
    with pytest.raises(tf.errors.InvalidArgumentError, match="can not be broadcast"):
        session.run(check, {weights: np.ones((3, 1))})


def test_the_normaliser(session):
    normalize, other = tfw.StreamingNormalize([0.0]), tfw.StreamingNormalize([0.0])
    x, w = v1.placeholder(tf.float32, [None, 1]), v1.placeholder(tf.float32, [None])
    update, result = normalize.update(x, w), normalize.transform(x)
    session.run(v1.global_variables_initializer())
    session.run(update, {x: [[1], [3], [5], [NAN]], w: [1, 1, 1, 0]})
    close(session.run(result, {x: [[7]]}), [[2]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="`weights` must be finite"):
        session.run(update, {x: [[1]], w: [-1]})
    with pytest.raises(tf.errors.InvalidArgumentError, match="fill_missing"):
        session.run(result, {x: [[NAN]]})

    counts = []
    changes = [other.merge(normalize), normalize.freeze(), update, normalize.unfreeze(), update]
    for change in [*changes, normalize.reset()]:
        session.run(change, {x: [[0]], w: [1]})
        counts.append(session.run(normalize.count).item())
    assert (counts, session.run(other.count)) == ([3, 3, 3, 3, 4, 0], 3)
    with pytest.raises(RuntimeError, match="call `update`"):
        normalize.adapt([[1.0]])


def test_a_metric(session):
    metric = tfw.tf_keras.RecallAtK(1, ignore_class=-1)
    update = metric.update_state([0, 0, -1], [[2.0, 1.0], [1.0, 2.0], [1.0, 2.0]])
    session.run(v1.variables_initializer(metric.variables))
    session.run(update)
    assert session.run(metric.result()) == 0.5


@pytest.mark.parametrize("entry", metric_registry.STATES, ids=str)
def test_each_state_of_a_metric(session, entry):
    metric, data = entry.make(tfw.tf_keras), entry.data()
    update = metric.update_state(*data)
    session.run(v1.variables_initializer(metric.variables))
    session.run(update)
    close(session.run(metric.result()), entry.expected(*data))


def test_the_head_and_accumulation(session):
    kernel = tf.Variable(np.eye(3, dtype=np.float32))
    y, x, w = registry.entry(None, registry.ids, None).data()
    loss = tfw.losses.SparseCategoricalCrossentropy(from_logits=True)
    reference = v1.losses.sparse_softmax_cross_entropy(y, x @ kernel, w)
    fused = tfw.linear_cross_entropy(y, x, kernel, w)
    parts = tfw.accumulate_gradients(
        lambda part: loss.tally(part[0], part[1] @ kernel, part[2]), (y, x, w), [kernel], 2
    )
    session.run(kernel.initializer)
    expected = session.run((reference, tf.gradients(reference, kernel)))
    close(session.run((fused, tf.gradients(fused, kernel))), expected)
    close(session.run(parts), expected)


OLD_BEHAVIOUR = """
import numpy as np, tensorflow.compat.v1 as tf
tf.disable_v2_behavior()
import tfweighted as tfw
from tests import modes, registry
from tests.helpers import close

for entry in registry.LOSSES:
    close(modes.session(entry.make())(*entry.data()), entry.value(*entry.data()))
x = tf.placeholder(tf.float32, [None, 1])
normalize = tfw.StreamingNormalize([0.0])
update = normalize.update(x)
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    session.run(update, {x: [[1], [3], [5]]})
    print(session.run(normalize.transform(x), {x: [[7]]}).item())
"""


def test_with_the_behaviour_of_tensorflow_2_switched_off():
    assert python("-c", OLD_BEHAVIOUR).split() == ["2.0"]
