"""A session with the provider, which records where its nodes go and how long they take."""

import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import onnxruntime as ort
from numpy.typing import NDArray

from onnxruntime_ep_amx.messages import AmxError, notice
from onnxruntime_ep_amx.provider import PROVIDER, session_options
from onnxruntime_ep_amx.terminal import printable

DOMAIN = "onnxruntime_ep_amx"
MOST_RUNS = 10
ENOUGH_SECONDS = 2

_VERDICT = re.compile(r"onnxruntime-ep-amx: (took|left) (\w+) '(.*)': ([^\n\x1b]*)")
_WARNING = re.compile(r"\[W:.*\] onnxruntime-ep-amx: ([^\n\x1b]*)")


@dataclass(frozen=True)
class Placement:
    provider: str
    operator: str
    reason: str
    node: str


class RecordedSession:
    def __init__(self, model: Path, threads: int, scratch: Path) -> None:
        options = session_options()
        options.intra_op_num_threads = threads
        options.enable_profiling = True
        options.profile_file_prefix = str(scratch / "profile")
        options.log_severity_level = 1  # The provider gives its reasons at this level.
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        self._log_file = scratch / "log"
        with self._logged(f"Cannot open {model}"):
            self._session = ort.InferenceSession(model, options, enable_fallback=False)
        self._log = self._log_file.read_text(errors="replace")
        for warning in _WARNING.findall(self._log):
            notice(printable(warning))

    def close(self) -> None:
        """Left to itself, the session would write its profile late, and log that it did."""
        with self._logged("Cannot close the session"):
            self._session.end_profiling()
            del self._session

    def placements(self) -> Iterator[Placement]:
        verdicts = defaultdict(list)  # Names need not be unique.
        for verb, operator, name, reason in _VERDICT.findall(self._log):
            verdicts[verb == "took", operator, name].append(reason)
        for part in self._session.get_provider_graph_assignment_info():
            ours = part.ep_name == PROVIDER
            for node in part.get_nodes():
                if reasons := verdicts[ours, node.op_type, node.name]:
                    reason = reasons.pop()
                elif node.domain == DOMAIN:
                    reason = "a fused operator"
                else:
                    reason = "a product's bias or activation" if ours else "not a MatMul or Gemm"
                yield Placement(part.ep_name, node.op_type, reason, node.name)

    def profile(self, inputs: dict[str, NDArray[Any]]) -> tuple[list[dict[str, Any]], int]:
        """ONNX Runtime's record of each node in a few warm runs, and the number of those runs."""
        with self._logged(
            "The model does not run on made-up inputs; try other --batch or --tokens"
        ):
            self._session.run(None, inputs)
            deadline = perf_counter() + ENOUGH_SECONDS
            for _ in range(MOST_RUNS):
                self._session.run(None, inputs)
                if perf_counter() > deadline:
                    break
            events = json.loads(Path(self._session.end_profiling()).read_bytes(), strict=False)
        starts = sorted(event["ts"] for event in events if event["name"] == "model_run")[1:]
        nodes = [event for event in events if event["name"].endswith("_kernel_time")]
        return [event for event in nodes if event["ts"] >= starts[0]], len(starts)

    @contextmanager
    def _logged(self, failure: str) -> Iterator[None]:
        """ONNX Runtime logs only to file descriptor 2, so point that at our file."""
        sys.stderr.flush()
        original = os.dup(2)
        try:
            with self._log_file.open("wb") as file:
                os.dup2(file.fileno(), 2)
            yield
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise AmxError(f"{failure}: {error}") from error
        finally:
            os.dup2(original, 2)
            os.close(original)
