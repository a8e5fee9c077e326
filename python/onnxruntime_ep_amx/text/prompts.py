"""Which of a checkpoint's prompts a text gets, for what it is to be used as."""

from typing import Literal, NamedTuple

from onnxruntime_ep_amx.stored.manifest import (
    QWEN3_EMBEDDING_TEMPLATE,
    QWEN3_RERANKER_INSTRUCTION,
    Manifest,
)

Role = Literal["query", "document", "classification", "clustering"]

# The first two are looked for in this order by sentence-transformers, too.
_NAMES: dict[Role, tuple[str, ...]] = {
    "query": ("query", "search_query"),
    "document": ("document", "passage", "corpus", "search_document"),
    "classification": ("classification", "Classification"),
    "clustering": ("clustering", "Clustering"),
}


class Prompt(NamedTuple):
    """At most one is given. With neither, a text gets the checkpoint's default."""

    instruction: str | None = None
    prompt_name: str | None = None


def prompt_for(
    role: Role, manifest: Manifest, instruction: str | None = None, prompt_name: str | None = None
) -> Prompt:
    """The caller's own instruction or prompt, or else the checkpoint's for the role."""
    if instruction is not None or prompt_name is not None:
        return Prompt(instruction, prompt_name)
    if manifest.template is not None and "{instruction}" not in manifest.template:
        return Prompt()  # It replaces the prompts.
    name = next((name for name in _NAMES[role] if name in manifest.prompts), None)
    if role == "query" and manifest.template == QWEN3_EMBEDDING_TEMPLATE and name is None:
        return Prompt(QWEN3_RERANKER_INSTRUCTION)  # A copy of Qwen3-Embedding without its prompts.
    return Prompt(prompt_name=name)
