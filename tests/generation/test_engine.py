"""Replies that share steps: the same bits alone, in company, in pieces and with drafts."""

import numpy as np
import pytest
import torch

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.generation.engine import Engine
from onnxruntime_ep_amx.generation.language_model import LanguageModel
from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.generation.sampling import Sampler
from onnxruntime_ep_amx.generation.speculation import PromptLookup
from onnxruntime_ep_amx.messages import AmxError, RunError
from onnxruntime_ep_amx.running import batching
from onnxruntime_ep_amx.running.batching import LogitsRow
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.generating import (
    all_logits,
    alone,
    finish,
    greedy_ids,
    make_language_model,
    tokens_of,
)
from tests.support.reference import load_reference, random_rows

PROMPTS = random_rows([120, 3, 29, 57])
SAMPLED = Options(20, temperature=0.9, top_p=0.8, seed=5, top_logprobs=2)


@pytest.mark.parametrize(
    "kind",
    [("qwen3", "bf16"), ("gemma3_text", "bf16"), ("llama", "int8"), ("qwen2", "int4")],
    ids="-".join,
)
def test_decoded_logits_are_the_bits_of_a_prefill(language_model, isa, monkeypatch, kind):
    decoded, choose = [], Sampler.choose
    monkeypatch.setattr(Sampler, "choose", lambda *a: decoded.append(a[1]) or choose(*a))
    folder = language_model(*kind).folder
    # Across the 32 tokens that balance attention's channels, and the first block of keys.
    for prompt in PROMPTS[0], PROMPTS[2]:
        decoded.clear()
        decoder = LanguageModel(folder, threads=1)
        fresh = LanguageModel(folder, threads=2, kv_cache_mb=0)
        reply, _ = alone(decoder, prompt, SAMPLED, prefill_tokens=25)
        assert reply.completion_tokens == 20
        (prefilled,) = fresh.next_token_logits([LogitsRow(reply.ids[:-1], 20)])
        np.testing.assert_array_equal(decoded, prefilled)


def test_a_reply_does_not_depend_on_its_neighbours(model, language_model, monkeypatch):
    apart = LanguageModel(language_model().folder, threads=1)
    expected = [alone(apart, prompt, SAMPLED)[1] for prompt in PROMPTS]
    monkeypatch.setattr(batching, "_MOST_LOGITS", 3 * VOCAB_SIZE)  # Some steps take two runs.
    engine, replies, deltas = Engine(model, prefill_tokens=16), [], []
    cancelled = engine.add(PROMPTS[2], SAMPLED)
    for prompt in PROMPTS:
        replies.append(engine.add(prompt, SAMPLED))
        deltas += engine.step() + engine.step()
    engine.cancel(cancelled)
    assert len(engine) == len(PROMPTS)
    deltas += finish(engine)
    assert [tokens_of(reply, deltas) for reply in replies] == expected
    assert 0 < cancelled.completion_tokens < 20


def test_a_long_prompt_is_read_between_the_tokens_of_other_replies(model, runs):
    engine = Engine(model, prefill_tokens=16, draft_tokens=0)
    long, short = (engine.add(prompt, SAMPLED) for prompt in PROMPTS[:2])
    while not long.completion_tokens:
        engine.step()
    assert [feed["input_ids"].shape[1] for feed in runs] == [13, 29, 45, 61, 77, 93, 109, 120]
    assert short.completion_tokens == len(runs)


@pytest.mark.parametrize("options", [Options(20, top_logprobs=2), SAMPLED])
def test_drafts_save_runs_and_change_nothing(model, language_model, runs, monkeypatch, options):
    plain, expected = alone(model, PROMPTS[2], options, draft_tokens=0)
    assert len(runs) == 20
    # Right but for every fifth token, and on beyond the reply's limit.
    known = [id + (at % 5 == 0) for at, id in enumerate([*plain.ids, *[3] * 9])]
    monkeypatch.setattr(PromptLookup, "draft", lambda self, most: known[len(self._ids) :][:most])
    runs.clear()
    model = LanguageModel(language_model().folder, threads=1)  # With nothing cached.
    assert alone(model, PROMPTS[2], options)[1] == expected
    assert len(runs) == 6  # Which end at the tokens 29, 30, 35, 40, 45 and 48.


def test_a_reply_that_repeats_itself_takes_fewer_runs(model, runs):
    plain, _ = alone(model, PROMPTS[1], Options(200), draft_tokens=0)
    runs.clear()
    assert alone(model, PROMPTS[1], Options(200))[0].ids == plain.ids
    assert len(runs) < plain.completion_tokens


def test_drafting_starts_with_a_quote_and_stops_at_a_miss():
    ids = list(range(100, 140))
    lookup = PromptLookup(ids)

    def after(*tokens):
        for token in tokens:
            ids.append(token)
            lookup.update()
        return lookup.draft(7)

    assert after(7, 8, 110, 111) == []
    assert after(112) == [113, 114]
    assert after(113, 114, 115) == list(range(116, 123))
    assert after(9) == []
    for start in range(120, 135, 3):  # Each pair has been seen, and goes on otherwise.
        assert after(start, start + 1) == after(start - 100) == []
    assert after(1, 2, 1, 2, 1, 2) == [1, 2, 1, 2]


def test_log_probabilities_are_those_of_transformers(language_model):
    checkpoint, folder = language_model(weights="fp32")
    reply, tokens = alone(LanguageModel(folder, threads=1), PROMPTS[2], SAMPLED)
    logits = all_logits(load_reference(checkpoint), reply.ids[:-1])[-20:]
    for token, expected in zip(tokens, torch.tensor(logits).log_softmax(1), strict=True):
        assert [each.id for each in token.top] == expected.topk(2).indices.tolist()
        for each in (token, *token.top):
            assert each.logprob == pytest.approx(float(expected[each.id]), abs=1e-4)


def test_the_checkpoints_settings_apply_as_in_transformers(language_model, tmp_path):
    plain = greedy_ids(load_reference(language_model().checkpoint), PROMPTS[2], 40)
    settings = {"repetition_penalty": 1.6, "suppress_tokens": plain[:1]}
    checkpoint = make_language_model(tmp_path / "in", generation=settings)
    endless = greedy_ids(load_reference(checkpoint), PROMPTS[2], 40)
    make_language_model(checkpoint, generation=settings | {"eos_token_id": [2, endless[30]]})
    folder = amx.export_model(checkpoint, tmp_path / "out", fuse=False)
    reply, _ = alone(LanguageModel(folder, threads=1), PROMPTS[2], Options(40))
    assert reply.ids[29:] == greedy_ids(load_reference(checkpoint), PROMPTS[2], 40)
    assert (reply.finish_reason, reply.completion_tokens) == ("end", 31)


def test_a_bad_prompt_is_refused_before_it_can_fail_a_step(model):
    engine = Engine(model)
    for prompt, cause in ([], "empty"), ([VOCAB_SIZE], "vocabulary"), ([3] * 1024, "no room"):
        with pytest.raises(AmxError, match=cause):
            engine.add(prompt, SAMPLED)
    assert engine.step() == []


def test_a_failed_run_leaves_the_engine_empty(model):
    engine = Engine(model)
    engine.add(PROMPTS[1], SAMPLED).ids[0] = VOCAB_SIZE
    with pytest.raises(RunError):
        engine.step()
    assert not engine
