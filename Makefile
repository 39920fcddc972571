PYTHON ?= python3
VENV ?= .venv
# Further requirements, such as PINS=jax==0.10.2 or PINS='"jax[cuda12]"'.
PINS ?=

BIN := $(VENV)/bin

.PHONY: run test test-slow lint reference

run: $(VENV)/library
	$(BIN)/python -m experiments.main --config=sinusoid $(ARGS)

test: $(VENV)/tools
	$(BIN)/pytest -q -n auto --maxprocesses=4 $(ARGS)

test-slow: $(VENV)/tools
	$(BIN)/pytest -q -n 2 -m slow $(ARGS)

lint: $(VENV)/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

reference: $(VENV)/tools
	$(BIN)/python docs/generate_reference.py

$(VENV)/library: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e . $(PINS)
	touch $@

# gymnax may ask for an older JAX. The one that is installed stays, and gymnax gives way.
$(VENV)/tools: $(VENV)/library
	$(BIN)/pip install -q -e '.[dev]' $$($(BIN)/pip freeze | grep '^jax==')
	touch $@
