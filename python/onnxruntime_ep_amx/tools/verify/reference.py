"""The checkpoint in its own library.

Nothing here comes from the export's code or from its description of the model, but for the task
and the overrides: what the user chose, and what was guessed for want of any declaration.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.messages import AmxError

_INSTALL = "verify needs the checkpoint's libraries: pip install 'onnxruntime-ep-amx[verify]'"

try:
    import torch
    import transformers

    from onnxruntime_ep_amx.tools.verify import libraries
    from onnxruntime_ep_amx.tools.verify.formatting import Formatted, Formatter
    from onnxruntime_ep_amx.tools.verify.language_models import REPLY_TOKENS as REPLY_TOKENS
    from onnxruntime_ep_amx.tools.verify.language_models import GreedyReply, SpelledLabels
    from onnxruntime_ep_amx.tools.verify.loading import Files, find_files, load_tokenizer
    from onnxruntime_ep_amx.tools.verify.tagging import TokenPipeline
except ImportError as error:
    raise AmxError(_INSTALL) from error


class Origin(NamedTuple):
    source: str
    revision: str | None
    base: str | None
    base_revision: str | None
    task: str
    labels: int
    overrides: Mapping[str, Any]


class Call(NamedTuple):
    """What the user gives with the texts."""

    instruction: str | None
    prompt_name: str | None
    special_tokens: bool


class Result(NamedTuple):
    ids: list[int]  # As they reached the model.
    scores: NDArray[np.float32]
    entities: list[tuple[str, int, int]] | None


class Reference:
    def __init__(self, origin: Origin, call: Call, threads: int) -> None:
        torch.set_num_threads(threads)
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        try:
            with TemporaryDirectory() as scratch:
                files = find_files(
                    origin.source, origin.revision, origin.base, origin.base_revision, Path(scratch)
                )
                self._library = library = _open_library(files, origin)
        except ImportError as error:
            raise AmxError(_INSTALL) from error
        except Exception as error:  # Three libraries and the hub, with no narrower base.
            raise AmxError(
                f"Cannot load the checkpoint {origin.source}; name it with --checkpoint. {error}"
            ) from error
        self.name, self.tokenizer = library.name, library.tokenizer
        self._call, overrides = call, origin.overrides

        declared = library.token_limit if origin.task == "generate" else library.max_tokens
        library.max_tokens = min(overrides.get("max_tokens", declared), library.token_limit)
        if "truncation_side" in overrides:
            self.tokenizer.truncation_side = overrides["truncation_side"]
        self._formatter = Formatter(self.tokenizer, library.max_tokens)

        self._instruction = call.instruction
        if call.instruction is None:
            self._instruction = overrides.get("default_instruction")
        self._template: str | None = overrides.get("template")
        for_queries = origin.task == "embed" and "{instruction}" in (self._template or "")
        if for_queries and call.instruction is None:
            self._template = None
        if self._template:
            library.take_texts_as_they_are()
        self._answers = not self._template and ("labels" in overrides or origin.task == "generate")

        self._seen: list[int] = []
        library.network.get_input_embeddings().register_forward_pre_hook(self._record)

    def run(self, texts: Sequence[Any]) -> Result:
        """One text, conversation or pair."""
        given = {"prompt": self._instruction, "prompt_name": self._call.prompt_name}
        prompting = {key: value for key, value in given.items() if value is not None}
        try:
            with torch.inference_mode():
                scores = self._library.scores(
                    self._format(texts), {} if self._template else prompting
                )
        except Exception as error:  # As above.
            raise AmxError(f"{self.name} cannot run the checkpoint on this: {error}") from error
        library = self._library
        return Result(library.ids or self._seen, np.asarray(scores, np.float32), library.entities)

    def _format(self, items: Sequence[Any]) -> Formatted:
        if self._library.lays_out_messages:
            return Formatted(list(items))
        texts = [item if isinstance(item, str) else self._chat(item) for item in items]
        if self._template:
            return self._formatter.fill(self._template, texts, self._instruction)
        if len(texts) == 1 and not isinstance(items[0], str):
            return Formatted(texts, add_special_tokens=False)
        if len(texts) == 1 and self._call.special_tokens:
            return self._formatter.once(texts[0])
        return Formatted(texts)

    def _chat(self, messages: Any) -> Any:
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=self._answers
        )

    def _record(self, _module: object, arguments: Sequence[Any]) -> None:
        self._seen = arguments[0][0].tolist()


def _open_library(files: Files, origin: Origin) -> libraries.Library:
    if origin.task == "embed":
        return libraries.SentenceTransformer(files, origin.overrides)
    if origin.task == "tag":
        return TokenPipeline(files, origin.labels, origin.overrides)
    if origin.task == "generate":
        return GreedyReply(files, origin.overrides)
    if "labels" in origin.overrides:
        tokenizer, spellings = load_tokenizer(files), origin.overrides["labels"].values()
        if any(len(tokenizer.encode(each, add_special_tokens=False)) > 1 for each in spellings):
            return SpelledLabels(files, origin.task, origin.overrides)
        return libraries.LabelTokens(files, origin.task, origin.overrides)
    if _is_cross_encoder(files):
        return libraries.CrossEncoder(files, origin.task, origin.overrides)
    return libraries.Pipeline(files, origin.task, origin.labels, origin.overrides)


def _is_cross_encoder(files: Files) -> bool:
    def read(name: str) -> Any:
        file = files.nearest(name) / name
        return json.loads(file.read_bytes()) if file.exists() else {}

    if read("modules.json"):
        return bool(read("config_sentence_transformers.json").get("model_type") == "CrossEncoder")
    config = read("config.json")
    return "sentence_transformers" in config or "sbert_ce_default_activation_function" in config
