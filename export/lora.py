"""PEFT LoRA adapters, merged into their base model's tensors as those are read."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxruntime_ep_amx.export.architecture import Architecture
from onnxruntime_ep_amx.export.families import families
from onnxruntime_ep_amx.export.tensors import Floats, Tensor
from onnxruntime_ep_amx.messages import AmxError

Tensors = Mapping[str, Tensor]

_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_TOKEN_ROWS = ".trainable_tokens_delta"  # In spite of the name, these replace the table's rows.
_WRAPPERS = re.compile(
    r"_orig_mod\.|base_model\.model\.|(base_layer|modules_to_save|token_adapter)\."
)


def merge_adapter(
    base: Tensors, adapter: Tensors, options: Mapping[str, Any], model: Architecture
) -> dict[str, Tensor]:
    """The tensors that an adapter replaces or changes, by their names in `base`."""
    changed, factors, token_rows = _sorted_out(adapter, model)
    if not factors:
        raise AmxError("The adapter's file holds no LoRA weights, so it would export its base")
    if options.get("trainable_token_indices") and not token_rows:
        raise AmxError(
            "The rows of the adapter's trainable_token_indices are missing from its file"
        )
    heads = (*model.sequence_head.modules, *model.token_head.modules, *model.names.spare)
    for name in changed.keys() - base.keys():
        if not name.startswith(tuple(f"{module}." for module in heads)):
            raise AmxError(f"The adapter holds {name}, which its base model lacks")

    def weight_of(module: str, name: str) -> Tensor:
        if (weight := changed.get(name) or base.get(name)) is None:
            raise AmxError(f"The adapter changes {module}, which its base model lacks")
        return weight

    words, lm_head = f"{model.names.words}.weight", f"{model.names.lm_head}.weight"
    if model.tied and options.get("ensure_weight_tying") and words in changed:
        changed[lm_head] = changed[words]
    for module, rows in token_rows.items():
        name = _names(f"{module}.weight", model)[0]
        changed[name] = _with_rows(module, weight_of(module, name), rows, options)
        if model.tied and name == words and model.names.lm_head not in token_rows:
            changed[lm_head] = changed[name]
    for module, pair in factors.items():
        # A checkpoint's own code may have one module for several of ours, which then share A.
        names = _names(f"{module}.weight", model)
        for name in names:
            part = pair | ({"B": pair["B"].split(names)[name]} if "B" in pair else {})
            changed[name] = _merged(module, weight_of(module, name), part, options)

    for name in _promised(base, options, model):
        if name not in changed:
            raise AmxError(f"The adapter's config promises {name}, which is missing from its file")
    return changed


def is_merged_into(weights: Tensors, adapter: Tensors, model: Architecture) -> bool:
    """False if what the adapter saved whole shows that these weights are from before training."""
    whole, factors, _ = _sorted_out(adapter, model)
    adapted = {name for module in factors for name in _names(f"{module}.weight", model)}
    return all(
        name in weights
        and weights[name].shape == tensor.shape
        # The merged model may have been saved in bf16.
        and np.allclose(weights[name].read(), tensor.read(), rtol=2**-7, atol=1e-7)
        for name, tensor in whole.items()
        if name not in adapted
    )


def _sorted_out(
    adapter: Tensors, model: Architecture
) -> tuple[dict[str, Tensor], dict[str, dict[str, Tensor]], dict[str, Tensor]]:
    """Tensors that were saved whole, by name; and by module, LoRA's factors and trained rows."""
    whole: dict[str, Tensor] = {}
    token_rows: dict[str, Tensor] = {}
    factors: dict[str, dict[str, Tensor]] = {}
    for stored_name, tensor in adapter.items():
        name = _WRAPPERS.sub("", stored_name)
        if match := _FACTOR.fullmatch(name):
            # An embedding's factors have small letters here, since it is stored transposed.
            factors.setdefault(match[1], {})[match[2] or match[3].lower()] = tensor
        elif name.endswith(_TOKEN_ROWS):
            token_rows[name.removesuffix(_TOKEN_ROWS)] = tensor
        elif ".original_module." not in name:  # What a trained copy has replaced.
            whole |= tensor.split(_names(name, model))
    return whole, factors, token_rows


def _names(stored: str, model: Architecture) -> list[str]:
    return families()[model.family].names_of(stored)


def _with_rows(module: str, table: Tensor, rows: Tensor, options: Mapping[str, Any]) -> Tensor:
    ids = options.get("trainable_token_indices")
    if isinstance(ids, dict):
        ids = next((each for ending, each in ids.items() if module.endswith(ending)), None)
    if not isinstance(ids, list) or rows.shape != (len(ids), *table.shape[1:]):
        raise AmxError(f"The adapter's trainable_token_indices do not fit its rows of {module}")
    if not all(type(id) is int and 0 <= id < table.rows for id in ids):
        raise AmxError(f"The adapter's trainable_token_indices lie outside {module}: {ids}")

    def read() -> Floats:
        values = table.read().copy()
        values[ids] = rows.read()
        return values

    return Tensor(table.shape, read)


def _merged(
    module: str, weight: Tensor, pair: Mapping[str, Tensor], options: Mapping[str, Any]
) -> Tensor:
    rank = _for_module(module, options, "r", "rank_pattern")
    alpha = _for_module(module, options, "lora_alpha", "alpha_pattern")
    scale = alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)

    transposed = "a" in pair or "b" in pair
    pair = {factor.upper(): tensor for factor, tensor in pair.items()}
    shape = weight.shape[::-1] if transposed else weight.shape
    for factor, expected in (("A", (rank, *shape[1:])), ("B", (*shape[:1], rank))):
        if factor not in pair:
            raise AmxError(f"lora_{factor} of {module} is missing from the adapter")
        if pair[factor].shape != expected:
            raise AmxError(
                f"lora_{factor} of {module} has shape {list(pair[factor].shape)}, where its rank "
                f"and the base model give {list(expected)}"
            )

    def read() -> Floats:
        change = (scale * pair["B"].read()) @ pair["A"].read()
        return weight.read() + (change.T if transposed else change)

    return Tensor(weight.shape, read)


def _for_module(module: str, options: Mapping[str, Any], key: str, patterns_key: str) -> float:
    """The value of the first pattern that ends the module's name, or else the general one."""
    value = options.get(key)
    for pattern, special in (options.get(patterns_key) or {}).items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                value = special
                break
        except re.error as error:
            raise AmxError(f"The adapter's {patterns_key} holds {pattern!r}: {error}") from error
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise AmxError(f"The adapter's {key} must be a positive number, not {value!r}")
    return value


def _promised(base: Tensors, options: Mapping[str, Any], model: Architecture) -> list[str]:
    """The tensors that the adapter must change, as far as its config names them plainly."""
    head = model.token_head if options.get("task_type") == "TOKEN_CLS" else model.sequence_head
    saves_head = head.output.split(".")[0] in (options.get("modules_to_save") or [])
    names = [f"{head.output}.weight"] if saves_head and options.get("task_type") else []
    targets = options.get("target_modules")
    narrowed = options.get("exclude_modules") or options.get("layers_to_transform") is not None
    if isinstance(targets, list) and not narrowed:
        endings = tuple(f".{target}.weight" for target in targets)
        layers = f"{model.names.layers}."
        names += [name for name in base if name.startswith(layers) and name.endswith(endings)]
    return names
