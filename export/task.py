"""What the exports of all tasks share: the tokenizer, the prompt, the length and the summary."""

from abc import ABC, abstractmethod
from dataclasses import replace
from enum import IntEnum, auto
from pathlib import Path
from typing import Any, ClassVar

import onnx_ir as ir
from onnxscript import GraphBuilder

from onnxruntime_ep_amx._native import MAX_RUN_TOKENS
from onnxruntime_ep_amx.export.checkpoint import Checkpoint
from onnxruntime_ep_amx.export.graph import Transformer
from onnxruntime_ep_amx.export.metadata.sentence_transformers import SentenceTransformersConfig
from onnxruntime_ep_amx.export.metadata.source_model import Notices, SourceModel
from onnxruntime_ep_amx.export.metadata.tokenizer import SavedTokenizer, read_tokenizer
from onnxruntime_ep_amx.export.options import ExportOptions
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.stored.folder import TOKENIZER_FILE, copy_tokenizer
from onnxruntime_ep_amx.stored.manifest import Manifest
from onnxruntime_ep_amx.text.templates import template_hints

_CHARACTERS_SHOWN = 60


class Evidence(IntEnum):
    """What says that a model is meant for a task, from the weakest to the strongest."""

    NONE = auto()
    FALLBACK = auto()
    SHAPE = auto()  # Its class, or the width of its head.
    NAME = auto()
    DECLARED = auto()  # By the files of sentence-transformers.
    OPTIONS = auto()
    HEAD = auto()  # One that serves no other task.


class TaskExport(ABC):
    """What a model means for one task. Making one reads all of that, and builds no graph."""

    classes: ClassVar[tuple[str, ...]] = ()  # How those of transformers with its head end.
    other_classes: ClassVar[tuple[str, ...]] = ()  # The whole names of other libraries' classes.
    cuts_texts: ClassVar[bool] = True  # Or else a text that is too long is refused.
    longest_default: ClassVar[int] = MAX_RUN_TOKENS  # For max_tokens, unless the user chooses.
    private_outputs: ClassVar[tuple[str, ...]] = ()  # Only the task's class reads these.
    st_model_type: ClassVar[str | None] = None  # Its class in sentence-transformers.

    def __init__(
        self,
        name: str,
        model: SourceModel,
        options: ExportOptions,
        st: SentenceTransformersConfig | None,
        declared_task: str,
    ) -> None:
        self.model, self.options, self.notices = model, options, Notices()
        self.declared_task = declared_task  # What the task is where none is chosen.
        self.config = dict(model.config)  # For the folder, with the head that the graph has.
        # Whatever does not come from the checkpoint is recorded here, as it is decided.
        given = ("labels", "problem_type", "template", "truncation_side", "head_bias", "adapter")
        self.overrides = {key: value for key in given if (value := getattr(options, key))}
        self.manifest = Manifest(task=name, causal=model.causal, overrides=self.overrides)
        self.read(st)

    def read(self, st: SentenceTransformersConfig | None) -> None:
        model = self.model
        if model.patches:
            raise AmxError(
                f"{model.name} takes images: use ImageClassifier or ImageEmbedder, whose tasks are "
                "classify_image and embed_image"
            )
        if model.is_static and self.manifest.task != "embed":
            raise AmxError(f"{model.name} has no layers, so its only task is embed")
        self.st = st = st if st and self.follows(st) else None
        if st:
            st.check(self.st_model_type, self.notices)
        arguments, lowercase = (st.tokenizer_arguments, st.lowercases) if st else ({}, False)
        own = model.inside(model.subfolder)
        self.tokenizer = read_tokenizer(own, arguments, lowercase, self.notices)
        self.read_head()
        self.read_prompt()
        self.read_length()
        if self.tokenizer is None:
            self.notices.warnings.append(
                f"{model.name} has no {TOKENIZER_FILE}, so the export takes only token ids. "
                "The tokenizer's save_pretrained writes one."
            )

    @staticmethod
    @abstractmethod
    def evidence(
        model: SourceModel, options: ExportOptions, st: SentenceTransformersConfig | None
    ) -> Evidence: ...

    @abstractmethod
    def read_head(self) -> None:
        """Refuses a model or options that do not fit, and records what the outputs mean."""

    @abstractmethod
    def add_head(self, transformer: Transformer, states: ir.Value) -> None:
        """Adds the graph's outputs, given the last layer's [batch, tokens, hidden]."""

    @abstractmethod
    def describe_output(self) -> str: ...

    def transformer(self, builder: GraphBuilder, checkpoint: Checkpoint) -> Transformer:
        return Transformer(builder, checkpoint)

    def follows(self, st: SentenceTransformersConfig) -> bool:
        """A model that was given another head may still lie among the old one's modules."""
        return False

    def default_template(self) -> str | None:
        return None

    def extend_graph(self, model: ir.Model, output: ir.Value) -> None:  # noqa: B027
        """Adds to another exporter's graph whatever the task needs after its `output`."""

    def fusing_options(self) -> dict[str, Any]:
        """Further arguments of `graph_passes.fuse`."""
        return {}

    def record(self, **fields: Any) -> None:
        self.manifest = replace(self.manifest, **fields)

    def needed_tokenizer(self) -> SavedTokenizer:
        if self.tokenizer is None:
            raise AmxError(
                f"Labels and templates need the tokenizer, and {self.model.name} has no "
                f"{TOKENIZER_FILE}: save it there with the tokenizer's save_pretrained"
            )
        return self.tokenizer

    def read_prompt(self) -> None:
        if self.st:
            self.record(**self.st.layout())
        if (template := self.options.template) is None:
            template = self.default_template()
        else:
            self.needed_tokenizer()
            self.notices.warnings += template_hints(template)
            if not self.manifest.include_prompt:
                raise AmxError(
                    "This model's pooling leaves its prompt out (include_prompt is false), so it "
                    "takes no template: give the prompt as an instruction when you embed"
                )
        if template is not None:
            self.overrides["template"] = template
            self.record(template=template)
        if (tokenizer := self.tokenizer) is None:
            return

        variables: dict[str, Any] = dict(tokenizer.named_tokens)
        if self.st:
            variables |= self.st.chat_variables
        elif (self.manifest.labels or self.manifest.whole_vocabulary) and template is None:
            variables["add_generation_prompt"] = True  # The answer follows.
        self.record(
            chat_template=tokenizer.chat_template,
            chat_variables=variables if tokenizer.chat_template else {},
            token_types=tokenizer.token_types,
            split_special_tokens=tokenizer.split_special_tokens,
        )

    def read_length(self) -> None:
        tokenizer, chosen = self.tokenizer, self.options.max_tokens
        limit = min(self.model.token_limit, MAX_RUN_TOKENS)
        stated = tokenizer.max_length if tokenizer and self.cuts_texts else None
        max_tokens = min(chosen or min(stated or limit, self.longest_default), limit)
        if chosen and chosen > limit:
            self.notices.warnings.append(f"texts are cut at {limit} tokens, the model's own limit.")
        if chosen:
            self.overrides["max_tokens"] = max_tokens
        side = self.options.truncation_side or (tokenizer.truncation_side if tokenizer else "right")
        self.record(max_tokens=max_tokens, token_limit=limit, truncation_side=side)

    def write_tokenizer(self, folder: Path) -> None:
        if self.tokenizer:
            copy_tokenizer(self.tokenizer.folder, folder)
            built = self.tokenizer.tokenizer.to_str(pretty=True)
            (folder / TOKENIZER_FILE).write_text(built, encoding="utf-8")

    def log_summary(self) -> None:
        """What the export understood, for the user to check."""
        lines = {
            "Task": self.manifest.task,
            "Input": self.describe_input(),
            "Length": self.describe_length(),
            "Output": self.describe_output(),
        }
        for name, value in lines.items():
            log.info(f"{name + ':':8}{value}")
        for guess in self.notices.guesses:
            log.warning(f"Guess: {guess}")
        for warning in self.notices.warnings:
            log.warning(f"Warning: {warning}")

    def describe_input(self, *, template_is_optional: bool = False) -> str:
        manifest = self.manifest
        own = "the chat template" if manifest.message_format else "the text as it is"
        if prompts := [name for name, text in manifest.prompts.items() if text]:
            default = manifest.default_prompt_name
            own += f"; prompts {', '.join(map(repr, prompts))}, by default {default or None!r}"
        if (text := manifest.template) is None:
            return own
        shown = text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}..."
        template = f"the template {shown!r}"
        if template_is_optional:
            return f"{own}; with an instruction, {template}"
        if manifest.message_format or prompts:
            return f"{template}, in place of the checkpoint's own prompts and chat template"
        return template

    def describe_length(self) -> str:
        kept = "start" if self.manifest.truncation_side == "right" else "end"
        return f"{self.manifest.max_tokens:,} tokens; a longer text keeps its {kept}"
