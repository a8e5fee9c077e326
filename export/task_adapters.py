"""The LoRA adapters that a checkpoint itself holds, one for each use, as Jina v3's do."""

import glob
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from onnxruntime_ep_amx.export.adapter import ADAPTER_CONFIG_FILE, read_adapter_options
from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.export.sources import Source
from onnxruntime_ep_amx.export.tensors import Tensor, open_tensors
from onnxruntime_ep_amx.messages import AmxError, log

# Jina's own code keeps all adapters beside each weight, stacked, with torch's `parametrize`.
_WEIGHT = ".parametrizations.weight.original"
_STACK = re.compile(r"(.+)\.parametrizations\.weight\.0\.lora_([AB])")


class Adapter(NamedTuple):
    """As PEFT would save it."""

    tensors: dict[str, Tensor]
    options: dict[str, Any]


def without_adapters(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    plain = (name for name in stored if not _STACK.fullmatch(name))
    return {name.replace(_WEIGHT, ".weight"): stored[name] for name in plain}


def task_adapter(
    source: Source, config: Config, stored: Mapping[str, Tensor], name: str | None
) -> Adapter | None:
    """The one of this name: among the checkpoint's tensors, or else in a folder beside them."""
    names = [str(each) for each in config.listed("lora_adaptations")]
    is_stacked = any(map(_STACK.fullmatch, stored))
    if not is_stacked:  # Its folders are called retrieval_query and text_matching.
        names = [re.sub("[.-]", "_", each) for each in names]
    if name is None:
        if names:
            log.warning(
                f"Warning: {source.name} has an adapter for each use, and none applies unless "
                f"`ort-amx export --adapter` names it: {', '.join(names)}."
            )
        return None
    if is_stacked and name in names:
        return _from_stacks(config, stored, names.index(name), len(names))
    if not is_stacked and not Path(name).is_absolute() and ".." not in Path(name).parts:
        source.download(glob.escape(f"{name}/{ADAPTER_CONFIG_FILE}"))
        if (source.folder / name / ADAPTER_CONFIG_FILE).exists():
            options = read_adapter_options(Source(source.name, source.folder / name))
            return Adapter(open_tensors(source, f"{name}/adapter_model"), options)
    others = f". Its config names {', '.join(names)}" if names else ""
    raise AmxError(f"{source.name} holds no adapter {name!r}{others}")


def _from_stacks(config: Config, stored: Mapping[str, Tensor], index: int, count: int) -> Adapter:
    def unstacked(name: str) -> Tensor:
        stack = stored[name]
        if stack.rows != count:
            raise AmxError(f"{name} holds {stack.rows} adapters, and the config names {count}")
        return Tensor(stack.shape[1:], lambda: stack.read()[index])

    tensors = {}
    for match in filter(None, map(_STACK.fullmatch, stored)):
        name, module, factor = match[0], match[1], match[2]
        if module.endswith("_embeddings"):  # A table changes by A @ B, and PEFT's by (B @ A).T.
            tensors[f"{module}.lora_embedding_{factor}"] = unstacked(name).transposed()
        else:
            tensors[f"{module}.lora_{factor}.weight"] = unstacked(name)
    options = {"r": config.size("lora_rank", 4), "lora_alpha": config.positive("lora_alpha", 1)}
    return Adapter(tensors, options)
