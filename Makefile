PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PYTEST_OPTIONS ?= -q -n 2 --dist loadfile

.PHONY: bench demo gpu lint test test-network test-versions test-wheel

# The name travels in the environment, so that the shell reads none of its characters.
demo: export DEMO_FILE := $(or $(value FILE),build/torus.off)
demo: $(READY)
	@mkdir -p build
	$(if $(value FILE),,$(BIN)/python examples/torus.py > build/torus.off)
	$(BIN)/sparsum info -- "$$DEMO_FILE"
	$(BIN)/sparsum plot -o demo.png -- "$$DEMO_FILE"
	$(BIN)/sparsum bench -- "$$DEMO_FILE"
	$(BIN)/sparsum convert -- "$$DEMO_FILE" build/demo.npz
	$(BIN)/python examples/fit.py build/demo.npz
	@echo "The picture is in demo.png."

bench: export BENCH_FOLDER := $(value FOLDER)
bench: $(READY)
	@for name in products everyday precision gcn_epoch learning solvers spectra loading; do \
		$(BIN)/python benchmarks/$$name.py $${BENCH_FOLDER:+-- "$$BENCH_FOLDER"} || exit; \
	done
	@for name in contractions first_run factors krylov assembly dense growth; do \
		$(BIN)/python benchmarks/$$name.py || exit; \
	done

# On a machine with a GPU, where .venv holds a CUDA build of torch.
gpu: $(READY)
	$(BIN)/python -m pytest -q --device cuda
	$(BIN)/python benchmarks/gpu.py
	$(BIN)/python benchmarks/learning.py --device cuda

test: $(READY)
	$(BIN)/python -m pytest $(PYTEST_OPTIONS)

test-wheel: $(READY)
	.ci/wheel $(BIN)/python

# Outside CI: it needs root, to make network namespaces.
test-network: $(READY)
	$(BIN)/python tests/distributed/network/check.py $(NETWORK_OPTIONS)

# Outside CI: each environment downloads a torch of several GB. The oldest are the bounds in pyproject.toml.
OLDEST := 'torch==2.11.*' 'numpy==2.0.*' 'scipy==1.15.*' 'numba==0.61.*'
NEWEST := --upgrade --upgrade-strategy eager torch numpy scipy numba
VERSIONS ?= oldest newest
test-versions: $(VERSIONS:%=test-on-%)

test-on-oldest: PINS := $(OLDEST)
test-on-newest: PINS := $(NEWEST)
test-on-%:
	$(PYTHON) -m venv build/$*
	build/$*/bin/python -m pip install --quiet $(PINS) --editable ".[cuda,dev,hdf5,mpi,plot]"
	build/$*/bin/python -m pip list | grep -E '^(torch|numpy|scipy|numba) '
	build/$*/bin/python -m pytest $(PYTEST_OPTIONS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable ".[cuda,dev,hdf5,mpi,plot]"
	touch $@
