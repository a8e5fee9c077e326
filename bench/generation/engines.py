"""Us and the peers as greedy decoders of token ids."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from bench.harness.machine import THREADS, has_bf16
from bench.peers.engines import load_openvino
from onnxruntime_ep_amx.generation.engine import Engine
from onnxruntime_ep_amx.generation.language_model import LanguageModel
from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.running.batching import LogitsRow
from onnxruntime_ep_amx.running.scores import Floats

Prompts = Sequence[list[int]]  # Of one length.
Step = Callable[[], object]


class Decoder(Protocol):
    def logits(self, ids: list[int]) -> Floats:
        """After each token, or only after the last if the model's file has no others."""

    def begin(self, prompts: Prompts, new_tokens: int) -> Step:
        """Each call of the result adds a token to every reply. The first reads the prompts."""


class Ours:
    """The engine behind `Generator` and the server. Random weights repeat, so it must not guess."""

    def __init__(self, folder: Path) -> None:
        self.model = LanguageModel(folder, threads=THREADS)

    def logits(self, ids: list[int]) -> Floats:
        return next(self.model.next_token_logits([LogitsRow(ids, len(ids))]))

    def begin(self, prompts: Prompts, new_tokens: int) -> Step:
        engine = Engine(self.model, prefill_tokens=sum(map(len, prompts)), draft_tokens=0)
        for prompt in prompts:
            engine.add(prompt, Options(max_new_tokens=new_tokens))

        def step() -> None:
            if len(engine.step()) != len(prompts):
                raise RuntimeError("A reply has gained no token")

        return step


class LlamaCpp:
    """Through its C interface, in llama-cpp-python, which pip compiles for this CPU."""

    def __init__(self, folder: Path, flash_attention: bool = True) -> None:
        import llama_cpp
        from llama_cpp._logger import set_verbose

        set_verbose(False)
        llama_cpp.llama_backend_init()
        self._api, self._flash_attention = llama_cpp, flash_attention
        path, settings = bytes(folder / "model.gguf"), llama_cpp.llama_model_default_params()
        self._model = llama_cpp.llama_model_load_from_file(path, settings)
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {folder}")
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(
            llama_cpp.llama_model_get_vocab(self._model)
        )

    def logits(self, ids: list[int]) -> Floats:
        context = self._context(1, len(ids))
        logits = self._decode(context, [ids], 0, len(ids)).copy()
        self._api.llama_free(context)
        return logits

    def begin(self, prompts: Prompts, new_tokens: int) -> Step:
        context = self._context(len(prompts), len(prompts[0]) + new_tokens)
        unread, position = prompts, 0

        def step() -> None:
            nonlocal unread, position
            logits = self._decode(context, unread, position, 1)
            position += len(unread[0])
            unread = logits.argmax(1, keepdims=True).tolist()

        return step

    def _context(self, streams: int, length: int) -> object:
        settings = self._api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = streams * length
        settings.n_seq_max = streams
        settings.n_threads = settings.n_threads_batch = THREADS
        settings.flash_attn_type = self._flash_attention
        return self._api.llama_init_from_model(self._model, settings)

    def _decode(self, context: object, rows: Prompts, position: int, marks: int) -> Floats:
        """The logits of each row's last `marks` tokens."""
        cells = [(stream, *cell) for stream, ids in enumerate(rows) for cell in enumerate(ids)]
        batch = self._api.llama_batch_init(len(cells), 0, 1)
        batch.n_tokens = len(cells)
        for i, (stream, offset, id) in enumerate(cells):
            batch.token[i], batch.pos[i] = id, position + offset
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, stream
            batch.logits[i] = offset >= len(rows[stream]) - marks
        if code := self._api.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {code}")
        self._api.llama_batch_free(batch)
        shape = (len(rows) * marks, self._vocab_size)
        return np.ctypeslib.as_array(self._api.llama_get_logits(context), shape)


class Genai:
    def __init__(self, folder: Path) -> None:
        import onnxruntime_genai as genai

        genai.disable_telemetry_events()
        config = genai.Config(str(folder))
        threads = {"session_options": {"intra_op_num_threads": THREADS}}
        config.overlay(json.dumps({"model": {"decoder": threads}}))
        self._api, self._model = genai, genai.Model(config)

    def logits(self, ids: list[int]) -> Floats:
        generator = self._generator(1, len(ids) + 1)
        generator.append_tokens(np.array([ids], np.int32))
        return np.array(generator.get_output("logits")[0], np.float32)

    def begin(self, prompts: Prompts, new_tokens: int) -> Step:
        generator = self._generator(len(prompts), len(prompts[0]) + new_tokens)
        unread = [np.array(prompts, np.int32)]

        def step() -> None:
            if unread:
                generator.append_tokens(unread.pop())
            generator.generate_next_token()

        return step

    def _generator(self, streams: int, length: int) -> Any:
        settings = self._api.GeneratorParams(self._model)
        settings.set_search_options(batch_size=streams, max_length=length, do_sample=False)
        return self._api.Generator(self._model, settings)


class Transformers:
    """In bf16 where the CPU has it, and else in fp32."""

    def __init__(self, checkpoint: Path) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(THREADS)
        torch.set_grad_enabled(False)
        self._tensor = torch.tensor
        dtype = "bfloat16" if has_bf16() else "float32"
        self._model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)

    def logits(self, ids: list[int]) -> Floats:
        return np.asarray(self._model(self._tensor([ids]), logits_to_keep=1).logits[0].float())

    def begin(self, prompts: Prompts, new_tokens: int) -> Step:
        unread, cache = self._tensor(prompts), None

        def step() -> None:
            nonlocal unread, cache
            result = self._model(unread, past_key_values=cache, use_cache=True, logits_to_keep=1)
            unread, cache = result.logits.argmax(2), result.past_key_values

        return step


class OpenVinoPrompts:
    """It only reads prompts, and keeps nothing of them, which is its best case."""

    def __init__(self, folder: Path) -> None:
        self._run = load_openvino(folder / "model.xml", "bf16" if has_bf16() else "fp32")

    def logits(self, ids: list[int]) -> Floats:
        return self._run({"input_ids": np.array([ids])})

    def begin(self, prompts: Prompts, new_tokens: int) -> Step:
        return lambda: self._run({"input_ids": np.array(prompts)})
