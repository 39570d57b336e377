PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

# LazySlide needs torchvision, and so an environment of its own.
LAZYSLIDE ?= .venv-lazyslide/bin/python
BENCHMARK := $(BIN)/python -m fedslide.simulations.benchmarks

.PHONY: demo test lint soak bench

demo: $(READY)
	$(BIN)/fedslide demo

# The tests start hundreds of processes, and each would compile the source again where Python keeps no bytecode.
test: $(READY)
	$(BIN)/python -m compileall -q common client server simulations fedslide/cli
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(READY)
	$(BIN)/python -m fedslide.simulations.soak
	$(BIN)/python -m fedslide.simulations.soak --no-noise

bench: $(READY) $(LAZYSLIDE)
	$(BENCHMARK).extraction --lazyslide $(LAZYSLIDE)
	@echo "Without the huge pages that fedslide switches on, which is how the peers ship:"
	THP_MEM_ALLOC_ENABLE=0 $(BENCHMARK).extraction resnet50 --lazyslide $(LAZYSLIDE)
	$(BENCHMARK).training
	$(BENCHMARK).rounds

.venv-lazyslide/bin/python:
	$(PYTHON) -m venv .venv-lazyslide
	$@ -m pip install --quiet lazyslide==0.13.0 torchvision transformers openslide-bin || (rm -r .venv-lazyslide; false)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
