"""Where a folder of format 1 to 3 departs from its checkpoint, and how to mend it.

Such a folder keeps giving what it gave, as an index may have been built with it.
"""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.folder import TOKENIZER_FILE, read_json
from onnxruntime_ep_amx.stored.manifest import (
    DEFAULT_MAX_TOKENS,
    QWEN3_EMBEDDING_TEMPLATE,
    Manifest,
)
from onnxruntime_ep_amx.text.templates import instruction_template, published_task
from onnxruntime_ep_amx.text.tokenizing import TextTokenizer, load_tokenizer

LAST_OUTDATED_FORMAT = 3

# Meets the steps that tokenizers differ in: case, accents, digits, punctuation and white space.
_PROBE = (
    "Steps:\n\n1. Mix  1234567 g,\tit's the ÅNGSTRÖM café ﬁne e\u0301 (a_b) 語語 Привет 😀!\r\n "
)


def outdated_warning(
    folder: Path, config: Mapping[str, Any], manifest: Manifest, tokenizer: TextTokenizer
) -> str | None:
    if manifest.format_version > LAST_OUTDATED_FORMAT:
        return None
    if not (faults := list(_faults(folder, config, manifest, tokenizer))):
        return None
    return (
        f"{folder} was exported by an earlier release: {'; '.join(faults)}. To mend it, run "
        f"{_command(folder, manifest)} with any other options that you gave then. Results will "
        "change, so build an index again"
    )


def _faults(
    folder: Path, config: Mapping[str, Any], manifest: Manifest, tokenizer: TextTokenizer
) -> Iterator[str]:
    if _tokenizes_differently(manifest, tokenizer):
        yield f"its tokenizer gives other ids than the checkpoint's own {TOKENIZER_FILE}"
    if length := _length_cut_short(folder, manifest):
        yield f"it cuts texts at {manifest.max_tokens} tokens, and the checkpoint takes {length:,}"
    if _has_borrowed_wording(config, manifest):
        yield "it puts an instruction into Qwen3-Embedding's wording, which is not the checkpoint's"


def _tokenizes_differently(manifest: Manifest, tokenizer: TextTokenizer) -> bool:
    """Formats 2 and 3 hold a tokenizer that was rebuilt from its class, most often to no harm."""
    if manifest.format_version == 1:
        return False
    origins = ((manifest.source, manifest.revision), (manifest.base, None))
    files = (_local_tokenizer(name, revision) for name, revision in origins if name)
    with suppress(AmxError, OSError, ValueError):  # What cannot be read tells nothing.
        if file := next(filter(None, files), None):
            # sentence-transformers may lower the case first, which the export made a step.
            texts = [_PROBE, _PROBE.lower()]
            own = load_tokenizer(file).encode_batch(texts, add_special_tokens=False)
            return tokenizer.ids([_PROBE])[0] not in [encoding.ids for encoding in own]
    return False


def _local_tokenizer(name: str, revision: str | None) -> Path | None:
    """Opening a folder never goes to the network."""
    if Path(name).is_absolute():
        return file if (file := Path(name, TOKENIZER_FILE)).is_file() else None
    from huggingface_hub import try_to_load_from_cache  # Slow to import, and seldom needed.

    cached = try_to_load_from_cache(name, TOKENIZER_FILE, revision=revision)
    return Path(cached) if isinstance(cached, str) else None


def _length_cut_short(folder: Path, manifest: Manifest) -> int | None:
    """The checkpoint's length, if the export's was less for want of any other choice."""
    is_default = manifest.max_tokens == manifest.overrides.get("at_most_tokens")
    if manifest.task == "tag" or not is_default or manifest.max_tokens != DEFAULT_MAX_TOKENS:
        return None
    lengths = [manifest.token_limit]
    with suppress(AmxError):
        settings = read_json(folder / "tokenizer_config.json")
        lengths.append(settings.get("model_max_length") or settings.get("max_len"))
    length = min((each for each in lengths if isinstance(each, int | float)), default=0)
    return int(length) if manifest.token_limit and length > DEFAULT_MAX_TOKENS else None


def _has_borrowed_wording(config: Mapping[str, Any], manifest: Manifest) -> bool:
    if manifest.template != QWEN3_EMBEDDING_TEMPLATE:
        return False
    if own := instruction_template(manifest.prompts):
        return own != QWEN3_EMBEDDING_TEMPLATE
    # Format 1 kept no prompts, and `optimize` no name, so these may be Qwen3-Embedding after all.
    if manifest.format_version == 1 or manifest.source is None:
        return config.get("model_type") not in ("qwen3", None)
    return published_task(config, [manifest.source, manifest.base or ""]) != "embed"


def _command(folder: Path, manifest: Manifest) -> str:
    output = ["-o", str(folder)]
    if manifest.weights not in ("bf16", "fp32"):
        output += ["--weights", manifest.weights]
    words = ["ort-amx", "export", manifest.source or "CHECKPOINT", *output, "--task", manifest.task]
    sources = {"--revision": manifest.revision, "--base": manifest.base}
    for flag, value in (sources | {"--adapter": manifest.overrides.get("adapter")}).items():
        words += [flag, value] if value else []
    export = f"`{shlex.join(words if manifest.fused else [*words, '--no-fuse'])}`"
    return (
        export if manifest.source else f"{export} or `ort-amx optimize GRAPH {shlex.join(output)}`"
    )
