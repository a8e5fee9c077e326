"""The checkpoint in its own library.

Nothing here comes from the export's code or from its manifest, but for the origin, the task and
the overrides: what the user chose, and what was guessed for want of any declaration.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from onnxruntime_ep_amx.jobs.scoring import Scoring
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.resources import default_threads
from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.stored.manifest import Manifest
from onnxruntime_ep_amx.tools.verify import INSTALL_HINT
from onnxruntime_ep_amx.tools.verify.formatting import Formatted, Formatter
from onnxruntime_ep_amx.tools.verify.libraries import Library, Overrides
from onnxruntime_ep_amx.tools.verify.loading import Files, find_files


class Result(NamedTuple):
    """Of either model, for one row."""

    ids: list[int]  # As they reached the model.
    scores: Floats
    answer: Any = None  # What the scores were made into, such as entities or a reply.


class Reference:
    def __init__(
        self,
        manifest: Manifest,
        scoring: Scoring,
        checkpoint: str | None,
        open_library: Callable[[Files, Overrides], Library],
    ) -> None:
        """`scoring` has what the user gives with the texts."""
        if (source := checkpoint or manifest.source) is None:
            raise AmxError(
                "The export does not say where it came from: name that with --checkpoint"
            )
        revision, overrides = None if checkpoint else manifest.revision, manifest.overrides
        torch.set_num_threads(scoring.settings.threads or default_threads())
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        try:
            with TemporaryDirectory() as scratch:
                base = manifest.base, manifest.base_revision
                files = find_files(source, revision, *base, Path(scratch), overrides.get("adapter"))
                self._library = library = open_library(files, overrides)
        except ImportError as error:
            raise AmxError(INSTALL_HINT) from error
        except Exception as error:  # Three libraries and the hub, with no narrower base.
            raise AmxError(
                f"Cannot load the checkpoint {source}; name it with --checkpoint. {error}"
            ) from error
        self.name, self.tokenizer, self._scoring = library.name, library.tokenizer, scoring
        self._instruction: str | None = None
        self._template: str | None = None
        self._seen: list[int] = []
        if self.tokenizer is not None:
            self._prepare_for_texts(overrides)

    def _prepare_for_texts(self, overrides: Overrides) -> None:
        library = self._library
        library.max_tokens = min(
            overrides.get("max_tokens", library.max_tokens), library.token_limit
        )
        if "truncation_side" in overrides:
            self.tokenizer.truncation_side = overrides["truncation_side"]
        self._formatter = Formatter(self.tokenizer, library.max_tokens)

        given = self._scoring.options.instruction
        self._instruction = overrides.get("default_instruction") if given is None else given
        self._template = overrides.get("template")
        for_queries = library.instructs_only_queries and "{instruction}" in (self._template or "")
        if for_queries and given is None:
            self._template = None
        if self._template:
            library.take_texts_as_they_are()

        if library.ids is None:
            library.network.get_input_embeddings().register_forward_pre_hook(self._record)

    def run(self, texts: Sequence[Any]) -> Result:
        """One text, conversation or pair."""
        given = {"prompt": self._instruction, "prompt_name": self._scoring.options.prompt_name}
        prompting = {key: value for key, value in given.items() if value is not None}
        try:
            with torch.inference_mode():
                scores = self._library.scores(
                    self._format(texts), {} if self._template else prompting
                )
        except Exception as error:  # As above.
            raise AmxError(f"{self.name} cannot run the checkpoint on this: {error}") from error
        library = self._library
        return Result(library.ids or self._seen, np.asarray(scores, np.float32), library.answer)

    def _format(self, items: Sequence[Any]) -> Formatted:
        if self._library.lays_out_messages or self.tokenizer is None:
            return Formatted(list(items))
        texts = [item if isinstance(item, str) else self._chat(item) for item in items]
        if self._template:
            return self._formatter.fill(self._template, texts, self._instruction)
        if len(texts) == 1 and not isinstance(items[0], str):
            return Formatted(texts, add_special_tokens=False)
        if len(texts) == 1 and self._scoring.settings.special_tokens:
            return self._formatter.once(texts[0])
        return Formatted(texts)

    def _chat(self, messages: Any) -> Any:
        answers = self._library.writes_answer and not self._template
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=answers
        )

    def _record(self, _module: object, arguments: Sequence[Any]) -> None:
        self._seen = arguments[0][0].tolist()
