# The stand-alone kernel check in its several builds, and the oldest runtime. See docs/testing.md.
.PHONY: check-sanitizers check-threads check-arm check-old-cpu check-avx512 check-old-runtime

# Tracking the scope of every vector in the unrolled kernels would double the time to compile.
CHECK_OPTIONS_sanitizers = -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=address,undefined \
	-fno-sanitize-recover=all -fno-sanitize-address-use-after-scope"
CHECK_OPTIONS_threads = -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=thread"
CHECK_OPTIONS_static = -DCMAKE_BUILD_TYPE=Release -DCMAKE_EXE_LINKER_FLAGS=-static
CHECK_OPTIONS_arm = $(CHECK_OPTIONS_static) -DCMAKE_SYSTEM_NAME=Linux \
	-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
CHECK = tests/native/kernel_check
SEEDS = 18
LINUX_IMAGE = $(lastword $(wildcard /boot/vmlinuz-*))
OLDEST_RUNTIME = 1.24.4

# Each build keeps its own folder, and CMake decides what is stale.
.PHONY: FORCE
build/check-%/$(CHECK): FORCE | .venv/builder
	$(BIN)/cmake -S . -B build/check-$* --log-level=WARNING -DAMX_KERNEL_CHECK=ON \
		-DPython_EXECUTABLE=$(abspath $(PYTHON)) -DAMX_HEADERS_DIR=$(HEADERS) $(CHECK_OPTIONS_$*)
	$(BIN)/cmake --build build/check-$* --parallel $$(nproc)

check-sanitizers check-threads: check-%: build/check-%/$(CHECK)
	ORT_AMX_EMULATED=1 $< $(SEEDS)

check-arm: build/check-arm/$(CHECK)
	qemu-aarch64 $< $(SEEDS)

check-old-cpu: build/check-static/$(CHECK)
	qemu-x86_64 -cpu qemu64 $< $(SEEDS)

check-avx512: SEEDS = 12
check-avx512: build/check-static/$(CHECK)
	tests/native/run_in_bochs.sh "$(LINUX_IMAGE)" $< $(SEEDS) avx512 avx512bw amx

build/onnxruntime-$(OLDEST_RUNTIME):
	$(PYTHON) -m pip install --quiet --no-deps --target $@ onnxruntime==$(OLDEST_RUNTIME)

check-old-runtime: export PYTHONPATH = $(abspath $<)
check-old-runtime: build/onnxruntime-$(OLDEST_RUNTIME)
	$(PYTHON) -c "import onnxruntime; assert onnxruntime.__version__ == '$(OLDEST_RUNTIME)'"
	$(PYTHON) -m pytest -q tests/operators tests/load tests/models/test_inputs.py tests/tasks
