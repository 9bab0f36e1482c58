PYTHON ?= python3
VENV ?= .venv
# The torch that the tests are run on. Any release from 2.11 works.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
CXX_FILES := $(shell find csrc -name '*.cpp' -o -name '*.h')

.PHONY: demo test lint format bench sanitize

demo: $(VENV)/built
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 benchmarks/low_latency.py \
		--device cpu --shapes deepseek-v3 --tokens 1 8 128 --seconds 0.5

test: lint
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: $(VENV)/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

format: $(VENV)/dev
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(CXX_FILES)

bench: $(VENV)/dev
	$(BIN)/python benchmarks/everything.py

# Tests a copy of the C++ that is built with the address and undefined-behaviour sanitizers.
# They hold on to freed memory, so the tests that measure it are left out.
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all -g1
sanitize: $(VENV)/dev
	$(BIN)/pip install -q "setuptools>=77" pybind11
	rm -rf build/sanitized && mkdir -p build/sanitized
	cp -r benchmarks csrc deep_ep_py examples tests LICENSE README.md pyproject.toml setup.py build/sanitized
	cd build/sanitized && CFLAGS="$(SANITIZE)" CXXFLAGS="$(SANITIZE)" LDFLAGS="$(SANITIZE)" \
		$(abspath $(BIN))/python setup.py -q build_ext --inplace --force
	cd build/sanitized && PYTHONPATH=$$PWD ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(abspath $(BIN))/pytest -q -m native -k "not test_memory and not memory_flat"

$(VENV)/base:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "$(TORCH)" numpy
	touch $@

$(VENV)/built: $(VENV)/base setup.py $(CXX_FILES)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/dev: $(VENV)/built pyproject.toml
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
