# Every target sets up what it needs: a machine with Python 3.11+, make and git is enough.
PYTHON ?= python3
BIN := .venv/bin
UV := .tools/bin/uv
INSTALL := $(UV) pip install --quiet --python .venv --constraints constraints.txt
VREPRO := $(BIN)/vrepro
PYTEST := $(BIN)/python -m pytest
# A file's tests share a Ray or a cluster, so they stay together.
TWO_AT_ONCE := -n 2 --dist loadfile --no-loadscope-reorder
# The backends' tests run inside the pinned vLLM, which has no pytest of its own.
TEST_TOOLS := $(CURDIR)/.venv/backend-test-tools
PYTEST_IN_VLLM := $(VREPRO) python --describe MI355X --backend bundled --set "env.PYTHONPATH=$(TEST_TOOLS)" -m pytest

# A value reaches vrepro as one word, whatever it holds.
quoted = '$(subst ','\'',$(value $1))'
option = $(if $(value $1),$2 $(call quoted,$1))
required = $(if $(value $1),$(call quoted,$1),$(error give $1=...; `make help` shows each target's values))
unexport SCENARIO BUILD PROFILE BACKEND ADDRESS RESULTS PATCH GOOD BAD REPO TAG REPORT HF_CONFIG AGAINST
RUN_OPTIONS = $(call option,PROFILE,--profile) $(call option,BACKEND,--backend) $(call option,PATCH,--patch) \
	$(call option,ADDRESS,--address) $(call option,RESULTS,--results) $(ARGS)

.PHONY: help install dev gate triage repro nightly bisect history test test-quick test-extended lint schema lock

help:
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/make \1\t\2/p' Makefile | expand -t 20

install: .venv/.installed ## create .venv, with .venv/bin/vrepro
dev: .venv/.dev-installed

gate: install ## run the lines that a checkout of vLLM changes: REPO=... [AGAINST=...] [HF_CONFIG=...] [ARGS=...]
	@$(VREPRO) gate $(call required,REPO) $(call option,AGAINST,--against) $(call option,HF_CONFIG,--hf-config) \
		$(RUN_OPTIONS)

triage: install ## from a bug report to its culprit: REPORT=FILE|URL [HF_CONFIG=...] [REPO=...] [ARGS=...]
	@$(VREPRO) triage $(call required,REPORT) $(call option,HF_CONFIG,--hf-config) $(call option,REPO,--repo) \
		$(call option,BUILD,--build) $(RUN_OPTIONS)

repro: install ## run one scenario: SCENARIO=... [BUILD=...] [PROFILE=...] [BACKEND=...] [PATCH=...] [ADDRESS=...]
	@$(VREPRO) run $(call required,SCENARIO) $(call option,BUILD,--build) $(RUN_OPTIONS)

nightly: install ## sweep, and say what changed: [SCENARIO=...] [TAG=...] [BUILD=...] [BACKEND=...] [ADDRESS=...] [ARGS=--bisect]
	@$(VREPRO) sweep $(call option,SCENARIO,) $(call option,TAG,--tag) $(call option,BUILD,--build) $(RUN_OPTIONS)

bisect: install ## find the culprit: SCENARIO=... GOOD=... BAD=... [REPO=...] [PROFILE=...] [BACKEND=...] [ARGS=...]
	@$(VREPRO) bisect $(call required,SCENARIO) --good $(call required,GOOD) --bad $(call required,BAD) \
		$(call option,REPO,--repo) $(RUN_OPTIONS)

history: install ## reproduce the reported bugs on the releases that had them
	@$(BIN)/python benchmarks/history.py $(ARGS)

test: dev ## run the tests, on real Ray and real vLLM
	$(PYTEST) $(TWO_AT_ONCE) -m "not extended" $(ARGS)
	$(PYTEST_IN_VLLM) $(TWO_AT_ONCE) tests/backends -m "not extended" $(ARGS)

test-quick: dev ## run the fast tests, which need neither, in under a minute
	$(PYTEST) $(TWO_AT_ONCE) -m "not slow and not extended" $(ARGS)

test-extended: dev ## run the tests that `make test` leaves out for time
	$(PYTEST) -m extended $(ARGS)
	$(PYTEST_IN_VLLM) tests/backends -m extended $(ARGS)

lint: dev ## run ruff on all code, mypy on the source, and check that imports run one way
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --cache-dir .mypy_cache/torch --follow-imports silent -p vrepro_backends.emulation \
		--python-executable "$$($(VREPRO) python -c 'import sys; print(sys.executable)')"  # it has torch
	$(BIN)/lint-imports --no-cache

schema: install ## write scenarios/schema.json anew
	$(VREPRO) schema > scenarios/schema.json

lock: | $(UV) ## write constraints.txt anew after a change of dependencies; ARGS=--upgrade takes the newest
	$(UV) pip compile --quiet --universal --python-version 3.11 --extra dev --no-header --no-annotate \
		--output-file constraints.txt pyproject.toml $(ARGS)

# Debian's Python has no ensurepip without python3-venv, so an installed uv or pip comes first.
$(UV):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "vrepro needs Python 3.11 or later; name one with PYTHON=python3.12")'
	@mkdir -p .tools/bin
	@if found=$$(command -v uv); then ln -sf "$$found" $@; \
	elif $(PYTHON) -m pip --version >/dev/null 2>&1; then $(PYTHON) -m pip install -qq --upgrade --target .tools uv; \
	else $(PYTHON) -m venv .tools && .tools/bin/python -m pip install -qq uv; fi

.venv/.installed: pyproject.toml constraints.txt | $(UV)
	@echo "installing vrepro in .venv" >&2
	@test -x $(BIN)/python || $(UV) venv --quiet --clear --python "$$($(PYTHON) -c 'import sys; print(sys.executable)')" .venv
	@$(INSTALL) --compile-bytecode --editable .
	@$(BIN)/python -m compileall -q harness
	@touch $@

.venv/.dev-installed: .venv/.installed
	@$(INSTALL) --editable '.[dev]'
	@$(INSTALL) --target "$(TEST_TOOLS)" pytest pytest-xdist hypothesis
	@touch $@
