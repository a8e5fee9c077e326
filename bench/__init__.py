"""Benchmarks. README.md says which command makes which figure."""

import os
from pathlib import Path

from onnxruntime_ep_amx.messages import log_to_standard_error

ROOT = Path(__file__).parents[1]

# These report usage over the network by default, from threads that would share the timed cores.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# NumPy's own threads would spin beside the timed ones.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
log_to_standard_error()
