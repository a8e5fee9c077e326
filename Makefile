# Every target sets up what it needs in .venv. It takes Python 3.11 or later and a C++20 compiler.
BIN = $(CURDIR)/.venv/bin
PYTHON = $(BIN)/python
HEADERS = $(CURDIR)/build/headers
PIP_INSTALL = $(PYTHON) -m pip install --quiet
# Without build isolation, a change recompiles only what it touches.
INSTALL_EDITABLE = $(PIP_INSTALL) --no-build-isolation --config-settings build-dir=build/editable \
	--config-settings cmake.define.AMX_HEADERS_DIR=$(HEADERS) --editable
NATIVE_SOURCES = $(shell find CMakeLists.txt cmake ep_plugin -type f)
CXX_FILES = $(shell find ep_plugin tests bench -name '*.h' -o -name '*.c' -o -name '*.cc')

export PATH := $(BIN):$(PATH)
export ORT_DISABLE_TELEMETRY = 1

.PHONY: demo test lint format bench check-install

demo: .venv/installed
	$(PYTHON) examples/demo.py

test: lint check-sanitizers .venv-optimum/installed
	$(PYTHON) -m pytest -q

lint: .venv/tools
	ruff check
	ruff format --check
	@# mypy needs the package in one piece, as a wheel has it.
	rm -rf build/typed && mkdir -p build/typed && cp -rp python/onnxruntime_ep_amx build/typed
	cp -rp export graph_passes build/typed/onnxruntime_ep_amx
	cp -rp bench examples cmake/fetch_headers.py build/typed
	cd build/typed && mypy --config-file ../../pyproject.toml --cache-dir ../mypy .
	clang-format --dry-run --Werror $(CXX_FILES)
	find ep_plugin -name '*.cc' | xargs -P $$(nproc) -n 1 clang-tidy --quiet -p build/editable

format: .venv/tools
	ruff check --fix --quiet
	ruff format
	clang-format -i $(CXX_FILES)

bench: .venv/tools
	$(PYTHON) -m bench.compare
	$(PYTHON) -m bench.gemm

# A wheel and a git URL must each install, without torch, and run outside the checkout.
check-install: .venv/installed
	tests/check_install.sh

.venv/builder:
	python3 -m venv .venv
	$(PIP_INSTALL) cmake ninja pybind11 'py-rattler>=0.30,<0.31' scikit-build-core
	touch $@

.venv/installed: .venv/builder pyproject.toml $(NATIVE_SOURCES)
	$(INSTALL_EDITABLE) .
	touch $@

.venv/tools: .venv/installed
	$(PIP_INSTALL) torch==2.13.0
	$(INSTALL_EDITABLE) '.[dev]'
	touch $@

.venv-optimum/installed: tests/support/optimum_env.py | .venv/tools
	$(PYTHON) -m tests.support.optimum_env
	touch $@

include tests/native/checks.mk
check-old-runtime: | .venv/tools
