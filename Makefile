PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
TOOLS_VENV ?= .venv-tools
TOOLS_READY := $(TOOLS_VENV)/.ready

APART := --ignore tests/vm --ignore tests/tools --ignore tests/packages
PYTEST := $(BIN)/pytest -n 3 --dist loadgroup $(APART)

unexport PYTHONDONTWRITEBYTECODE

.PHONY: diagrams soak test test-fast test-long test-tools test-packages test-vm vm-image slurm-fixtures
.PHONY: lint format demo bench deb interface reference picture lock clean

test: $(READY)
	$(PYTEST) -m 'not long'

test-fast: $(READY)
	$(BIN)/pytest -n 2 --dist loadgroup --quiet $(APART) -m 'not long and not daemon'

test-long: $(READY)
	$(PYTEST) -m long

# SLURM=real runs the same workflows on Debian's Slurm, which needs root.
test-tools: $(READY) $(TOOLS_READY)
	INSTAR_TEST_TOOLS=$(TOOLS_VENV) INSTAR_TEST_SLURM=$(SLURM) $(BIN)/pytest -n 4 --dist loadgroup tests/tools

# Needs root, for namespaces of its own.
test-packages: $(READY)
	$(BIN)/pytest tests/packages

# GUEST=tests/vm/package.py runs that file alone, in one boot.
test-vm: $(READY)
	INSTAR_TEST_GUEST_FILE=$(GUEST) $(BIN)/pytest tests/vm

vm-image:
	VM_SUITE=trixie tests/vm/vm build

slurm-fixtures: $(READY)
	$(BIN)/python -m tests.slurm.record

soak: $(READY)
	$(BIN)/python -m tests.support.soak $(SOAK)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --follow-imports=silent --untyped-calls-exclude=tests $(wildcard tools/make_*.py deploy/debian/*.py)
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

demo: $(READY)
	$(BIN)/python examples/demo.py

bench: $(READY)
	$(BIN)/python bench/run.py

# DEB="--python 3.13" builds for another release; DEB=--help lists the options.
deb: $(READY)
	@$(BIN)/python tools/make_deb.py $(DEB)

interface: $(READY)
	$(BIN)/python -c 'from instar._methods import description as d; print(d(), end="")' >protocol/instar/io.instar.varlink
	$(BIN)/python tools/make_clients.py

reference: $(READY)
	$(BIN)/python tools/make_reference.py

picture: $(READY)
	$(BIN)/python tools/make_top_picture.py

diagrams: $(READY)
	$(BIN)/python tools/make_diagrams.py

lock:
	uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--group dev pyproject.toml --output-file requirements-dev.txt
	uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		tests/tools/requirements.in --output-file tests/tools/requirements.txt

clean:
	rm -rf $(VENV) $(TOOLS_VENV) dist .hypothesis .*_cache

$(READY): pyproject.toml requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "instar needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --requirement requirements-dev.txt
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --no-build-isolation --editable .
	touch $@

# The tools import a small part of what they install, so compiling all of it would be wasted.
$(TOOLS_READY): tests/tools/requirements.txt | $(READY)
	$(PYTHON) -m venv --clear --without-pip $(TOOLS_VENV)
	$(BIN)/pip --python $(TOOLS_VENV) install --quiet --disable-pip-version-check --no-deps --no-compile --requirement $<
	touch $@
