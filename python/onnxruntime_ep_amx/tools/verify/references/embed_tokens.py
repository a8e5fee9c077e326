"""A multi-vector embedder's tokens, from sentence-transformers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.tasks.embed_tokens import MultiVectorTask
from onnxruntime_ep_amx.text.encoding import Encoded
from onnxruntime_ep_amx.tools.verify import comparison
from onnxruntime_ep_amx.tools.verify.formatting import Formatted
from onnxruntime_ep_amx.tools.verify.libraries import Library, Overrides
from onnxruntime_ep_amx.tools.verify.loading import Files
from onnxruntime_ep_amx.tools.verify.reference import Result
from onnxruntime_ep_amx.tools.verify.retrievers import Retriever


class Comparison(comparison.Comparison[MultiVectorTask]):
    MEASURE = "Distance of vectors"

    def open_library(self, files: Files, overrides: Overrides) -> Library:
        return MultiVectorEncoder(files, overrides)

    def run_exported(self, encoded: list[Encoded]) -> list[Result]:
        options: Any = self.scoring.options
        results = self.task.compute(encoded, options).results
        return [Result(row.ids, vectors) for row, vectors in zip(encoded, results, strict=True)]

    def difference(self, ours: Floats, theirs: Floats) -> float:
        """The largest of any token, relative to its vector's length."""
        if len(ours) != len(theirs):
            return 1
        comparison.check_sizes(ours, theirs)
        distances, lengths = (np.linalg.norm(it, axis=1) for it in (ours - theirs, theirs))
        return float((distances / np.maximum(lengths, 1e-12)).max(initial=0))


class MultiVectorEncoder(Retriever):
    name, usual_method = "MultiVectorEncoder", "encode_document"

    def scores(self, formatted: Formatted, prompting: Mapping[str, str]) -> Any:
        return self.encode(formatted, prompting)
