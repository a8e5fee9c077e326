"""Published image models, and the graphs that ONNX Runtime's users make of them."""

# mypy: allow-untyped-calls

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.inputs.models import Models
from onnxruntime_ep_amx.messages import log

CLASSIFIER = "vit-base"
IMAGE_MODELS = {CLASSIFIER: "google/vit-base-patch16-224", "dinov2-small": "facebook/dinov2-small"}
SIDE = 224


@dataclass(frozen=True)
class ImageModels(Models):
    @property
    def classifies(self) -> bool:
        return self.name == CLASSIFIER

    def checkpoint(self) -> Path:
        return self._cached("checkpoint", "generation.models.download", IMAGE_MODELS[self.name])

    def peer_graphs(self) -> list[Path]:
        writer = "inputs.image_models.write_graphs"
        return sorted(self._cached("graphs", writer, self.checkpoint(), self.classifies).iterdir())


def write_graphs(folder: Path, checkpoint: Path, classifies: bool) -> None:
    """As PyTorch traces it for one size, and after ONNX Runtime's transformer optimizer."""
    import torch
    from onnxruntime.transformers.optimizer import optimize_model
    from transformers import AutoModel, AutoModelForImageClassification

    kind = AutoModelForImageClassification if classifies else AutoModel

    class Result(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = kind.from_pretrained(checkpoint, attn_implementation="eager")

        def forward(self, pixels: torch.Tensor) -> Any:
            result = self.model(pixels)[0]
            return result if classifies else torch.nn.functional.normalize(result[:, 0])

    torch.onnx.export(
        network := Result().eval(),
        (torch.zeros(1, 3, SIDE, SIDE),),
        traced := folder / "traced.onnx",
        input_names=["pixel_values"],
        dynamic_axes={"pixel_values": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )
    config = network.model.config
    model = optimize_model(str(traced), "vit", config.num_attention_heads, config.hidden_size)
    fused = {name: n for name, n in model.get_fused_operator_statistics().items() if n}
    log.info(f"ONNX Runtime's optimizer fused {fused}")
    model.save_model_to_file(str(folder / "optimized.onnx"))
