PYTHON ?= python3
BIN := .venv/bin
LOWEST ?= .venv-lowest

.PHONY: train test test-lowest lint audit prove-audit harness bench-setup

train: .venv/scripts.installed
	$(BIN)/python ppo_lstm.py --env-id LunarLanderNoVel-v2 $(ARGS)

test: .venv/group-dev.installed
	$(BIN)/python -m pytest -q -n 2 $(ARGS)

test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/python -m pytest -q tests/lowest.py tests/test_runs.py tests/test_lost_work.py tests/test_tracking.py $(ARGS)

lint: .venv/group-dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

audit: .venv/group-audit.installed
	@test -n "$(SCRIPT)" || { echo "usage: make audit SCRIPT=my_fork.py"; exit 1; }
	@$(BIN)/python -m recurrent_rl.audit "$(SCRIPT)" $(ARGS)

prove-audit: .venv/group-dev.installed
	$(BIN)/python -m pytest -q tests/prove_audit.py

harness:
	$(PYTHON) -m tests.carry_harness

bench-setup: .venv/group-bench.installed
	$(PYTHON) -m venv .venv-sample-factory
	.venv-sample-factory/bin/python -m pip install -q 'pip>=25.1'
	.venv-sample-factory/bin/python -m pip install -q --group sample-factory

$(BIN)/python:
	$(PYTHON) -m venv .venv

# An empty file marks each set of packages as installed. TORCH_INDEX is where a build of torch without CUDA comes from.
.venv/scripts.installed: requirements.txt | $(BIN)/python
	$(if $(TORCH_INDEX),$(BIN)/python -m pip install -q --index-url "$(TORCH_INDEX)" $$(grep '^torch=' $<))
	$(BIN)/python -m pip install -q -r $<
	@touch $@

.venv/group-%.installed: pyproject.toml .venv/scripts.installed
	$(BIN)/python -m pip install -q 'pip>=25.1'
	$(BIN)/python -m pip install -q -r requirements.txt --group $*
	@touch $@

$(LOWEST)/installed: pyproject.toml .ci/lowest.py
	$(PYTHON) -m venv $(LOWEST)
	$(PYTHON) .ci/lowest.py > $(LOWEST)/pins.txt
	$(if $(TORCH_INDEX),$(LOWEST)/bin/python -m pip install -q --index-url "$(TORCH_INDEX)" $$(grep '^torch=' $(LOWEST)/pins.txt))
	$(LOWEST)/bin/python -m pip install -q --no-compile -r $(LOWEST)/pins.txt
	@touch $@
