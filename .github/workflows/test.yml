name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.14"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # For MinIO and PostgreSQL.
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  others:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        system: [macos-latest, windows-latest]
    defaults:
      run:
        shell: bash
    steps:
      # Some tests compare files byte for byte.
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install uv
      # A virtual environment, since on Windows its Python starts other processes differently.
      - run: uv venv && uv pip install -e ".[mcp,ui,remote,ocr,cascade,db,improve]" --group dev
      - run: uv run --no-sync pytest -n 3 --dist loadfile --no-loadscope-reorder
