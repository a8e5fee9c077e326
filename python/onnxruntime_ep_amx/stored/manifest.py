"""What a model means and how its folder was made. docs/format.md describes each field."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.validation import parse

FORMAT_VERSION = 4
DEFAULT_MAX_TOKENS = 512  # Formats 1 to 3 cut there, unless told otherwise.

# What Qwen3-Embedding and Qwen3-Reranker were trained on. Format 1 assumed both of every model.
QWEN3_EMBEDDING_TEMPLATE = "Instruct: {instruction}\nQuery:{text}"
QWEN3_RERANKER_INSTRUCTION = (
    "Given a web search query, retrieve relevant passages that answer the query"
)

Side = Literal["right", "left"]
ScoreFunction = Literal["softmax", "sigmoid", "tanh", "identity"]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """All that stands between a text and its result, but for the tokenizer and the graph."""

    task: str
    causal: bool = True

    template: str | None = None
    default_instruction: str | None = None
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    chat_template: str | None = None
    chat_variables: dict[str, Any] = field(default_factory=dict)
    message_format: Literal["flat", "structured"] | None = None
    token_types: bool = False
    split_special_tokens: bool = False

    max_tokens: int = DEFAULT_MAX_TOKENS
    token_limit: int | None = None
    truncation_side: Side = "right"
    keep_chat_suffix: bool = False

    labels: dict[str, str] | None = None
    score_function: ScoreFunction = "softmax"
    relevance_function: ScoreFunction = "sigmoid"

    pooling: list[str] = field(default_factory=list)
    include_prompt: bool = True
    modules: list[str] = field(default_factory=list)
    embedding_output: str | None = None
    dimensions: int | None = None

    whole_vocabulary: bool = False
    end_tokens: list[int] = field(default_factory=list)
    stop_strings: list[str] = field(default_factory=list)
    suppress_tokens: list[int] = field(default_factory=list)
    repetition_penalty: float = 1.0
    top_k: int | None = None
    min_p: float | None = None
    temperature: float | None = None
    top_p: float | None = None
    max_new_tokens: int | None = None

    # What only one task reads, in a dataclass of its own, through `validation.parse`.
    settings: dict[str, Any] = field(default_factory=dict)

    # What did not come from the checkpoint. `verify` tells its reference nothing else.
    overrides: dict[str, Any] = field(default_factory=dict)

    format_version: int = FORMAT_VERSION
    weights: str = "bf16"
    fused: bool = True
    source: str | None = None
    revision: str | None = None
    base: str | None = None
    base_revision: str | None = None
    checksums: dict[str, str] = field(default_factory=dict)


def parse_manifest(stored: Mapping[str, Any], config: Mapping[str, Any], folder: str) -> Manifest:
    version = stored.get("format_version")
    if version not in range(1, FORMAT_VERSION + 1):
        raise AmxError(
            f"{folder} has format version {version}, and this release reads up to version "
            f"{FORMAT_VERSION}: upgrade onnxruntime-ep-amx, or export the model again"
        )
    if version == 1:
        stored = _from_format_1(stored, config)
    return parse(Manifest, stored, f"The manifest of {folder}")


def _from_format_1(stored: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Spells out what the release that wrote format 1 assumed when it ran a model."""
    embeds, reranks = (stored.get("task") == task for task in ("embed", "rerank"))
    assumed: dict[str, Any] = {
        "template": stored.get("template") or (QWEN3_EMBEDDING_TEMPLATE if embeds else None),
        "default_instruction": QWEN3_RERANKER_INSTRUCTION if reranks else None,
        "pooling": ["lasttoken"] if embeds else [],
    }
    length = stored.get("max_tokens", DEFAULT_MAX_TOKENS)
    overrides = assumed | {
        "labels": stored.get("labels"),
        "at_most_tokens" if length == DEFAULT_MAX_TOKENS else "max_tokens": length,
    }
    return {
        **stored,
        **assumed,
        "token_limit": config.get("max_position_embeddings"),
        "score_function": pipeline_score_function(
            config.get("problem_type"), len(label_names(config))
        ),
        "overrides": {key: value for key, value in overrides.items() if value},
    }


def label_names(config: Mapping[str, Any]) -> list[str]:
    # transformers leaves its default, two numbered labels, out of the file.
    names = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    return [str(names[index]) for index in sorted(names, key=int)]


def pipeline_score_function(problem_type: object, labels: int) -> ScoreFunction:
    """What transformers' text classification pipeline applies to the logits."""
    if problem_type == "regression":
        return "identity"
    return "sigmoid" if problem_type == "multi_label_classification" or labels == 1 else "softmax"
