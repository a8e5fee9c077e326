"""What generation computes again, and what it does about a cache that is too small."""

import pytest

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.generation.engine import Engine
from onnxruntime_ep_amx.generation.language_model import LanguageModel
from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.kv_cache import DEFAULT_MB
from onnxruntime_ep_amx.running.sessions import warn_once
from tests.support.generating import alone, finish, tokens_of
from tests.support.reference import random_rows

PROMPTS = random_rows([70, 41, 50, 33])
SAMPLED = Options(40, temperature=1, seed=5, top_logprobs=0)


@pytest.fixture(autouse=True)
def warn_again():
    warn_once.cache_clear()


@pytest.fixture
def holding(model, language_model):
    """The same model, with a cache for so many tokens."""

    def make(tokens, kind=LanguageModel, **options):
        megabytes = (tokens + 33) * DEFAULT_MB / model.cache.room if tokens else 0
        return kind(language_model().folder, threads=1, kv_cache_mb=megabytes, **options)

    return make


def computed(model):
    return model.cache.stats().missed_tokens


def test_each_token_is_computed_once(model, caplog):
    engine = Engine(model, prefill_tokens=24, draft_tokens=0)
    replies = [engine.add(prompt, SAMPLED) for prompt in PROMPTS]
    finish(engine)
    assert computed(model) == sum(len(reply.ids) - 1 for reply in replies)
    assert not caplog.text


def test_the_next_turn_reuses_the_earlier_ones(model, runs):
    first, _ = alone(model, PROMPTS[0], SAMPLED)
    before = computed(model)
    runs.clear()
    alone(model, first.ids + PROMPTS[3], Options(1), prefill_tokens=34)
    assert (computed(model) - before, len(runs)) == (1 + len(PROMPTS[3]), 1)


def test_a_conversation_that_comes_back_as_text_is_reused(language_model):
    generator = amx.Generator(language_model().folder, threads=1)
    conversation = [{"role": "user", "content": "the movie was good " * 9}]
    first = generator.generate(conversation, 5)
    conversation += [{"role": "assistant", "content": first}, {"role": "user", "content": "no"}]
    before = computed(generator._model)
    second = generator.generate(conversation, 1)
    assert computed(generator._model) - before <= second.prompt_tokens - first.prompt_tokens


def test_replies_that_do_not_fit_together_wait_and_come_out_the_same(model, holding, caplog):
    expected = [alone(model, prompt, SAMPLED)[1] for prompt in PROMPTS]
    small = holding(192)
    engine = Engine(small, draft_tokens=0)
    replies = [engine.add(prompt, SAMPLED) for prompt in PROMPTS]
    deltas = finish(engine)
    assert [tokens_of(reply, deltas) for reply in replies] == expected
    assert computed(small) < 2 * sum(len(reply.ids) for reply in replies)
    (warning,) = caplog.messages
    assert "holds 192 tokens" in warning and "some wait" in warning


def test_a_shared_start_takes_its_room_once(holding, caplog):
    engine = Engine(holding(320), prefill_tokens=999, draft_tokens=0)
    for last in range(3, 7):
        engine.add([*PROMPTS[0], last], Options(9))
    assert [len(engine.step()) for _ in range(9)] == [4] * 9
    assert not caplog.text


def test_engines_that_evict_each_other_say_so(model, holding, caplog):
    small = holding(160)
    engines = [Engine(small), Engine(small)]
    replies = [each.add(prompt, SAMPLED) for each, prompt in zip(engines, PROMPTS, strict=False)]
    while any(engines):
        for engine in engines:
            engine.step()
    assert "computed again" in caplog.text
    assert replies[0].ids == alone(model, PROMPTS[0], SAMPLED)[0].ids


def test_the_context_ends_where_the_cache_does(holding, caplog):
    generator = holding(96, amx.Generator)
    reply = generator.generate(" no" * 56, None)
    assert (generator.max_tokens, reply.finish_reason) == (64, "context")
    (warning,) = caplog.messages
    assert "at 64 tokens, which is what the key-value cache holds" in warning
    with pytest.raises(AmxError, match="raise kv_cache_mb"):
        generator.generate(" no" * 64)


@pytest.mark.parametrize("tokens", [0, 64])
def test_a_context_past_the_cache_is_right_and_reported(model, holding, caplog, tokens):
    expected = alone(model, PROMPTS[0], SAMPLED)[1]
    assert alone(holding(tokens, max_tokens=200), PROMPTS[0], SAMPLED)[1] == expected
    assert "computed again" in caplog.text


def test_a_model_that_is_not_fused_says_that_it_has_no_cache(language_model, caplog):
    amx.Generator(language_model(weights="fp32").folder).generate("yes", 1)
    assert "has no key-value cache" in caplog.text
