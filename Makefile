# Every target sets up .venv by itself, with the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint test-install benchmark benchmark-ranks benchmark-memory benchmark-data benchmark-shards

demo: .venv/.has-dev
	$(BIN)/python examples/demo.py

test: .venv/.has-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 $(ARGS)

lint: .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-install: .venv/.has-dev
	$(BIN)/pytest tests/install.py

benchmark: .venv/.has-bench
	$(BIN)/python -m benchmarks.run $(ARGS)

benchmark-data: .venv/.has-dev
	$(BIN)/python -m benchmarks.data $(ARGS)

benchmark-memory: .venv/.has-dev
	$(BIN)/python -m benchmarks.memory $(ARGS)

benchmark-shards: .venv/.has-dev
	$(BIN)/python -m benchmarks.shards $(ARGS)

benchmark-ranks: .venv/.has-bench
	$(BIN)/python -m benchmarks.ranks $(ARGS)

.PRECIOUS: .venv/.has-%
.venv/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
