"""An embedder's folder with a head after its last node, which makes it a classifier's."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnxruntime_ep_amx.graph_passes.rewriting import DOMAIN
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.checksums import compute_checksums
from onnxruntime_ep_amx.stored.folder import (
    MODEL_FILE,
    copy_tokenizer,
    read_config,
    read_manifest,
    whole_graph,
    write_config,
)
from onnxruntime_ep_amx.stored.manifest import FORMAT_VERSION
from onnxruntime_ep_amx.stored.onnx_files import load_model, save_model
from onnxruntime_ep_amx.text.prompts import prompt_for
from onnxruntime_ep_amx.tools.fitting.regression import Head

_SCOPE = "fitted_head"


class Trunk:
    """The embedder that a head goes on. Its weights are copied as they are, packed or not."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._manifest = folder, read_manifest(folder)
        self._model = load_model(whole_graph(folder))
        outputs = {value.name: value for value in self._model.graph.outputs}
        vectors = outputs.get(self._manifest.embedding_output)
        if not (vectors and self._manifest.pooling and len(vectors.shape or ()) == 2):
            raise AmxError(
                f"The graph of {folder} leaves no place for a head: name the embedder's checkpoint"
            )
        self._vectors = vectors
        self.prompt_name = prompt_for("classification", self._manifest).prompt_name

    def write(
        self, output: Path, head: Head, labels: Sequence[str], accuracy: float | None
    ) -> None:
        self._add(head)
        save_model(self._model, output)
        copy_tokenizer(self._folder, output)

        manifest = self._manifest
        overrides = manifest.overrides | {"fitted_head": True}
        if "{instruction}" in (manifest.template or ""):  # It is for queries, and went unused.
            manifest = replace(manifest, template=None, default_instruction=None)
            overrides.pop("template", None)
        if self.prompt_name:
            overrides["prompt_name"] = self.prompt_name
        manifest = replace(
            manifest,
            task="classify",
            default_prompt_name=self.prompt_name or manifest.default_prompt_name,
            score_function="softmax",
            embedding_output=None,
            dimensions=None,
            settings={"held_out_accuracy": accuracy},
            overrides=overrides,
            format_version=FORMAT_VERSION,
            checksums=compute_checksums(output),
        )
        config = read_config(self._folder)
        config.pop("num_labels", None)
        config["problem_type"] = "single_label_classification"
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {name: index for index, name in enumerate(labels)}
        write_config(output, config, manifest)

    def _add(self, head: Head) -> None:
        graph, (labels, width) = self._model.graph, head.weights.shape
        tape = ir.tape.Tape(graph)  # onnxscript's builder would reuse the graph's names.

        def constant(name: str, value: ArrayLike) -> ir.Value:
            return tape.initializer(ir.tensor(np.asarray(value)), f"{_SCOPE}.{name}")

        axes = constant("axes", [1])
        x = tape.op(
            "Slice", [self._vectors, constant("start", [0]), constant("end", [width]), axes]
        )
        least = constant("least_length", np.float32(1e-12))
        x = tape.op("Div", [x, tape.op("Max", [tape.op("ReduceL2", [x, axes]), least])])
        operands = [x, constant("weight", head.weights), constant("bias", head.bias)]
        if self._manifest.fused:  # Unlike Gemm, Head gives a row the same bits in any batch.
            logits = tape.op("Head", operands, domain=DOMAIN)
        else:
            logits = tape.op("Gemm", operands, {"transB": 1})
        logits.name, logits.dtype = "logits", ir.DataType.FLOAT
        logits.shape = ir.Shape(["batch", labels])
        graph.outputs.clear()
        graph.outputs.append(logits)
        RemoveUnusedNodesPass()(self._model)


def read_head(folder: Path) -> Head:
    stored = load_model(folder / MODEL_FILE).graph.initializers
    weights, bias = (stored[f"{_SCOPE}.{name}"].const_value for name in ("weight", "bias"))
    assert weights is not None and bias is not None
    return Head(weights.numpy().copy(), bias.numpy().copy())
