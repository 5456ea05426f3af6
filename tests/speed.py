"""Switches off three things in TensorFlow that cost the tests much time, and change no result."""

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.util import tf_stack


def without_autotuning(dataset):
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def switch_off_autotuning():
    """An iterator may wait for the autotuner's next round to end, which can take minutes."""
    dataset_ops.DatasetV2._apply_debug_options = without_autotuning


def switch_off_call_stacks():
    """Each op of a graph records the call stack, and each copy of the graph copies those."""
    stack = tf_stack.extract_stack()
    tf_stack.extract_stack = lambda stacklevel=1: stack


def switch_off_idle_seconds():
    """`strategy.run` sleeps for a second if a replica's thread is slow to end, as on busy cores."""
    wait = tf.train.Coordinator.wait_for_stop

    def wait_briefly(self, timeout=None):
        return wait(self, timeout and min(timeout, 0.001))

    tf.train.Coordinator.wait_for_stop = wait_briefly
