PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

# With a GPU, add the CUDA bindings; with a GPU and no toolkit, NVIDIA's compiler too.
comma := ,
GPU := $(wildcard /dev/nvidiactl /dev/dxg)
TOOLKIT := $(shell command -v nvcc)$(wildcard /usr/local/cuda/bin/nvcc)
EXTRAS ?= $(if $(GPU),cuda$(if $(TOOLKIT),,$(comma)nvcc))

.PHONY: install demo test lint bench clean

install: $(VENV)/.linked

demo: install
	$(BIN)/python examples/demo.py

test: install $(VENV)/.dev
	$(BIN)/pytest

lint: install $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ONLY)

clean:
	rm -rf $(VENV) build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Five folders make one package, which takes a strict editable install: a tree of links, one for each file.
# A folder's time changes when it gains a file, and that renews the links.
FOLDERS := $(shell find api formats registry launch service -type d ! -name __pycache__)
EDITABLE = $(INSTALL) --config-settings editable_mode=strict --editable

$(VENV)/.linked: pyproject.toml constraints.txt $(FOLDERS) | $(BIN)/python
	$(EDITABLE) ".$(if $(EXTRAS),[$(EXTRAS)])"
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(VENV)/.linked
	$(EDITABLE) ".[dev]"
	touch $@

$(VENV)/.bench: pyproject.toml constraints.txt | $(VENV)/.linked
	$(EDITABLE) ".[bench$(if $(GPU),$(comma)bench-cuda)]"
	touch $@
