"""The published shapes of LFM2 and Qwen3.5 with seeded random weights, and the peers' files."""

# mypy: allow-untyped-calls

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.generation.models import LanguageModels, describe_for_gguf, save_gguf
from bench.inputs.workloads import PAD_ID

# The pad token's embedding is zeros, so no reply ends early.
_COMMON = {"tie_word_embeddings": True, "pad_token_id": PAD_ID, "eos_token_id": PAD_ID}
HYBRIDS: dict[str, dict[str, Any]] = {
    "lfm2-350m": {
        "model_type": "lfm2",
        "vocab_size": 65_536,
        "hidden_size": 1024,
        "intermediate_size": 6656,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
}


@dataclass(frozen=True)
class HybridModels(LanguageModels):
    def checkpoint(self) -> Path:
        writer = "generation.hybrid_models.write_checkpoint"
        return self._cached("checkpoint", writer, HYBRIDS[self.name] | _COMMON)

    def gguf_folder(self, kind: str) -> Path:
        if kind != "BF16":
            return super().gguf_folder(kind)
        return self._cached("gguf-BF16", "generation.hybrid_models.write_gguf", self.checkpoint())

    def openvino_folder(self) -> Path:
        writer = "generation.hybrid_models.convert_to_openvino"
        return self._cached("openvino", writer, self.checkpoint())

    def genai_folder(self, precision: str, *options: str) -> Path:
        return super().genai_folder(precision, "exclude_embeds=false", *options)


# These fill a folder, in a child process.


def write_checkpoint(folder: Path, settings: Mapping[str, Any]) -> None:
    """onnxruntime-genai takes Qwen3.5 only with a vision tower, so it gets a tiny one."""
    import torch
    import transformers

    from bench.inputs.torch_models import write_tokenizer

    torch.manual_seed(0)
    config = text = transformers.AutoConfig.for_model(**settings)
    kind: Any = transformers.AutoModelForCausalLM
    if config.model_type == "qwen3_5_text":
        vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
        config = transformers.AutoConfig.for_model(
            "qwen3_5", text_config=text, vision_config=vision, tie_word_embeddings=True
        )
        kind = transformers.AutoModelForImageTextToText
    kind.from_config(config, dtype="bfloat16").save_pretrained(folder)
    write_tokenizer(folder, text)


def convert_to_openvino(folder: Path, checkpoint: Path) -> None:
    """From a prompt to the logits after it."""
    import openvino
    import torch
    from transformers import AutoModelForCausalLM

    class NextLogits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32")

        def forward(self, input_ids: torch.Tensor) -> Any:
            mask = torch.ones_like(input_ids)  # Without it, the trace looks for packed rows.
            return self.model(input_ids, mask, use_cache=False, logits_to_keep=1).logits[:, 0]

    example = {"input_ids": torch.arange(2, 9)[None]}
    with torch.no_grad():
        model = openvino.convert_model(NextLogits().eval(), example_input=example)
    openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)


def write_gguf(folder: Path, checkpoint: Path) -> None:
    import gguf
    import ml_dtypes  # noqa: F401  NumPy learns bfloat16 from it.
    from safetensors.numpy import load_file

    config = json.loads((checkpoint / "config.json").read_text())
    tensors = load_file(checkpoint / "model.safetensors")
    if config["model_type"] == "lfm2":
        writer = gguf.GGUFWriter(folder / "model.gguf", "lfm2")
        _describe_lfm2(writer, config, len(tensors["model.layers.0.feed_forward.w1.weight"]))
    else:
        writer, config = gguf.GGUFWriter(folder / "model.gguf", "qwen35"), config["text_config"]
        _describe_qwen3_5(writer, config)
        tensors = dict(_qwen3_5_tensors(tensors))
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[writer.arch.upper()], len(config["layer_types"])
    )
    # It takes a convolution's taps as a matrix in fp32.
    renamed = {
        names.get_name(name, try_suffixes=[".weight", ".bias"]): (
            tensor[:, 0].astype(np.float32) if tensor.ndim == 3 else tensor
        )
        for name, tensor in tensors.items()
    }
    save_gguf(writer, renamed)


def _describe_lfm2(writer: Any, config: Mapping[str, Any], mlp_width: int) -> None:
    attends = [kind == "full_attention" for kind in config["layer_types"]]
    changes = {
        "intermediate_size": mlp_width,
        "num_key_value_heads": [config["num_key_value_heads"] * each for each in attends],
        "head_dim": config["hidden_size"] // config["num_attention_heads"],
        "rms_norm_eps": config["norm_eps"],
    }
    describe_for_gguf(writer, {**config, **changes})
    writer.add_shortconv_l_cache(config["conv_L_cache"])


def _describe_qwen3_5(writer: Any, config: Mapping[str, Any]) -> None:
    describe_for_gguf(writer, config)
    heads, rope = config["linear_num_value_heads"], config["rope_parameters"]
    writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_inner_size(heads * config["linear_value_head_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_group_count(config["linear_num_key_heads"])


def _qwen3_5_tensors(stored: Mapping[str, NDArray[Any]]) -> Iterator[tuple[str, NDArray[Any]]]:
    """The text model's, with what llama.cpp wants computed beforehand."""
    for name, tensor in stored.items():
        if name.endswith("A_log"):
            tensor = -np.exp(tensor.astype(np.float32))
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            tensor = tensor.astype(np.float32) + 1
        if "language_model" in name:
            yield name.replace("language_model.", "").replace("dt_bias", "dt_proj.bias"), tensor
