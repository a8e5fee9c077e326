"""An embedder's unit vectors, from sentence-transformers."""

import json
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import transformers

from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.tasks.embed import EmbedTask
from onnxruntime_ep_amx.text.encoding import Encoded
from onnxruntime_ep_amx.tools.verify import comparison, loading
from onnxruntime_ep_amx.tools.verify.formatting import Formatted
from onnxruntime_ep_amx.tools.verify.libraries import (
    Library,
    Overrides,
    SentenceTransformersLibrary,
)
from onnxruntime_ep_amx.tools.verify.loading import Files
from onnxruntime_ep_amx.tools.verify.reference import Result


class Comparison(comparison.Comparison[EmbedTask]):
    MEASURE = "Distance of vectors"

    def open_library(self, files: Files, overrides: Overrides) -> Library:
        listed = files.model / "modules.json"
        modules = json.loads(listed.read_bytes()) if listed.exists() else []
        if modules and modules[0]["type"].endswith(".StaticEmbedding"):
            return StaticEmbedding(files)
        return SentenceTransformer(files, overrides)

    def run_exported(self, encoded: list[Encoded]) -> list[Result]:
        options: Any = self.scoring.options
        vectors = self.task.compute(encoded, options).results
        return [Result(row.ids, vector) for row, vector in zip(encoded, vectors, strict=True)]

    def difference(self, ours: Floats, theirs: Floats) -> float:
        comparison.check_sizes(ours, theirs)
        return float(np.linalg.norm(ours - theirs))


class SentenceTransformer(SentenceTransformersLibrary):
    name = "SentenceTransformer"
    instructs_only_queries = True

    def __init__(self, files: Files, overrides: Overrides) -> None:
        import sentence_transformers as st

        home = files.nearest("modules.json")
        options = dict(loading.OPTIONS)
        with loading.sentence_transformers_tokenizer(files):
            model: Any = st.SentenceTransformer(str(home), device="cpu", model_kwargs=options)
        if "pooling" in overrides and not (home / "modules.json").exists():
            model[1] = type(model[1])(model[0].get_embedding_dimension(), overrides["pooling"])
        super().__init__(model, files, home == files.adapter)

    def scores(self, formatted: Formatted, prompting: Mapping[str, str]) -> Any:
        arguments = {**prompting, **self._arguments(formatted), "show_progress_bar": False}
        return self._model.encode(formatted.texts, normalize_embeddings=True, **arguments)[0]


class StaticEmbedding(Library):
    """It has a bare tokenizer, and no network of transformers'."""

    name = "SentenceTransformer"
    instructs_only_queries = True
    token_limit = sys.maxsize

    def __init__(self, files: Files) -> None:
        import sentence_transformers as st

        self._model: Any = st.SentenceTransformer(str(files.model), device="cpu")
        module: Any = self._model[0]
        self._own = module.tokenizer
        self._own.post_processor = None  # Which it never applies.
        self.tokenizer = transformers.TokenizersBackend(  # type: ignore[no-untyped-call]
            tokenizer_object=self._own
        )
        self.max_tokens = (self._own.truncation or {}).get("max_length", self.token_limit)
        self.ids = []
        module.embedding.register_forward_pre_hook(self._record)

    def take_texts_as_they_are(self) -> None:
        self._model.default_prompt_name = None

    def scores(self, formatted: Formatted, prompting: Mapping[str, str]) -> Any:
        self._own.enable_truncation(self.max_tokens, direction=self.tokenizer.truncation_side)
        arguments = {**prompting, "show_progress_bar": False}
        return self._model.encode(formatted.texts, normalize_embeddings=True, **arguments)[0]

    def _record(self, _module: object, arguments: Any) -> None:
        self.ids = arguments[0].tolist()
