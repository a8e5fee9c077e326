# Every target sets up what it needs in .venv. It takes Python 3.11 or later and a C++20 compiler.
BIN = $(CURDIR)/.venv/bin
PYTHON = $(BIN)/python
HEADERS = $(CURDIR)/build/headers
EDITABLE = build/editable
CORES := $(shell nproc)
IN_PARALLEL = --no-print-directory --jobs $(shell expr $(CORES) + 1) --output-sync
# Most of what is installed is never imported. The rest is byte-compiled once, on its first use.
PIP_INSTALL = $(PYTHON) -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
# Idle threads of torch and NumPy would spin on the core that another test needs.
PYTEST = OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(PYTHON) -m pytest -q
# From each layer, tests of tiny models.
QUICK_TESTS = tests/docs/test_links.py tests/models/test_accuracy.py::test_logits \
	tests/models/test_format_*.py tests/models/test_fusion.py tests/tasks/test_tasks.py \
	tests/generation/test_generator.py tests/cli/test_commands.py tests/serving/test_routes.py \
	tests/provider/test_gemms.py
CHANGED_TESTS = $(wildcard $(shell git status --porcelain -uall | grep -o 'tests/[a-z_/]*/test_\w*\.py$$'))
# Without build isolation, a change recompiles only what it touches.
REUSE_BUILD = --no-build-isolation --config-settings build-dir=$(EDITABLE) \
	--config-settings cmake.define.AMX_KERNEL_CHECK=ON \
	--config-settings cmake.define.AMX_HEADERS_DIR=$(HEADERS)
INSTALL_EDITABLE = $(PIP_INSTALL) $(REUSE_BUILD) --editable
NATIVE_SOURCES = $(shell find CMakeLists.txt cmake ep_plugin -type f)
CXX_FILES = $(shell find ep_plugin tests bench -name '*.h' -o -name '*.c' -o -name '*.cc')

export PATH := $(BIN):$(PATH)
export ORT_DISABLE_TELEMETRY = 1

.PHONY: demo check test pytest pytest-quick beside-pytest lint lint-quick lint-cxx format bench
.PHONY: wheel check-install check-git-install check-image

demo: .venv/installed
	$(PYTHON) examples/demo.py

check: .venv/tools
	$(MAKE) $(IN_PARALLEL) lint-quick pytest-quick

# Each step pairs work that takes one core, or that waits, with work that can fill all the others.
test: .venv/installed
	$(MAKE) $(IN_PARALLEL) .venv-optimum/installed lint-quick check-sanitizers check-threads \
		check-neon check-kernels check-old-cpu
	$(MAKE) $(IN_PARALLEL) pytest beside-pytest

pytest: .venv-optimum/installed
	$(PYTEST) --numprocesses 2 --dist loadgroup --durations 20

pytest-quick: .venv/tools
	$(PYTEST) $(or $(TESTS),$(QUICK_TESTS) $(CHANGED_TESTS) -k "not smollm2")

# One after another, as building the wheel rewrites what clang-tidy reads.
beside-pytest:
	$(MAKE) check-install
	$(MAKE) check-old-runtime
	nice -n 19 $(MAKE) lint-cxx

lint: lint-quick lint-cxx

lint-quick: .venv/tools
	ruff check
	ruff format --check
	@# mypy needs the package in one piece, as a wheel has it.
	rm -rf build/typed && mkdir -p build/typed && cp -rp python/onnxruntime_ep_amx build/typed
	cp -rp export graph_passes build/typed/onnxruntime_ep_amx
	cp -rp bench examples cmake/fetch_headers.py build/typed
	cd build/typed && mypy --config-file ../../pyproject.toml --cache-dir ../mypy .
	clang-format --dry-run --Werror $(CXX_FILES)

# The sources that this machine compiles. check-arm takes those for Arm.
lint-cxx: .venv/tools
	sed -n 's|.*"file": ".*/\(ep_plugin/.*\)".*|\1|p' $(EDITABLE)/compile_commands.json | sort -u \
		| xargs -P $(CORES) -n 1 clang-tidy --quiet -p $(EDITABLE)

format: .venv/tools
	ruff check --fix --quiet
	ruff format
	clang-format -i $(CXX_FILES)

# The encoders are timed too if QUESTIONS names a CSV of short texts, in a column named text.
bench: .venv/tools
	$(INSTALL_EDITABLE) '.[peers]'
	$(PYTHON) -m bench compare $(if $(QUESTIONS),--questions $(QUESTIONS))
	$(PYTHON) -m bench gemm

# The editable build has compiled all that the wheel holds. auditwheel checks what it links to, and
# tags it with the oldest glibc that will do.
wheel: .venv/installed
	$(PIP_INSTALL) auditwheel patchelf
	rm -rf build/wheel
	AMX_REQUIRE_NOTICES=1 $(PYTHON) -m pip wheel --quiet --no-deps $(REUSE_BUILD) \
		--wheel-dir build/wheel/plain .
	auditwheel repair --wheel-dir build/wheel build/wheel/plain/*.whl
	mkdir -p dist && cp build/wheel/*.whl dist

# Each must install without torch, and run outside the checkout. The second compiles everything.
check-install: wheel
	tests/check_install.sh $(CURDIR)/build/wheel/*.whl

check-git-install:
	tests/check_install.sh git+file://$(CURDIR)

# The Dockerfile's steps, without Docker. It takes root.
check-image: wheel
	$(PYTHON) tests/check_image.py $(CURDIR)/build/wheel/*.whl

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
