"""Benchmarks. Run each from the repository root, as `python -m bench.NAME`."""

import os

from onnxruntime_ep_amx.messages import log_to_standard_error

# These report usage over the network by default, from threads that would share the timed cores.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# NumPy's own threads would spin beside the timed ones.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
log_to_standard_error()
