PYTHON ?= python3
VENV ?= .venv
RESOLUTION ?= highest
SERVERS ?= .venv-servers
BIN := $(VENV)/bin

# Many tests start a process, which would compile pandas anew each time.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: venv demo test test-model test-lowest test-servers test-windows minio postgres lint bench

demo: $(VENV)/installed-demo
	$(BIN)/tablevault demo $(FOLDER)

venv: $(VENV)/installed-dev

# Three workers keep two cores busy, as many tests wait for a server or a signal.
test: $(VENV)/installed-dev
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder $(TESTS)

# It downloads SmolLM2-360M-Instruct, 730 MB, the first time.
test-model: $(VENV)/installed-dev
	TABLEVAULT_TEST_DOWNLOADS=1 $(BIN)/pytest tests/manual/test_real_model.py

test-lowest:
	$(MAKE) test VENV=.venv-lowest RESOLUTION=lowest-direct

# Windows' own Python, under Wine. The script says what it needs.
test-windows: | $(BIN)/uv
	UV=$(BIN)/uv .ci/windows $(TESTS)

test-servers: $(VENV)/installed-dev $(SERVERS)/llama/bin/llama-server $(SERVERS)/ollama/bin/ollama
	TABLEVAULT_TEST_SERVERS=$(SERVERS) $(BIN)/pytest tests/models/test_real_servers.py

# Apart, because Ollama crashes when it shares an environment with llama.cpp.
$(SERVERS)/llama/bin/llama-server:
	micromamba create -y -q -p $(abspath $(SERVERS))/llama -c conda-forge 'llama.cpp=*=cpu*'

$(SERVERS)/ollama/bin/ollama:
	micromamba create -y -q -p $(abspath $(SERVERS))/ollama -c conda-forge 'ollama=*=cpu*'

# The tests of remotes use it if it is there.
minio: $(SERVERS)/minio/bin/minio

$(SERVERS)/minio/bin/minio:
	micromamba create -y -q -p $(abspath $(SERVERS))/minio -c conda-forge minio-server

# The tests of databases use it, or else one on the PATH.
postgres: $(SERVERS)/postgres/bin/postgres

$(SERVERS)/postgres/bin/postgres:
	micromamba create -y -q -p $(abspath $(SERVERS))/postgres -c conda-forge postgresql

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
