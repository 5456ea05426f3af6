"""Everything that the README and the manual show is run."""

import re

import pytest

from tests.helpers import ROOT, code_blocks
from tests.processes import python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_THE_HUB = ROOT / "docs" / "fine_tuning.md"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def check_output(page, folder):
    """Runs a page's blocks as one program. A comment after a `print` is its expected output."""
    program = "\n".join(code_blocks(page))
    expected = re.findall(r"^\s*print\(.*\)  # (.*)$", program, re.MULTILINE)
    assert expected
    (folder / "page.py").write_text(f"import os; os.chdir({str(folder)!r})\n{program}")
    assert python(folder / "page.py").splitlines() == expected


@pytest.mark.parametrize(
    "page", [x for x in PAGES if code_blocks(x) and x != NEEDS_THE_HUB], ids=lambda x: x.name
)
def test_code_prints_what_its_comments_say(page, tmp_path):
    check_output(page, tmp_path)


@pytest.mark.parametrize("path", sorted(ROOT.glob("colab/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_can_be_read_without_being_run(path):
    text = path.read_text()
    assert "image/png" in text and len(text) < 200_000
    assert not re.search(r"site-packages|/(home|tmp|root|Users)/", text)


@each_page
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+\.md)", page.read_text()):
        assert (page.parent / target).exists(), target
