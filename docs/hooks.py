"""Adds the README, the changelog and the reference to the site that `make docs` builds."""

import importlib
import inspect
import pathlib
import re

from mkdocs.structure.files import File

ROOT = pathlib.Path(__file__).parent.parent
MARKER = re.compile(r"<!-- reference: ([\w.]+) -->")
# The guides describe these as what Keras calls, or as plumbing between the two lines.
UNLISTED = {"build", "call", "compute_output_shape", "get_config", "from_config", "variables"}
UNLISTED |= {"save_own_variables", "load_own_variables", "set_model", "compute_mask"}


def on_files(files, config):
    for name, source in ("index.md", "README.md"), ("changelog.md", "CHANGELOG.md"):
        text = (ROOT / source).read_text().replace("](docs/", "](")
        text = text.replace("](CHANGELOG.md", "](changelog.md")
        files.append(File.generated(config, name, content=text))
    for path in ROOT / "LICENSE", *ROOT.glob("colab/*.ipynb"):
        name = path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, name, abs_src_path=str(path)))


def on_page_markdown(markdown, **_):
    markdown = markdown.replace("](../colab/", "](colab/")
    return MARKER.sub(lambda found: reference(importlib.import_module(found[1])), markdown)


def reference(module):
    """An entry for each public name, and then for each base class that explains their arguments."""
    public = {name: getattr(module, name) for name in module.__all__}
    listed = {name: source_of(x) for name, x in public.items() if not inspect.ismodule(x)}
    bases = {base: None for x in listed.values() for base in bases_of(x)}
    text = "".join(entry(name, x) for name, x in listed.items())
    others = [base for base in bases if base not in listed.values()]
    return text + "".join(entry(label(base), base) for base in others)


def entry(name, x):
    if name != label(x):
        return f"## {name}\n\nAnother name for [`{label(x)}`][{path_of(x)}].\n\n"
    # The normaliser's methods are those of a class that it shares with the layers.
    inherited = ["inherited_members: true"] if name == "StreamingNormalize" else []
    filters = ["!^_", "^__call__$", *(f"!^{x}$" for x in sorted(UNLISTED))]
    filters += ["^call$"] if name == "WeightedLoss" else []
    options = [f"filters: {filters}", *inherited]
    lines = "".join(f"      {option}\n" for option in options)
    links = ", ".join(f"[`{label(base)}`][{path_of(base)}]" for base in bases_of(x))
    more = f"The other arguments and methods are those of {links}.\n\n" if links else ""
    return f"::: {path_of(x)}\n    options:\n{lines}\n{more}"


def source_of(x):
    """A class of a Keras line has the docstring of the mixin that both lines share."""
    return x.__bases__[0] if "_line" in vars(x) else x


def bases_of(x):
    bases = [base for base in getattr(x, "__mro__", [])[1:] if "tfweighted" in base.__module__]
    return [x for x in bases if "Args:" in (x.__doc__ or "") or x.__name__ == "ExactSteps"]


def label(base):
    return base.__name__


def path_of(x):
    return f"{x.__module__}.{x.__qualname__}"
