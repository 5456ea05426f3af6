"""Memory, as TensorFlow's allocator and Linux report it."""

import pathlib
import re

import tensorflow as tf

from benchmarks.timing import Row


def resident(field="VmRSS"):
    """The process's memory in MiB; for "VmHWM", its peak."""
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) / 1024


def extra_peak(step):
    """The most MiB of tensors that `step` holds at once, beyond its inputs."""
    tf.config.experimental.reset_memory_stats("CPU:0")
    before = tf.config.experimental.get_memory_info("CPU:0")["current"]
    step()
    return (tf.config.experimental.get_memory_info("CPU:0")["peak"] - before) / 2**20


def race(group, ours, peers):
    """The peak of the peer that needs least, over ours."""
    own, least = extra_peak(ours), min(map(extra_peak, peers.values()))
    return Row(group, "", [least / own], f"ours {own:.0f} MiB, peer {least:.0f} MiB")
