"""An exported folder, opened: texts to ids, ids to outputs, outputs to scores."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.messages import AmxError, RunError, log
from onnxruntime_ep_amx.running.batching import (
    MarkedRow,
    batches,
    marked_batches,
    marked_inputs,
    pad,
)
from onnxruntime_ep_amx.running.kv_cache import DEFAULT_MB, Keep, KvCache, keep_for
from onnxruntime_ep_amx.running.outdated import outdated_warning
from onnxruntime_ep_amx.running.runtime import selected_isa
from onnxruntime_ep_amx.running.scopes import TOKEN_MASK
from onnxruntime_ep_amx.running.scores import SCORE_FUNCTIONS, unit_length
from onnxruntime_ep_amx.running.scores import Floats as Floats
from onnxruntime_ep_amx.running.sessions import open_session, warn_once
from onnxruntime_ep_amx.running.zero_shot import ZeroShot, as_classifier
from onnxruntime_ep_amx.stored.checksums import check_weights
from onnxruntime_ep_amx.stored.folder import (
    TOKENIZER_FILE,
    StrPath,
    read_config,
    read_manifest,
    whole_graph,
)
from onnxruntime_ep_amx.stored.manifest import label_names
from onnxruntime_ep_amx.text.encoding import Encoded, Encoder, Input
from onnxruntime_ep_amx.text.spellings import (
    Labels,
    Spellings,
    most_tokens,
    read_spellings,
    with_spaces,
)
from onnxruntime_ep_amx.text.templates import template_hints
from onnxruntime_ep_amx.text.truncation import no_room

_COLUMN_NAMES = {
    "tag": ["entities"],
    "classify": ["label", "score"],
    "rerank": ["score"],
    "embed": ["embedding"],
}


class Model:
    """What the task classes, file jobs and `verify` share. Many threads may use one."""

    def __init__(
        self,
        folder: StrPath,
        task: str,
        threads: int | None = None,
        max_tokens: int | None = None,
        special_tokens: bool = False,
        kv_cache_mb: float = DEFAULT_MB,
        *,
        template: str | None = None,
        labels: Labels | None = None,
        takes_turns: bool = False,
    ) -> None:
        """`takes_turns` says that another model may run on the same cores right after this one."""
        self.task = task
        config = read_config(folder)
        self.manifest = manifest = stored = read_manifest(folder)
        self.labels = [] if task in ("embed", "generate") else label_names(config)
        spellings = given = self._spellings(folder, template, labels)
        if given:
            self.manifest = manifest = as_classifier(manifest, template, given)
            self.labels, spellings = list(given), with_spaces(template, given)
            for hint in template_hints(template or ""):
                log.warning(hint)
        self.adds_spaces_to_labels = spellings != given
        self._check_task(folder)
        limit = manifest.token_limit
        if limit and max_tokens and max_tokens > limit:
            raise AmxError(f"max_tokens is {max_tokens}, and the model's limit is {limit}")
        check_weights(folder)
        self.cache = KvCache(kv_cache_mb)
        # Threads that spin on after a run start the next sooner, and halve another session's speed.
        spinning = {"session.force_spinning_stop": str(int(takes_turns))}
        unread_padding = {"ep.amx.skip_padding": "1"}
        session_config = self.cache.session_config | spinning | unread_padding
        self._session = open_session(whole_graph(folder), threads, session_config)
        max_tokens = self._default_max_tokens() if max_tokens is None else max_tokens
        self.max_tokens = self._before_labels(max_tokens, spellings) if spellings else max_tokens
        layout = replace(manifest, max_tokens=self.max_tokens)
        if manifest.task == "rerank" and not (manifest.template or manifest.message_format):
            layout = replace(layout, task="classify")  # As a classifier, it takes one text too.
        self.encoder = Encoder(Path(folder, TOKENIZER_FILE), layout, special_tokens=special_tokens)
        stored = replace(stored, max_tokens=max_tokens)
        if warning := outdated_warning(Path(folder), config, stored, self.encoder.tokenizer):
            warn_once(warning)
        self._zero_shot = ZeroShot(self.encoder.tokenizer, spellings) if spellings else None
        self.back_end = selected_isa() if manifest.fused else "stock ONNX Runtime"
        self._inputs = {value.name for value in self._session.get_inputs()}
        output = self._find_output(folder)
        self._output = output.name
        self.vocab_size: int = output.shape[-1] if manifest.whole_vocabulary else 0
        self.width: int = len(self.labels)
        if task == "embed":
            declared = output.shape[-1] if output.shape else None
            self.width = declared if isinstance(declared, int) else config["hidden_size"]

    @property
    def label_tokens(self) -> int:
        """About how many tokens a run spends on each text's labels."""
        return self._zero_shot.label_tokens if self._zero_shot else 0

    def with_labels(self, template: str | None, spellings: Spellings) -> Self:
        """A language model as one more classifier, on the same session and cache."""
        other, spellings = copy.copy(self), with_spaces(template, spellings)
        other.task, other.labels, other.width = "classify", list(spellings), len(spellings)
        other.max_tokens = self._before_labels(self.max_tokens, spellings)
        if template and self.encoder.tokenizer.clip(template, self.max_tokens, "right") != template:
            raise no_room(other.max_tokens)  # Without tokenizing all of it.
        other.manifest = as_classifier(self.manifest, template, spellings)
        other.encoder = self.encoder.varied(
            **vars(other.manifest) | {"max_tokens": other.max_tokens}
        )
        other._zero_shot = ZeroShot(other.encoder.tokenizer, spellings)
        return other

    def encode(
        self,
        inputs: Iterable[Input],
        instruction: str | None = None,
        prompt_name: str | None = None,
    ) -> list[Encoded]:
        return self.encoder.encode(inputs, instruction, prompt_name)

    def run(self, inputs: Sequence[Encoded], keep: Keep | None = None) -> Floats:
        """Each input's logits, or its embedding at whatever length."""
        rows = [encoded.ids for encoded in inputs]
        outputs = np.empty((len(rows), self.width), np.float32)
        keep = keep_for(rows) if keep is None else keep
        fused, causal = self.manifest.fused, self.manifest.causal
        for batch in batches(rows, fused=fused, causal=causal, cached=self.cache.cached):
            if self._zero_shot:
                prompts = [rows[index] for index in batch]
                outputs[batch] = self._zero_shot.logits(
                    prompts, partial(self.marked_logits, keep=keep)
                )
            else:
                outputs[batch] = self._run_batch([inputs[index] for index in batch], keep)
        return outputs

    def marked_logits(
        self, rows: Iterable[MarkedRow], keep: Keep = Keep.REPEATED
    ) -> Iterator[Floats]:
        """A language model's [marks, vocabulary] for each row, run only as it is asked for."""
        for batch in marked_batches(rows, self.vocab_size, fused=self.manifest.fused):
            logits, first = self._infer(marked_inputs(batch), keep), 0
            for row in batch:
                yield logits[first : (first := first + row.marks)]

    def scores(
        self,
        outputs: Floats,
        dimensions: int | None = None,
        *,
        raw: bool = False,
        normalize: bool = True,
    ) -> Floats:
        """A row for each input: its labels' scores, its one relevance, or its vector."""
        if self.task == "embed":
            return self._vectors(outputs, dimensions, normalize)
        function = self.manifest.score_function
        if self.task == "rerank":
            function = self.manifest.relevance_function
            outputs = outputs if len(self.labels) == 1 else np.diff(outputs)
        return outputs if raw else SCORE_FUNCTIONS[function](outputs)

    def columns(self, scores: Floats) -> list[NDArray[Any]]:
        """Scores as the columns that they add to a table."""
        if self.task == "classify":
            return [np.array(self.labels)[scores.argmax(1)], scores.max(1)]
        return [scores[:, 0] if self.task == "rerank" else scores]

    def column_names(self, beside: Sequence[str]) -> list[str]:
        names = _COLUMN_NAMES[self.task]
        while {name.strip().casefold() for name in beside}.intersection(names):
            names = [f"predicted_{name}" for name in names]
        return names

    def _default_max_tokens(self) -> int:
        return min(self.manifest.max_tokens, self.manifest.token_limit or self.manifest.max_tokens)

    def _before_labels(self, max_tokens: int, spellings: Spellings) -> int:
        """What is left for a prompt, as the longest label must fit the model too."""
        limit, longest = self.manifest.token_limit, most_tokens(spellings)
        if limit and limit <= longest:
            raise AmxError(f"A label's spelling may have at most {limit - 1:,} bytes here")
        return min(max_tokens, limit - longest) if limit else max_tokens

    def _vectors(self, outputs: Floats, dimensions: int | None, normalize: bool) -> Floats:
        if dimensions is not None and not 1 <= dimensions <= self.width:
            raise AmxError(f"dimensions must be from 1 to {self.width}, not {dimensions}")
        if not normalize and self.manifest.embedding_output is None:
            raise AmxError("This folder gives only normalized vectors: export the model again")
        vectors = outputs[:, : dimensions or self.manifest.dimensions]
        return unit_length(vectors) if normalize else vectors

    def _spellings(self, folder: StrPath, template: str | None, labels: Labels | None) -> Spellings:
        """The labels that a language model is to spell: the caller's, or else the export's."""
        manifest = self.manifest
        if self.task not in ("classify", "rerank"):
            return {}
        if not manifest.whole_vocabulary:
            if template is None and labels is None:
                return {}
            raise AmxError(
                f"{folder} has its labels built in. To give a template or labels when it runs, "
                "export a causal model with --task generate"
            )
        if (labels := manifest.labels if labels is None else labels) is not None:
            return read_spellings(labels)
        if self.task == "classify":
            raise AmxError(f"{folder} is a language model: give labels and a template to classify")
        return {}

    def _check_task(self, folder: StrPath) -> None:
        # Classifiers and rerankers both give logits, so either can be used as the other.
        tasks = {self.task, self.manifest.task}
        if len(tasks) > 1 and tasks != {"classify", "rerank"}:
            raise AmxError(
                f"{folder} was exported to {self.manifest.task}, not to {self.task}: "
                f"export it with --task {self.task}"
            )
        if self.task == "rerank" and len(self.labels) > 2:
            raise AmxError(f"A reranker has one or two labels, and {folder} has {len(self.labels)}")

    def _find_output(self, folder: StrPath) -> Any:
        wanted = ["sentence_embedding", "last_hidden_state"] if self.task == "embed" else ["logits"]
        if self.manifest.embedding_output:
            wanted = [self.manifest.embedding_output]
        present = {value.name: value for value in self._session.get_outputs()}
        for name in wanted:
            if name in present:
                return present[name]
        if len(present) > 1:
            raise AmxError(f"{folder} has no output {wanted[0]}, only {', '.join(present)}")
        return next(iter(present.values()))

    def _run_batch(self, rows: list[Encoded], keep: Keep = Keep.REPEATED) -> Floats:
        ids, mask = pad([row.ids for row in rows])
        feed = {"input_ids": ids, "attention_mask": mask}
        if "position_ids" in self._inputs:
            feed["position_ids"] = np.indices(ids.shape)[1]
        if "token_type_ids" in self._inputs:
            feed["token_type_ids"] = types = np.zeros_like(ids)
            for index, row in enumerate(rows):
                if row.type_ids:
                    types[index, : len(row.ids)] = row.type_ids
        if "pooling_mask" in self._inputs:
            starts = np.array([[row.unpooled] for row in rows])
            feed["pooling_mask"] = mask * (np.arange(ids.shape[1]) >= starts)
        output = self._infer(feed, keep)
        # In format 1, `optimize` left a feature extractor unpooled.
        if output.ndim == 3 and self.task == "embed":
            output = output[np.arange(len(rows)), mask.sum(1) - 1]
        return output

    def _infer(self, feed: Mapping[str, NDArray[np.int64]], keep: Keep) -> Floats:
        """One run of the session, which is the only way to its cache."""
        output: Floats
        scoped_ids = feed["input_ids"]
        feed = {**feed, "input_ids": scoped_ids & TOKEN_MASK}
        try:
            with self.cache.run(keep, scoped_ids):
                (output,) = self._session.run([self._output], feed)
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise RunError(f"The model could not run: {error}") from error
        if keep is Keep.ALL and self.cache.stats().overflow_tokens:
            warn_once(
                f"The key-value cache holds {self.cache.capacity} tokens, and those past that are "
                "computed again at every step, which is slow: raise kv_cache_mb"
            )
        return output
