# TensorFlow has no build for a later Python than this one.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

# The low ends of the ranges in setup.cfg, which are the versions that Colab has.
OLDEST := keras==3.13.2 tensorboard==2.20.* tensorflow==2.20.* tf-keras==2.20.*

.PHONY: demo test test-slow lint docs notebooks bench test-models test-oldest test-installs test-bazel

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

# Small graphs start faster without oneDNN's passes, and compile faster without XLA's optimizer.
test: $(VENV)/.dev
	TF_ENABLE_ONEDNN_OPTS=0 XLA_FLAGS=--xla_backend_optimization_level=0 \
		$(BIN)/pytest -q -m "not slow" $(ARGS)

test-slow: $(VENV)/.dev
	$(BIN)/pytest -q -m slow $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build
	$(BIN)/pytest -q tests/site.py

notebooks: $(VENV)/.dev
	$(BIN)/python colab/refresh.py

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

test-models:
	$(MAKE) .venv-models/.models VENV=.venv-models
	.venv-models/bin/pytest -q tests/pretrained.py tests/ranking.py $(ARGS)

# The variable keeps pyenv from offering only the Python of .python-version.
test-oldest:
	PYENV_VERSION=3.13 $(MAKE) test test-slow VENV=.venv-oldest PYTHON=python3.13 PINS='$(OLDEST)'

test-installs: $(VENV)/.dev
	$(BIN)/pytest -q tests/installs.py

test-bazel: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" bazel test //... $(ARGS)

# One stamp per extra of setup.cfg, so that the demo installs no test tools.
$(VENV)/.%: setup.cfg .python-version
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[$*]' $(PINS)
	touch $@
