"""A language model's whole head, where its replies end, and how it chooses a token."""

import math
from typing import Any

import onnx_ir as ir

from onnxruntime_ep_amx.export import heads
from onnxruntime_ep_amx.export.graph import Transformer
from onnxruntime_ep_amx.export.metadata.sentence_transformers import SentenceTransformersConfig
from onnxruntime_ep_amx.export.metadata.source_model import Settings, SourceModel
from onnxruntime_ep_amx.export.options import ExportOptions
from onnxruntime_ep_amx.export.sources import GENERATION_FILE
from onnxruntime_ep_amx.export.task import Evidence, TaskExport
from onnxruntime_ep_amx.messages import AmxError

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


class Export(TaskExport):
    classes = ("ForCausalLM", "ForConditionalGeneration")
    cuts_texts = False  # Nor does transformers' generate heed the tokenizer's length.

    @staticmethod
    def evidence(
        model: SourceModel, options: ExportOptions, st: SentenceTransformersConfig | None
    ) -> Evidence:
        hints = _classifier_options(options) or model.holder("value_head.safetensors")
        declares = any(it in str(model.config.get("architectures")) for it in Export.classes)
        fits = declares and model.causal and model.logits is None
        return Evidence.SHAPE if fits and not hints else Evidence.NONE

    def read_head(self) -> None:
        model, warnings = self.model, self.notices.warnings
        if not model.causal or model.logits is not None:
            what = "has a classification head" if model.causal else "is not causal"
            raise AmxError(f"Only a causal language model generates, and {model.name} {what}")
        if given := _classifier_options(self.options):
            raise AmxError(
                f"A model that generates is exported without {given[0]}: Classifier and "
                "`ort-amx classify` take a template and labels for it when they run"
            )
        # As in transformers, the model's config counts only if there is no generation config.
        source = model.holder(GENERATION_FILE)
        settings = Settings.read(source.folder / GENERATION_FILE) if source else model.settings
        if named := _in_effect(settings, _SERVER_DEFAULTS):
            warnings.append(
                f"the checkpoint suggests {named}. Those are the server's defaults. Generator and "
                "`ort-amx generate` have their own, and are greedy."
            )
        if named := _in_effect(settings, _NOT_IMPLEMENTED):
            warnings.append(f"the checkpoint sets {named}, which generation here does not apply.")
        self.record(**_sampling(settings))
        end_tokens = self._end_tokens(settings)
        if end_tokens != _ids(settings, "eos_token_id"):
            self.overrides["end_tokens"] = end_tokens
        self.record(whole_vocabulary=True, end_tokens=end_tokens)

    def _end_tokens(self, settings: Settings) -> list[int]:
        tokenizer, notices = self.tokenizer, self.notices
        spelling = tokenizer.named_tokens.get("eos_token") if tokenizer else None
        own = tokenizer.tokenizer.token_to_id(spelling) if tokenizer and spelling else None
        if ids := _ids(settings, "eos_token_id"):
            if own is not None and own not in ids:
                notices.warnings.append(
                    f"the tokenizer's eos_token, {spelling}, does not end a reply, here or in "
                    f"transformers. If it should, add {own} to eos_token_id in {settings.where}."
                )
            return ids
        # transformers would now run on to the caller's limit, which nobody means.
        if ids := _ids(self.model.settings, "eos_token_id") or ([] if own is None else [own]):
            notices.guesses.append(
                f"a reply ends at the ids {ids}, as {settings.where} names none."
            )
        else:
            notices.warnings.append(
                "the checkpoint names no end token, so a reply runs to its limit."
            )
        return ids

    def add_head(self, transformer: Transformer, states: ir.Value) -> None:
        heads.add_vocabulary_logits(transformer, states)

    def describe_length(self) -> str:
        return f"{self.manifest.max_tokens:,} tokens for a prompt and its reply"

    def describe_output(self) -> str:
        names = ("end_tokens", "stop_strings", "suppress_tokens", "top_k", "min_p")
        applied = [f"{name} {value}" for name in names if (value := getattr(self.manifest, name))]
        if (penalty := self.manifest.repetition_penalty) != 1:
            applied.append(f"repetition_penalty {penalty}")
        return ", ".join(["text", *applied])


def _classifier_options(options: ExportOptions) -> list[str]:
    names = ("labels", "label_names", "problem_type", "template")
    return [name for name in names if getattr(options, name)]


def _sampling(settings: Settings) -> dict[str, Any]:
    """As fields of the manifest."""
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
    return {
        "suppress_tokens": _ids(settings, "suppress_tokens"),
        "stop_strings": stop,
        "repetition_penalty": penalty,
        "top_k": top_k or None,
        "min_p": min_p or None,
        "temperature": temperature,
        "top_p": top_p,
        "max_new_tokens": max_new_tokens or None,
    }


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
