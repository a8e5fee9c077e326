"""A template and labels, from their flags."""

from pathlib import Path

from onnxruntime_ep_amx.messages import AmxError


def read_text(flag: str, text: str | None, file: Path | None) -> str | None:
    if file is None:
        return text
    if text is not None:
        raise AmxError(f"Give --{flag} or --{flag}-file, not both")
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise AmxError(f"{file} is not UTF-8: {error}") from error


def listed(flags: list[str]) -> list[str]:
    """Values that hold commas need a flag each."""
    return flags if len(flags) > 1 else [value.strip() for value in flags[0].split(",")]
