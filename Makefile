# `make demo` and `make test` need Python 3.11 or later, and a C++ compiler.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# Leaves out the half of llama.cpp that the Python package never loads.
SHORT_BUILD := -DLLAVA_BUILD=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/scripts/engine-only.cmake

# `make setup WHEELS=cpu` (or metal, cu124, ...) takes llama.cpp from its makers' wheels, and needs no
# compiler. WHEELS may also be a folder that holds such a wheel.
WHEELS ?=
WHEEL_SOURCE := $(if $(wildcard $(WHEELS)/*.whl),--no-index --find-links "$(WHEELS)",\
	--index-url https://abetlen.github.io/llama-cpp-python/whl/$(WHEELS))
ENGINE = $(shell grep -o 'llama-cpp-python==[0-9.]*' pyproject.toml)

PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-quick test-stress test-archs test-heads test-server-flags test-gpu test-arm bench lint setup peer newest-peer docs

demo: $(READY)
	@$(BIN)/python scripts/demo.py

test: $(READY)
	@echo "The first run fetches SmolLM2-135M (270 MB) and compiles more kernels."
	$(PYTEST) --ignore tests/stress -m "not sweep"

test-quick: $(READY)
	$(PYTEST) -q @tests/quick.txt

# Kills, soaks, fuzzing and sweeps. STRESS=25 makes the kills and soaks 25 times as long.
# The tests of a full disk need SMALL_DISK to name a tmpfs of 64 MB.
test-stress: $(READY)
	STRESS=$(STRESS) $(PYTEST) -q tests/stress $(if $(STRESS),--timeout 0)
	$(PYTEST) -q --ignore tests/stress -m sweep

# A tiny random model of each of llama.cpp's architectures. It keeps 1.3 GB in the cache folder.
test-archs: $(READY)
	$(PYTEST) -q tests/llama/every_architecture.py

# Each kind of draft head, beside llama-server's drafts.
test-heads: $(READY) newest-peer
	$(PYTEST) -q tests/spec/heads_beside_llama_server.py

# Samplers, RoPE and adapters, beside llama-server's tokens.
test-server-flags: $(READY) newest-peer
	$(PYTEST) -q tests/llama/beside_llama_server.py

# ggml's Vulkan backend, on Mesa's software device, with placements beside llama-server's.
# It needs micromamba, and Debian's glslc, libvulkan-dev and spirv-headers.
test-gpu: $(READY) newest-peer build/vulkan/bin/libggml-vulkan.so
	GGML_BACKEND_PATH=$(CURDIR)/build/vulkan/bin/libggml-vulkan.so $(PYTEST) -q --show-capture no tests/llama/on_a_gpu.py

build/vulkan/bin/libggml-vulkan.so: | newest-peer
	@scripts/build-vulkan.sh

# `make bench DATA=folder`, or with ONLY="live start" too. docs/benchmarks.md describes the data.
bench: $(READY) newest-peer
	@$(BIN)/python -m benchmarks "$(or $(DATA),$(error make bench needs DATA=folder; see docs/benchmarks.md))" $(ONLY)

# The Arm kernels under emulation. It needs qemu-user, g++-aarch64-linux-gnu and micromamba.
test-arm: $(READY)
	@SHORT_BUILD="$(SHORT_BUILD)" scripts/test-arm.sh

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(READY)

docs: $(READY)
	$(BIN)/python scripts/command_reference.py > docs/commands.md

# llama.cpp's programs from the pinned source, for the benchmarks.
newest-peer: build/peer/bin/llama-server

build/peer/bin/llama-server: | $(READY)
	@scripts/build-peer.sh $(ENGINE)

# An older build of them, which needs no compiling, for the tests of cache files.
peer: .peer/bin/llama-lookup

.peer/bin/llama-lookup:
	@conda=$$(command -v micromamba || command -v mamba || command -v conda) || \
		{ echo "make peer needs micromamba, mamba or conda." >&2; exit 1; }; \
	"$$conda" create -y -q -p "$(CURDIR)/.peer" --override-channels -c conda-forge llama.cpp=9222

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || \
		{ echo "$(PYTHON) is missing or older than 3.11. Try: make PYTHON=python3.12" >&2; exit 1; }
	@[ "$$($(PYTHON) -c 'import platform as p; print(p.system(), p.machine())')" != "Darwin x86_64" ] || \
		{ echo "lookup needs llvmlite, which has no wheel for an Intel Mac. On Apple silicon," \
			"use a Python for arm64; elsewhere, use Linux in a container." >&2; exit 1; }
ifeq ($(WHEELS),)
	@command -v $(firstword $(CC)) >/dev/null && command -v $(firstword $(CXX)) >/dev/null || \
		{ echo "A C and C++ compiler ($(CC), $(CXX)) is missing. Install build-essential" \
			"(Debian, Ubuntu), run xcode-select --install (macOS), or add WHEELS=cpu." >&2; exit 1; }
	@echo "Making .venv and installing. Compiling llama.cpp takes 3 to 9 minutes, once."
	$(PYTHON) -m venv .venv
else
	$(PYTHON) -m venv .venv
	@$(BIN)/python -m pip install --quiet --force-reinstall --no-deps --only-binary :all: $(WHEEL_SOURCE) $(ENGINE) || \
		{ echo "WHEELS=$(WHEELS): has no wheel of $(ENGINE) for this system. Leave it out to compile." >&2; exit 1; }
endif
	@CMAKE_ARGS="$(SHORT_BUILD) $$CMAKE_ARGS" $(BIN)/python -m pip install --quiet --editable ".[dev]"
	@echo "Compiling lookup itself, which takes up to a minute."
	@$(BIN)/python -m compileall -q lookup_cli cache_formats
	@$(BIN)/python -m lookup_cli.jobs.precompile products caches & \
		$(BIN)/python -m lookup_cli.jobs.precompile drafter && wait $$!
	@$(BIN)/python scripts/gpu_advice.py
	@touch $@
