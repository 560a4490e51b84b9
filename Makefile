PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: install demo docs test test-slow test-downloads test-floors fuzz lint benchmark benchmark-full benchmark-gpu

install: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/jax-extract demo

docs: $(READY)
	$(BIN)/python docs/build_reference.py

test: $(READY)
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

test-slow: $(READY)
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m slow

# Gemma and MaxText come without their training stacks, of which their layers import only a part.
MAXTEXT := maxtext==0.2.7 aqtp chex drjax grain jsonlines ml_collections omegaconf pathwaysutils \
	qwix tiktoken tokamax

test-downloads: $(READY)
	$(BIN)/pip install --quiet --editable ".[reference]"
	$(BIN)/pip install --quiet --no-deps gemma==2.0.8
	$(BIN)/pip install --quiet $(foreach each,$(MAXTEXT),"$(each); python_version >= '3.12'")
	$(BIN)/pytest -q -m download

# The demo and the command line, with the lowest declared version of every dependency.
test-floors:
	$(PYTHON) -m venv --clear out/floors
	sed -n '/^dependencies/,/^]/s/.*"\(.*\)>=\([^,"]*\).*/\1==\2/p' pyproject.toml > out/floors/pins
	out/floors/bin/pip install --quiet --requirement out/floors/pins pytest .
	out/floors/bin/jax-extract demo
	out/floors/bin/pytest -q tests/cli tests/files

fuzz: $(READY)
	rm -rf out/fuzz
	PYTHONPATH=. $(BIN)/python tests/files/fuzzer.py out/fuzz 8000 1000

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(READY)
	$(BIN)/python -m benchmarks --out out/quick

benchmark-full: $(READY)
	$(BIN)/python -m benchmarks --full --out out/full

benchmark-gpu: $(READY)
	$(BIN)/python -m benchmarks.gpu --out out/gpu
