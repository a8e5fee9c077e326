"""Embeddings and a reranker for LlamaIndex, in this process. They need the extra [llama-index]."""

import asyncio
from typing import Any

from llama_index.core.base.embeddings.base import BaseEmbedding
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.schema import MetadataMode, NodeWithScore, QueryBundle
from pydantic import BaseModel, PositiveInt

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.on_demand import full_name
from onnxruntime_ep_amx.stored.folder import StrPath
from onnxruntime_ep_amx.tasks import embed, rerank

_TEXTS_AT_ONCE = 512  # LlamaIndex's 10 would fill no batch.


class Embedding(BaseEmbedding):
    """Queries and documents get the checkpoint's prompts. The asynchronous calls take a thread."""

    instruction: str | None = None
    dimensions: int | None = None
    # As fields, these are in the key under which an ingestion pipeline caches vectors.
    revision: str | None = None
    max_tokens: int | None = None
    _embedder: embed.Embedder

    def __init__(self, model: StrPath, **arguments: Any) -> None:
        """`arguments` are the fields, LlamaIndex's too, and the settings of `Embedder`."""
        settings = _settings(arguments, type(self))
        arguments.setdefault("model_name", full_name(model))
        arguments.setdefault("embed_batch_size", _TEXTS_AT_ONCE)
        super().__init__(**arguments)
        self._embedder = embed.Embedder(
            model, revision=self.revision, max_tokens=self.max_tokens, **settings
        )
        self.revision = self._embedder.revision

    def __setstate__(self, state: dict[str, Any]) -> None:
        BaseModel.__setstate__(self, state)  # LlamaIndex's would call __init__ with the fields.

    @classmethod
    def class_name(cls) -> str:
        return "AmxEmbedding"

    def _get_query_embedding(self, query: str) -> list[float]:
        (vector,) = self._embedder.encode_query([query], self.instruction, self.dimensions)
        return list(vector.tolist())

    def _get_text_embedding(self, text: str) -> list[float]:
        return self._get_text_embeddings([text])[0]

    def _get_text_embeddings(self, texts: list[str]) -> list[list[float]]:
        return list(self._embedder.encode_document(texts, None, self.dimensions).tolist())

    async def _aget_query_embedding(self, query: str) -> list[float]:
        return await asyncio.to_thread(self._get_query_embedding, query)

    async def _aget_text_embedding(self, text: str) -> list[float]:
        return await asyncio.to_thread(self._get_text_embedding, text)

    async def _aget_text_embeddings(self, texts: list[str]) -> list[list[float]]:
        return await asyncio.to_thread(self._get_text_embeddings, texts)


class Reranker(BaseNodePostprocessor):
    """Gives the best nodes with their new scores, best first."""

    top_n: PositiveInt | None
    instruction: str | None = None
    _reranker: rerank.Reranker

    def __init__(self, model: StrPath, top_n: int | None = 3, **arguments: Any) -> None:
        """A `top_n` of None keeps all. `arguments` are fields, or settings of `amx.Reranker`."""
        settings = _settings(arguments, type(self))
        arguments["top_n"] = top_n
        super().__init__(**arguments)
        self._reranker = rerank.Reranker(model, **settings)

    def __setstate__(self, state: dict[str, Any]) -> None:
        BaseModel.__setstate__(self, state)

    @classmethod
    def class_name(cls) -> str:
        return "AmxReranker"

    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        if query_bundle is None:
            raise AmxError("A reranker needs the query: give query_str or query_bundle")
        texts = [each.node.get_content(MetadataMode.EMBED) for each in nodes]
        scores = self._reranker.score(query_bundle.query_str, texts, self.instruction).tolist()
        ranked = sorted(zip(nodes, scores, strict=True), key=lambda pair: -pair[1])
        return [NodeWithScore(node=it.node, score=score) for it, score in ranked[: self.top_n]]


def _settings(arguments: dict[str, Any], owner: type[BaseModel]) -> dict[str, Any]:
    """Takes those out that are no fields."""
    return {name: arguments.pop(name) for name in arguments.keys() - owner.model_fields}
