# Each target builds the virtual environment that it needs.
PYTHON ?= python3
PIP = -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint benchmark

demo: .venv-demo/installed
	.venv-demo/bin/python examples/train_loop.py

test: .venv/installed
	.venv/bin/python -m pytest $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

benchmark: .venv/installed .venv-legacy/installed
	.venv/bin/python $(PIP) --editable '.[benchmark]'
	.venv/bin/python -m benchmarks --legacy-python .venv-legacy/bin/python $(ARGS)

.venv-demo/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) --editable .
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) --editable '.[test,lint]'
	touch $@

# torchdata 0.9 cannot share an environment with the torchdata that we depend on.
.venv-legacy/installed: constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) torch torchdata==0.9.0 numpy dill pillow psutil
	touch $@
