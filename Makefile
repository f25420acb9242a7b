PYTHON ?= python3
# Pinned, so that pip takes a CPU build of it where one is offered, and not gigabytes of CUDA.
TORCH ?= 2.13.0
BIN := .venv/bin

.PHONY: demo test lint types benchmark cuda

demo: .venv/installed
	$(BIN)/python -m lora_graph.export --ranks 2

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy and import-linter do not follow setuptools' package mapping, so they get a tree of links.
types: .venv/installed
	mkdir -p build/types/lora_graph
	find build/types/lora_graph -maxdepth 1 -type l -delete
	ln -sf $(CURDIR)/lora_graph/* $(addprefix $(CURDIR)/,export models passes) build/types/lora_graph/
	cd build/types && ../../$(BIN)/mypy --config-file ../../pyproject.toml -p lora_graph
	cd build/types && ../../$(BIN)/lint-imports ../../pyproject.toml --no-cache

benchmark: .venv/installed
	$(BIN)/pip install --quiet --editable ".[benchmarks]"
	$(BIN)/python benchmarks/speed/run.py
	$(BIN)/python benchmarks/tasks/run.py

# The two wheels own the same files, so both go before the right one comes.
cuda: .venv/installed
	$(BIN)/pip uninstall --quiet --yes onnxruntime onnxruntime-gpu
	$(BIN)/pip install --quiet "onnxruntime-gpu[cuda,cudnn]>=1.32,<2"

.venv/installed: pyproject.toml requirements/*.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]" "torch==$(TORCH)"
	touch $@
