PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-ci test-slow test-oldest lint bench accelerator docs pictures

demo: $(VENV)/.studies
	$(BIN)/metabayes demo --out results/demo
	$(BIN)/python -m experiments.bodyfat

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist loadfile

# Long checks that `test` leaves out, such as every distribution from fit to prediction.
test-slow: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 -m slow

# The few long checks that CI runs, such as the paper's result.
test-ci: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m ci

# The tests with each dependency at its lower bound. TESTS, if given, names some of them.
test-oldest:
	PYTHON=$(PYTHON) .ci/oldest $(or $(TESTS),-n 2 --dist loadfile)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: $(VENV)/.dev
	$(BIN)/python -m experiments.speed

# Each method on a GPU or TPU against the CPU. Install JAX for that device in $(VENV) first.
accelerator: $(VENV)/.studies
	$(BIN)/python -m experiments.accelerator

# The site, in site/. A broken link or formula fails the build.
docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

# The manual's pictures, which are kept in docs/images/.
pictures: $(VENV)/.studies
	$(BIN)/python docs/pictures.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra in pyproject.toml.
$(VENV)/.studies $(VENV)/.dev $(VENV)/.docs: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
