# `make train ARGS="--data my_text.txt"` and `make test ARGS="-k mamba2"` pass flags on.
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: train test lint

train: $(VENV)/.installed
	$(BIN)/python -m oxjax.main --config=configs/nano.py $(ARGS)

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup -m "not (slow or aot or torch)" $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --constraint .ci/constraints.txt --editable ".[lint]"
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml
	sh scripts/setup_venv.sh $(VENV)
	touch $@

$(VENV)/.installed-test: pyproject.toml
	sh scripts/setup_venv.sh $(VENV) test
	touch $(VENV)/.installed $@
