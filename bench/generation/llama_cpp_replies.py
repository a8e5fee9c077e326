"""llama.cpp's greedy replies, made as its server makes them, without the cost of HTTP.

Prompts share one cache, in which their common start is kept. A grammar first checks the best token
alone, and only if that fails the vocabulary, which is far faster than llama-cpp-python's way.
"""

import ctypes
import json
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bench.generation.engines import LlamaCpp
from bench.harness.machine import THREADS
from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.text.tokenizing import common_length

_CONTEXT = 4096
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


class LlamaCppReplies(LlamaCpp):
    def __init__(self, folder: Path, flash_attention: bool, streams: int) -> None:
        super().__init__(folder, flash_attention)
        api, settings = self._api, self._api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = _CONTEXT
        settings.n_seq_max, settings.kv_unified = streams, True
        settings.n_threads = settings.n_threads_batch = THREADS
        settings.flash_attn_type = flash_attention
        self._shared = api.llama_init_from_model(self._model, settings)
        self._vocab = api.llama_model_get_vocab(self._model)
        self._batch = api.llama_batch_init(_CONTEXT, 0, 1)
        self._held: list[int] = []  # The first stream's last prompt.

    def replies(
        self, prompts: Sequence[list[int]], most: int, schema: Mapping[str, object] | None
    ) -> list[list[int]]:
        api, rules = self._api, schema and _rules(json.dumps(schema))
        grammars = [
            rules and api.llama_sampler_init_grammar(self._vocab, rules, b"root") for _ in prompts
        ]
        rows, common = [[*it] for it in prompts], self._keep_common_start(prompts)
        unread = dict.fromkeys(range(len(rows)), common)
        while unread:
            for stream, logits in zip([*unread], self._read(rows, unread), strict=True):
                unread[stream] = len(rows[stream])
                rows[stream].append(id := self._choose(logits, grammars[stream]))
                is_full = len(rows[stream]) == len(prompts[stream]) + most
                if is_full or api.llama_vocab_is_eog(self._vocab, id):
                    del unread[stream]
        for grammar in filter(None, grammars):
            api.llama_sampler_free(grammar)
        return [row[len(prompt) :] for row, prompt in zip(rows, prompts, strict=True)]

    def _keep_common_start(self, prompts: Sequence[list[int]]) -> int:
        """Leaves every stream with that alone, and gives its length."""
        api, first = self._api, prompts[0]
        memory, held = api.llama_get_memory(self._shared), common_length(first[:-1], self._held)
        common = min((common_length(first[:-1], it[:-1]) for it in prompts[1:]), default=held)
        api.llama_memory_seq_keep(memory, 0)
        api.llama_memory_seq_rm(memory, 0, min(held, common), -1)
        if held < common:
            self._read([first[:common]], {0: held})
        for stream in range(1, len(prompts)):
            api.llama_memory_seq_cp(memory, 0, stream, -1, -1)
        self._held = first
        return common

    def _read(self, rows: Sequence[list[int]], starts: Mapping[int, int]) -> Floats:
        """The logits after each of those streams' rows, which are read from there."""
        batch = self._batch
        cells = [(it, at) for it, start in starts.items() for at in range(start, len(rows[it]))]
        batch.n_tokens = len(cells)
        for i, (stream, at) in enumerate(cells):
            batch.token[i], batch.pos[i] = rows[stream][at], at
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, stream
            batch.logits[i] = at == len(rows[stream]) - 1
        if code := self._api.llama_decode(self._shared, batch):
            raise RuntimeError(f"llama_decode returned {code}")
        shape = (len(starts), self._vocab_size)
        return np.ctypeslib.as_array(self._api.llama_get_logits(self._shared), shape)

    def _choose(self, logits: Floats, grammar: object) -> int:
        best = int(logits.argmax())
        if grammar:
            if self._masked(grammar, logits, np.array([best]))[0] == -np.inf:
                best = int(self._masked(grammar, logits, np.arange(len(logits))).argmax())
            self._api.llama_sampler_accept(grammar, best)
        return best

    def _masked(self, grammar: object, logits: Floats, ids: NDArray[np.intp]) -> Floats:
        candidates = np.zeros(len(ids), _CANDIDATE)
        candidates["id"], candidates["logit"] = ids, logits[ids]
        data = candidates.ctypes.data_as(self._api.llama_token_data_p)
        array = self._api.llama_token_data_array(data, len(ids), -1, False)
        self._api.llama_sampler_apply(grammar, ctypes.byref(array))
        return candidates["logit"]


@cache
def _rules(schema: str) -> bytes:
    from llama_cpp.llama_grammar import json_schema_to_gbnf

    return str(json_schema_to_gbnf(schema, [*json.loads(schema)["properties"]])).encode()
