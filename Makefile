PYTHON ?= python3
VENV ?= .venv
PROGRAMS ?= 500
BIN := $(VENV)/bin
READY := $(VENV)/.ready
BY_FILE := --dist loadfile --no-loadscope-reorder
PARALLEL := --numprocesses 3 $(BY_FILE)

# These import large libraries, which make every later fork slower, so they get test processes of their own.
HEAVY := tests/integrations tests/compat tests/streams/test_hugging_face.py tests/project/test_benchmarks.py
# The others run as if datasets and pandas were not installed, since torchdata and torch would import them.
LIGHT := PYTHONPATH="$(CURDIR)/tests/hidden$${PYTHONPATH:+:$$PYTHONPATH}"

# Otherwise each process that a test starts compiles the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-gpu test-matrix soak lint bench

demo: $(READY)
	$(BIN)/python -m torchdata_ext demo $(ARGS)

test: $(READY)
	$(if $(ARGS),,$(LIGHT)) $(BIN)/python -m pytest --numprocesses 4 $(BY_FILE) -m "not slow" \
		$(or $(ARGS),$(addprefix --ignore=,$(HEAVY)))
	$(if $(ARGS),,$(BIN)/python -m pytest --numprocesses 2 $(BY_FILE) -m "not slow" $(HEAVY))

test-all: $(READY)
	$(BIN)/python -m pytest $(PARALLEL) $(ARGS)

test-gpu: $(READY)
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'make test-gpu needs a CUDA device'"
	$(BIN)/python -m pytest tests/engine/test_cuda.py $(ARGS)

test-matrix:
	PYTHON=$(PYTHON) ENVS="$(ENVS)" bash .ci/matrix $(PARALLEL) -m "not slow" $(ARGS)

soak: $(READY)
	$(BIN)/python -m benchmarks soak $(ARGS)
	ORACLE_PROGRAMS=$(PROGRAMS) $(BIN)/python -m pytest --numprocesses 2 --quiet tests/loaders/test_oracle.py \
		tests/loaders/test_graph_oracle.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/other/peers -r requirements-bench.txt
	$(if $(ARGS),,$(BIN)/python -m benchmarks real)
	$(if $(ARGS),,$(BIN)/python -m benchmarks shapes)
	$(if $(ARGS),,$(BIN)/python -m benchmarks sweep)
	$(if $(ARGS),,$(BIN)/python -m benchmarks twelve_frames)
	$(BIN)/python -m benchmarks $(if $(filter-out -%,$(firstword $(ARGS))),,synthetic) $(ARGS)

$(READY): requirements-dev.txt setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile -r requirements-dev.txt -e .
	@# Other releases of torchdata, for the compatibility tests. Python 3.13 gets 0.7.1 as a pure wheel.
	for version in 0.7.1 0.11.0; do \
		$(BIN)/python -m pip install --quiet --no-deps --upgrade --python-version 3.13 --only-binary :all: \
			--target $(VENV)/other/torchdata-$$version torchdata==$$version || exit; \
	done
	touch $@
