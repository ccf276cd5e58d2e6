PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint audit prove-audit harness bench-setup

train: .venv/requirements.txt
	$(BIN)/python ppo_lstm.py --env-id LunarLanderNoVel-v2 $(ARGS)

test: .venv/requirements-dev.txt
	$(BIN)/python -m pytest -q -n 2 $(ARGS)

lint: .venv/requirements-dev.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

audit: .venv/requirements-audit.txt
	@test -n "$(SCRIPT)" || { echo "usage: make audit SCRIPT=my_fork.py"; exit 1; }
	@$(BIN)/python -m recurrent_rl.audit "$(SCRIPT)" $(ARGS)

prove-audit: .venv/requirements-dev.txt
	$(BIN)/python -m pytest -q -n 2 tests/prove_audit.py

harness:
	$(PYTHON) tools/carry_harness.py

bench-setup: .venv/requirements-bench.txt
	$(PYTHON) -m venv .venv-sample-factory
	.venv-sample-factory/bin/python -m pip install -q -r requirements-sample-factory.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

# A copy of each requirements file marks it as installed. TORCH_INDEX is where a build of torch without CUDA comes from.
.venv/%.txt: %.txt requirements.txt | $(BIN)/python
	$(if $(TORCH_INDEX),$(BIN)/python -m pip install -q --index-url "$(TORCH_INDEX)" $$(grep '^torch=' requirements.txt))
	$(BIN)/python -m pip install -q -r $<
	cp $< $@
