"""Nothing public escapes the suite, the benchmark or the documentation's examples."""

import doctest
import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfweighted as tfw
from benchmarks import losses as benchmark
from tests import registry

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (tfw, tfw.losses, tfw.keras, tfw.testing)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
LOSSES = {x for x in PUBLIC.values() if inspect.isclass(x) and tfw.losses.Loss in x.__mro__[1:]}


def test_every_loss_is_in_the_registry():
    assert {type(entry.make()) for entry in registry.LOSSES} == LOSSES


def test_every_loss_is_in_the_benchmark_with_a_peer_that_runs():
    timed = set()
    for entry, data, peers, *_ in benchmark.cases([benchmark.SMALL], select=""):
        assert all(np.isfinite(peer(*data)) for peer in peers.values())
        timed.add(type(entry.make()))
    assert timed >= LOSSES


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"keras": keras, "np": np, "tf": tf, "tfw": tfw}
    test = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, None)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert attempted
    assert not failed
