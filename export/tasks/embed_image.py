"""A vector for each image: its first token, which pretraining makes a summary of the others."""

import onnx_ir as ir

from onnxruntime_ep_amx.export import heads
from onnxruntime_ep_amx.export.graph import Transformer
from onnxruntime_ep_amx.export.image_task import ImageExport
from onnxruntime_ep_amx.export.metadata.sentence_transformers import SentenceTransformersConfig
from onnxruntime_ep_amx.export.metadata.source_model import SourceModel
from onnxruntime_ep_amx.export.options import ExportOptions
from onnxruntime_ep_amx.export.task import Evidence
from onnxruntime_ep_amx.messages import AmxError


class Export(ImageExport):
    @staticmethod
    def evidence(
        model: SourceModel, options: ExportOptions, st: SentenceTransformersConfig | None
    ) -> Evidence:
        return Evidence.HEAD if model.patches and model.logits is None else Evidence.NONE

    def read_head(self) -> None:
        if self.options.label_names or self.options.problem_type:
            raise AmxError("An embedder has no labels, and no problem type")
        self.record(pooling=["cls"])

    def add_head(self, transformer: Transformer, states: ir.Value) -> None:
        first = transformer.op.Gather(states, 0, axis=1)
        heads.add_output(transformer.builder, "image_embedding", first, "batch", self.model.hidden)

    def describe_output(self) -> str:
        return f"the first token's {self.model.hidden} dimensions"
