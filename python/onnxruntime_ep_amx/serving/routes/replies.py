"""The forms of the routes' replies, as /openapi.json gives them."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic cannot read the standard one before 3.12.

Vectors = list[list[float]]


class TeiError(TypedDict):
    error: str
    error_type: str


class Prediction(TypedDict):
    label: str
    score: float


class SparseValue(TypedDict):
    index: int
    value: float


class Rank(TypedDict):
    index: int
    score: float
    text: NotRequired[Any]


class Entity(TypedDict):
    entity_group: str
    score: float
    word: str
    start: int
    end: int


class Answer(TypedDict):
    answer: str
    score: float
    start: int
    end: int


class Token(TypedDict):
    id: int
    text: str
    special: bool
    start: int | None
    stop: int | None


class Health(TypedDict):
    status: Literal["ok"]


class ModelInfo(TypedDict):
    model_id: str
    served_model_name: str
    model_sha: str | None
    model_dtype: str
    model_type: dict[str, dict[str, Any]]
    max_input_length: int
    kv_cache_tokens: int
    back_end: str


class Info(ModelInfo):
    models: list[ModelInfo]
    max_concurrent_requests: int
    max_client_batch_size: int
    max_batch_tokens: int
    max_batch_requests: None
    max_queued_tokens: int
    max_queued_bytes: int
    max_replies: int
    max_body_bytes: int
    auto_truncate: bool
    tokenization_workers: int
    version: str
    sha: None
    docker_label: None


class OpenAiErrorDetails(TypedDict):
    message: str
    type: str
    param: None
    code: str | None


class OpenAiError(TypedDict):
    error: OpenAiErrorDetails


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class Models(TypedDict):
    object: Literal["list"]
    data: list[Model]


class Usage(TypedDict):
    prompt_tokens: NotRequired[int]
    completion_tokens: NotRequired[int]
    total_tokens: int


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(TypedDict):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: Usage


class Function(TypedDict):
    name: str
    arguments: str


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: Function


class Message(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]


class Choice(TypedDict):
    index: int
    message: NotRequired[Message]  # A chat has this,
    text: NotRequired[str]  # and a completion this.
    logprobs: dict[str, list[Any]] | None
    finish_reason: Literal["stop", "length", "tool_calls"]


class Completion(TypedDict):
    id: str
    object: Literal["chat.completion", "text_completion"]
    created: int
    model: str
    choices: list[Choice]
    usage: Usage


class CohereError(TypedDict):
    message: str


class CohereMeta(TypedDict):
    billed_units: dict[str, int]
    tokens: dict[str, int]


class CohereEmbeddings(TypedDict):
    id: str
    response_type: Literal["embeddings_floats", "embeddings_by_type"]
    embeddings: Vectors | dict[str, Vectors | list[str]]
    texts: list[str]
    meta: CohereMeta


class CohereRank(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[str, Any]]


class CohereRanks(TypedDict):
    id: str
    model: str
    results: list[CohereRank]
    usage: Usage
    meta: CohereMeta
