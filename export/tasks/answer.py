"""For each token, a logit that an answer starts there, and one that it ends there."""

import onnx_ir as ir

from onnxruntime_ep_amx.export import heads
from onnxruntime_ep_amx.export.graph import Transformer
from onnxruntime_ep_amx.export.metadata.sentence_transformers import SentenceTransformersConfig
from onnxruntime_ep_amx.export.metadata.source_model import SourceModel
from onnxruntime_ep_amx.export.options import ExportOptions
from onnxruntime_ep_amx.export.task import Evidence, TaskExport
from onnxruntime_ep_amx.messages import AmxError

_LABELS = ("start", "end")


class Export(TaskExport):
    classes = ("ForQuestionAnswering",)
    longest_default = 384  # The window of transformers' pipeline, and of its training scripts.

    @staticmethod
    def evidence(
        model: SourceModel, options: ExportOptions, st: SentenceTransformersConfig | None
    ) -> Evidence:
        return Evidence.HEAD if model.finds_spans else Evidence.NONE

    def read_head(self) -> None:
        model, options = self.model, self.options
        if not model.finds_spans or model.causal:
            raise AmxError(
                "This task needs an encoder with a head for question answering, and "
                f"{model.name} is {model.config.get('architectures') or 'none'}"
            )
        if options.labels or options.label_names or options.problem_type or options.template:
            raise AmxError("A model that finds answers has no labels, problem type or template")
        self.config["id2label"] = dict(enumerate(_LABELS))
        self.config["label2id"] = {name: index for index, name in enumerate(_LABELS)}

    def add_head(self, transformer: Transformer, states: ir.Value) -> None:
        head = transformer.checkpoint.classifier("span")
        logits = heads.classify(transformer, states, head, len(_LABELS))
        heads.add_output(transformer.builder, "logits", logits, "batch", "tokens", len(_LABELS))

    def describe_input(self, *, template_is_optional: bool = False) -> str:
        return "a question and its context"

    def describe_length(self) -> str:
        return f"any, in windows of {self.manifest.max_tokens:,} tokens"

    def describe_output(self) -> str:
        return "the most probable span of the context"
