"""ONNX Runtime sessions with our operators, on as many threads as this process may really use."""

import functools
from collections.abc import Mapping
from pathlib import Path

import onnxruntime as ort

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.running.forking import make_fork_safe
from onnxruntime_ep_amx.running.resources import default_threads
from onnxruntime_ep_amx.running.runtime import get_library_path, selected_isa

warn_once = functools.cache(log.warning)


def open_session(
    model_file: Path, threads: int | None = None, config: Mapping[str, str] | None = None
) -> ort.InferenceSession:
    if threads is not None and threads < 1:
        raise AmxError(f"threads must be at least 1, not {threads}")
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads or default_threads()
    options.enable_mem_pattern = False  # Our shapes depend on the data, not only on its shape.
    options.log_severity_level = 4  # Errors are raised too, and our warnings become notices.
    # By default idle threads spin for so long that a second model, such as the reranker after an
    # embedder, runs at half its speed. This still spans the gap between two decoding steps.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "1000")
    for key, value in (config or {}).items():
        options.add_session_config_entry(key, value)
    log_notices()
    try:
        options.register_custom_ops_library(get_library_path())
        session = ort.InferenceSession(model_file, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise AmxError(f"Cannot open {model_file}: {error}") from error
    make_fork_safe(session)
    return session


def log_notices() -> None:
    """What the library would write to ONNX Runtime's log, for a session that silences it."""
    selected_isa()  # Refuses a bad ORT_AMX_ISA in its own words.
    for message in _native.notices():
        warn_once(message)
