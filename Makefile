PYTHON ?= python3
BIN := .venv/bin
CONDA := $(firstword $(foreach client,micromamba mamba conda,$(shell command -v $(client))))
CONDA_CREATE := $(CONDA) create --quiet --yes --override-channels --channel conda-forge
need_conda = $(if $(CONDA),,$(error $@ needs micromamba, mamba or conda on the PATH))
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

# pyenv's shims run only the selected version, so its installations are looked up first.
find_python = $(firstword $(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/$(1).*/bin/python) python$(1))
OLDEST_PYTHON ?= $(call find_python,3.10)
NEWEST_PYTHON ?= $(call find_python,3.13)

RANGE_TESTS := tests/contracts tests/cluster/test_huggingface_faults.py

.PHONY: setup s3-server demo test test-gpu test-range lint release

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv-oldest/installed: pyproject.toml constraints-oldest.txt
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --constraint constraints-oldest.txt --editable '.[dev]'
	touch $@

# What a user's unpinned install picks today, whatever constraints pip is configured with here.
.venv-newest/installed: pyproject.toml
	$(NEWEST_PYTHON) -m venv .venv-newest
	PIP_CONSTRAINT=/dev/null .venv-newest/bin/pip install --quiet --upgrade --upgrade-strategy eager --editable '.[dev]'
	touch $@

# conda-forge's build of .venv's Python. It takes the same wheels, so it reads .venv's instead of installing them again.
.venv-conda/installed: | .venv/installed
	$(need_conda)
	$(CONDA_CREATE) --prefix $(CURDIR)/.venv-conda python=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_python_version())')
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" > "$$(.venv-conda/bin/python $(SITE_PACKAGES))/pinned.pth"
	touch $@

# The S3 test's server. Without it that test is skipped, except in CI.
s3-server: .tools/seaweedfs/bin/weed

.tools/seaweedfs/bin/weed:
	$(need_conda)
	$(CONDA_CREATE) --prefix $(CURDIR)/.tools/seaweedfs seaweedfs=4.18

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
