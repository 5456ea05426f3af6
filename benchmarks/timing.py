"""Alternating timings, and what they are reported as."""

import dataclasses
import functools
import math
import timeit

import numpy as np
import tensorflow as tf

# Each timing covers enough calls to last this long.
SECONDS = 0.02


@dataclasses.dataclass
class Row:
    """One comparison. A ratio above 1 means that tfweighted is faster, or smaller."""

    group: str
    case: str
    ratios: list
    detail: str

    @property
    def ratio(self):
        return float(np.median(self.ratios))

    def __str__(self):
        low, high = np.percentile(self.ratios, [25, 75])
        ratio = f"{self.ratio:6.2f}x [{low:.2f}, {high:.2f}]"
        return f"{self.group:38} {self.case:62} {ratio}  {self.detail}"


def seconds(function, calls):
    # `timeit` holds back the garbage collector, whose pauses would land on either contender.
    return timeit.timeit(function, number=calls) / calls


def race(group, case, ours, peers, rounds=7, warm_up=1):
    """Times the contenders in turn, in rotating order, against whichever peer is fastest."""
    contenders = list(({"ours": ours} | peers).items())
    calls, times = {}, {name: [] for name, _ in contenders}
    for name, function in contenders:
        if warm_up:
            function()
        calls[name] = math.ceil(SECONDS / seconds(function, warm_up)) if warm_up else 1
        if warm_up > 1:  # The first calls may have included a compilation.
            calls[name] = math.ceil(SECONDS / seconds(function, 3))
    for i in range(rounds):
        for name, function in contenders[i % len(contenders) :] + contenders[: i % len(contenders)]:
            times[name].append(seconds(function, calls[name]))
    best = min(peers, key=lambda name: np.median(times[name]))
    detail = ", ".join(f"{name} {1e3 * np.median(times[name]):.2f} ms" for name in ("ours", best))
    return Row(group, case, list(np.divide(times[best], times["ours"])), detail)


def fitting(model, data):
    """An epoch of `fit`.

    An iterator may wait for its autotuner's next round before it ends, which rounds times up to
    powers of two.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    data = data.with_options(options)
    return lambda: model.fit(data, shuffle=False, verbose=0)


def eager(function):
    return function


def graph(function, **options):
    return tf.function(function, autograph=False, **options)


def xla(function):
    return graph(function, jit_compile=True)


def bind(mode, function, *args):
    wrapped = mode(function)
    return lambda: wrapped(*args)


def with_gradient(function, *sources):
    """The value of `function`, and its gradients for the arguments at the positions `sources`."""

    def step(*args):
        watched = [args[i] for i in sources]
        with tf.GradientTape() as tape:
            tape.watch(watched)
            value = function(*args)
        return value, tape.gradient(value, watched)

    return step


@functools.cache  # A second strategy would reuse the first one's collective keys.
def two_replicas():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
