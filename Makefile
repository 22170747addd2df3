PYTHON ?= python3
VENV ?= .venv
RESOLUTION ?= highest
BIN := $(VENV)/bin

# Many tests start a process, which would compile pandas anew each time.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-lowest lint bench

demo: $(VENV)/installed-demo
	$(BIN)/tablevault demo $(FOLDER)

test: $(VENV)/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile $(TESTS)

test-lowest:
	$(MAKE) test VENV=.venv-lowest RESOLUTION=lowest-direct

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-dev
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python benchmarks/run.py $(CASES)

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

$(VENV)/installed-demo: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python -e ".[local]"
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --resolution $(RESOLUTION) -e ".[all]" --group dev
	touch $@
