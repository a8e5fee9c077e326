"""The modules that sentence-transformers runs after the transformer."""

import glob
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from onnxruntime_ep_amx.export.metadata.source_model import Settings
from onnxruntime_ep_amx.export.pooling import PoolingMode
from onnxruntime_ep_amx.export.sources import MODULE_CONFIGS, Source
from onnxruntime_ep_amx.export.tensors import Tensor, open_tensors
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.folder import CONFIG_FILE
from onnxruntime_ep_amx.stored.validation import has_type

MODULES_FILE = "modules.json"
SETTINGS_FILE = "config_sentence_transformers.json"
UNIT_OUTPUT = "sentence_embedding"

Activation = Literal["Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid"]

# Before version 6 each mode had a flag, and the modes were joined in this order.
_POOLING_FLAGS: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class Module(NamedTuple):
    """An entry of modules.json."""

    kind: str  # Its class. One of another library keeps its whole path.
    source: Source
    path: str

    def settings(self) -> Settings:
        name = Path(self.path, CONFIG_FILE)
        if not Path("/", name).match(f"/{MODULE_CONFIGS}"):  # Those came with the model's own.
            self.source.download(glob.escape(str(name)))
        return Settings.read(self.source.folder / name)

    def tensors(self, shapes: dict[str, tuple[int, ...]]) -> list[Tensor]:
        name = f"{self.source.name}/{self.path}"
        stored = open_tensors(self.source, str(Path(self.path, "model")))
        found = {key: tensor.shape for key, tensor in stored.items()}
        if found != shapes:
            raise AmxError(f"{name} holds the tensors {found}, where the model needs {shapes}")
        return [stored[key] for key in shapes]


@dataclass(frozen=True)
class Dense:
    weight: Tensor
    bias: Tensor | None
    activation: Activation
    residual: bool
    projection: Tensor | None  # Of the residual, where the width changes.


@dataclass(frozen=True)
class LayerNorm:
    gain: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Normalize:
    pass


Step = Dense | LayerNorm | Normalize


@dataclass(frozen=True)
class Readout:
    """From the final hidden states to one vector for each text."""

    pooling: tuple[PoolingMode, ...]
    width: int
    include_prompt: bool = True
    steps: tuple[Step, ...] = ()

    def fields(self) -> dict[str, Any]:
        """Those of a manifest that tell of it."""
        return {
            "pooling": list(self.pooling),
            "include_prompt": self.include_prompt,
            "modules": [type(step).__name__ for step in self.steps],
        }


def width_after(steps: Sequence[Step], width: int) -> int:
    return [width, *(step.weight.rows for step in steps if isinstance(step, Dense))][-1]


def list_modules(source: Source) -> list[Module]:
    file = source.folder / MODULES_FILE
    try:
        entries = [(str(e["type"]), str(e["path"])) for e in json.loads(file.read_bytes())]
    except (ValueError, TypeError, KeyError) as error:
        raise AmxError(f"{file} is not a list of modules with a type and a path") from error
    return [named_module(kind, source, path) for kind, path in entries]


def named_module(kind: str, source: Source, path: str) -> Module:
    if Path(path).is_absolute() or ".." in Path(path).parts:
        raise AmxError(f"{source.name} names a module outside its folder: {path}")
    is_own = kind.startswith("sentence_transformers.")
    return Module(kind.rpartition(".")[2] if is_own else kind, source, path)


def read_readout(modules: Sequence[Module], hidden: int, output: str = UNIT_OUTPUT) -> Readout:
    """`output` is the name under which the last module must leave its result."""
    modules = [module for module in modules if module.kind != "Dropout"]
    if not modules:
        raise AmxError(f"{MODULES_FILE} names no Pooling module")
    if modules[0].kind != "Pooling":
        raise unsupported(modules[0])
    settings = modules[0].settings()
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if settings.get(flag, bool)]
    modes: Any = settings.get("pooling_mode", PoolingMode | list[PoolingMode]) or flagged or "mean"
    pooling = tuple(modes) if isinstance(modes, list) else (modes,)

    width, written = len(pooling) * hidden, UNIT_OUTPUT
    steps: list[Step] = []
    for module in modules[1:]:
        options = module.settings()
        if written != UNIT_OUTPUT:
            raise unsupported(module)
        options.get("module_input_name", Literal["sentence_embedding"])
        written = options.get("module_output_name", str, UNIT_OUTPUT)
        steps.append(step := read_step(module, options, width))
        width = width_after([step], width)
    if written != output:
        raise AmxError(f"The last module's module_output_name is {written}, and must be {output}")
    return Readout(pooling, width, settings.get("include_prompt", bool, True), tuple(steps))


def unsupported(module: Module) -> AmxError:
    return AmxError(
        f"The module {module.kind} in {module.source.folder / module.path} is not supported. A "
        "Transformer in the top folder may be followed by LogitScore, or by Pooling and then any "
        "of Dense, LayerNorm and Normalize"
    )


def torch_class(path: str) -> str:
    """The name of a class of torch.nn. Any other path comes back whole."""
    return path.rpartition(".")[2] if path.startswith("torch.") else path


def read_step(module: Module, options: Settings, width: int) -> Step:
    if module.kind == "Normalize":
        return Normalize()
    if module.kind == "LayerNorm":
        return LayerNorm(*module.tensors({"norm.weight": (width,), "norm.bias": (width,)}))
    if module.kind != "Dense":
        raise unsupported(module)

    activation: Any = torch_class(options.get("activation_function", str, "Tanh"))
    if not has_type(activation, Activation):
        known = ", ".join(get_args(Activation))
        raise AmxError(f"{options.refusal('activation_function')}: only {known} are")
    outputs, residual = options.get("out_features", int), options.get("use_residual", bool, False)
    shapes: dict[str, tuple[int, ...]] = {"linear.weight": (outputs, width)}
    if options.get("bias", bool, True):
        shapes["linear.bias"] = (outputs,)
    if residual and outputs != width:
        shapes["residual.weight"] = (outputs, width)
    found = dict(zip(shapes, module.tensors(shapes), strict=True))
    bias, projection = found.get("linear.bias"), found.get("residual.weight")
    return Dense(found["linear.weight"], bias, activation, residual, projection)
