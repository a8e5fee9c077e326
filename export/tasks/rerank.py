"""A classifier of a query and a document, with one logit, or two of which the second is yes."""

from onnxruntime_ep_amx.export.metadata.sentence_transformers import SentenceTransformersConfig
from onnxruntime_ep_amx.export.metadata.source_model import SourceModel
from onnxruntime_ep_amx.export.options import ExportOptions
from onnxruntime_ep_amx.export.task import Evidence
from onnxruntime_ep_amx.export.tasks import classify
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.manifest import QWEN3_RERANKER_INSTRUCTION
from onnxruntime_ep_amx.text.templates import QWEN3_RERANKER_LABELS, QWEN3_RERANKER_TEMPLATE


class Export(classify.Export):
    @staticmethod
    def evidence(
        model: SourceModel, options: ExportOptions, st: SentenceTransformersConfig | None
    ) -> Evidence:
        if model.logits not in (None, 1):
            return Evidence.NONE
        if st and not st.embeds:
            return Evidence.DECLARED
        if model.published_task == "rerank":
            return Evidence.NAME
        # One logit is a relevance, unless something says that it means more.
        hints = options.label_names or options.problem_type or model.config.get("problem_type")
        takes_pairs = options.template is None or "{query}" in options.template
        return Evidence.SHAPE if model.logits == 1 and takes_pairs and not hints else Evidence.NONE

    def read_head(self) -> None:
        super().read_head()
        if len(self.labels) > 2:
            raise AmxError(f"A reranker has one logit or two labels, not {len(self.labels)}")

    def default_labels(self) -> dict[str, str]:
        self.notices.guesses.append("the model answers no or yes. --label sets other tokens.")
        return dict(QWEN3_RERANKER_LABELS)

    def default_template(self) -> str | None:
        if self.st and self.st.listed:
            return None
        if tokens := self.manifest.labels:
            is_qwen3 = self.model.config.get("model_type") == "qwen3"
            if not is_qwen3 or list(tokens.values()) != ["no", "yes"]:
                raise AmxError("This reranker needs a template with {query} and {document}")
        elif self.model.published_task != "rerank":
            return None
        reason = "answers" if tokens else "name"
        self.notices.guesses.append(
            f"the template of Qwen3-Reranker, by the model's {reason}. --template sets another."
        )
        return QWEN3_RERANKER_TEMPLATE

    def read_prompt(self) -> None:
        super().read_prompt()
        template = self.manifest.template
        if template and "{instruction}" in template:
            self.overrides["default_instruction"] = QWEN3_RERANKER_INSTRUCTION
            self.record(default_instruction=QWEN3_RERANKER_INSTRUCTION)
        is_bare = template is None and not self.manifest.message_format
        if is_bare and self.model.causal and self.tokenizer:
            self.notices.warnings.append(
                "this decoder gets a query and a document as a bare pair. Most were trained on a "
                "prompt around them: if this one was, give it with --template."
            )

    def describe_output(self) -> str:
        labels, function = self.labels, self.manifest.relevance_function
        logit = "the logit" if len(labels) == 1 else f"the logit {labels[1]!r} less {labels[0]!r}"
        return f"{logit}, as it is" if function == "identity" else f"the {function} of {logit}"
