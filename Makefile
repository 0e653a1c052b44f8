# Each target makes .venv on first use. PYTHON=/path/to/python uses that environment instead, offline too.
TORCH := torch==2.13.0
NATIVE := setup.py $(shell find csrc -type f)

.PHONY: demo test test-long lint extensions

ifdef PYTHON
RUNNING := extensions
TESTING := extensions
else
PYTHON := .venv/bin/python
RUNNING := .venv/installed
TESTING := .venv/installed-dev
endif

demo: $(RUNNING)
	"$(PYTHON)" examples/demo.py $(if $(DATA),--data "$$DATA")

test: $(TESTING)
	"$(PYTHON)" -m pytest -m "not slow"

test-long: $(TESTING)
	"$(PYTHON)" -m pytest -m slow --timeout 7200

lint: $(TESTING)
	"$(PYTHON)" -m ruff check .
	"$(PYTHON)" -m ruff format --check .
	"$(PYTHON)" -m mypy
	"$(PYTHON)" -c "from importlinter.cli import lint_imports_command; lint_imports_command()"

extensions:
	"$(PYTHON)" setup.py --quiet build_ext --inplace

.venv/installed: pyproject.toml $(NATIVE)
	python3 -m venv .venv
	"$(PYTHON)" -m pip install --quiet $(TORCH) -e .
	touch $@

.venv/installed-dev: .venv/installed
	"$(PYTHON)" -m pip install --quiet $(TORCH) -e ".[dev]"
	touch $@
