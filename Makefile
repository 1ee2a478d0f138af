# Each target builds the virtual environment that it needs.
PYTHON ?= python3
PIP = -m pip install --quiet --constraint constraints.txt

# A file's tests share fixtures, so each file stays in one process. test/conftest.py puts the slow ones first.
JOBS ?= logical
PYTEST = .venv/bin/python -m pytest -n $(JOBS) --maxprocesses 4 --dist loadfile --no-loadscope-reorder
# The tests start many interpreters. With this set, each would compile the library again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test test-full test-transformers test-clients lint docs benchmark benchmark-photos

demo: .venv-demo/installed
	.venv-demo/bin/python examples/train_loop.py

quick: .venv/installed
	$(PYTEST) --quick $(ARGS)

test: .venv/installed
	$(PYTEST) $(ARGS)

test-full: .venv/installed
	$(PYTEST) --full $(ARGS)

NEED_TRANSFORMERS = $(wildcard test/*/*/test_*_transformers.py) test/services/ranks/test_ranks_stored_places.py
test-transformers: .venv-transformers/installed
	.venv-transformers/bin/python -m pytest $(NEED_TRANSFORMERS)
	.venv-transformers/bin/python -m pytest test/test_docs.py -k transformers

test-clients: .venv-clients/installed
	.venv-clients/bin/python -m pytest test/clients $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/python tools/method_forms.py --check
	.venv/bin/mypy
	.venv/bin/lint-imports

# mkdocstrings looks for ruff on the path, to format signatures.
docs: .venv/installed
	PATH="$(CURDIR)/.venv/bin:$$PATH" NO_MKDOCS_2_WARNING=1 .venv/bin/mkdocs build --strict

# litdata brings a torchvision that it does not need here, and that may not import beside our torch.
benchmark: .venv/installed .venv-legacy/installed
	.venv/bin/python $(PIP) --editable '.[benchmark]'
	.venv/bin/python -m pip uninstall --quiet --yes torchvision
	.venv/bin/python -m benchmarks --legacy-python .venv-legacy/bin/python $(ARGS)

benchmark-photos: .venv-photos/installed
	.venv-photos/bin/python -m benchmarks.photos $(ARGS)

.venv-demo/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) --editable .
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) --editable '.[test,lint,docs]'
	touch $@

# transformers needs an older tokenizers than .venv has. This environment takes all else from .venv.
SITE_PACKAGES = -c "import sysconfig; print(sysconfig.get_path('purelib'))"
.venv-transformers/installed: .venv/installed
	.venv/bin/python -m venv --clear --without-pip $(@D)
	.venv/bin/python $(SITE_PACKAGES) > "$$($(@D)/bin/python $(SITE_PACKAGES))/base.pth"
	$(@D)/bin/python $(PIP) transformers
	touch $@

# timm's torchvision would bring a torch of its own.
.venv-clients/installed: .venv/installed
	.venv/bin/python -m venv --clear --without-pip $(@D)
	.venv/bin/python $(SITE_PACKAGES) > "$$($(@D)/bin/python $(SITE_PACKAGES))/base.pth"
	$(@D)/bin/python $(PIP) albumentations lhotse monai opacus torch_geometric
	$(@D)/bin/python $(PIP) --no-deps timm 'torchvision==0.28.*'
	touch $@

# torchdata 0.9 cannot share an environment with the torchdata that we depend on.
.venv-legacy/installed: constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) torch torchdata==0.9.0 numpy dill pillow psutil
	touch $@

# torchvision needs the torch that it was built for, which is not the one in constraints.txt.
.venv-photos/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch==2.14.1 torchvision==0.29.1 nvidia-dali-cuda130 scikit-image timm --editable '.[images]'
	touch $@
