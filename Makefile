# `make demo` and `make test` need Python 3.11 or later, and a C++ compiler.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# Leaves out the half of llama.cpp that the Python package never loads.
SHORT_BUILD := -DLLAVA_BUILD=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/scripts/engine-only.cmake

.PHONY: demo test lint setup peer docs

demo: $(READY)
	@$(BIN)/python scripts/demo.py

test: $(READY)
	@echo "The first run fetches SmolLM2-135M (270 MB) and compiles the kernels."
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(READY)

docs: $(READY)
	$(BIN)/python scripts/command_reference.py > docs/commands.md

# llama.cpp's own programs, for the tests and benchmarks that compare with them.
peer: .peer/bin/llama-lookup

.peer/bin/llama-lookup:
	@conda=$$(command -v micromamba || command -v mamba || command -v conda) || \
		{ echo "make peer needs micromamba, mamba or conda." >&2; exit 1; }; \
	"$$conda" create -y -q -p "$(CURDIR)/.peer" --override-channels -c conda-forge llama.cpp=9222

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || \
		{ echo "$(PYTHON) is missing or older than 3.11. Try: make PYTHON=python3.12" >&2; exit 1; }
	@command -v $(firstword $(CC)) >/dev/null && command -v $(firstword $(CXX)) >/dev/null || \
		{ echo "A C and C++ compiler ($(CC), $(CXX)) is missing. Install build-essential" \
			"(Debian, Ubuntu), or run xcode-select --install (macOS)." >&2; exit 1; }
	@echo "Making .venv and installing. Compiling llama.cpp takes 3 to 9 minutes, once."
	$(PYTHON) -m venv .venv
	@CMAKE_ARGS="$(SHORT_BUILD) $$CMAKE_ARGS" $(BIN)/python -m pip install --quiet --editable ".[dev]"
	@touch $@
