"""Importing the package turns ONNX Runtime's telemetry off. A stand-in keeps the real one quiet."""

import os
import subprocess
import sys

import pytest

VARIABLE = "ORT_DISABLE_TELEMETRY"
# Like the real one, it reads the variable once, as it is imported.
STAND_IN = f"""
import os
sends = os.getenv("{VARIABLE}") != "1"
def disable_telemetry_events():
    global sends
    sends = False
"""


@pytest.mark.parametrize(
    "modules", ["onnxruntime_ep_amx, onnxruntime", "onnxruntime, onnxruntime_ep_amx"]
)
@pytest.mark.parametrize(("chosen", "sends"), [(None, False), ("", False), ("0", True)])
def test_it_is_off_unless_the_user_chose(tmp_path, modules, chosen, sends):
    (tmp_path / "onnxruntime.py").write_text(STAND_IN)
    environment = {name: value for name, value in os.environ.items() if name != VARIABLE}
    environment |= {"PYTHONPATH": str(tmp_path)} | ({} if chosen is None else {VARIABLE: chosen})
    command = [sys.executable, "-c", f"import {modules}; print(onnxruntime.sends)"]
    assert subprocess.check_output(command, env=environment, text=True) == f"{sends}\n"


def test_the_real_one_has_that_function():
    import onnxruntime

    assert callable(onnxruntime.disable_telemetry_events)
