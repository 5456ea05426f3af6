"""Checks the site that `make docs` has built. The generator itself fails on a broken link."""

import inspect
import re

import pytest

import tfweighted as tfw
from tests.helpers import ROOT


@pytest.mark.parametrize("module", [tfw, tfw.losses, tfw.keras, tfw.testing], ids=repr)
def test_every_public_name_has_an_entry(module):
    page = ROOT / ".build/site/reference" / f"{module.__name__.rpartition('.')[2]}.html"
    headings = re.findall(r"<h2 .*?</h2>", page.read_text(), re.DOTALL)
    shown = {re.search(r"\w+", re.sub(r"<.*?>", "", x, flags=re.DOTALL))[0] for x in headings}
    assert {x for x in module.__all__ if not inspect.ismodule(getattr(module, x))} <= shown
