# Each target sets up what it needs, in .venv or, if that includes other frameworks, .venv-peers.
# Pass options in ARGS: make demo ARGS="quokka", make test ARGS="-k dropout".

PYTHON ?= python3
ARGS ?=
WORKERS ?= auto

BIN := .venv/bin
PEERS := .venv-peers/bin
NATIVE := pyproject.toml CMakeLists.txt $(shell find ffi -type f)
CXX_FILES := $(shell find ffi tests tools -name '*.cc' -o -name '*.h' -o -name '*.cuh')
SLOW_TESTS := tests/peers tests/notebooks tests/native tests/install tests/h100 tests/sharding
OPTIMIZED_TESTS := checkpointing narrow_batch options padding reset_carry step unroll

.PHONY: demo demo-text test test-cuda test-peers test-native test-notebooks test-sharding test-install lint format \
	test-optimized bench bench-cells bench-compiler bench-options bench-features bench-flax bench-memory bench-precision bench-containers \
	bench-matrix bench-published bench-decoding docs notebooks soak soak-newest test-h100 gpu-check clean

# XLA maps fresh memory for each step, and small pages make that slow. See docs/performance.md.
demo: export GLIBC_TUNABLES ?= glibc.malloc.hugetlb=1
demo: .venv/.package
	$(BIN)/python examples/pronounce.py $(ARGS)

demo-text: .venv/.package
	$(BIN)/python examples/language_model.py $(ARGS)

test: .venv/.test
	$(BIN)/python -m pytest -n $(WORKERS) --dist loadfile -m "not cuda" $(SLOW_TESTS:%=--ignore=%) $(ARGS)

# The generated GPU kernel on the simulator. ARGS=--link=mail runs the contract on one link.
test-cuda: .venv/.test
	$(BIN)/python -m pytest -n $(WORKERS) -m cuda $(SLOW_TESTS:%=--ignore=%) $(ARGS)

# One case of each test on each implementation, with XLA's optimizations on, as users have them.
test-optimized: .venv/.test
	$(BIN)/python -m pytest -n $(WORKERS) --dist loadfile --optimized -p install.one_case_each \
		-m "not cuda" $(OPTIMIZED_TESTS:%=tests/contract/test_layer_%.py) $(ARGS)

test-peers: .venv-peers/.peers
	$(PEERS)/python -m pytest -n $(WORKERS) --maxprocesses 4 --dist loadfile tests/peers $(ARGS)

test-notebooks: .venv-peers/.notebooks .venv-peers/.test
	$(PEERS)/python -m pytest tests/notebooks $(ARGS)

test-native: .venv/.test
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m pytest tests/native $(ARGS)

test-sharding: .venv/.test
	$(BIN)/python -m pytest tests/sharding $(ARGS)

test-install: .venv/.test
	$(BIN)/python -m pytest tests/install $(ARGS)

# It has its own environment, since JAX looks for a GPU wherever the CUDA plugin is installed.
test-h100: .venv-h100/.h100
	JAX_PLATFORMS=cpu .venv-h100/bin/python -m pytest tests/h100 $(ARGS)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy jax_rnn examples benchmarks tools tests/api/mistakes.py
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: .venv/.lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

bench: .venv-peers/.notebooks
	$(PEERS)/python -m benchmarks.cpu.peers $(ARGS)

bench-features: .venv/.package
	$(BIN)/python -m benchmarks.cpu.features $(ARGS)

bench-compiler: .venv/.package
	$(BIN)/python -m benchmarks.cpu.compiler --json out/compiler.json $(ARGS)

bench-published: .venv/.package
	$(BIN)/python -m benchmarks.cpu.published $(ARGS)

bench-decoding: .venv/.package
	$(BIN)/python -m benchmarks.cpu.generation $(ARGS)

bench-options: .venv/.package
	$(BIN)/python -m benchmarks.cpu.options $(ARGS)

bench-cells: .venv/.package
	$(BIN)/python -m benchmarks.cpu.newer_cells $(ARGS)

bench-matrix: .venv-peers/.peers
	$(PEERS)/python -m benchmarks.cpu.matrix_states $(ARGS)

bench-flax: .venv/.package
	$(BIN)/python -m benchmarks.cpu.flax_port $(ARGS)

bench-precision: .venv-peers/.notebooks
	$(PEERS)/python -m benchmarks.cpu.precision $(ARGS)

bench-memory: .venv-peers/.notebooks
	$(PEERS)/python -m benchmarks.cpu.memory $(ARGS)

bench-containers: .venv/.package
	$(BIN)/python -m benchmarks.cpu.containers $(ARGS)

docs: .venv-docs/.docs
	.venv-docs/bin/python tools/manual.py

notebooks: .venv-peers/.jupyter
	$(PEERS)/jupyter lab examples $(ARGS)

soak: .venv/.test
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python tools/soak.py $(ARGS)

# Flax holds JAX back, and so may the Python: make soak-newest PYTHON=python3.13.
soak-newest: | .venv-newest/bin/python
	.venv-newest/bin/python -m pip install --quiet --upgrade jax jaxlib pytest ".[optax]"
	.venv-newest/bin/python tools/soak.py --only functions

# Runs in your own environment, which has JAX with CUDA, and installs nothing.
gpu-check:
	$(PYTHON) tools/gpu_check.py $(ARGS)

clean:
	rm -rf .venv .venv-peers .venv-h100 .venv-newest .venv-docs build dist

.SECONDARY:

%/bin/python:
	$(PYTHON) -m venv $*

%/.package: $(NATIVE) | %/bin/python
	$*/bin/python -m pip install --quiet --editable ".[examples]"
	touch $@

%/.test: requirements/test.txt | %/.package
	$*/bin/python -m pip install --quiet -r $<
	touch $@

%/.lint: requirements/lint.txt | %/.test
	$*/bin/python -m pip install --quiet -r $<
	touch $@

%/.notebooks: requirements/notebooks.txt | %/.package
	$*/bin/python -m pip install --quiet -r $<
	touch $@

%/.h100: requirements/h100.txt | %/.package
	$*/bin/python -m pip install --quiet -r $<
	touch $@

%/.docs: requirements/docs.txt | %/bin/python
	$*/bin/python -m pip install --quiet -r $<
	touch $@

%/.jupyter: | %/.notebooks
	$*/bin/python -m pip install --quiet jupyterlab
	touch $@

%/.peers: $(wildcard requirements/*.txt tests/peers/requirements-*.txt) | %/.package
	$*/bin/python -m pip install --quiet -r requirements/peers.txt
	$*/bin/python -m pip install --quiet --no-deps $(patsubst %,-r %,$(filter tests/%,$^))
	touch $@
