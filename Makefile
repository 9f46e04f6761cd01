# `make demo` and `make test` each set up an environment of their own on first use.
PYTHON ?= python3
WORKERS ?= 7
BIN := .venv/bin
unexport PYTHONDONTWRITEBYTECODE # the tests start thousands of interpreters

.PHONY: demo test slow quick mutants lint installed

demo: .venv-demo/ready
	.venv-demo/bin/keepstep demo

# Most tests wait for processes or for Slurm, so more run at once than there are cores.
test: .venv/ready
	$(BIN)/pytest -n $(WORKERS) --dist worksteal -m "not slow" $(ARGS)

slow: .venv/ready
	$(BIN)/pytest -n 2 -m slow $(ARGS)

quick: .venv/ready
	$(BIN)/pytest tests/rules tests/jobs/test_sites.py tests/jobs/test_render.py $(ARGS)

mutants: .venv/ready
	$(BIN)/python tests/mutants.py

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck sbin/* tests/*.sh .ci/run

installed:
	tests/installed.sh $(PYTHON)

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable '.[mpich]'
	touch $@

# torch goes first and by its exact version, or pip would fetch the newest, with all of CUDA.
.venv/ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev,mpich]'
	touch $@
