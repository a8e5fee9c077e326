"""AmxExecutionProvider, for sessions that their owners create."""

import threading
from collections.abc import Mapping

import onnxruntime as ort

from onnxruntime_ep_amx.running.runtime import get_library_path

PROVIDER = "AmxExecutionProvider"

_registering = threading.Lock()


def get_ep_names() -> list[str]:
    """The execution providers that the library holds."""
    return [PROVIDER]


def session_options(provider_options: Mapping[str, object] | None = None) -> ort.SessionOptions:
    """New options that attach the provider. Give `InferenceSession` no `providers` beside them."""
    options = ort.SessionOptions()
    attach(options, provider_options)
    return options


def attach(
    options: ort.SessionOptions, provider_options: Mapping[str, object] | None = None
) -> None:
    """Add our provider, and the CPU's after it."""
    with _registering:
        if not _devices(PROVIDER):  # The application may have registered the library itself.
            ort.register_execution_provider_library(PROVIDER, get_library_path())
    as_text = {name: str(value) for name, value in (provider_options or {}).items()}
    options.add_provider_for_devices(_devices(PROVIDER)[:1], as_text)
    # ONNX Runtime warns of every node that it gives to a provider which nobody asked for.
    options.add_provider_for_devices(_devices("CPUExecutionProvider")[:1], {})


def _devices(provider: str) -> list[ort.OrtEpDevice]:
    return [device for device in ort.get_ep_devices() if device.ep_name == provider]
