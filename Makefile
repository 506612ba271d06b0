# `make run`, `make optimize`, `make test` and `make lint` each create .venv and install what they need.
#
# PyTorch is pinned in constraints.txt, and pip takes PyPI's CUDA build of it. For another build, either
#   make run TORCH_INDEX=https://download.pytorch.org/whl/cpu    install it from its own index, or
#   make run CONSTRAINTS=                                        keep the one that is already in .venv

PYTHON ?= python3
VENV = .venv
CONSTRAINTS = constraints.txt
TORCH_INDEX =
MODEL = ibm-granite/granite-3.1-1b-a400m-instruct
PROMPT = In one sentence, why is the sky blue?

BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install $(addprefix --constraint ,$(CONSTRAINTS))
DEVICE_CODE = $(shell find src tests problems -name '*.cu' -o -name '*.cuh' -o -name '*.h' -o -name '*.cpp')

.PHONY: run optimize test lint format

run: export PROMPT := $(PROMPT)
run: $(VENV)/.installed
	$(BIN)/warpsmith run $(MODEL) "$$PROMPT"

optimize: $(VENV)/.installed
	$(BIN)/warpsmith optimize plans/cpu.md --out build/optimize

test: $(VENV)/.installed-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/.installed-test $(VENV)/.installed-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(DEVICE_CODE)

format: $(VENV)/.installed-lint
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(DEVICE_CODE)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Warpsmith needs Python 3.11 or newer: name one with PYTHON=")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml $(CONSTRAINTS) | $(BIN)/pip
	$(if $(TORCH_INDEX),$(INSTALL) --index-url $(TORCH_INDEX) torch)
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(INSTALL) --editable '.[$*]'
	@touch $@
