"""A vector for each text, pooled and projected as sentence-transformers declares."""

from typing import Literal

import onnx_ir as ir
from onnxscript import GraphBuilder

from onnxruntime_ep_amx.export import heads
from onnxruntime_ep_amx.export.checkpoint import Checkpoint
from onnxruntime_ep_amx.export.graph import Transformer
from onnxruntime_ep_amx.export.metadata.sentence_transformers import SentenceTransformersConfig
from onnxruntime_ep_amx.export.metadata.source_model import SourceModel
from onnxruntime_ep_amx.export.metadata.st_modules import (
    UNIT_OUTPUT,
    Normalize,
    Readout,
    read_readout,
)
from onnxruntime_ep_amx.export.options import ExportOptions
from onnxruntime_ep_amx.export.pooling import PoolingMode
from onnxruntime_ep_amx.export.readout import apply_readout, unit_length
from onnxruntime_ep_amx.export.task import Evidence, TaskExport
from onnxruntime_ep_amx.graph_passes.preparation.opset import raise_opset
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.manifest import QWEN3_EMBEDDING_TEMPLATE
from onnxruntime_ep_amx.text.templates import instruction_template
from onnxruntime_ep_amx.text.tokenizing import Frame

_UNNORMALIZED_OUTPUT = "unnormalized_embedding"


class _Table(Transformer):
    """A static model. It must not get attention's mask, which grows with a text's square."""

    def final_states(self) -> ir.Value:
        return self.embeddings()


class Export(TaskExport):
    private_outputs = (_UNNORMALIZED_OUTPUT,)
    st_model_type = "SentenceTransformer"

    @staticmethod
    def evidence(
        model: SourceModel, options: ExportOptions, st: SentenceTransformersConfig | None
    ) -> Evidence:
        # An embedder is a popular base for classifiers, which keep its name and its files.
        if options.labels or model.logits is not None:
            return Evidence.NONE
        if st and st.embeds:
            return Evidence.DECLARED
        return Evidence.NAME if model.published_task == "embed" else Evidence.NONE

    def follows(self, st: SentenceTransformersConfig) -> bool:
        return st.embeds

    def read_head(self) -> None:
        if self.options.labels or self.options.label_names or self.options.problem_type:
            raise AmxError("An embedder has no labels, and no problem type")
        self._readout = readout = self._read_readout()
        if readout.pooling and not (self.st and self.st.listed):
            self.overrides["pooling"] = list(readout.pooling)
        is_unit = readout.steps and isinstance(readout.steps[-1], Normalize)
        output = UNIT_OUTPUT if is_unit else _UNNORMALIZED_OUTPUT
        self.record(**readout.fields(), embedding_output=output)

    def _read_readout(self) -> Readout:
        if self.model.pooled:
            for module in self.st.modules if self.st else []:
                # The graph's own pooling cannot know where the prompt ends.
                module.settings().get("include_prompt", Literal[True])
            return Readout((), self.model.hidden)
        if self.st:
            return read_readout(self.st.modules, self.model.hidden)
        pooling: PoolingMode = "lasttoken" if self.model.causal else "mean"
        self.notices.guesses.append(f"{pooling} pooling, as no modules.json declares any.")
        return Readout((pooling,), self.model.hidden)

    def default_template(self) -> str | None:
        """Without one, an embedder takes an instruction as a plain prompt."""
        manifest = self.manifest
        pools_last = manifest.pooling in ([], ["lasttoken"]) and manifest.include_prompt
        if not (self.model.causal and pools_last) or manifest.message_format:
            return None
        if (own := instruction_template(manifest.prompts)) or self.model.published_task != "embed":
            return own
        self.notices.guesses.append(
            "an instruction takes Qwen3-Embedding's wording, by the model's name. --template sets "
            "another."
        )
        return QWEN3_EMBEDDING_TEMPLATE

    def read_prompt(self) -> None:
        super().read_prompt()
        if self.manifest.message_format or self.options.template or not self.tokenizer:
            return
        if "lasttoken" in self.manifest.pooling and not Frame(self.tokenizer.tokenizer, 1).closing:
            self.notices.warnings.append(
                "the last token is pooled, and the tokenizer appends no closing token. If the "
                "model was trained with one, add it with --template, as in '{text}<|endoftext|>'."
            )

    def transformer(self, builder: GraphBuilder, checkpoint: Checkpoint) -> Transformer:
        return (_Table if self.model.is_static else Transformer)(builder, checkpoint)

    def add_head(self, transformer: Transformer, states: ir.Value) -> None:
        self._add_vectors(transformer.builder, states, transformer.attended)

    def extend_graph(self, model: ir.Model, output: ir.Value) -> None:
        mask = next((value for value in model.graph.inputs if value.name == "attention_mask"), None)
        # Embedder takes the last token itself, so that graph can keep just its outputs.
        takes_last = self._readout == Readout(("lasttoken",), self.model.hidden)
        if self.model.pooled or mask is None or takes_last:
            self.record(embedding_output=output.name)
            return
        raise_opset(model)
        # The builder names its constants alike in every module, and may have made this graph too.
        for value in list(model.graph.initializers.values()):
            if str(value.name).startswith("const_") and not value.is_graph_input():
                value.name = f"original.{value.name}"
        builder = GraphBuilder(model.graph)
        builder.push_module("readout")  # Keeps its names apart from the graph's.
        states = builder.op.Cast(output, to=ir.DataType.FLOAT)
        self._add_vectors(builder, states, builder.op.Cast(mask, to=ir.DataType.BOOL))

    def _add_vectors(self, builder: GraphBuilder, states: ir.Value, attended: ir.Value) -> None:
        x, width = apply_readout(builder, states, attended, self._readout), self._readout.width
        name = str(self.manifest.embedding_output)
        if name != UNIT_OUTPUT:
            heads.add_output(builder, UNIT_OUTPUT, unit_length(builder, x), "batch", width)
        heads.add_output(builder, name, x, "batch", width)

    def describe_input(self, *, template_is_optional: bool = False) -> str:
        is_for_queries = "{instruction}" in (self.manifest.template or "")
        return super().describe_input(template_is_optional=is_for_queries)

    def describe_output(self) -> str:
        manifest = self.manifest
        pooling = " and ".join(manifest.pooling) or "the graph's own"
        steps = [f"{pooling} pooling{'' if manifest.include_prompt else ' without the prompt'}"]
        cut = [f"the first {manifest.dimensions} dimensions"] if manifest.dimensions else []
        return ", then ".join([*steps, *manifest.modules, *cut])
