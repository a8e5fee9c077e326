"""What a caller's session options and providers allow."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime.datasets import get_example

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.provider import PROVIDER

CPU = "CPUExecutionProvider"
# Azure's is in every build's list of available providers, and takes no node of a local model.
_ON_THE_CPU = {CPU, PROVIDER, "AzureExecutionProvider"}

Providers = Sequence[str | tuple[str, dict[Any, Any]]]


def other_devices(providers: Providers | None) -> list[str]:
    names = [each if isinstance(each, str) else each[0] for each in providers or ()]
    return [name for name in names if name not in _ON_THE_CPU]


def our_options(
    providers: Providers | None, provider_options: Sequence[dict[Any, Any]] | None
) -> dict[Any, Any]:
    """Those for AmxExecutionProvider, in either of the forms that a session takes."""
    given: list[Any] = list(providers or ())
    if provider_options:
        given = list(zip(given, provider_options, strict=True))
    return next((each[1] for each in given if each[0] == PROVIDER), {})


def check_replaceable(options: ort.SessionOptions | None, keywords: dict[str, Any]) -> None:
    """Refuses settings that speak of the original graph, which ours would not honour."""
    from_model = keywords.get("read_config_from_model", os.getenv("ORT_LOAD_CONFIG_FROM_MODEL"))
    if from_model in (1, "1"):
        raise AmxError("its session options are to be read from the model")
    if options is None:
        return
    if options.optimized_model_filepath:
        raise AmxError("optimized_model_filepath is set")
    with suppress(RuntimeError):  # There is no such entry.
        if options.get_session_config_entry("ep.context_enable") == "1":
            raise AmxError("ep.context_enable is set")


def check_weights_kept(options: ort.SessionOptions | None, initializers: Iterable[str]) -> None:
    """Options do not list their initializers, but they refuse a second one of the same name."""
    if options is None:
        return
    scratch, value = copy_of(options), ort.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32))
    for name in initializers:
        try:
            scratch.add_initializer(name, value)
        except RuntimeError:
            raise AmxError(f"its session options replace the weight `{name}`") from None


def copy_of(options: ort.SessionOptions | None) -> ort.SessionOptions:
    """The same settings, without providers or custom operators, which we are free to change.

    Only a session can copy options. One with external initializers does not open on another model.
    """
    if options is None:
        return ort.SessionOptions()
    try:
        session = ort.InferenceSession(get_example("sigmoid.onnx"), options, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise AmxError(f"its session options suit no other graph ({error})") from error
    if options.enable_profiling:
        Path(session.end_profiling()).unlink(missing_ok=True)
    if others := other_devices(session.get_providers()):
        raise AmxError(f"its session options ask for {others[0]}")
    return session.get_session_options()


def silence(options: ort.SessionOptions, severity: int) -> None:
    """Log nothing below `severity`, unless the caller has asked for more than warnings."""
    if options.log_severity_level not in (0, 1):
        options.log_severity_level = max(options.log_severity_level, severity)
