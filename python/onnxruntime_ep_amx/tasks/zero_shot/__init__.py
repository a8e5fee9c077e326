"""Labels of the caller's own. Each kind of model that can score them has a method, and a file."""

from typing import Literal

from onnxruntime_ep_amx.running.model import Model
from onnxruntime_ep_amx.tasks.zero_shot.entailment import entailment_ids

ModelKind = Literal["language model", "NLI model", "embedder"]


def kind_of(model: Model) -> ModelKind | None:
    """None for a model that has only the labels that it was trained on."""
    if model.manifest.whole_vocabulary:
        return "language model"
    if model.manifest.task == "embed":
        return "embedder"
    return "NLI model" if entailment_ids(model) else None
