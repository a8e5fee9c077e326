"""The native library, and the back ends that it can use on this machine."""

from pathlib import Path

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.messages import AmxError


def get_library_path() -> str:
    """The shared library that holds the operators and the execution provider."""
    return str(Path(_native.__file__).with_name("libonnxruntime_ep_amx.so"))


def available_isas() -> list[str]:
    """The back ends that this machine can run, best first."""
    return [name for name, obstacle in _native.isa_report() if not obstacle]


def selected_isa() -> str:
    """The back end that a session would use now."""
    try:
        return _native.selected_isa()
    except ValueError as error:
        raise AmxError(str(error)) from error
