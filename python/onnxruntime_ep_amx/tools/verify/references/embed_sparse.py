"""A sparse embedder's vectors, from sentence-transformers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.tasks.embed_sparse import SparseTask
from onnxruntime_ep_amx.text.encoding import Encoded
from onnxruntime_ep_amx.tools.verify import comparison
from onnxruntime_ep_amx.tools.verify.formatting import Formatted
from onnxruntime_ep_amx.tools.verify.libraries import Library, Overrides
from onnxruntime_ep_amx.tools.verify.loading import Files
from onnxruntime_ep_amx.tools.verify.reference import Result
from onnxruntime_ep_amx.tools.verify.retrievers import Retriever


class Comparison(comparison.Comparison[SparseTask]):
    MEASURE = "Distance of vectors"

    def open_library(self, files: Files, overrides: Overrides) -> Library:
        return SparseEncoder(files, overrides)

    def run_exported(self, encoded: list[Encoded]) -> list[Result]:
        options: Any = self.scoring.options
        dense = np.zeros((len(encoded), self.task.width), np.float32)
        for row, vector in zip(dense, self.task.compute(encoded, options).results, strict=True):
            row[vector.indices] = vector.values
        return [Result(row.ids, vector) for row, vector in zip(encoded, dense, strict=True)]

    def difference(self, ours: Floats, theirs: Floats) -> float:
        """Relative to the reference's length."""
        comparison.check_sizes(ours, theirs)
        if np.count_nonzero(ours) == np.count_nonzero(theirs) > 0:
            ours, theirs = _before_the_cut(ours, theirs), _before_the_cut(theirs, ours)
        return float(np.linalg.norm(ours - theirs) / max(float(np.linalg.norm(theirs)), 1e-12))

    def shown(self, result: Result) -> str:
        return f"{np.count_nonzero(result.scores):,} values"


def _before_the_cut(kept: Floats, other: Floats) -> Floats:
    """Where only the largest values are kept, one that just missed may have been their least."""
    return np.where(kept == 0, np.minimum(other, kept[kept != 0].min()), kept)


class SparseEncoder(Retriever):
    name, usual_method = "SparseEncoder", "encode"

    def __init__(self, files: Files, overrides: Overrides) -> None:
        super().__init__(files, overrides)
        for module in self._model.modules():
            if type(module).__name__ == "SparseStaticEmbedding":
                module.register_forward_pre_hook(self._record)
                if chosen := overrides.get("max_tokens"):
                    room = chosen - self.tokenizer.num_special_tokens_to_add()
                    module.tokenizer.model_max_length = min(module.tokenizer.model_max_length, room)

    def scores(self, formatted: Formatted, prompting: Mapping[str, str]) -> Any:
        return self.encode(formatted, prompting).to_dense()

    def _record(self, _module: object, arguments: Any) -> None:
        """These ids never reach the network."""
        self.ids = arguments[0]["input_ids"][0].tolist()
