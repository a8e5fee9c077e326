"""What to say of a model that is not supported: its name, and the nearest thing that works."""

from collections.abc import Collection, Sequence

from onnxruntime_ep_amx.messages import AmxError

_THROUGH_ONNX = (
    "To keep this model, open an ONNX graph of it as an amx.InferenceSession, which speeds up what "
    "it recognises and runs the rest as ONNX Runtime does"
)
_SHORTEST_STEM = 4  # Names that start alike for this many letters are those of relatives.


def unknown_family(model_type: str, classes: Sequence[str], known: Collection[str]) -> AmxError:
    return AmxError(
        f"The architecture {' and '.join(classes) or 'of this checkpoint'} (model_type "
        f"{model_type}) is not supported. The nearest family that works is "
        f"{_nearest(model_type, classes, known)}, and all are: {', '.join(sorted(known))}. "
        f"{_THROUGH_ONNX}"
    )


def unknown_class(name: str, start: str, endings: Sequence[str]) -> AmxError:
    """`start` and `endings` make the names of its family's classes."""
    heads = (ending.removeprefix("For") for ending in dict.fromkeys(endings) if ending != "Model")
    return AmxError(
        f"The architecture {name} is not supported. Its family works as a bare {start}Model, and "
        f"with those of these heads that it has: {', '.join(heads)}. {_THROUGH_ONNX}"
    )


def own_code(model_type: str, auto_map: object) -> AmxError:
    return AmxError(
        f"The config's auto_map names the checkpoint's own code, which is never run: {auto_map}. "
        f"The nearest family that works is {model_type}: if that code computes the same, remove "
        f"auto_map from a copy of the checkpoint. {_THROUGH_ONNX}"
    )


def _nearest(model_type: str, classes: Sequence[str], known: Collection[str]) -> str:
    """A relative by name, or else the usual family for the same kind of work."""

    def likeness(other: str) -> int:
        stems = (other[:end] for end in range(len(other) + 1) if model_type.startswith(other[:end]))
        return len(other if other in model_type else max(stems).rstrip("_"))

    relative = max(sorted(known, key=lambda name: (len(name), name)), key=likeness)
    if likeness(relative) >= _SHORTEST_STEM:
        return relative
    writes = any(name.endswith(("CausalLM", "LMHeadModel", "Generation")) for name in classes)
    return "llama" if writes else "bert"
