"""Runs the notebooks and the demo, which train real models."""

import re

import nbclient
import nbformat
import pytest

from tests.helpers import ROOT, events
from tests.processes import python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("path", sorted(ROOT.glob("colab/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_plots(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    resources = {"metadata": {"path": str(tmp_path)}}
    nbclient.NotebookClient(notebook, timeout=300, resources=resources).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    if path.stem == "reinforcement_learning":
        text = "".join(output.get("text", "") for output in outputs)
        first, best = map(int, re.search(r"last (\d+) steps at first, and (\d+)", text).groups())
        assert first < 50 and best > 150


def test_demo(tmp_path):
    output = python(ROOT / "examples" / "demo.py", tmp_path)
    fitted, looped, stock, ours = map(float, re.findall(r"([\d.]+)%", output))
    assert min(fitted, looped) > 92
    assert stock > 10
    assert ours < 1e-3
    assert {"features/mean", "features/stddev", "loss"} <= set(events(tmp_path))
