PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint audit prove-audit bench-setup

train: .venv/requirements.txt
	$(BIN)/python ppo_lstm.py --env-id LunarLanderNoVel-v2 $(ARGS)

test: .venv/requirements-dev.txt
	$(BIN)/python -m pytest -q -n 2 $(ARGS)

lint: .venv/requirements-dev.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

audit: .venv/requirements-dev.txt
	@test -n "$(SCRIPT)" || { echo "usage: make audit SCRIPT=my_fork.py"; exit 1; }
	@$(BIN)/python -m pytest -qq --tb=no -rN --disable-warnings --script="$(SCRIPT)"

prove-audit: .venv/requirements-dev.txt
	$(BIN)/python -m pytest -q -n 2 tests/prove_audit.py

bench-setup: .venv/requirements-bench.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

# A copy of each requirements file marks it as installed.
.venv/%.txt: %.txt requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -r $<
	cp $< $@
