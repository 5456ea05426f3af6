"""Installs the last commit three ways into new environments. Run by `make test-installs`."""

import subprocess
import sys

import pytest

from tests.helpers import ROOT, code_blocks


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_the_readme_example_runs(source, tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True)

    requirement = f"git+{ROOT.as_uri()}"
    if source != "git":
        run("git", "clone", ROOT, "clone")
        run(sys.executable, "-m", "build", f"--{source}", "--outdir", "dist", "clone")
        (requirement,) = (tmp_path / "dist").iterdir()
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "--quiet", requirement)
    assert list(tmp_path.glob("env/lib/*/site-packages/tfweighted/py.typed"))
    example = code_blocks(ROOT / "README.md")[0]
    assert run("env/bin/python", "-c", example).stdout.split() == ["2.38", "4.00"]
    run("rm", "-r", "env")  # Each holds a TensorFlow.
