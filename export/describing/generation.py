"""What a checkpoint says about generating text: where a reply ends, and how a token is chosen."""

import math
from dataclasses import replace
from typing import Any

from onnxruntime_ep_amx.export.describing.saved import Notes, Saved, Settings
from onnxruntime_ep_amx.export.describing.tokenizer import SavedTokenizer
from onnxruntime_ep_amx.export.sources import GENERATION_FILE
from onnxruntime_ep_amx.stored.manifest import Manifest

# Settings that change transformers' result, each with the value at which it does nothing.
_SERVER_DEFAULTS: dict[str, Any] = {"temperature": 1, "top_p": 1, "max_new_tokens": None}
_NOT_IMPLEMENTED: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "typical_p"), 1),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "penalty_alpha"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "token_healing"), 0),
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "force_words_ids", "constraints")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "sequence_bias", "top_h")),
    **dict.fromkeys(("exponential_decay_length_penalty", "max_time", "dola_layers")),
    "watermarking_config": None,
}


def with_generation(
    description: Manifest,
    saved: Saved,
    config: Settings,
    tokenizer: SavedTokenizer | None,
    notes: Notes,
    overrides: dict[str, Any],
) -> Manifest:
    """As in transformers, the model's `config` counts only if there is no generation config."""
    source = saved.holder(GENERATION_FILE)
    settings = Settings.read(source.folder / GENERATION_FILE) if source else config
    if named := _in_effect(settings, _SERVER_DEFAULTS):
        notes.warnings.append(
            f"the checkpoint suggests {named}. Those are the server's defaults. Generator and "
            "`ort-amx generate` have their own, and are greedy."
        )
    if named := _in_effect(settings, _NOT_IMPLEMENTED):
        notes.warnings.append(f"the checkpoint sets {named}, which generation here does not apply.")

    penalty = float(settings.get("repetition_penalty", int | float, 1))
    top_k = settings.get("top_k", int, 0)
    stop = _listed(settings.get("stop_strings", str | list[str], []))
    min_p = float(settings.get("min_p", int | float, 0))
    temperature = float(settings.get("temperature", int | float, 1))
    top_p = float(settings.get("top_p", int | float, 1))
    max_new_tokens = settings.get("max_new_tokens", int, 0)
    valid = {
        "repetition_penalty": 0 < penalty < math.inf,
        "top_k": top_k >= 0,
        "stop_strings": all(stop),
        "min_p": 0 <= min_p <= 1,
        "temperature": 0 <= temperature < math.inf,
        "top_p": 0 <= top_p <= 1,
        "max_new_tokens": max_new_tokens >= 0,
    }
    for key, is_valid in valid.items():
        if not is_valid:
            raise settings.refusal(key)
    end_tokens = _end_tokens(settings, config, tokenizer, notes)
    if end_tokens != _ids(settings, "eos_token_id"):
        overrides["end_tokens"] = end_tokens
    return replace(
        description,
        end_tokens=end_tokens,
        suppress_tokens=_ids(settings, "suppress_tokens"),
        stop_strings=stop,
        repetition_penalty=penalty,
        top_k=top_k or None,
        min_p=min_p or None,
        temperature=temperature,
        top_p=top_p,
        max_new_tokens=max_new_tokens or None,
    )


def _end_tokens(
    settings: Settings, config: Settings, tokenizer: SavedTokenizer | None, notes: Notes
) -> list[int]:
    spelling = tokenizer.named_tokens.get("eos_token") if tokenizer else None
    own = tokenizer.tokenizer.token_to_id(spelling) if tokenizer and spelling else None
    if ids := _ids(settings, "eos_token_id"):
        if own is not None and own not in ids:
            notes.warnings.append(
                f"the tokenizer's eos_token, {spelling}, does not end a reply, here or in "
                f"transformers. If it should, add {own} to eos_token_id in {settings.where}."
            )
        return ids
    # transformers would now run on to the caller's limit, which nobody means.
    if ids := _ids(config, "eos_token_id") or ([] if own is None else [own]):
        notes.guesses.append(f"a reply ends at the ids {ids}, as {settings.where} names none.")
    else:
        notes.warnings.append("the checkpoint names no end token, so a reply runs to its limit.")
    return ids


def _ids(settings: Settings, key: str) -> list[int]:
    ids = _listed(settings.get(key, int | list[int], []))
    if min(ids, default=0) < 0:
        raise settings.refusal(key)
    return ids


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _in_effect(settings: Settings, neutral: dict[str, Any]) -> str:
    found = {key: settings.values.get(key) for key in neutral}
    return ", ".join(
        f"{key} = {value!r:.40}"
        for key, value in found.items()
        if value not in (None, [], neutral[key])
    )
