PYTHON ?= python3
BIN := .venv/bin
STUBS ?= .
PROTOS := $(wildcard proto/splitfill/*/*.proto)

.PHONY: install demo test test-slow lint stubs check-stubs

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[test]'
	touch $@

.venv/linters: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[lint]'
	touch $@

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-slow: install
	$(BIN)/pytest -n 2 --dist loadfile -m slow

lint: .venv/linters check-stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: .venv/linters
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc -Iproto $(PROTOS) --python_out=$(STUBS) \
		--grpc_python_out=$(STUBS) --mypy_out=quiet:$(STUBS) --mypy_grpc_out=quiet:$(STUBS)

check-stubs: .venv/linters
	@fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && $(MAKE) -s stubs STUBS="$$fresh" && \
	for file in $$(cd "$$fresh" && find . -type f); do \
		cmp -s "$$file" "$$fresh/$$file" || { echo "$$file is stale: run 'make stubs'"; exit 1; }; \
	done
