"""A session with the provider, which records where its nodes go and how long they take."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import onnxruntime as ort
from numpy.typing import NDArray

from onnxruntime_ep_amx._native import DOMAIN
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.running.provider import PROVIDER, session_options
from onnxruntime_ep_amx.terminal import printable

MOST_RUNS = 10
ENOUGH_SECONDS = 2


@dataclass(frozen=True)
class Placement:
    provider: str
    operator: str
    reason: str
    node: str


class RecordedSession:
    def __init__(self, model: Path, threads: int, scratch: Path) -> None:
        decisions_file = scratch / "decisions.jsonl"
        options = session_options({"decisions_file": decisions_file})
        options.intra_op_num_threads = threads
        options.enable_profiling = True
        options.profile_file_prefix = str(scratch / "profile")
        options.log_severity_level = 4  # Errors are raised, and our warnings are in the file.
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        with _failing_as(f"Cannot open {model}"):
            self._session = ort.InferenceSession(model, options, enable_fallback=False)
        with decisions_file.open(encoding="utf-8", errors="replace") as lines:
            records = [json.loads(line) for line in lines]
        self._decisions = [record for record in records if "node" in record]
        for warning in dict.fromkeys(x["warning"] for x in records if "warning" in x):
            log.warning(printable(warning))

    def close(self) -> None:
        """Left to itself, the session would write its profile after the folder is gone."""
        self._session.end_profiling()

    def placements(self) -> Iterator[Placement]:
        verdicts = defaultdict(list)  # Names need not be unique.
        for x in self._decisions:
            verdicts[x["taken"], x["operator"], x["node"]].append(x["reason"])
        for part in self._session.get_provider_graph_assignment_info():
            ours = part.ep_name == PROVIDER
            for node in part.get_nodes():
                if reasons := verdicts[ours, node.op_type, node.name]:
                    reason = reasons.pop()
                elif node.domain == DOMAIN:
                    reason = "a fused operator"
                else:
                    reason = "a GEMM's epilogue" if ours else "not a MatMul or Gemm"
                yield Placement(part.ep_name, node.op_type, reason, node.name)

    def profile(self, inputs: dict[str, NDArray[Any]]) -> tuple[list[dict[str, Any]], int]:
        """ONNX Runtime's record of each node in a few warm runs, and the number of those runs."""
        with _failing_as("The model does not run on made-up inputs; try other --batch or --tokens"):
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
def _failing_as(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise AmxError(f"{failure}: {error}") from error
