MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
BIN := $(VENV)/bin
TORCH := torch==2.13.0
PACKERS := autoawq==0.2.9 auto-gptq==0.7.1  # see tests/support/packers.py
PACKERS += nvidia-modelopt==0.49.0 omegaconf antlr4-python3-runtime==4.9.3 'pulp<4' nvidia-ml-py
# These two are unpacked beside the environment, where nothing loads them by accident.
TORCH_NPU := torch_npu==2.13.0  # for its op schemas: see tests/support/npu
LIBTPU := libtpu==0.0.42.1  # to compile for a TPU: see tests/platforms/tpu/test_v5e.py
KERNELS := $(shell find src/paceline/platforms/cpu/csrc -name '*.[ch]')

.PHONY: serve test test-all lint check-install

serve: $(VENV)/installed
	$(BIN)/paceline serve "$(MODEL)" $(ARGS)

# `test` leaves out the tests marked slow: emulators, interpreters, cross-compiles, Ray, long runs.
test: MARKED := not slow

# Many tests start processes, which would each compile the source where Python may not cache it.
# Files keep their order, so that those that share a server follow each other.
# OpenBLAS's idle threads spin, on cores that other workers need.
test test-all: $(VENV)/installed-dev
	$(BIN)/python -m compileall -q src
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder \
		-m "$(MARKED)" $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-install: $(VENV)/installed-dev
	$(BIN)/python scripts/check_install.py --torch $(TORCH)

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
ifeq ($(shell uname),Linux)
	$(BIN)/pip install --no-deps --upgrade --target $(VENV)/torch-npu $(TORCH_NPU)
endif
ifeq ($(shell uname -sm),Linux x86_64)
	$(BIN)/pip install --no-deps --upgrade --target $(VENV)/libtpu $(LIBTPU) \
		|| echo "WARNING: libtpu could not be installed, so the tests that compile for a TPU will skip."
endif
	touch $@
