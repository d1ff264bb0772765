PYTHON ?= python3
BIN := .venv/bin
PINS := infra/requirements.txt
# uv does not read pip's settings. A folder of wheels, such as a CPU build of PyTorch, is passed on.
WHEELS := $(if $(PIP_FIND_LINKS),--find-links "$(PIP_FIND_LINKS)")

.PHONY: run test test-all lint install pins docs

run: install
	$(BIN)/trimtab run

test: install
	$(BIN)/pytest -m "not slow"

test-all: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

install: .venv/installed

.venv/installed: pyproject.toml $(PINS)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Trimtab needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv==0.13.15
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode $(WHEELS) -r $(PINS) -e .
	@touch $@

# Brings the pins in line with pyproject.toml, keeping those that still fit.
pins: install
	$(BIN)/uv pip compile --quiet pyproject.toml --extra dev --python-version 3.11 \
		--no-annotate --no-header --output-file $(PINS)

docs: install
	$(BIN)/python docs/settings.py > docs/settings.md
