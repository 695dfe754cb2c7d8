PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: bench demo test lint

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
	$(BIN)/python benchmarks/report.py -- "$$BENCH_FOLDER"

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable ".[cuda,dev,mpi,plot]"
	touch $@
