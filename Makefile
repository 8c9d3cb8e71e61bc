# `make test` and `make compare` set up .venv first. On Linux, MLX=cuda12 or MLX=cuda13
# takes the NVIDIA build of MLX; run `make clean` when changing it.
MLX ?= $(if $(filter Linux,$(shell uname)),cpu)
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: compare test bench lint sanitize clean

compare: $(VENV)/with-mlx
	$(BIN)/python -m mlx_ops

test: $(VENV)/with-test
	$(BIN)/python -m pytest -n auto --maxprocesses 12 --dist worksteal $(ARGS)

bench: $(VENV)/with-mlx
	$(BIN)/python -m bench $(ARGS)

lint: $(VENV)/with-test $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(shell find mlx_ops/kernels -name '*.h')
	$(BIN)/mypy

# Needs an NVIDIA GPU and the CUDA toolkit.
sanitize: $(VENV)/with-test
	for tool in memcheck racecheck; do \
	  MLX_USE_CUDA_GRAPHS=0 compute-sanitizer --tool $$tool --kernel-name kns=custom_kernel \
	    --report-api-errors no --error-exitcode 1 $(BIN)/python -m tests.sanitize $$tool || exit 1; \
	done

clean:
	rm -rf $(VENV)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

comma := ,
extras = $(subst $() ,$(comma),$(strip $(filter-out mlx,$*) $(MLX)))
# Compiling every installed module in advance would take a minute, and few of them are imported.
$(VENV)/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$(extras)]"
	touch $@
