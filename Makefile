# .python-version stays at 3.14 until ONNX Runtime has a build for 3.15.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: install demo quickstart test test-gpu lint benchmarks docs

install: .venv/dev.installed

# Creates .venv and installs one extra into it: .venv/demo.installed installs `demo`.
.venv/%.installed: pyproject.toml .python-version
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "Deixis requires Python 3.14: set PYTHON.")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

demo: .venv/demo.installed
	$(BIN)/deixis demo

quickstart: .venv/demo.installed
	$(BIN)/deixis quickstart

# The tests of one file share fixtures, so they run in one worker. The tiny models gain nothing from more threads.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses logical --maxprocesses 4 --dist loadfile

test-gpu: install
	$(BIN)/pytest -q -m gpu

benchmarks: install .venv/benchmarks.installed
	$(BIN)/python -m benchmarks

docs: install
	$(BIN)/python docs/recipe_keys.py > docs/recipe-keys.md

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
