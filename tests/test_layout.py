"""The order of the layers, the public names, and where private hooks may be."""

import ast
import graphlib
import re

import pytest

import tfweighted as tfw
from tests.helpers import ROOT

LAYERS = [
    "_compat",
    "_core",
    "_jit",
    "_context",
    "_distribute",
    "_batch",
    "_microbatch",
    "losses",
    "heads",
    "normalize",
    "metrics",
    "_training",
    "keras",
    "tf_keras",
    "testing",
    "__init__",
]
FILES = sorted((ROOT / "tfweighted").rglob("*.py"))


def layer_of(path):
    return path.relative_to(ROOT / "tfweighted").parts[0].removesuffix(".py")


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def offenders(is_wrong):
    return [
        (path.name, name) for path in FILES for name in imports_of(path) if is_wrong(path, name)
    ]


def test_each_layer_imports_only_from_those_before_it():
    def looks_ahead(path, name):
        package, _, rest = name.partition(".")
        allowed = LAYERS[: LAYERS.index(layer_of(path)) + 1]
        return package == "tfweighted" and rest.partition(".")[0] not in allowed

    assert not offenders(looks_ahead)


def find_import_cycle(package_directory):
    """Returns the modules of one cycle, or None. Imports count wherever they are in a file."""
    paths = {
        ".".join(path.relative_to(package_directory.parent).with_suffix("").parts): path
        for path in package_directory.rglob("*.py")
    }
    paths = {module.removesuffix(".__init__"): path for module, path in paths.items()}

    def resolve_module(name):
        # `from package import submodule` depends on the submodule, not on the package.
        return name if name in paths or not name else resolve_module(name.rpartition(".")[0])

    graph = {
        module: set(map(resolve_module, imports_of(path))) - {module, ""}
        for module, path in paths.items()
    }
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_modules_form_no_import_cycle():
    assert find_import_cycle(ROOT / "tfweighted") is None


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from package import third", set()),
        ("import package.first", {"package.first", "package.second"}),
        ("def run():\n    from package import first", {"package.first", "package.second"}),
        ("if TYPE_CHECKING:\n    from package.first import A", {"package.first", "package.second"}),
        ("from package import A", {"package", "package.first", "package.second"}),
    ],
)
def test_find_import_cycle_counts_every_import(tmp_path, source, expected):
    sources = {
        "__init__": "from package.first import A",
        "first": "from package import second",
        "second": source,
        "third": "import os",
    }
    (tmp_path / "package").mkdir()
    for name, text in sources.items():
        (tmp_path / "package" / f"{name}.py").write_text(text)
    assert set(find_import_cycle(tmp_path / "package") or ()) == expected


def test_the_compiler_has_one_door():
    door = {f"tfweighted._jit.{name}" for name in tfw._jit.__all__}
    assert not offenders(
        lambda path, name: (
            layer_of(path) != "_jit" and name.startswith("tfweighted._jit.") and name not in door
        )
    )


def test_private_framework_modules_are_imported_in_one_place():
    private = re.compile(r"tensorflow\.python|(tf_)?keras\.src")
    assert not offenders(lambda path, name: layer_of(path) != "_compat" and private.match(name))


def test_the_architecture_page_lists_the_layers_in_order():
    page = (ROOT / "docs" / "architecture.md").read_text()
    folders = re.findall(r"^\| `(\w+)(?:/|\.py)`", page, re.MULTILINE)
    assert folders == [*LAYERS[: LAYERS.index("keras")], "testing"]


def test_the_public_names():
    assert set(tfw.__all__) == {
        *("AggregatedLosses", "Moments", "Reduction", "StreamingNormalize", "Tally"),
        *("ReturnScaler", "global_mean", "standardize", "unwrap_model"),
        *("accumulate_gradients", "aggregate_losses", "compute_weighted_loss"),
        *("align_weights", "assert_broadcastable", "broadcast_weights", "num_present"),
        *(
            "exact",
            "in_batch_softmax",
            "keras",
            "linear_cross_entropy",
            "losses",
            "testing",
            "tf_keras",
        ),
    }
    assert tfw.testing.__all__ == ["check_loss", "check_model"]
    assert tfw.keras.__all__ == tfw.tf_keras.__all__
    assert set(tfw.keras.__all__) == {
        *("Model", "Sequential", "StreamingNormalization", "VocabularyHead", "NormalizerSummary"),
        *("ConditionCount", "LossMetric", "Perplexity", "PrecisionAtK", "RecallAtK", "Mean"),
        *("BinaryAccuracy", "CategoricalAccuracy", "SparseCategoricalAccuracy"),
        *("TopKCategoricalAccuracy", "SparseTopKCategoricalAccuracy"),
        *("MeanAbsoluteError", "MeanSquaredError", "RootMeanSquaredError"),
        *("Precision", "Recall", "F1Score", "FBetaScore", "IoU", "MeanIoU", "ConfusionMatrix"),
        *("MatthewsCorrelation", "CohenKappa", "AUC", "R2Score", "PearsonCorrelation"),
        *("MetricSummary", "PopArt"),
    }


@pytest.mark.parametrize(
    "module", [tfw, tfw.losses, tfw.keras, tfw.testing], ids=lambda x: x.__name__
)
def test_the_manual_names_all_that_is_public(module):
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert [name for name in module.__all__ if not re.search(rf"[`.]{name}\b", manual)] == []
