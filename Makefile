# Each target makes .venv on first use. PYTHON=/path/to/python uses that environment instead, offline too.
TORCH := torch==2.13.0
NATIVE := setup.py $(shell find csrc -type f)
# With their dependencies, clients would bring NVIDIA's megatron-core, which has our package's name.
INSTALL_CLIENTS = "$(PYTHON)" -m pip install --quiet --no-deps -r tests/clients/requirements.txt

.PHONY: demo test test-more test-long clients lint docs extensions cuda-check

ifdef PYTHON
RUNNING := extensions
TESTING := extensions
else
PYTHON := .venv/bin/python
RUNNING := .venv/installed
TESTING := .venv/installed-dev
endif

WORKERS = $(shell "$(PYTHON)" -c "import xdist; print('-n logical --maxprocesses 4 --dist worksteal')" 2>/dev/null)

demo: $(RUNNING)
	"$(PYTHON)" examples/demo.py $(if $(DATA),--data "$$DATA")

test: $(TESTING)
	"$(PYTHON)" -m pytest -m "not more and not slow" $(WORKERS)

test-more: $(TESTING)
	"$(PYTHON)" -m pytest -m more $(WORKERS)

test-long: $(TESTING)
	"$(PYTHON)" -m pytest -m slow --timeout 7200 $(WORKERS)

# Other people's programs, unchanged. Those of Megatron-LM come from MEGATRON_LM_REPOSITORY, or from GitHub.
clients: $(TESTING)
	$(INSTALL_CLIENTS)
	"$(PYTHON)" -m pytest tests/clients --timeout 3600 $(WORKERS)

lint: $(TESTING)
	"$(PYTHON)" -m ruff check .
	"$(PYTHON)" -m ruff format --check .
	"$(PYTHON)" -m mypy
	"$(PYTHON)" -c "from importlinter.cli import lint_imports_command; lint_imports_command()"

# Compiles the CUDA extension, which takes minutes, and reads its machine code. It needs no GPU.
cuda-check: $(TESTING)
	"$(PYTHON)" -m pip install --quiet --no-deps -r csrc/cuda/requirements-cutlass.txt
	command -v nvcc || "$(PYTHON)" -m pip install --quiet --no-deps -r csrc/cuda/requirements-nvcc.txt
	"$(PYTHON)" -m pip install --quiet "nvidia-cuda-cuobjdump==13.2.*" "nvidia-cuda-nvdisasm==13.2.*"
	MEGATRON_BUILD_CUDA=1 "$(PYTHON)" setup.py --quiet build_ext --inplace
	"$(PYTHON)" -m pytest tests/cuda/check_module.py tests/cuda/test_groups_on_host.py

docs: $(RUNNING)
	"$(PYTHON)" -m megatron.training._flags.reference > docs/flags.md
	"$(PYTHON)" -m megatron._tools._api_page > docs/api.md

extensions:
	"$(PYTHON)" setup.py --quiet build_ext --inplace

.venv/installed: pyproject.toml $(NATIVE)
	python3 -m venv .venv
	"$(PYTHON)" -m pip install --quiet $(TORCH) -e ".[report]"
	touch $@

.venv/installed-dev: .venv/installed tests/clients/requirements.txt
	"$(PYTHON)" -m pip install --quiet $(TORCH) -e ".[dev]"
	$(INSTALL_CLIENTS)
	touch $@
