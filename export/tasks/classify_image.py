"""A logit for each label of an image."""

from dataclasses import replace

import onnx_ir as ir

from onnxruntime_ep_amx.export import heads
from onnxruntime_ep_amx.export.graph import Transformer
from onnxruntime_ep_amx.export.image_task import ImageExport
from onnxruntime_ep_amx.export.metadata.labels import (
    describe_labels,
    head_labels,
    with_distinct_labels,
)
from onnxruntime_ep_amx.export.metadata.sentence_transformers import SentenceTransformersConfig
from onnxruntime_ep_amx.export.metadata.source_model import SourceModel
from onnxruntime_ep_amx.export.options import ExportOptions
from onnxruntime_ep_amx.export.task import Evidence
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.manifest import pipeline_score_function


class Export(ImageExport):
    classes = ("ForImageClassification",)

    @staticmethod
    def evidence(
        model: SourceModel, options: ExportOptions, st: SentenceTransformersConfig | None
    ) -> Evidence:
        return Evidence.HEAD if model.patches and model.logits is not None else Evidence.NONE

    def read_head(self) -> None:
        model, options = self.model, self.options
        if model.logits is None:
            raise AmxError(f"{model.name} has no classification head: it can only embed images")
        if options.label_names is None:
            model = replace(model, config=with_distinct_labels(model.config, self.notices.warnings))
        self.labels = head_labels(model, options, model.logits or 0, self.notices)
        problem_type = options.problem_type or model.settings.get("problem_type", str)
        self.record(score_function=pipeline_score_function(problem_type, len(self.labels)))
        self.config.pop("num_labels", None)
        self.config |= {
            "problem_type": problem_type,
            "id2label": dict(enumerate(self.labels)),
            "label2id": {name: index for index, name in enumerate(self.labels)},
        }

    def add_head(self, transformer: Transformer, states: ir.Value) -> None:
        op, model, count = transformer.op, transformer.model, len(self.labels)
        x, width = op.Gather(states, 0, axis=1), model.hidden
        if model.patches and model.patches.classifies_mean:
            patches = op.Slice(states, [1], [self.manifest.max_tokens], [1])
            x, width = op.Concat(x, op.ReduceMean(patches, [1], keepdims=0), axis=1), 2 * width
        logits = transformer.modules.linear(x, model.sequence_head.output, width, count, bias=True)
        heads.add_output(transformer.builder, "logits", logits, "batch", count)

    def describe_output(self) -> str:
        return describe_labels(self.labels, self.manifest.score_function)
