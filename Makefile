# Every target makes what it needs, in .venv. TORCH picks the release: make test TORCH=torch==2.11.0
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
# Each ExecuTorch release is built for one torch. With any other, its tests are left out.
WITH_test := $(if $(filter torch==2.13.%,$(TORCH)),executorch==1.4.1)

.PHONY: demo test test-all lint wheel

demo: $(VENV)/.transformers
	$(BIN)/python tutorials/01_quantize_compile_export.py

# One worker a core, so each gets one thread. A file's tests share what they compile.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile \
	--no-loadscope-reorder

# ARGS goes to pytest: make test-all ARGS="-m cuda"
test: $(VENV)/.test
	$(PYTEST) -m "not slow" $(ARGS)

test-all: $(VENV)/.test
	$(PYTEST) $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel: $(VENV)/.transformers
	$(BIN)/python tools/build_wheel.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) "$(TORCH)"
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) "$(TORCH)" $(WITH_$*) --editable ".[$*]"
	@touch $@
