# Each target sets up what it needs in .venv. Only Python 3.11 or newer is required.
PYTHON ?= $(firstword $(foreach name,python3 python3.14 python3.13 python3.12 python3.11,\
	$(shell $(name) -c 'import sys; sys.version_info >= (3, 11) and print("$(name)")' 2>/dev/null)))
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo install quick test test-systemd lint bench soak chaos sweep trainers tools cpython-tests schemas clean

demo: .venv/installed
	@$(BIN)/sublet demo

install: .venv/installed
	@echo 'Installed. To put sublet on your PATH: . $(BIN)/activate'

# The tests start thousands of Pythons, and each would compile what it imports.
quick test chaos sweep trainers tools: export PYTHONDONTWRITEBYTECODE :=

quick: lint
	$(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist worksteal -m 'not cluster' $(ARGS)

# Tests spend about half their time waiting, so four workers keep two cores busy. tests/conftest.py sets the order.
test: .venv/installed-dev .venv/pytest8
	$(BIN)/pytest --numprocesses $(or $(WORKERS),4) --dist loadgroup --no-loadscope-reorder $(ARGS)

test-systemd: .venv/installed-dev
	$(BIN)/pytest tests/systemd/machine.py -s $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Each runs even if an earlier one misses a target.
bench: .venv/installed-dev .venv/hyperqueue
	@missed=0; for name in $(or $(ONLY),peers handback cuda_hold busy_host listings files sync environments failover tasks scale growth verdicts); do \
		PYTHONPATH=$(CURDIR)/.venv/hyperqueue $(BIN)/python -m tests.benchmarks.$$name $(ARGS) || missed=1; done; exit $$missed

soak: .venv/installed-dev
	$(BIN)/python -m tests.benchmarks.soak $(ARGS)

.venv/hyperqueue: | $(BIN)/pip
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check --target $@ hyperqueue==0.27.0

chaos: .venv/installed-dev
	HOLD_OWNERS=100 $(BIN)/pytest tests/integration/test_cuda_hold.py -k every_time
	CHAOS_JOBS=2000 CHAOS_FAULTS=$(or $(FAULTS),50) $(BIN)/pytest tests/chaos/test_fleet_chaos.py -k seeded -s

sweep: .venv/installed-dev
	SWEEP_EVERY_CASE=1 $(BIN)/pytest tests/chaos/test_sweep.py --numprocesses 2 -rP $(ARGS)

# With CI set, a case that lacks root, bwrap or an S3 server fails and says how to get it, instead of skipping.
trainers: .venv/installed-dev .venv/torch .venv/trainers
	CI=true $(BIN)/pytest tests/integration/trainers.py --numprocesses 2 $(ARGS)

tools: .venv/installed-dev .venv/torch
	CI=true $(BIN)/pytest tests/integration/tools.py --numprocesses 2 $(ARGS)

cpython-tests: .venv/installed-dev .venv/cpython
	CI=true CPYTHON_EVERY_TEST=1 $(BIN)/pytest tests/integration/test_cpython_futures.py -s $(ARGS)

# Installing Debian's package of CPython's tests could upgrade the system's Python, so it is only unpacked.
.venv/cpython: | $(BIN)/pip
	@rm -rf $@.new && mkdir -p $@.new/tests && cd $@.new && apt-get download -qq libpython3.11-testsuite libpython3.11-stdlib
	@for package in $@.new/*.deb; do dpkg --extract $$package $@.new; done
	@mv $@.new/usr/lib/python3.11/test $@.new/tests && mv $@.new/tests $@ && rm -r $@.new

.venv/torch: | $(BIN)/pip
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check --target $@ 'torch==2.13.0'

.venv/trainers: tests/support/trainer-libraries.txt | $(BIN)/pip
	@rm -rf $@
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --target $@ --requirement $<

schemas: .venv/installed
	$(BIN)/python tools/schemas.py
	$(BIN)/python -m tools.reference

clean:
	rm -rf .venv dist .*_cache .hypothesis

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo 'Sublet needs Python 3.11 or newer; name one with PYTHON=/path/to/python'; exit 1; }
	@$(PYTHON) -m venv .venv || { echo 'On Debian or Ubuntu, first run: sudo apt install python3-venv'; exit 1; }

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo 'Installing Sublet into .venv ...'
	@$(INSTALL) --editable .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo 'Installing Sublet and its test tools into .venv ...'
	@$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/installed

# Parsl's own tests do not load in pytest 9.
.venv/pytest8: | $(BIN)/pip
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --target $@ 'pytest==8.4.2'
