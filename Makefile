PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALLED := .venv/installed
PYTEST := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 "$(BIN)/pytest" --numprocesses 2 --dist loadfile --no-loadscope-reorder

# Your own copies for `make study`. Whatever is not named is downloaded, and FairFace too unless all three are named.
OWN = $(if $(PHOTOS),--photos "$(PHOTOS)") $(if $(LABELS),--labels "$(LABELS)") $(if $(BACKBONE),--backbone "$(BACKBONE)")
STUDY ?= lfw-study$(if $(strip $(OWN)),-local)

.PHONY: install repro test test-slow lint study lock

install: $(INSTALLED)

repro: $(INSTALLED)
	"$(BIN)/dvc" repro

test: $(INSTALLED)
	$(PYTEST) -m "not slow"

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

lint: $(INSTALLED)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache

study: $(INSTALLED)
	test -d "$(STUDY)" || "$(BIN)/faceveil" init "$(STUDY)" --study lfw $(OWN)
	cd "$(STUDY)" && "$(BIN)/dvc" repro

# After a change to pyproject.toml. It needs uv. `make lock UPGRADE=--upgrade` moves to the newest versions.
lock:
	uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 --fork-strategy fewest \
		--no-header --no-annotate --quiet --output-file constraints.txt $(UPGRADE)

# The second --quiet leaves only errors: pip may warn once for each package about an index that lacks it.
$(INSTALLED): pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
