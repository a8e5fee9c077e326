"""The steps that `export` and `optimize` share in filling a folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxruntime_ep_amx.stored.checksums import compute_checksums
from onnxruntime_ep_amx.stored.folder import TOKENIZER_FILE, read_json, write_config
from onnxruntime_ep_amx.stored.manifest import Manifest
from onnxruntime_ep_amx.text.encoding import Encoder


def cached_prefix(folder: Path, description: Manifest) -> list[int]:
    """The ids that every input will start with. Refuses a prompt that cannot be used."""
    if not (folder / TOKENIZER_FILE).exists():
        return []
    start = Encoder(folder / TOKENIZER_FILE, description).fixed_start()
    return start if description.causal else []


def write_truncation(folder: Path, description: Manifest) -> None:
    """For hosts that load tokenizer.json and nothing else. A prompt to continue is never cut."""
    if (file := folder / TOKENIZER_FILE).exists() and description.task != "generate":
        truncation = {
            "direction": description.truncation_side.capitalize(),
            "max_length": description.max_tokens,
            "strategy": "LongestFirst",
            "stride": 0,
        }
        content = read_json(file) | {"truncation": truncation}
        file.write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")


def write_manifest(
    folder: Path, config: Mapping[str, Any], description: Manifest, **origin: Any
) -> None:
    """The last step, as it takes the checksums."""
    fields: dict[str, Any] = vars(description) | origin | {"checksums": compute_checksums(folder)}
    write_config(folder, config, Manifest(**fields))
