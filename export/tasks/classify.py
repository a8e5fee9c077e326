"""A logit for each label: from the checkpoint's head, its modules, or a causal model's tokens."""

from dataclasses import replace
from typing import ClassVar

import onnx_ir as ir

from onnxruntime_ep_amx.export import heads
from onnxruntime_ep_amx.export.graph import Transformer
from onnxruntime_ep_amx.export.metadata.labels import (
    describe_labels,
    head_labels,
    label_token_ids,
    logit_score_ids,
)
from onnxruntime_ep_amx.export.metadata.sentence_transformers import SentenceTransformersConfig
from onnxruntime_ep_amx.export.metadata.source_model import SourceModel
from onnxruntime_ep_amx.export.metadata.st_modules import Readout, read_readout, unsupported
from onnxruntime_ep_amx.export.options import ExportOptions
from onnxruntime_ep_amx.export.readout import apply_readout
from onnxruntime_ep_amx.export.task import Evidence, TaskExport
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.manifest import ScoreFunction, pipeline_score_function


class Export(TaskExport):
    classes: ClassVar[tuple[str, ...]] = ("ForSequenceClassification",)
    st_model_type = "CrossEncoder"

    labels: tuple[str, ...]
    _pad_id: int | None = None  # A token that is never pooled.
    _readout: Readout | None = None  # Of a cross-encoder that is built like an embedder.
    _token_ids: tuple[int, ...] = ()  # The rows of a causal model's head that spell the labels.

    @staticmethod
    def evidence(
        model: SourceModel, options: ExportOptions, st: SentenceTransformersConfig | None
    ) -> Evidence:
        # Labels make a classifier of any causal model, but for a reranker's, which judge a pair.
        is_asked_for = options.labels and "{text}" in (options.template or "")
        return Evidence.OPTIONS if is_asked_for else Evidence.FALLBACK

    def follows(self, st: SentenceTransformersConfig) -> bool:
        has_one_head = bool(st.modules) == (self.model.logits is None)
        return has_one_head and not (st.embeds or self.options.labels)

    def read_head(self) -> None:
        model, options, modules = self.model, self.options, self.st.modules if self.st else []
        if model.logits is not None:
            if options.labels:
                raise AmxError(
                    "Labels are for a causal model, and this checkpoint has a head of its own: "
                    "--label-names renames its labels"
                )
            self.labels = head_labels(model, options, model.logits, self.notices)
            self._pad_id = model.settings.get("pad_token_id", int)
        elif modules and modules[0].kind != "LogitScore":
            self._readout = read_readout(modules, model.hidden, output="scores")
            unnamed = replace(model, config={})  # The config knows nothing of this head.
            self.labels = head_labels(unnamed, options, self._readout.width, self.notices)
            self.record(**self._readout.fields())
        else:
            self._read_label_tokens()
        self._read_score_functions()

    def default_labels(self) -> dict[str, str]:
        """For a causal model, where neither the user nor a module spells any."""
        raise AmxError(
            "This checkpoint has no classification head: spell each label "
            "(--label NAME=TEXT, with --template), or another --task"
        )

    def _read_label_tokens(self) -> None:
        options, st = self.options, self.st
        if not options.labels and self.model.holder("value_head.safetensors"):
            raise AmxError(
                f"{self.model.name} has a value_head.safetensors, which transformers does not "
                "load. To export this reward model, save it as a sequence classifier of one label, "
                "with v_head.summary's weight and bias as score's, and give --head-bias"
            )
        tokens = {} if st else dict(options.labels or self.default_labels())
        if options.label_names:
            raise AmxError("This checkpoint has no head whose labels --label-names could name")
        tokenizer = self.needed_tokenizer().tokenizer
        if st:
            if len(st.modules) > 1:
                raise unsupported(st.modules[1])
            ids = logit_score_ids(st.modules[0])
            tokens = {name: tokenizer.decode([id], False) for name, id in ids.items()}
            self._token_ids = tuple(ids.values())
        else:
            self._token_ids = label_token_ids(tokens, tokenizer)
        if not (st and st.listed):
            self.overrides["labels"] = tokens
        if not self._token_ids and options.problem_type not in (
            None,
            "single_label_classification",
        ):
            raise AmxError(
                f"{options.problem_type} needs each label to be one token: longer labels have a "
                "probability, and no logit of their own"
            )
        self.labels = tuple(tokens)
        self.record(labels=tokens, whole_vocabulary=not self._token_ids)

    def _read_score_functions(self) -> None:
        """Both, as a classifier's folder also opens as a reranker, and the other way round."""
        labels, tokens, chosen = self.labels, self.manifest.labels, self.options.problem_type
        declared = None if tokens else self.model.settings.get("problem_type", str)
        problem_type = chosen or declared
        function = pipeline_score_function(problem_type, len(labels))
        relevance: ScoreFunction = "identity" if chosen == "regression" else "sigmoid"
        if self.st and not chosen:
            activation = self.st.activation(self.model.settings)
            if len(labels) == 1 or tokens:
                relevance = activation or "sigmoid"
            if len(labels) == 1:
                function = relevance
            elif not tokens:
                # Identity is what a CrossEncoder saves for several labels, to be given a softmax.
                function = "softmax" if activation in (None, "identity") else activation
        self.record(score_function=function, relevance_function=relevance)

        self.config.pop("num_labels", None)
        self.config.pop("problem_type", None)
        self.config["id2label"] = dict(enumerate(labels))
        self.config["label2id"] = {name: index for index, name in enumerate(labels)}
        if problem_type:
            self.config["problem_type"] = problem_type

    def add_head(self, transformer: Transformer, states: ir.Value) -> None:
        if self.manifest.whole_vocabulary:
            heads.add_vocabulary_logits(transformer, states)
            return
        if self._readout:
            logits = apply_readout(transformer.builder, states, transformer.attended, self._readout)
        elif self._token_ids:
            logits = heads.label_token_logits(transformer, states, self._token_ids)
        else:
            head = transformer.checkpoint.classifier("sequence")
            logits = heads.classify(transformer, states, head, len(self.labels), self._pad_id)
        heads.add_output(transformer.builder, "logits", logits, "batch", len(self.labels))

    def describe_output(self) -> str:
        return describe_labels(self.labels, self.manifest.score_function)
