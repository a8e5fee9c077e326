"""Many prompts in one call."""

import pytest
import torch
import transformers

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.generation import many
from onnxruntime_ep_amx.messages import AmxError
from tests.support.generating import all_logits
from tests.support.reference import load_reference
from tests.support.tool_models import QUESTION

SYSTEM = {"role": "system", "content": " good" * 200}


@pytest.fixture
def generator(language_model):
    return amx.Generator(language_model().folder, threads=1)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "min_p": 0.1, "seed": 7}])
def test_each_gets_its_own_reply_and_none_waits_for_a_batch(generator, runs, monkeypatch, sampling):
    monkeypatch.setattr(many, "REPLIES_AT_ONCE", 3)
    prompts = [QUESTION, *("the movie " * count for count in range(1, 9)), QUESTION]
    options = {"max_new_tokens": 30, "stop": ["a", "e"], **sampling}
    replies = generator.generate_many(prompts, **options)
    sizes = [len(feed["input_ids"]) for feed in runs]
    expected = [generator.generate(prompt, **options) for prompt in prompts]
    assert [(it, vars(it)) for it in replies] == [(it, vars(it)) for it in expected]
    assert len({it.completion_tokens for it in replies}) > 3
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] == 3


def test_a_shared_start_is_held_once_and_found_by_later_prompts(generator, caplog):
    prompts = [[SYSTEM, {"role": "user", "content": str(count)}] for count in range(40)]
    replies = generator.generate_many(prompts, 1)
    stats = generator._model.cache.stats()
    assert stats.held_tokens < sum(it.prompt_tokens for it in replies) / 4
    assert stats.hit_tokens >= (40 - many.REPLIES_AT_ONCE) * 200
    assert "of 40 replies were cut" in caplog.text


def test_a_bad_prompt_is_named_before_any_run(generator, runs):
    with pytest.raises(AmxError, match=r"Prompt 1: .* no room"):
        generator.generate_many(["yes", "no " * 2000])
    assert generator.generate_many([]) == runs == []


def test_the_samplers_mean_what_they_do_elsewhere(language_model):
    checkpoint, folder = language_model(weights="fp32")
    generator, reference = amx.Generator(folder, threads=1), load_reference(checkpoint)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    greedy = generator.generate("yes", 25)
    for only_the_best in {"top_k": 1}, {"min_p": 1}:
        assert generator.generate("yes", 25, temperature=5, **only_the_best) == greedy

    prompt, made = tokenizer("yes").input_ids, []
    for _ in range(25):  # OpenAI's formula. Negative penalties make the counts matter.
        logits = torch.tensor(all_logits(reference, prompt + made)[-1])
        counts = torch.bincount(torch.tensor(made, dtype=int), minlength=len(logits))
        made.append(int((logits + 1.5 * (counts > 0) - 0.4 * counts).argmax()))
    penalized = generator.generate("yes", 25, presence_penalty=-1.5, frequency_penalty=0.4)
    assert greedy != penalized == tokenizer.decode(made, skip_special_tokens=True)
