"""Prompt templates: a text with placeholders, in which any other braces are ordinary characters."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.task_table import TASKS, Form

# The format that Qwen3-Reranker was trained on.
QWEN3_RERANKER_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
QWEN3_RERANKER_LABELS = {"no": "no", "yes": "yes"}

# Both call themselves causal models. In a copy without their modules, only the name tells.
_PUBLISHED_NAME = re.compile(r"qwen3-(reranker|embedding)", re.IGNORECASE)
# A prompt that frames an instruction, as "Instruct: ...\nQuery: " and "<instruct>...\n<query>" do.
_FRAMED_INSTRUCTION = re.compile(
    r"(<?(?:instruct|instruction|task)[:>] ?).+?( ?\n ?<?query[:>]\s?)", re.IGNORECASE | re.DOTALL
)
_PLACEHOLDER = re.compile(r"\{(text|query|document|instruction)\}")


class Template:
    def __init__(self, source: str, task: str) -> None:
        self._source = source
        found = _PLACEHOLDER.findall(source)
        self.takes_instruction = "instruction" in found
        self.fields = _text_fields(set(found), task)
        self.uses = [found.count(field) for field in self.fields]

    def fill(self, texts: Sequence[str], instruction: str | None) -> str:
        values = dict(zip(self.fields, texts, strict=True), instruction=instruction or "")
        return _PLACEHOLDER.sub(lambda match: values[match[1]], self._source)


def published_task(
    config: Mapping[str, Any], names: Sequence[str]
) -> Literal["rerank", "embed"] | None:
    """Whether a model is Qwen3-Reranker or Qwen3-Embedding, by the first name that tells."""
    if config.get("model_type") != "qwen3":
        return None
    for name in (*names, str(config.get("_name_or_path"))):
        if found := _PUBLISHED_NAME.findall(name):
            return "rerank" if found[-1].lower() == "reranker" else "embed"
    return None


def instruction_template(prompts: Mapping[str, str]) -> str | None:
    """The wording that an embedder's own prompts put around an instruction, if they have one."""
    for prompt in (prompts.get("query", ""), *prompts.values()):
        if framed := _FRAMED_INSTRUCTION.fullmatch(prompt):
            return f"{framed[1]}{{instruction}}{framed[2]}{{text}}"
    return None


def template_hints(source: str) -> list[str]:
    """What is taken literally, though the user has probably meant something else."""
    hints = []
    if typed := re.search(r"\\[nt]", source):
        hints.append(
            f"The template holds a backslash and a letter, {typed[0]}, which stay two characters. "
            "For a line break or a tab, write $'...' in the shell, or use --template-file"
        )
    if unknown := re.search(r"\{ ?\w+ ?\}", _PLACEHOLDER.sub("", source)):
        hints.append(
            f"The template's {unknown[0]} is no placeholder, and stays as it is. The placeholders "
            "are {text}, {query}, {document} and {instruction}"
        )
    return hints


def _text_fields(found: set[str], task: str) -> Form:
    forms = TASKS[task].forms
    for form in forms:
        if found - {"instruction"} == set(form):
            return form
    wanted = ", or ".join(" and ".join(f"{{{name}}}" for name in form) for form in forms)
    held = " and ".join(f"{{{name}}}" for name in sorted(found)) or "no placeholder"
    raise AmxError(f"A template to {task} with must hold {wanted}; this one holds {held}")
