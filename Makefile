PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --disable-pip-version-check --constraint constraints.txt
# The kernels are tuned for this compiler. It goes in by itself, because PyPI's torch asks for an older one.
INSTALL_TRITON := $(INSTALL) --no-deps 'triton==3.9.0; sys_platform == "linux"'
# The tests start dozens of processes, and each would compile the source again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n 2 --dist worksteal

.PHONY: serve test lint compile-all ptx-check ptx-model gpu-check arm-check

# Flags go in ARGS: make serve ARGS="--port 9000"
serve: .venv/serve-installed
	exec $(BIN)/latentserve serve $(ARGS)

test: .venv/dev-installed
	$(PYTEST) $(ARGS)

# mypy and import-linter cannot follow the packages' renaming in pyproject.toml, so they read them through links.
lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typing/latentserve
	for package in kernels model service; do ln -sfn ../../../$$package build/typing/latentserve/$$package; done
	$(BIN)/mypy
	PYTHONPATH=build/typing $(BIN)/lint-imports --no-logo

compile-all: .venv/dev-installed
	LATENTSERVE_COMPILE_ALL=1 $(BIN)/pytest -q -n 2 tests/kernels/test_triton_compile.py

# The built-in cases' digests on an emulated Arm processor. It needs Debian 12 with qemu-user.
arm-check: .venv/serve-installed
	tests/arm.sh $(BIN)/python $(ARGS)

# The Triton tests on the compiled kernels' PTX, in an emulator. One card alone: make ptx-check ARCHS=90
ARCHS ?= 90 80
EMULATED_TESTS := tests/emulator/test_planted_faults.py tests/service/engine/test_lora.py
ptx-check: .venv/dev-installed
	for arch in $(ARCHS); do \
		EMULATED_ARCH=$$arch PYTHONPATH=. $(PYTEST) -p tests.emulator.plugin -k triton @tests/gpu_tests.txt $(EMULATED_TESTS) $(ARGS) || exit; \
	done

# The default model's trained weights in the same emulator. For Ampere: make ptx-model ARGS="--arch 80"
ptx-model: .venv/dev-installed
	$(BIN)/python -m tests.emulator.default_model $(ARGS)

# It installs nothing, so that it runs on an offline host with its own torch and Triton.
gpu-check:
	mkdir -p build/bare/latentserve
	for package in kernels model service; do ln -sfn ../../../$$package build/bare/latentserve/$$package; done
	PYTHONPATH=$(CURDIR)/build/bare $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m latentserve.service.bench.gpu_check $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/serve-installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	$(INSTALL_TRITON)
	touch $@

.venv/dev-installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	$(INSTALL_TRITON)
	touch $@ .venv/serve-installed
