PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-fast lint format screenshots bench

demo: $(VENV)/.runs
	$(BIN)/gpufleet --demo

# More workers than cores, since many tests wait for a server or a deadline.
test: $(VENV)/.tests
	$(BIN)/pytest -n 5 --dist loadgroup -q

test-fast: $(VENV)/.tests
	$(BIN)/pytest -n 4 --dist worksteal -q -m "not (daemon or slow or hypothesis)"

lint: $(VENV)/.tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.tests
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

screenshots: $(VENV)/.tests
	$(BIN)/python -m screenshots.take
	$(BIN)/python -m screenshots.record

bench: $(VENV)/.tests
	$(BIN)/python -m benchmarks.scale $(ROWS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runs: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.tests: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[aws,dev,postgres,runpod]'
	touch $@ $(VENV)/.runs
