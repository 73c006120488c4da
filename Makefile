PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test test-matrix soak lint bench

demo: $(READY)
	$(BIN)/python -m torchdata_ext demo $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest $(ARGS)

test-matrix:
	PYTHON=$(PYTHON) ENVS="$(ENVS)" bash .ci/matrix $(ARGS)

soak: $(READY)
	$(BIN)/python -m benchmarks.soak $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m pip install --quiet -r requirements-bench.txt
	$(BIN)/python -m benchmarks $(ARGS)

$(READY): requirements-dev.txt setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -e .
	touch $@
