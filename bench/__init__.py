"""Benchmarks. Run each from the repository root, as `python -m bench.NAME`."""

import os

# Both report usage over the network by default, from threads that would share the timed cores.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
