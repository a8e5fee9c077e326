"""A classifier of each token."""

import onnx_ir as ir

from onnxruntime_ep_amx.export import heads
from onnxruntime_ep_amx.export.graph import Transformer
from onnxruntime_ep_amx.export.metadata.sentence_transformers import SentenceTransformersConfig
from onnxruntime_ep_amx.export.metadata.source_model import SourceModel
from onnxruntime_ep_amx.export.options import ExportOptions
from onnxruntime_ep_amx.export.task import Evidence
from onnxruntime_ep_amx.export.tasks import classify
from onnxruntime_ep_amx.messages import AmxError


class Export(classify.Export):
    classes = ("ForTokenClassification",)

    @staticmethod
    def evidence(
        model: SourceModel, options: ExportOptions, st: SentenceTransformersConfig | None
    ) -> Evidence:
        return Evidence.HEAD if model.labels_tokens else Evidence.NONE

    def read_head(self) -> None:
        if self.model.logits is None:
            raise AmxError(f"This task needs a token classifier, and {self.model.name} has no head")
        super().read_head()
        if self.options.label_names:  # They decide how words are grouped.
            self.overrides["label_names"] = list(self.labels)

    def add_head(self, transformer: Transformer, states: ir.Value) -> None:
        head, count = transformer.checkpoint.classifier("token"), len(self.labels)
        logits = heads.classify(transformer, states, head, count)
        heads.add_output(transformer.builder, "logits", logits, "batch", "tokens", count)
