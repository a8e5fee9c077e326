"""The original model, for the runs that the fused one refuses."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import onnxruntime as ort

from onnxruntime_ep_amx.messages import log
from onnxruntime_ep_amx.running.forking import make_fork_safe

from .options import CPU
from .original import Original

Result = TypeVar("Result")


class Fallback:
    """Opens the original when it is first needed, since it doubles the memory or more."""

    def __init__(self, name: str, original: Original, options: ort.SessionOptions) -> None:
        self._name, self._original, self._options = name, original, options
        self._session: ort.InferenceSession | None = None
        self._lock = threading.Lock()
        self._has_warned = False
        make_fork_safe(self)

    def run(self, call: Callable[[ort.InferenceSession], Result], refusal: object) -> Result:
        """If the original refuses the run too, its error is raised, as it would be without us."""
        if self._session is None:  # Not under the lock, which a forked child may find held.
            with self._lock:
                self._session = self._session or ort.InferenceSession(
                    self._original.as_given(), self._options, [CPU]
                )
        result = call(self._session)
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                f"The fused form of {self._name} refused a run, so the original ran it on stock "
                f"ONNX Runtime, as it will any other: {refusal}"
            )
        return result


def _recorded(side: str, method: str) -> Callable[..., None]:
    def bind(self: "RecordingBinding", name: str, *arguments: Any, **keywords: Any) -> None:
        getattr(ort.IOBinding, method)(self, name, *arguments, **keywords)
        getattr(self, side)[name] = (method, arguments, keywords)

    return bind


class RecordingBinding(ort.IOBinding):  # type: ignore[misc]
    """A binding belongs to one session. This one can repeat itself on another."""

    def __init__(self, session: ort.InferenceSession) -> None:
        super().__init__(session)
        self._input_calls: dict[str, Any] = {}
        self._output_calls: dict[str, Any] = {}

    bind_cpu_input = _recorded("_input_calls", "bind_cpu_input")
    bind_input = _recorded("_input_calls", "bind_input")
    bind_ortvalue_input = _recorded("_input_calls", "bind_ortvalue_input")
    bind_output = _recorded("_output_calls", "bind_output")
    bind_ortvalue_output = _recorded("_output_calls", "bind_ortvalue_output")

    def clear_binding_inputs(self) -> None:
        super().clear_binding_inputs()
        self._input_calls.clear()

    def clear_binding_outputs(self) -> None:
        super().clear_binding_outputs()
        self._output_calls.clear()

    def run_on(self, session: ort.InferenceSession, run_options: ort.RunOptions | None) -> None:
        other = session.io_binding()
        for calls in (self._input_calls, self._output_calls):
            for name, (method, arguments, keywords) in calls.items():
                getattr(other, method)(name, *arguments, **keywords)
        session.run_with_iobinding(other, run_options)
        for name, value in zip(self._output_calls, other.get_outputs(), strict=True):
            super().bind_ortvalue_output(name, value)
