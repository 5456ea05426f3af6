licenses(["notice"])

py_library(
    name = "tfweighted",
    srcs = glob(["tfweighted/**/*.py"]),
    data = ["tfweighted/py.typed"],
    imports = ["."],
    visibility = ["//visibility:public"],
)

py_library(
    name = "test_sources",
    testonly = True,
    srcs = glob([
        "benchmarks/*.py",
        "tests/**/*.py",
    ]),
    data = glob([
        "CHANGELOG.md",
        "README.md",
        "colab/*.ipynb",
        "docs/**/*.md",
        "pyproject.toml",
        "tests/stored/**",
    ]),
    deps = [":tfweighted"],
)

# One target per folder of tests, and one for those at the top.
[
    py_test(
        name = name + "_test",
        size = "large",
        srcs = ["tests/bazel_main.py"],
        args = paths,
        legacy_create_init = False,
        main = "tests/bazel_main.py",
        deps = [":test_sources"],
    )
    for name, paths in {
        "conformance": ["tests/conformance"],
        "core": glob(
            ["tests/test_*.py"],
            exclude = ["tests/test_examples.py"],
        ),
        "distributed": ["tests/distributed"],
        "heads": ["tests/heads"],
        "losses": ["tests/losses"],
        "manual": ["tests/manual"],
        "metrics": ["tests/metrics"],
        "normalize": ["tests/normalize"],
        "training": ["tests/training"],
    }.items()
]
