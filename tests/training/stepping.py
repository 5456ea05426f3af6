"""Takes one step in several ways, to compare what it has changed."""

import contextlib
from typing import NamedTuple

import numpy as np
import pytest

import tfweighted as tfw
from tests.helpers import f32, mirrored


class Way(NamedTuple):
    replicas: int = 1
    micro_batches: int = 1
    mode: str = "graph"

    def __str__(self):
        return f"{self.mode}-{self.replicas}x{self.micro_batches}"

    def scope(self):
        return mirrored(self.replicas).scope() if self.replicas > 1 else contextlib.nullcontext()

    @property
    def options(self):
        by_mode = {"run_eagerly": self.mode == "eager", "jit_compile": self.mode == "xla"}
        return by_mode | {"micro_batches": self.micro_batches}


EAGER, GRAPH, XLA = (Way(mode=mode) for mode in ("eager", "graph", "xla"))
# Tracing takes most of the time, so the ways of cutting a batch mostly run eagerly.
EAGERLY_CUT = Way(2, 3, "eager")


def each_way(*ways):
    return pytest.mark.parametrize("way", ways, ids=str)


def seeded(model):
    """Gives the trainable weights values that depend on their shapes alone."""
    rng = np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign(f32(rng.normal(size=tuple(weight.shape)) / 2))
    return model


def compiled(line, build, way=EAGER, loss="mse", **options):
    """`build()` as an exact model. With `way=None`, it stays a stock one that runs eagerly."""
    with (way or EAGER).scope():
        model = seeded(build())
        model = tfw.exact(model) if way else model
        options = options | (way.options if way else {"run_eagerly": True})
        model.compile(options.pop("optimizer", None) or line.optimizers.SGD(0.1), loss, **options)
    return model


def step(model, x, y, w=None, **options):
    """The logs of one step on all the data, and the weights after it."""
    rows = len(np.asarray(x[0] if isinstance(x, tuple) else x))
    fitted = model.fit(x, y, rows, sample_weight=w, shuffle=False, verbose=0, **options)
    return {name: values[0] for name, values in fitted.history.items()}, weights_of(model)


def weights_of(model):
    # tf-keras counts the variables of a model's own metrics among its weights.
    of_metrics = {id(x) for metric in model.metrics for x in metric.variables}
    return tuple(x.numpy() for x in model.weights if id(x) not in of_metrics)
