# The stand-alone kernel check in its several builds, and the oldest runtime. See docs/testing.md.
.PHONY: check-kernels check-sanitizers check-threads check-old-cpu check-neon check-arm
.PHONY: check-avx512 check-old-runtime

# Compiling dominates these checks. So they optimise little, and leave out the back ends that this
# CPU would not run. Tracking the scope of every vector in the kernels would double the time.
if_cpu_has = $(if $(shell grep -w -m 1 $(1) /proc/cpuinfo),$(2),$(3))
# avx512bw has the source of avx2 and the vectors of avx512, so beside both it adds little.
NOT_RUN = $(call if_cpu_has,avx512_vnni,tiles_avx2;avx512bw,tiles_avx512;avx512);$\
	$(call if_cpu_has,avx512bw,,avx512bw);$(call if_cpu_has,avx_vnni,,avxvnni)
CHECK_OPTIONS_sanitizers = -DAMX_LEAVE_OUT="$(NOT_RUN)" -DCMAKE_CXX_FLAGS="-Og -g1 \
	-fsanitize=address,undefined -fno-sanitize-recover=all -fno-sanitize-address-use-after-scope"
# Threads meet only in common code, and avx2 and amx between them take all its paths.
CHECK_OPTIONS_threads = -DAMX_LEAVE_OUT="tiles_avx512;avx512;avx512bw;avxvnni;$\
	$(call if_cpu_has,avx2,portable)" -DCMAKE_CXX_FLAGS="-Og -g1 -fsanitize=thread"
CHECK_OPTIONS_static = -DCMAKE_BUILD_TYPE=Release -DCMAKE_EXE_LINKER_FLAGS=-static
FOR_ARM = -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
CHECK_OPTIONS_arm = $(FOR_ARM) $(CHECK_OPTIONS_static)
CHECK_OPTIONS_neon = $(FOR_ARM) -DCMAKE_EXE_LINKER_FLAGS=-static -DCMAKE_CXX_FLAGS=-O1 \
	-DAMX_LEAVE_OUT=portable
CHECK = tests/native/kernel_check
SEEDS = 18
LINUX_IMAGE = $(lastword $(wildcard /boot/vmlinuz-*))
OLDEST_RUNTIME = 1.24.4
OLD_RUNTIME_TESTS = tests/models/test_format_*.py tests/tasks/test_tasks.py \
	tests/generation/test_generator.py tests/provider/test_contexts.py tests/dropin/test_stored_graphs.py

# Each build keeps its own folder, and CMake decides what is stale.
.PHONY: FORCE emulators
build/check-%/$(CHECK): FORCE | .venv/builder
	$(BIN)/cmake -S . -B build/check-$* -G Ninja --log-level=WARNING -DAMX_KERNEL_CHECK=ON \
		-DPython_EXECUTABLE=$(abspath $(PYTHON)) -DAMX_HEADERS_DIR=$(HEADERS) $(CHECK_OPTIONS_$*)
	$(BIN)/cmake --build build/check-$* --parallel $(CORES) --target kernel_check

check-sanitizers check-threads: check-%: build/check-%/$(CHECK)
	ORT_AMX_EMULATED=1 $< $(SEEDS)

build/check-arm/$(CHECK) build/check-neon/$(CHECK): | emulators

# A back end that is named must run. With no name, those that the CPU lacks must be left alone.
check-arm: build/check-arm/$(CHECK) | .venv/tools
	qemu-aarch64 -cpu max $< $(SEEDS) neonbf16
	qemu-aarch64 -cpu neoverse-n1 $< $(SEEDS) neondot
	qemu-aarch64 -cpu neoverse-n1 $< 1
	qemu-aarch64 -cpu cortex-a53 $< $(SEEDS)
	clang-tidy --quiet -p build/check-arm ep_plugin/kernels/neon/backend.cc ep_plugin/kernels/cpu.cc

check-neon: SEEDS = 6
check-neon: build/check-neon/$(CHECK)
	qemu-aarch64 -cpu max $< $(SEEDS) neonbf16
	qemu-aarch64 -cpu neoverse-n1 $< $(SEEDS) neondot

# This one links the very objects that are installed.
$(EDITABLE)/$(CHECK): FORCE | .venv/tools
	$(BIN)/cmake --build $(EDITABLE) --parallel $(CORES) --target kernel_check planted_leak

check-kernels: $(EDITABLE)/$(CHECK)
	ORT_AMX_EMULATED=1 $< $(SEEDS)

check-old-cpu: SEEDS = 6
check-old-cpu: $(EDITABLE)/$(CHECK) | emulators
ifeq ($(shell uname -m),x86_64)
	qemu-x86_64 -cpu qemu64 $< $(SEEDS)
	@echo "A planted leak of AVX2 must die of an illegal instruction:"
	ulimit -c 0; qemu-x86_64 -cpu qemu64 $(<D)/planted_leak 1; test $$? = 132
else
	qemu-aarch64 -cpu cortex-a53 $< $(SEEDS)
endif

emulators: PACKAGES = qemu-user $(if $(filter aarch64,$(shell uname -m)),g++,g++-aarch64-linux-gnu)
emulators:
	@command -v qemu-aarch64 >/dev/null && command -v aarch64-linux-gnu-g++ >/dev/null || \
		{ apt-get update -qq && apt-get install -qq --no-install-recommends $(PACKAGES); } || \
		{ echo "Install $(PACKAGES), which takes root. qemu must be 7.2 or later."; exit 1; }

check-avx512: SEEDS = 12
check-avx512: build/check-static/$(CHECK)
	tests/native/run_in_bochs.sh "$(LINUX_IMAGE)" $< $(SEEDS) avx512 avx512bw amx

build/onnxruntime-$(OLDEST_RUNTIME): | .venv/builder
	$(PIP_INSTALL) --no-deps --target $@ onnxruntime==$(OLDEST_RUNTIME)

check-old-runtime: WITH_IT = PYTHONPATH=$(abspath $<)
check-old-runtime: build/onnxruntime-$(OLDEST_RUNTIME) | .venv/tools
	$(WITH_IT) $(PYTHON) -c "import onnxruntime; assert onnxruntime.__version__ == '$(OLDEST_RUNTIME)'"
	$(WITH_IT) $(PYTEST) $(or $(TESTS),$(OLD_RUNTIME_TESTS) -k "not smollm2")
