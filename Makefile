PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint

train: .venv/requirements.txt
	$(BIN)/python ppo_lstm.py --env-id LunarLanderNoVel-v2 $(ARGS)

test: .venv/requirements-dev.txt
	$(BIN)/python -m pytest -q -n 2 $(ARGS)

lint: .venv/requirements-dev.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

# A copy of each requirements file marks it as installed.
.venv/%.txt: %.txt requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -r $<
	cp $< $@
