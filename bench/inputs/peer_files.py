"""What the peers' own tools make of a model. Each function fills a folder, in a child process."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench.inputs.workloads import Batch
from onnxruntime_ep_amx.messages import log


def optimize_transformer(folder: Path, checkpoint: Path) -> None:
    """ONNX Runtime's optimizer, with every fusion that keeps the results."""
    from bench.inputs import torch_models

    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        traced = Path(scratch, "traced.onnx")
        optimize_traced(folder, traced, torch_models.write_traced_graph(traced, checkpoint))


def optimize_traced(folder: Path, traced: Path, config: Any) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    model = optimize_model(str(traced), "bert", config.num_attention_heads, config.hidden_size)
    fused = {name: n for name, n in model.get_fused_operator_statistics().items() if n}
    log.info(f"ONNX Runtime's optimizer fused {fused}")
    size = sum(len(tensor.raw_data) for tensor in model.model.graph.initializer)
    model.save_model_to_file(str(folder / "model.onnx"), use_external_data_format=size >= 2**31)


def quantize_dynamic(folder: Path, graph: Path, operators: list[str], seven_bits: bool) -> None:
    from onnx import TensorProto
    from onnxruntime import quantization

    quantization.quantize_dynamic(
        graph,
        folder / "model.onnx",
        op_types_to_quantize=operators,
        per_channel=True,
        reduce_range=seven_bits,
        use_external_data_format=True,
        # ONNX cannot infer the types that come out of the optimizer's operators.
        extra_options={"DefaultTensorType": TensorProto.FLOAT},
    )


def convert_to_openvino(folder: Path, checkpoint: Path) -> None:
    import openvino

    from bench.inputs import torch_models

    model, example = torch_models.load(checkpoint), torch_models.example_inputs()
    _save_openvino(openvino.convert_model(model, example_input=example), folder)


def compress_weights(folder: Path, graph: Path) -> None:
    """int8 weights, for which OpenVINO quantizes the activations as it runs."""
    import nncf
    import openvino

    _save_openvino(nncf.compress_weights(openvino.Core().read_model(graph)), folder)


def quantize_static(folder: Path, graph: Path, samples: Sequence[Batch]) -> None:
    """int8 weights and activations, with SmoothQuant and calibrated scales."""
    import nncf
    import openvino

    model = nncf.quantize(
        openvino.Core().read_model(graph),
        nncf.Dataset(samples),
        model_type=nncf.ModelType.TRANSFORMER,
        subset_size=len(samples),
    )
    _save_openvino(model, folder)


def _save_openvino(model: Any, folder: Path) -> None:
    import openvino

    openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)


def convert_to_ctranslate2(folder: Path, checkpoint: Path) -> None:
    """In fp32, which it quantizes as it loads. A classifier becomes a decoder of its labels."""
    from ctranslate2.converters import TransformersConverter

    from bench.inputs import torch_models

    class Converter(TransformersConverter):  # type: ignore[misc]
        def load_model(self, *arguments: Any, **options: Any) -> Any:
            if torch_models.is_embedder(checkpoint):
                return super().load_model(*arguments, **options)
            model: Any = torch_models.Classifier(checkpoint).model
            model.lm_head = model.score
            return model

        def load_tokenizer(self, *arguments: Any, **options: Any) -> Any:
            tokenizer = super().load_tokenizer(*arguments, **options)
            tokenizer.eos_token = tokenizer.eos_token or tokenizer.pad_token  # It demands one.
            return tokenizer

    Converter(str(checkpoint)).convert(str(folder), force=True)
