PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
SOURCES = $(shell git ls-files '*.cpp' '*.h' '*.cu')

.PHONY: build test test-gpu lint format demo bench clean

.venv/.ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --group build --group test --group lint
	sh cmake/system-packages.sh
	touch $@

build: .venv/.ready
	CMAKE_BUILD_PARALLEL_LEVEL=$${CMAKE_BUILD_PARALLEL_LEVEL:-$$(nproc)} \
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-build-isolation --no-deps --editable . \
	  -Cbuild-dir=build/main -Ccmake.define.SHARDWRIGHT_TESTS=ON

test: build
	ctest --test-dir build/main --verbose --parallel 2
	$(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile

demo: build
	$(BIN)/torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m shardwright.demo

bench: build
	$(BIN)/python benchmarks/report.py
	$(BIN)/python benchmarks/planner/scale.py
	$(BIN)/python benchmarks/allocator/traces.py

# Uses the torch that $(PYTHON) already has, and no network.
test-gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'make test-gpu needs a CUDA device'"
	cmake -S . -B build/gpu -DPython_EXECUTABLE=$$($(PYTHON) -c "import sys; print(sys.executable)")
	cmake --build build/gpu --parallel $$(nproc)
	cmake --install build/gpu --prefix build/gpu/site
	cp -r python/. build/gpu/site
	PYTHONPATH=$(CURDIR)/build/gpu/site SHARDWRIGHT_COMMAND=$(CURDIR)/build/gpu/site/bin/shardwright \
	  SHARDWRIGHT_PYTHON=$(PYTHON) $(PYTHON) -m pytest -q -m gpu

lint: build
	clang-format --dry-run --Werror $(SOURCES)
	ruff check
	ruff format --check
	mypy
	$(BIN)/python .ci/tidy.py build/main

format: .venv/.ready
	clang-format -i $(SOURCES)
	ruff format

clean:
	rm -rf build
