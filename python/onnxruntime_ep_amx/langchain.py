"""Embeddings and a reranker for LangChain, in this process. They need the extra [langchain]."""

from collections.abc import Sequence
from typing import Any

from langchain_core import embeddings
from langchain_core.callbacks import Callbacks
from langchain_core.documents import BaseDocumentCompressor, Document
from pydantic import PositiveInt

from onnxruntime_ep_amx.stored.folder import StrPath
from onnxruntime_ep_amx.tasks import embed, rerank


class Embeddings(embeddings.Embeddings):
    """Queries and documents get the checkpoint's prompts. The asynchronous calls take a thread."""

    def __init__(
        self,
        model: StrPath,
        *,
        instruction: str | None = None,
        dimensions: int | None = None,
        **settings: Any,
    ) -> None:
        """`instruction` is for queries. `settings` are those of `Embedder`, such as threads."""
        self._embedder = embed.Embedder(model, **settings)
        self._instruction, self._dimensions = instruction, dimensions

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return list(self._embedder.encode_document(texts, None, self._dimensions).tolist())

    def embed_query(self, text: str) -> list[float]:
        (vector,) = self._embedder.encode_query([text], self._instruction, self._dimensions)
        return list(vector.tolist())


class Reranker(BaseDocumentCompressor):
    """Gives copies of the best documents, best first, with a `relevance_score` in the metadata."""

    top_n: PositiveInt | None
    instruction: str | None
    _reranker: rerank.Reranker

    def __init__(
        self,
        model: StrPath,
        top_n: int | None = 3,
        *,
        instruction: str | None = None,
        **settings: Any,
    ) -> None:
        """A `top_n` of None keeps all. `settings` are those of `amx.Reranker`, such as threads."""
        fields: dict[str, Any] = {"top_n": top_n, "instruction": instruction}
        super().__init__(**fields)
        self._reranker = rerank.Reranker(model, **settings)

    def compress_documents(
        self, documents: Sequence[Document], query: str, callbacks: Callbacks = None
    ) -> list[Document]:
        texts = [document.page_content for document in documents]
        scores = self._reranker.score(query, texts, self.instruction).tolist()
        ranked = sorted(zip(documents, scores, strict=True), key=lambda pair: -pair[1])
        return [
            it.model_copy(update={"metadata": it.metadata | {"relevance_score": score}})
            for it, score in ranked[: self.top_n]
        ]
