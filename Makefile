# `make serve` and `make test` each set up a fresh machine first.
PYTHON ?= python3
CONFIG ?= configs/app.yaml
ARGS ?= -n 2 --dist loadgroup -m 'not long'
TOOLS ?= tests/tools
GRANITE := ibm-granite/granite-3.1-1b-a400m-instruct
TEST_MODELS := google/flan-t5-small HuggingFaceTB/SmolVLM-256M-Instruct
TEST_MODELS += sentence-transformers/all-MiniLM-L6-v2 intfloat/e5-small-v2 cross-encoder/ms-marco-MiniLM-L6-v2
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# With a GPU, `===` rules out a CPU-only build (2.13.0+cpu) that an index may offer.
TORCH := $(if $(shell nvidia-smi -L 2>/dev/null | grep GPU),torch===2.13.0,torch==2.13.0)
# Without a GPU, the Triton of the machines that `scripts/gpu-check` is run on.
TRITON := $(if $(findstring ===,$(TORCH)),triton,triton==3.6.*)

.PHONY: serve test test-long test-tools test-setup tools-setup lint redis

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
	$(BIN)/python -c 'from actors.config import ModelSource; \
	  [ModelSource(name).fetch() for name in "$(TEST_MODELS)".split()]'

# The outside tools get their own environments: their dependencies would slow every start.
test-tools: tools-setup
	WARMFRONT_TOOLS=$(CURDIR)/.venv/tools/bin WARMFRONT_CLIENTS=$(CURDIR)/.venv/clients \
	  WARMFRONT_EMBEDDERS=$(CURDIR)/.venv/embedders \
	  WARMFRONT_QUANTIZERS=$(CURDIR)/.venv/quantizers $(BIN)/python -m pytest -s $(TOOLS)

# All that `test-tools` downloads, so that it can then run without a network.
tools-setup: test-setup .venv/tools/installed .venv/clients/installed .venv/quantizers/installed
tools-setup: .venv/embedders/installed

.venv/embedders/installed: tests/tools/embedders/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet '$(TORCH)' -r $<
	$(@D)/bin/python tests/tools/embedders/compare.py fetch
	touch $@

.venv/quantizers/installed: tests/tools/quantizers/requirements.txt | .venv/installed
	rm -rf $(@D)
	$(PIP) --no-deps --target $(@D) -r $<
	touch $@

# It needs Node.js 22 or later.
.venv/clients/installed: tests/tools/clients/requirements.txt tests/tools/clients/package.json
	$(PYTHON) -m venv .venv/clients
	.venv/clients/bin/pip install --quiet -r $<
	cp tests/tools/clients/package.json .venv/clients
	npm install --prefix .venv/clients --engine-strict --no-audit --no-fund
	$(BIN)/python -c 'from cluster.config import Settings; Settings(model="$(GRANITE)").source().fetch()'
	touch $@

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
