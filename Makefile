PYTHON ?= python3
BIN := .venv/bin
CONDA := $(firstword $(foreach client,micromamba mamba conda,$(shell command -v $(client))))

RANGE_TESTS := tests/contracts tests/cluster/test_huggingface_faults.py

.PHONY: setup s3-server demo test test-gpu test-range lint release

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv-oldest/installed: pyproject.toml constraints.txt constraints-oldest.txt
	$(PYTHON) -m venv .venv-oldest
	grep -v -e '^ray==' -e '^transformers==' constraints.txt | cat - constraints-oldest.txt > .venv-oldest/pins.txt
	.venv-oldest/bin/pip install --quiet --constraint .venv-oldest/pins.txt torch
	.venv-oldest/bin/pip install --quiet --constraint .venv-oldest/pins.txt --editable '.[dev]'
	touch $@

# The S3 test's server. Without it that test is skipped, except in CI.
s3-server: .tools/seaweedfs/bin/weed

.tools/seaweedfs/bin/weed:
	$(if $(CONDA),,$(error Installing SeaweedFS needs micromamba, mamba or conda on the PATH))
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/.tools/seaweedfs --override-channels --channel conda-forge seaweedfs=4.18

demo: setup
	$(BIN)/python -m testbed.demo

test: setup $(if $(CONDA),s3-server)
	$(BIN)/python -m pytest

# Uses the Python that is active, and installs nothing.
test-gpu:
	$(PYTHON) -m tests.gpu

test-range: setup .venv-oldest/installed
	.venv-oldest/bin/python -m pytest $(RANGE_TESTS)
	$(BIN)/python -m pytest $(RANGE_TESTS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

release: setup
	$(BIN)/python -m release_tests $(CASES)
