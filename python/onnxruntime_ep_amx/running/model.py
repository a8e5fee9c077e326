"""An exported folder, opened: rows of token ids in, arrays out. It knows no task."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.messages import AmxError, RunError
from onnxruntime_ep_amx.running.batching import (
    BatchCost,
    LogitsRow,
    batches,
    logits_batches,
    logits_inputs,
    pad,
)
from onnxruntime_ep_amx.running.kv_cache import DEFAULT_MB, Keep, KvCache, keep_for
from onnxruntime_ep_amx.running.outdated import outdated_warning
from onnxruntime_ep_amx.running.runtime import selected_isa
from onnxruntime_ep_amx.running.scopes import TOKEN_MASK
from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.running.sessions import open_session, warn_once
from onnxruntime_ep_amx.stored.checksums import check_weights
from onnxruntime_ep_amx.stored.folder import (
    TOKENIZER_FILE,
    StrPath,
    read_config,
    read_manifest,
    whole_graph,
)
from onnxruntime_ep_amx.stored.manifest import label_names
from onnxruntime_ep_amx.text.encoding import Encoded, open_tokenizer
from onnxruntime_ep_amx.text.tokenizing import TextTokenizer

Outputs = Floats | list[Floats]  # For each row: [width], or [tokens, width].


class Output(NamedTuple):
    """Which of the graph's outputs is read, unless the manifest names it."""

    names: tuple[str, ...]  # The first that it has.
    per_token: bool = False
    at_padding: bool = False  # Whether it is read at tokens that are not attended.


LOGITS = Output(("logits",))


class Model:
    """Many threads may use one."""

    def __init__(
        self,
        folder: StrPath,
        output: Output = LOGITS,
        *,
        threads: int | None = None,
        max_tokens: int | None = None,
        special_tokens: bool = False,
        kv_cache_mb: float | None = None,
        shares_cores: bool = False,
    ) -> None:
        """`shares_cores` says that another model may run on the same cores right after this one."""
        self.folder, self.config = Path(folder), read_config(folder)
        self.manifest = manifest = read_manifest(folder)
        self.per_token, self._special_tokens = output.per_token, special_tokens
        limit = manifest.token_limit
        if limit and max_tokens and max_tokens > limit:
            raise AmxError(f"max_tokens is {max_tokens}, and the model's limit is {limit}")
        check_weights(folder)
        self.cache = KvCache(DEFAULT_MB if kv_cache_mb is None else kv_cache_mb)
        # Threads that spin on after a run start the next sooner, and halve another session's speed.
        spinning = {"session.force_spinning_stop": str(int(shares_cores))}
        unread_padding = {"ep.amx.skip_padding": str(int(not output.at_padding))}
        session_config = self.cache.session_config | spinning | unread_padding
        self._session = open_session(whole_graph(folder), threads, session_config)
        self.max_tokens = self._default_max_tokens() if max_tokens is None else max_tokens
        self.back_end = selected_isa() if manifest.fused else "stock ONNX Runtime"
        self._inputs = {value.name for value in self._session.get_inputs()}
        found = self._find_output(output.names)
        self._output, declared = found.name, found.shape[-1] if found.shape else None
        self.vocab_size: int = found.shape[-1] if manifest.whole_vocabulary else 0
        if output.names == LOGITS.names and not self.vocab_size:
            declared = len(label_names(self.config))
        self.width: int = declared if isinstance(declared, int) else self.config["hidden_size"]

    @cached_property
    def tokenizer(self) -> TextTokenizer:
        """Slow to load and large, so all tasks on this model share it."""
        file, manifest = self.folder / TOKENIZER_FILE, self.manifest
        tokenizer = open_tokenizer(file, manifest, special_tokens=self._special_tokens)
        manifest = replace(manifest, max_tokens=self.max_tokens)
        if warning := outdated_warning(self.folder, self.config, manifest, tokenizer):
            warn_once(warning)
        return tokenizer

    def batch_cost(self, extra: int = 0) -> BatchCost:
        fused, causal = self.manifest.fused, self.manifest.causal
        return BatchCost(fused=fused, causal=causal, cached=self.cache.cached, extra=extra)

    def run(self, rows: Sequence[Encoded], keep: Keep | None = None) -> Outputs:
        ids = [row.ids for row in rows]
        keep = keep_for(ids) if keep is None else keep
        if not self.per_token:
            outputs = np.empty((len(rows), self.width), np.float32)
            for batch in batches(ids, self.batch_cost):
                outputs[batch] = self._run_batch([rows[index] for index in batch], keep)
            return outputs
        by_row = [np.empty((0, self.width), np.float32)] * len(rows)
        filled = [index for index, row in enumerate(ids) if row]
        for batch in batches([ids[index] for index in filled], self.batch_cost):
            indices = [filled[each] for each in batch]
            padded = self._run_batch([rows[index] for index in indices], keep)
            for index, output in zip(indices, padded, strict=True):
                by_row[index] = output[: len(ids[index])]
        return by_row

    def next_token_logits(
        self, rows: Iterable[LogitsRow], keep: Keep = Keep.REPEATED
    ) -> Iterator[Floats]:
        """A language model's [positions, vocabulary] for each row, run only as it is asked for."""
        for batch in logits_batches(rows, self.vocab_size, fused=self.manifest.fused):
            logits, first = self._infer(logits_inputs(batch), keep), 0
            for row in batch:
                yield logits[first : (first := first + row.logits_to_keep)]

    def feed(self, rows: Sequence[Encoded]) -> dict[str, NDArray[Any]]:
        """The graph's inputs for one batch."""
        ids, mask = pad([row.ids for row in rows])
        for index, row in enumerate(rows):
            if row.unattended:
                mask[index, len(row.ids) - row.unattended :] = 0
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
        return feed

    def _default_max_tokens(self) -> int:
        return min(self.manifest.max_tokens, self.manifest.token_limit or self.manifest.max_tokens)

    def _find_output(self, names: Sequence[str]) -> Any:
        wanted = [self.manifest.embedding_output] if self.manifest.embedding_output else names
        present = {value.name: value for value in self._session.get_outputs()}
        for name in wanted:
            if name in present:
                return present[name]
        if len(present) > 1:
            raise AmxError(f"{self.folder} has no output {wanted[0]}, only {', '.join(present)}")
        return next(iter(present.values()))

    def _run_batch(self, rows: list[Encoded], keep: Keep) -> Floats:
        output = self._infer(self.feed(rows), keep)
        # In format 1, `optimize` left a feature extractor unpooled.
        if output.ndim == 3 and not self.per_token:
            output = output[np.arange(len(rows)), [len(row.ids) - 1 for row in rows]]
        return output

    def _infer(self, feed: Mapping[str, NDArray[Any]], keep: Keep) -> Floats:
        """One run of the session, which is the only way to its cache."""
        output: Floats
        if (scoped_ids := feed.get("input_ids")) is not None:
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
