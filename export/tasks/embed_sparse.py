"""A sparse vector for each text: SPLADE's, or the latents of a sparse autoencoder."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
from pydantic import PositiveInt

from onnxruntime_ep_amx._native import MAX_RUN_TOKENS
from onnxruntime_ep_amx.export import heads, sparse_heads
from onnxruntime_ep_amx.export.graph import Transformer
from onnxruntime_ep_amx.export.metadata.sentence_transformers import SentenceTransformersConfig
from onnxruntime_ep_amx.export.metadata.source_model import Settings, SourceModel
from onnxruntime_ep_amx.export.metadata.st_modules import Module, read_readout
from onnxruntime_ep_amx.export.metadata.token_weights import TokenWeights, read_token_weights
from onnxruntime_ep_amx.export.options import ExportOptions
from onnxruntime_ep_amx.export.roles import RoleExport
from onnxruntime_ep_amx.export.sparse_heads import Autoencoder, Splade
from onnxruntime_ep_amx.export.task import Evidence
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.folder import TOKEN_WEIGHTS_FILE
from onnxruntime_ep_amx.stored.retrieval import Role, SparseSettings
from onnxruntime_ep_amx.text.tokenizing import Frame


class Export(RoleExport):
    st_model_type = "SparseEncoder"

    settings: SparseSettings
    _head: Splade | Autoencoder
    _table: TokenWeights | None = None

    @staticmethod
    def evidence(
        model: SourceModel, options: ExportOptions, st: SentenceTransformersConfig | None
    ) -> Evidence:
        if model.logits is not None:
            return Evidence.NONE
        if st and st.model.values.get("model_type") == "SparseEncoder":
            return Evidence.HEAD
        is_named = "splade" in Path(model.name).name.lower() and _is_masked(model)
        return Evidence.NAME if is_named else Evidence.NONE

    def follows(self, st: SentenceTransformersConfig) -> bool:
        return st.embeds and st.listed

    def read_head(self) -> None:
        self.refuse_options()
        if st := self.st:
            self._head = self._read_modules(st)
        elif _is_masked(self.model):
            self._head = sparse_heads.read_splade(Settings(self.model.name, {}))
        else:
            raise AmxError(
                f"{self.model.name} is neither a SparseEncoder nor a masked language model"
            )
        usual = self._head.active if isinstance(self._head, Autoencoder) else None
        self.settings = SparseSettings(
            max_active_dims=st.model.get("max_active_dims", PositiveInt, usual) if st else None,
            looked_up=self._read_routes(st) if st else [],
        )

    def _read_modules(self, st: SentenceTransformersConfig) -> Splade | Autoencoder:
        match st.modules:
            case [Module("SpladePooling") as pooling]:
                st.expect_task("fill-mask")
                return sparse_heads.read_splade(pooling.settings())
            case [*dense, Module("SparseAutoEncoder") as last]:
                st.expect_task("feature-extraction")
                readout = read_readout(dense, self.model.hidden)
                self.record(**readout.fields())
                return sparse_heads.read_autoencoder(last, readout)
        kinds = ", ".join(module.kind for module in st.modules) or "no module"
        raise AmxError(
            f"In {self.model.name} the transformer is followed by {kinds}. A sparse embedder needs "
            "SpladePooling alone, or a SparseAutoEncoder last"
        )

    def _read_routes(self, st: SentenceTransformersConfig) -> list[Role]:
        """Gives the roles that go to a table of weights."""
        if (routes := st.routes) is None:
            return []
        by_role: dict[Role, list[Module]] = {"query": routes.query, "text": routes.text}
        apart = {role: route for role, route in by_role.items() if route != routes.document}
        for role, route in apart.items():
            if route != routes.query or [it.kind for it in route] != ["SparseStaticEmbedding"]:
                raise AmxError(
                    f"{self.model.name} routes a {role} to {route[0].kind} in {route[0].path}, and "
                    "only a SparseStaticEmbedding may differ from the documents' modules. A second "
                    "masked language model can be exported from its own folder"
                )
        if apart:
            self._table = read_token_weights(routes.query[0], self.model, self.needed_tokenizer())
        return list(apart)

    def role_lengths(self) -> dict[Role, int | None]:
        if self._table is None:
            return super().role_lengths()
        # The table gets no frame, which is taken off after a text is cut.
        length = self._table.max_length + Frame(self.needed_tokenizer().tokenizer, 1).size
        return super().role_lengths() | dict.fromkeys(self.settings.looked_up, length)

    def longest(self, role: Role) -> int:
        return MAX_RUN_TOKENS if role in self.settings.looked_up else super().longest(role)

    def add_head(self, transformer: Transformer, states: ir.Value) -> None:
        if isinstance(head := self._head, Splade):
            vectors = sparse_heads.splade(transformer, states, head)
            width = transformer.model.vocab_size
        else:
            vectors, width = sparse_heads.latents(transformer, states, head), head.weight.rows
        heads.add_output(transformer.builder, "sentence_embedding", vectors, "batch", width)

    def write_tokenizer(self, folder: Path) -> None:
        super().write_tokenizer(folder)
        if self._table:
            np.save(folder / TOKEN_WEIGHTS_FILE, self._table.weights)

    def describe_output(self) -> str:
        head, most = self._head, self.settings.max_active_dims
        if isinstance(head, Splade):
            steps = [f"SPLADE's {head.pooling} over the tokens"]
        else:
            pooling = " and ".join(self.manifest.pooling)
            steps = [f"{pooling} pooling", *self.manifest.modules, "a sparse autoencoder"]
        steps += [f"the {most:,} largest values"] if most else []
        return ", then ".join(steps) + ("; queries are looked up in a table" if self._table else "")


def _is_masked(model: SourceModel) -> bool:
    classes = model.settings.get("architectures", list, [])
    return any(str(name).endswith("ForMaskedLM") for name in classes)
