"""sentence-transformers' SparseEncoder and MultiVectorEncoder, which treat queries apart."""

from collections.abc import Mapping
from typing import Any

from onnxruntime_ep_amx.tools.verify import loading
from onnxruntime_ep_amx.tools.verify.formatting import Formatted
from onnxruntime_ep_amx.tools.verify.libraries import Overrides, SentenceTransformersLibrary
from onnxruntime_ep_amx.tools.verify.loading import Files


class Retriever(SentenceTransformersLibrary):
    """`name` is the class."""

    usual_method: str  # For a text whose prompt is neither `query` nor `document`.

    def __init__(self, files: Files, overrides: Overrides) -> None:
        import sentence_transformers as st
        from sentence_transformers.base.modules import Transformer

        home, options = files.nearest("modules.json"), dict(loading.OPTIONS)
        with loading.sentence_transformers_tokenizer(files):
            model = getattr(st, self.name)(str(home), device="cpu", model_kwargs=options)
        transformer = next(it for it in model.modules() if isinstance(it, Transformer))
        super().__init__(model, files, home == files.adapter, transformer)
        if chosen := overrides.get("max_tokens"):
            transformer.document_length = chosen
            transformer.query_length = min(transformer.query_length or chosen, chosen)

    def encode(self, formatted: Formatted, prompting: Mapping[str, str]) -> Any:
        role = prompting.get("prompt_name")
        method = f"encode_{role}" if role in ("query", "document") else self.usual_method
        arguments = {**prompting, **self._arguments(formatted), "show_progress_bar": False}
        return getattr(self._model, method)(formatted.texts, **arguments)[0]
