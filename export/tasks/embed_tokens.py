"""A vector for each token, as ColBERT and its successors give."""

from typing import Any, Literal

import onnx_ir as ir
from pydantic import PositiveInt
from tokenizers import AddedToken

from onnxruntime_ep_amx.export import heads
from onnxruntime_ep_amx.export.graph import Transformer
from onnxruntime_ep_amx.export.metadata import colbert
from onnxruntime_ep_amx.export.metadata.sentence_transformers import SentenceTransformersConfig
from onnxruntime_ep_amx.export.metadata.source_model import Settings, SourceModel
from onnxruntime_ep_amx.export.metadata.st_modules import width_after
from onnxruntime_ep_amx.export.options import ExportOptions
from onnxruntime_ep_amx.export.readout import apply_steps
from onnxruntime_ep_amx.export.roles import RoleExport
from onnxruntime_ep_amx.export.task import Evidence
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.retrieval import MultiVectorSettings, Role

_MODEL_TYPES = ("MultiVectorEncoder", "ColBERT")


class Export(RoleExport):
    other_classes = (colbert.STANFORD_CLASS,)
    st_model_type = "MultiVectorEncoder"

    settings: MultiVectorSettings

    @staticmethod
    def evidence(
        model: SourceModel, options: ExportOptions, st: SentenceTransformersConfig | None
    ) -> Evidence:
        is_declared = st and (
            st.model.values.get("model_type") in _MODEL_TYPES
            or any(module.kind == colbert.PYLATE_DENSE for module in st.modules)
        )
        has_head = (is_declared and model.logits is None) or colbert.is_stanford(model)
        return Evidence.HEAD if has_head else Evidence.NONE

    def follows(self, st: SentenceTransformersConfig) -> bool:
        return st.embeds and st.listed

    def read_head(self) -> None:
        self.refuse_options()
        if self.st:
            self.st.expect_task("feature-extraction")
            self._colbert = found = colbert.read_modules(self.model, self.st)
        elif colbert.is_stanford(self.model):
            self._colbert = found = colbert.read_stanford(self.model)
        else:
            raise AmxError(
                f"{self.model.name} is no multi-vector model: those of sentence-transformers, "
                "PyLate and Stanford's ColBERT are read"
            )
        self._expansion = found.transformer.part("query_expansion")
        self._add_prefix_tokens()
        similarity = self.st and self.st.model.get("similarity_fn_name", str)
        self.settings = MultiVectorSettings(
            **self._read_expansion(),
            **(self._read_mask(found.mask) if found.mask else {}),
            mean_similarity=similarity == "meanmaxsim",
        )
        projection = ["Dense"] * found.projects_inline
        self.record(modules=[*projection, *(type(step).__name__ for step in found.steps)])

    def _add_prefix_tokens(self) -> None:
        """A marker such as [unused0] is in the vocabulary, and would be split all the same."""
        tokenizer = self.needed_tokenizer().tokenizer
        for prefix in filter(str.strip, self._colbert.prefixes.values()):
            known = (it for it in (prefix, prefix.split()[0]) if self._id(it) is not None)
            marker = next(known, None)
            if marker and tokenizer.encode(marker, add_special_tokens=False).tokens != [marker]:
                tokenizer.add_special_tokens([AddedToken(marker, normalized=False, special=True)])

    def _read_expansion(self) -> dict[str, Any]:
        expansion, tokenizer = self._expansion, self.needed_tokenizer()
        if not expansion.values:
            return {}
        expansion.allow_only("strategy", "attend", "token", "length")
        length, attends = expansion.get("length", PositiveInt), expansion.get("attend", bool, False)
        named = tokenizer.named_tokens
        token = expansion.get("token", str, named.get("mask_token", named.get("eos_token")))
        if not (length and expansion.get("strategy", Literal["fixed", "min"])):
            raise AmxError(
                f"The query_expansion in {expansion.where} needs a strategy and a length"
            )
        if length > self.model.token_limit:
            raise expansion.refusal("length")
        if token is None or (id := self._id(token)) is None:
            raise AmxError(f"The vocabulary has no {token or 'mask token'} to expand queries with")
        if tokenizer.pads_left:
            raise AmxError("Queries are expanded on the right, and the padding_side is left")
        if not (attends or self._colbert.mask):  # Nothing would read those tokens.
            return {}
        return {"expanded_length": length, "expansion_id": id, "attends_expansion": attends}

    def _read_mask(self, mask: Settings) -> dict[str, Any]:
        ids = map(self._id, mask.get("skiplist_words", list[str], []))
        roles = mask.get("skiplist_tasks", str | list[str], "document")
        return {
            "skipped_ids": sorted({id for id in ids if id is not None}),
            "skipping_roles": [roles] if isinstance(roles, str) else roles,
            "kept_ids": mask.get("keep_only_token_ids", list[int], []),
        }

    def _id(self, token: str) -> int | None:
        return self.needed_tokenizer().tokenizer.token_to_id(token)

    def read_prompt(self) -> None:
        super().read_prompt()
        if self._expansion.values and self.manifest.message_format:
            raise AmxError("Queries cannot both be expanded and go into a chat template")
        prompts = dict(self.manifest.prompts)
        for role, prefix in self._colbert.prefixes.items():
            prompts[role] = prefix + prompts[role].removeprefix(prefix)
        self.record(prompts=prompts)

    def role_lengths(self) -> dict[Role, int | None]:
        lengths = self.stated_lengths(self._colbert.transformer)
        if self._expansion.values.get("strategy") == "fixed":
            lengths["query"] = self._expansion.values["length"]
        return lengths | {"text": lengths.get("document")}

    def fusing_options(self) -> dict[str, Any]:
        """An expansion that is not attended is padding whose results are read."""
        settings = self.settings
        if settings.attends_expansion or not settings.expanded_length:
            return {}
        # A batch is padded with the id 0, which need not be computed.
        return {"zero_padding": False, "pad_id": 0 if settings.expansion_id else None}

    def add_head(self, transformer: Transformer, states: ir.Value) -> None:
        relative, width = transformer.model.relative, self.model.hidden
        if self.fusing_options() and relative and not relative.is_bias:
            raise AmxError("In DeBERTa, an expansion that is not attended would not see its query")
        if self._colbert.projects_inline:
            stored = transformer.checkpoint.tensors.get("linear.weight")
            width = stored.rows if stored else 0
            states = transformer.modules.linear(states, "linear", self.model.hidden, width, False)
        width = width_after(self._colbert.steps, width)
        vectors = apply_steps(transformer.builder, self._colbert.steps, states)
        heads.add_output(transformer.builder, "token_embeddings", vectors, "batch", "tokens", width)

    def describe_output(self) -> str:
        settings, manifest = self.settings, self.manifest
        cut = [f"the first {manifest.dimensions} dimensions"] if manifest.dimensions else []
        parts = [", then ".join(["each token", *manifest.modules, *cut])]
        if settings.expanded_length:
            parts.append(f"queries are filled up to {settings.expanded_length} tokens")
        if settings.skipped_ids:
            parts.append(f"{len(settings.skipped_ids)} kinds of token are left out")
        return "; ".join(parts)
