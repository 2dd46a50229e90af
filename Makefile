# Every target sets up what it needs, in .venv and .venv-*.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
CORE := setup.py pyproject.toml $(wildcard csrc/*)
SIDES := $(patsubst requirements/side-%.txt,.venv-%/ready,$(wildcard requirements/side-*.txt))
LONG_ONLY := $(patsubst %,.venv-%/ready,jax keras3 lightning1 mpich tf-keras)

.PHONY: demo test test-long test-gpu lint docs system compiled clean

demo: .venv/ready
	$(BIN)/roundel run -np 2 --tag others $(BIN)/python examples/digits.py

test: system compiled $(filter-out $(LONG_ONLY),$(SIDES))
	$(BIN)/python -m pytest

test-long: system compiled $(SIDES)
	@sh tools/system-packages.sh munge slurm-client slurmctld slurmd
	$(BIN)/python -m pytest -m long --timeout 3600

# Uses $(PYTHON) as it is, since that is where a GPU machine has its PyTorch.
test-gpu:
	$(PYTHON) -m pip install --quiet --no-build-isolation --no-deps --editable .
	$(PYTHON) -m pytest -m gpu tests/gpu

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv-docs/ready
	.venv-docs/bin/zensical build --clean --strict

# The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE, each would compile these.
compiled: .venv/dev
	$(BIN)/python -m compileall -q src tests/support

system:
	@sh tools/system-packages.sh

.venv/ready: requirements/demo.txt $(CORE)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) -r requirements/demo.txt
	$(PIP) --editable .
	touch $@

.venv/dev: requirements/dev.txt .venv/ready
	$(PIP) -r requirements/dev.txt
	touch $@

.venv-docs/ready: requirements/docs.txt
	$(PYTHON) -m venv --clear .venv-docs
	.venv-docs/bin/python -m pip install --quiet -r $<
	touch $@

# For packages that clash with the main environment: they come first, and the rest is borrowed.
.venv-%/ready: requirements/side-%.txt | .venv/ready
	$(BIN)/python -m venv --clear .venv-$*
	.venv-$*/bin/python -m pip install --quiet --no-deps -r $<
	$(BIN)/python -c 'import sysconfig; print("import site; site.addsitedir(%r)" % sysconfig.get_path("purelib"))' \
		> "$$(.venv-$*/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/main.pth"
	touch $@

clean:
	rm -rf .venv .venv-* build dist src/*.egg-info src/roundel/_kernels/*.so
