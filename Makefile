MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0
PACKERS := autoawq==0.2.9 auto-gptq==0.7.1  # see tests/support/packers.py
KERNELS := $(shell find src/paceline/platforms/cpu/csrc -name '*.[ch]')

.PHONY: serve test lint

serve: $(VENV)/installed
	$(BIN)/paceline serve "$(MODEL)" $(ARGS)

test: $(VENV)/installed-dev
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# torch goes in alone first, so that no other package pulls in another build of it.
$(VENV)/installed: pyproject.toml setup.py $(KERNELS) | $(BIN)/python
	$(BIN)/pip install $(TORCH)
	$(BIN)/pip install $(TORCH) -e .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install $(TORCH) -e '.[dev]'
	-$(BIN)/pip install --no-deps --no-build-isolation --upgrade --target $(VENV)/packers $(PACKERS)
	touch $@
