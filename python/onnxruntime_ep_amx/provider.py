"""AmxExecutionProvider, for sessions that their owners create."""

import threading

import onnxruntime as ort

from onnxruntime_ep_amx.runtime import get_library_path

PROVIDER = "AmxExecutionProvider"

_registering = threading.Lock()


def get_ep_names() -> list[str]:
    """The execution providers that the library holds."""
    return [PROVIDER]


def session_options() -> ort.SessionOptions:
    """New options that attach the provider. Give `InferenceSession` no `providers` beside them."""
    with _registering:
        if not _devices(PROVIDER):  # The application may have registered the library itself.
            ort.register_execution_provider_library(PROVIDER, get_library_path())
    options = ort.SessionOptions()
    # ONNX Runtime warns of every node that it gives to a provider which nobody asked for.
    for provider in (PROVIDER, "CPUExecutionProvider"):
        options.add_provider_for_devices(_devices(provider)[:1], {})
    return options


def _devices(provider: str) -> list[ort.OrtEpDevice]:
    return [device for device in ort.get_ep_devices() if device.ep_name == provider]
