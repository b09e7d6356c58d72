# `make serve` and `make test` each set up a fresh machine first.
PYTHON ?= python3
CONFIG ?= configs/app.yaml
ARGS ?= -n 2 --dist loadgroup -m 'not long'
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# With a GPU, `===` rules out a CPU-only build (2.13.0+cpu) that an index may offer.
TORCH := $(if $(shell nvidia-smi -L 2>/dev/null | grep GPU),torch===2.13.0,torch==2.13.0)
# Without a GPU, the Triton of the machines that `scripts/gpu-check` is run on.
TRITON := $(if $(findstring ===,$(TORCH)),triton,triton==3.6.*)

.PHONY: serve test test-long test-tools test-setup lint redis

serve: .venv/installed redis
	$(BIN)/warmfront serve $(CONFIG)

test: test-setup
	$(BIN)/python -m pytest $(ARGS)

test-long: test-setup
	$(BIN)/python -m pytest -m long

test-setup: .venv/installed-dev redis
	@# The tests start many processes, and where Python writes no bytecode each would compile ours.
	$(BIN)/python -m compileall -q actors cache cluster
	$(BIN)/python -c 'from cluster.config import Settings; Settings().source().fetch()'

# The outside tools get their own environment: their dependencies would slow every start.
test-tools: test-setup .venv/tools/installed
	WARMFRONT_TOOLS=$(CURDIR)/.venv/tools/bin $(BIN)/python -m pytest -s tests/tools

.venv/tools/installed: tests/tools/requirements.txt
	$(PYTHON) -m venv .venv/tools
	.venv/tools/bin/pip install --quiet '$(TORCH)' -r $<
	touch $@

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

redis:
	@sh scripts/install-redis.sh

.venv/installed: pyproject.toml
	@echo "Installing Warmfront and its dependencies into .venv. The first time takes minutes."
	$(PYTHON) -m venv .venv
	$(PIP) '$(TORCH)'
	$(PIP) --editable .
	touch $@

# The CUDA kernels are tested without a GPU too. A CUDA build of torch brings its own Triton.
.venv/installed-dev: .venv/installed
	$(PIP) --editable '.[dev]'
	$(PIP) --no-deps '$(TRITON); sys_platform == "linux"'
	touch $@
