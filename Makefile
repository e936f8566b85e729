PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MICROMAMBA ?= micromamba
GPU_PYTHON ?= 3.12
PIP := $(BIN)/python -m pip install --quiet

.PHONY: demo test test-frameworks test-platforms test-systemd test-gpu gpu-wheels lint wheel bench soak fuzz

demo: $(VENV)/.base
	$(BIN)/h5prefetch demo

test: $(VENV)/.test $(VENV)/.seaweedfs
	$(BIN)/pytest -n 2 $(ARGS)

test-frameworks: $(VENV)/.frameworks
	$(BIN)/pytest tests/frameworks $(ARGS)

test-platforms: $(VENV)/.test
	$(BIN)/pytest -rs tests/platforms $(ARGS)

test-systemd: $(VENV)/.test
	$(BIN)/pytest tests/systemd $(ARGS)

# With the interpreter as it is, since a GPU machine has its frameworks and often no network.
test-gpu:
	$(PYTHON) tests/gpu/offline.py $(ARGS)

gpu-wheels:
	$(PYTHON) tests/gpu/offline.py --download $(GPU_PYTHON) $(ARGS)

soak: $(VENV)/.test
	$(BIN)/python -m benchmarks.soak --minutes 5 $(ARGS)

fuzz: $(VENV)/.base
	$(BIN)/python fuzz $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel: $(VENV)/.base
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/.base: pyproject.toml setup.py $(wildcard h5prefetch/native/*.[ch])
	$(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade "pip>=25.1"
	$(PIP) --editable .
	$(BIN)/python -m compileall -q h5prefetch
	touch $@

$(VENV)/.test: $(VENV)/.base
	$(PIP) --group test
	$(PIP) --no-deps --group kvikio
	touch $@

$(VENV)/.lint $(VENV)/.bench $(VENV)/.frameworks: $(VENV)/.%: $(VENV)/.base
	$(PIP) --group $*
	touch $@

# The S3 server of the tests. Without micromamba those few tests skip, and say so.
$(VENV)/.seaweedfs: | $(VENV)/.base
ifeq ($(shell command -v $(MICROMAMBA)),)
	@echo "micromamba is missing, so SeaweedFS is not installed and the S3 tests will skip"
else
	$(MICROMAMBA) create --yes --quiet --prefix $(abspath $(VENV))/seaweedfs \
		--override-channels --channel conda-forge "seaweedfs=4.18"
	touch $@
endif
