"""Quantized and 16-bit ONNX files as people download them, or as the usual tools make them."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download

from bench.generation.models import CHAT, LanguageModels
from bench.inputs.models import Models
from bench.inputs.workloads import Batch, Questions, Workload

HUB = "Xenova/all-MiniLM-L6-v2"
CALIBRATION_LENGTHS = range(8, 72, 2)


class Published(NamedTuple):
    graph: Path
    original: Path  # In fp32.
    tokenizer: Path


@dataclass(frozen=True)
class PublishedFiles(Models):
    def minilm(self, kind: str) -> Published:
        """`kind` is dynamic, which the hub has, or a writer below."""
        names = "config.json", "tokenizer.json", "onnx/model.onnx", "onnx/model_quantized.onnx"
        config, tokenizer, original, graph = (Path(hf_hub_download(HUB, name)) for name in names)
        if kind != "dynamic":
            assert self.questions
            texts, random = Questions(self.questions, tokenizer), np.random.default_rng(1)
            samples = [Workload("", (n,)).draw(random, texts) for n in CALIBRATION_LENGTHS]
            writer = "inputs.published.write_minilm"
            graph = self._cached(kind, writer, kind, original, config, samples) / "model.onnx"
        return Published(graph, original, tokenizer)

    def smollm2(self, precision: str) -> Published:
        """Without its head, as an embedder is."""
        models = LanguageModels(CHAT, self.cache)
        graph, original = (
            models.genai_folder(each, "exclude_lm_head=true") / "model.onnx"
            for each in (precision, "fp32")
        )
        return Published(graph, original, models.checkpoint() / "tokenizer.json")


def write_minilm(
    folder: Path, kind: str, original: Path, config: Path, samples: list[Batch]
) -> None:
    import onnx
    from onnxruntime import quantization
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model, graph = onnx.load(original), folder / "model.onnx"
    (folder / config.name).write_bytes(config.read_bytes())  # It names the pad id.
    if kind == "fp16":
        onnx.save(convert_float_to_float16(model, keep_io_types=True), graph)
    elif kind == "int4":  # Level 4 multiplies in int8, which is stock's fastest.
        quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, accuracy_level=4)
        quantizer.process()
        quantizer.model.save_model_to_file(str(graph))
    else:
        feeds = (x | {"token_type_ids": np.zeros_like(x["input_ids"])} for x in samples)

        class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
            def get_next(self) -> Batch | None:
                return next(feeds, None)

        quantization.quantize_static(
            onnx.version_converter.convert_version(model, 13),  # For scales by channel.
            graph,
            Reader(),
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
