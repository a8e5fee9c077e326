"""What an export understood, for the user to check."""

from collections.abc import Sequence

from onnxruntime_ep_amx.export.describing.saved import Notes
from onnxruntime_ep_amx.messages import log
from onnxruntime_ep_amx.stored.manifest import Manifest

_LABELS_SHOWN = 6
_CHARACTERS_SHOWN = 60


def log_summary(description: Manifest, labels: Sequence[str], notes: Notes) -> None:
    lines = {
        "Task": description.task,
        "Input": _layout(description),
        "Length": _length(description),
        "Output": _output(description, labels),
    }
    for name, value in lines.items():
        log.info(f"{name + ':':8}{value}")
    for guess in notes.guesses:
        log.warning(f"Guess: {guess}")
    for warning in notes.warnings:
        log.warning(f"Warning: {warning}")


def _layout(description: Manifest) -> str:
    own = "the chat template" if description.message_format else "the text as it is"
    if prompts := [name for name, text in description.prompts.items() if text]:
        default = description.default_prompt_name
        own += f"; prompts {', '.join(map(repr, prompts))}, by default {default or None!r}"
    if description.template is None:
        return own
    template = f"the template {_shortened(description.template)}"
    if description.task == "embed" and "{instruction}" in description.template:
        return f"{own}; with an instruction, {template}"
    if description.message_format or prompts:
        return f"{template}, in place of the checkpoint's own prompts and chat template"
    return template


def _length(description: Manifest) -> str:
    if description.task == "generate":
        return f"{description.max_tokens:,} tokens for a prompt and its reply"
    kept = "start" if description.truncation_side == "right" else "end"
    return f"{description.max_tokens:,} tokens; a longer text keeps its {kept}"


def _output(description: Manifest, labels: Sequence[str]) -> str:
    if description.task == "generate":
        names = ("end_tokens", "stop_strings", "suppress_tokens", "top_k", "min_p")
        applied = [f"{name} {value}" for name in names if (value := getattr(description, name))]
        if description.repetition_penalty != 1:
            applied.append(f"repetition_penalty {description.repetition_penalty}")
        return ", ".join(["text", *applied])
    if description.task == "embed":
        pooling = " and ".join(description.pooling) or "the graph's own"
        steps = [f"{pooling} pooling{'' if description.include_prompt else ' without the prompt'}"]
        cut = [f"the first {description.dimensions} dimensions"] if description.dimensions else []
        return ", then ".join([*steps, *description.modules, *cut])
    if description.task == "rerank":
        logit = "the logit" if len(labels) == 1 else f"the logit {labels[1]!r} less {labels[0]!r}"
        function = description.relevance_function
        return f"{logit}, as it is" if function == "identity" else f"the {function} of {logit}"
    shown = ", ".join(map(repr, labels[:_LABELS_SHOWN]))
    more = f" and {len(labels) - _LABELS_SHOWN} more" if len(labels) > _LABELS_SHOWN else ""
    function = description.score_function
    return f"{'raw logits' if function == 'identity' else function} for {shown}{more}"


def _shortened(text: str) -> str:
    return repr(text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}...")
