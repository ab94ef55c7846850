# Runs, tests and measures Stretto. Each target installs what it needs into .venv first.

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
PYTHON ?= python3

BIN := .venv/bin
# The folders are listed too, since removing a file changes only its folder.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find csrc)
CPP = $(shell find benchmarks csrc tests -name '*.cpp' -o -name '*.h')

.PHONY: run test test-all test-ray test-install gpu-check soak lint format bench system-packages

run: .venv/core-installed
	$(BIN)/stretto serve $(MODEL) $(ARGS)

test: lint
	$(BIN)/pytest -m "not slow" -n auto --maxprocesses 4 --dist loadfile $(ARGS)

# Run `make system-packages` once before this.
test-all: test test-ray test-install
	$(BIN)/pytest -m "slow and not ray" --ignore tests/install $(ARGS)

test-ray: .venv/ray-installed
	unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh \
		$(BIN)/pytest -m ray --ignore tests/install $(ARGS)

# These download packages, so the one that starts a Ray makes a network namespace for it.
test-install: .venv/dev-installed
	$(BIN)/pytest -m slow tests/install $(ARGS)

# It installs nothing, so that it runs wherever torch, Triton and transformers are.
gpu-check:
	PYTHONPATH=src $(PYTHON) -m tests.gpu $(ARGS)

soak: .venv/dev-installed
	$(BIN)/python -m tests.soak $(ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@echo clang-format --dry-run && $(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev-installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@echo clang-format -i && $(BIN)/clang-format -i $(CPP)

bench: .venv/dev-installed
	$(BIN)/python -m benchmarks.serving $(ARGS)

# What `make test-all` needs beyond Python, on Debian or Ubuntu. It needs root.
system-packages:
	bash .ci/system-packages all

# It is made last, so an environment that was left unfinished is made again.
$(BIN)/pip:
	@command -v $(firstword $(PYTHON)) >/dev/null || { echo "Stretto needs Python 3.11 or later, and \
	$(PYTHON) is missing: install it, or name another, as in \`make run PYTHON=python3.11\`." >&2; exit 1; }
	@$(PYTHON) csrc/prerequisites.py --venv >/dev/null
	$(PYTHON) -m venv .venv

.venv/core-installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/dev-installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@ .venv/core-installed

.venv/ray-installed: .venv/dev-installed
	$(BIN)/python -m pip install --editable ".[dev,ray]"
	touch $@
