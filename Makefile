PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
SOURCES = $(shell git ls-files '*.cpp' '*.h' '*.cu')
JOBS ?= $(or $(CMAKE_BUILD_PARALLEL_LEVEL),$(shell nproc))
SITE_BUILD ?= build/gpu
SITE = $(abspath $(SITE_BUILD))/site
SITE_PYTHON = "$$($(PYTHON) -c 'import sys; print(sys.executable)')"
IN_SITE = PYTHONPATH=$(SITE)$${PYTHONPATH:+:$$PYTHONPATH} SHARDWRIGHT_COMMAND=$(SITE)/bin/shardwright \
  SHARDWRIGHT_PYTHON=$(SITE_PYTHON) $(SITE_PYTHON)
PYTEST = $(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile
GPUS ?= 4
SIMULATE = tests/simgpu/run --gpus $(GPUS) --
SIMULATION = build/main/tests/simgpu/libsimgpu_operators.so
REQUIRE_SIMULATION ?= $(CI)
FUZZ = PYTHONPATH=tests OMP_NUM_THREADS=1 $(BIN)/python -m fuzz
SEED ?= 0
PROGRAMS ?= 30000
BUILD_ONLY = $(filter build,$(PART))

.NOTPARALLEL:
.PHONY: build build-tests test test-cpp test-cpu test-simulated test-opinfo fuzz zoo
.PHONY: site test-site test-gpu bench-gpu run-test-gpu run-bench-gpu lint format docs demo bench clean

.venv/.ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --compile-bytecode --python $(BIN)/python --group build --group test --group lint
	touch $@

# They share a folder, so the second compiles only what it adds. pip hides the progress unless it is verbose.
build build-tests: .venv/.ready
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) NINJA_STATUS='[%f/%t, %e s] ' \
	$(BIN)/python -m pip install --verbose --disable-pip-version-check --no-build-isolation --no-deps --editable . \
	  -Cbuild-dir=build/main -Ccmake.define.SHARDWRIGHT_TESTS=$(if $(filter build-tests,$@),ON,OFF)

test: test-cpp test-cpu test-simulated

test-cpp: build-tests
	ctest --test-dir build/main --verbose --parallel 2

test-cpu: build-tests
	$(PYTEST) -m "not gpu" $(TESTS)

# The shell looks for the simulation, since make would look before the build has run.
test-simulated: build-tests
	@if [ -e $(SIMULATION) ] || [ -n "$(REQUIRE_SIMULATION)" ]; then \
	  $(SIMULATE) $(PYTEST) -m gpu $(TESTS); \
	else \
	  echo "WARNING: the tests marked gpu did NOT run, as the simulated GPUs were not built. See docs/internals/simulation.md."; \
	fi

test-opinfo: build
	$(BIN)/python -m pytest -q -m "not gpu" tests/ops/test_opinfo.py --all-operators

# Of each mesh's programs, a tenth have special values and a twentieth are compiled.
fuzz: build
	@status=0; first=$(SEED); for mesh in 2 3 2x2; do \
	  for part in 17: 2:--special 1:--compile; do \
	    end=$$((first + $(PROGRAMS) * $${part%:*} / 60)); \
	    $(FUZZ) --mesh $$mesh --seeds $$first:$$end $${part#*:} || status=1; first=$$end; \
	  done; \
	done; exit $$status

zoo: build
	$(BIN)/uv pip install --python $(BIN)/python --group zoo
	PYTHONPATH=tests OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 $(BIN)/python -m zoo

demo: build
	$(BIN)/torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m shardwright.demo

bench: build-tests
	$(BIN)/python benchmarks/report.py
	MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=2147483647 OMP_NUM_THREADS=1 \
	  $(BIN)/torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/parallel/experts.py
	OMP_NUM_THREADS=1 $(BIN)/torchrun --nproc-per-node 4 --master-addr 127.0.0.1 benchmarks/parallel/long_sequences.py
	MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=2147483647 OMP_NUM_THREADS=1 \
	  $(BIN)/torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/parallel/trainer.py
	OMP_NUM_THREADS=1 $(BIN)/torchrun --nproc-per-node 4 --master-addr 127.0.0.1 benchmarks/parallel/muon.py
	MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=2147483647 OMP_NUM_THREADS=1 \
	  $(BIN)/torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/parallel/compiled_work.py
	$(BIN)/python benchmarks/autoplan/accuracy.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/planner/scale.py
	$(BIN)/python benchmarks/allocator/traces.py
	$(BIN)/uv pip install --python $(BIN)/python --group bench
	cores=$$(env -u OMP_NUM_THREADS nproc); \
	for ranks in 2 3 4; do [ $$ranks -gt $$cores ] || OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo \
	  mpirun -n $$ranks --use-hwthread-cpus --bind-to none --mca btl self,vader \
	  $(BIN)/python benchmarks/parallel/all_reduce.py || exit 1; done

# These two use the torch that $(PYTHON) already has, and no network.
site:
	cmake -S . -B $(SITE_BUILD) -DPython_EXECUTABLE=$(SITE_PYTHON) -DCMAKE_INSTALL_RPATH_USE_LINK_PATH=ON \
	  $(CMAKE_FLAGS)
	cmake --build $(SITE_BUILD) --parallel $(JOBS)
	rm -rf $(SITE)
	cmake --install $(SITE_BUILD) --prefix $(SITE)
	cp -r python/. $(SITE)

test-site: site
	$(IN_SITE) -m pytest -q $(TESTS)

# On a real GPU these build as `site` does. Without one they use `make build-tests` and the simulation.
test-gpu bench-gpu:
	@if $(PYTHON) -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null; then \
	  $(MAKE) site $(if $(BUILD_ONLY),,run-$@) RUN='$$(IN_SITE)'; \
	elif nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then \
	  echo "This machine has a GPU, but $(PYTHON) has no torch that can use it. Set PYTHON to one that has." >&2; \
	  exit 1; \
	else \
	  echo "No GPU was found, so this runs on $(GPUS) simulated ones."; \
	  $(MAKE) build-tests $(if $(BUILD_ONLY),,run-$@) RUN='$$(SIMULATE) $$(BIN)/python'; \
	fi

run-test-gpu:
	$(RUN) tests/on_gpus.py $(addprefix --part=,$(PART)) $(addprefix --shard=,$(SHARD)) $(TESTS)

run-bench-gpu:
	$(RUN) benchmarks/gpu/report.py $(PART)

lint: build-tests
	clang-format --dry-run --Werror $(SOURCES)
	ruff check
	ruff format --check
	mypy
	$(BIN)/python .ci/tidy.py build/main

format: .venv/.ready
	clang-format -i $(SOURCES)
	ruff format

docs: build
	$(BIN)/python docs/generate.py

clean:
	rm -rf build
