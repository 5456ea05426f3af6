# Bazel needs no external repository: the tests use the Python that is first on PATH.
