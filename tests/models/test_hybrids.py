"""LFM2 and Qwen3.5, fused: their accuracy, their bits, and what the cache saves them."""

import functools

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from onnxruntime_ep_amx.generation.engine import Engine
from onnxruntime_ep_amx.generation.language_model import LanguageModel
from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.graph_passes import fuse
from onnxruntime_ep_amx.running.batching import LogitsRow
from onnxruntime_ep_amx.running.kv_cache import Keep
from onnxruntime_ep_amx.running.model import Model
from onnxruntime_ep_amx.running.scopes import with_scopes
from onnxruntime_ep_amx.running.sessions import warn_once
from onnxruntime_ep_amx.stored.onnx_files import load_model
from onnxruntime_ep_amx.text.encoding import Encoded
from onnxruntime_ep_amx.tools.optimize import optimize_model
from tests.support.checkpoints import make_tokenizer, token_ids
from tests.support.generating import alone, finish, tokens_of
from tests.support.hybrids import make_hybrid
from tests.support.reference import (
    load_reference,
    padded,
    random_rows,
    reference_logits,
    relative_error,
)
from tests.support.sessions import open_raw

ROWS = random_rows([1, 2, 15, 16, 17, 33, 64, 211])
LONG = ROWS[-1]
LABELS = ("yes", "no", "good", "bad", "positive", "negative", "neutral")
TEMPLATE = "Review the movie: good, bad or neutral? Was it positive, or negative? Query: {text}"
SAMPLED = Options(50, temperature=1, seed=5)


@pytest.fixture(scope="module", params=["lfm2", "qwen3_5"])
def hybrid(request, tmp_path_factory):
    return make_hybrid(tmp_path_factory.mktemp("h"), request.param)


@pytest.fixture
def opened(hybrid, exported):
    warn_once.cache_clear()
    return lambda **options: LanguageModel(exported(hybrid), threads=1, **options)


def all_marked(rows, side="right"):
    feeds = padded(rows, side)
    return feeds | {"logits_mask": feeds["attention_mask"]}


def with_a_hole():
    feeds = all_marked(ROWS, "left")
    feeds["attention_mask"][-1, 40:59] = 0
    return feeds


@functools.cache
@torch.no_grad()
def reference(checkpoint):
    """In fp32 and then in bf16: the logits of every token, and those of the labels."""
    feeds = {name: torch.tensor(with_a_hole()[name]) for name in ("input_ids", "attention_mask")}
    models = [load_reference(checkpoint, dtype) for dtype in (torch.float32, torch.bfloat16)]
    every = [model(**feeds).logits[feeds["attention_mask"] == 1].float() for model in models]
    labels = [reference_logits(model, ROWS, token_ids(LABELS)) for model in models]
    return np.array(every), labels


def computed(model):
    return model.cache.stats().missed_tokens


def test_no_further_from_fp32_than_bf16_is(hybrid, exported, isa):
    every = open_raw(exported(hybrid))(with_a_hole())
    labels = open_raw(exported(hybrid, LABELS, template=TEMPLATE))(padded(ROWS))
    for actual, (exact, narrow) in zip((every, labels), reference(hybrid), strict=True):
        assert relative_error(actual, exact) <= relative_error(narrow, exact)


def test_int8_is_as_close_as_in_a_family_with_attention_alone(hybrid, exported, checkpoint):
    def error(checkpoint):
        folders = exported(checkpoint, weights="int8"), exported(checkpoint)
        return relative_error(*(open_raw(each)(with_a_hole()) for each in folders))

    assert 0 < error(hybrid) < 2 * error(checkpoint(head="causal", num_hidden_layers=4))


def test_the_report_names_what_int8_leaves_in_bf16(hybrid, exported):
    report = fuse(load_model(exported(hybrid, LABELS, fuse=False) / "model.onnx"), weights="int8")
    assert "int8 (the mixers' inputs before layer 1 as bf16)" in str(report)


def test_all_layers_become_one_node(hybrid, exported):
    model = load_model(exported(hybrid, LABELS, fuse=False) / "model.onnx")
    report = fuse(model)
    assert not report.left and report.pooled_last_layer and report.layers == 4
    operators = [node.op_type for node in model.graph if node.op_type != "Cast"]
    assert operators == ["CheckVersion", "PackTokens", "RotaryTable", "Gather", "Layers", "Head"]


def test_an_unfused_export_can_be_optimized(hybrid, exported, tmp_path):
    optimize_model(exported(hybrid, LABELS, fuse=False), tmp_path / "out")
    expected = open_raw(exported(hybrid, LABELS, template=TEMPLATE))(padded(ROWS))
    assert_array_equal(open_raw(tmp_path / "out")(padded(ROWS)), expected)


def test_a_row_has_the_same_bits_in_any_batch(hybrid, exported, isa):
    rows = [LONG[:shared] + ROWS[5] for shared in (0, 1, 15, 16, 17, 100)] + [LONG, LONG[:48]]
    run = open_raw(exported(hybrid))
    expected = np.concatenate([run(all_marked([row])) for row in rows])
    assert_array_equal(open_raw(exported(hybrid), threads=3)(all_marked(rows, "left")), expected)


def test_a_templates_start_is_kept_without_a_cache(hybrid, exported):
    start = make_tokenizer()(TEMPLATE.format(text="a")).input_ids
    assert len(start) > 20
    feeds = padded([start[:shared] + ROWS[4] for shared in (3, 17, len(start))])
    run = open_raw(exported(hybrid, LABELS, template=TEMPLATE))
    computing_it, reading_it = run(feeds), run(feeds)
    assert_array_equal(reading_it, computing_it)


def test_decoding_with_drafts_has_the_bits_of_a_prefill(hybrid, exported, isa, opened):
    model, expected = opened(), open_raw(exported(hybrid))(all_marked([LONG]))
    length, right, total = 20, 0, 19
    while length < 150:
        right = (right + 3) % 8  # Of seven guesses.
        draft = LONG[length : length + right] + [0] * (7 - right)
        (logits,) = model.next_token_logits([LogitsRow(LONG[:length] + draft, 8)], Keep.ALL)
        assert_array_equal(logits[: right + 1], expected[length - 1 : length + right])
        length, total = length + right + 1, total + 8
    assert computed(model) == total


def test_each_token_of_a_reply_is_computed_once(opened, caplog):
    model = opened()
    engine = Engine(model, prefill_tokens=24, draft_tokens=0)
    replies = [engine.add(prompt, SAMPLED) for prompt in ROWS[3:]]
    finish(engine)
    assert computed(model) == sum(len(reply.ids) - 1 for reply in replies)

    before = computed(model)
    alone(model, replies[-1].ids + ROWS[2], Options(1))
    assert computed(model) - before == 1 + len(ROWS[2])
    assert not caplog.text


def test_a_growing_row_uses_its_states_again(opened):
    model, sizes = opened(), []
    for length in range(1, 193):
        next(model.next_token_logits([LogitsRow(LONG[:length], 1)], Keep.ALL))
        sizes.append(model.cache.stats().bytes)
    page = sizes[32] - sizes[31]
    assert sizes[-1] - sizes[32] == 4 * page < 4 * sizes[0]


@pytest.mark.parametrize("shared", [64, 70, 100])
def test_a_system_prompt_is_computed_twice(opened, shared):
    model, counts = opened(), []
    for text in random_rows([40] * 4, seed=1):
        before = computed(model)
        reply, _ = alone(model, LONG[:shared] + text, SAMPLED, prefill_tokens=64, draft_tokens=0)
        counts.append(computed(model) - before - (len(reply.ids) - 1 - shared))
    # Less than a state is worth may be left after a piece of the prefill.
    assert counts[2:] == [6 if shared == 70 else 0] * 2


def test_a_classifiers_policy_is_computed_twice(hybrid, exported):
    folder = exported(hybrid, LABELS, template=TEMPLATE)
    model, rows = Model(folder, threads=1), [LONG[:100] + text for text in ROWS[2:6]]
    logits = np.concatenate([model.run([Encoded(row)]) for row in rows])
    assert computed(model) == sum(map(len, rows)) - 2 * 100
    assert_array_equal(logits, open_raw(folder)(padded(rows)))


def test_replies_wait_for_a_state(opened, caplog):
    prompts = random_rows([3] * 8)
    expected = [alone(opened(), prompt, Options(20))[1] for prompt in prompts]
    sizes = (opened(kv_cache_mb=2 ** (step / 2 - 6)) for step in range(20))
    model = next(each for each in sizes if each.cache.rows >= 2)
    engine = Engine(model, draft_tokens=0)
    replies = [engine.add(prompt, Options(20)) for prompt in prompts]
    deltas = finish(engine)
    assert [tokens_of(reply, deltas) for reply in replies] == expected
    assert computed(model) == sum(len(reply.ids) - 1 for reply in replies)
    assert "some wait" in caplog.text


def test_what_is_computed_does_not_tell_how_much_of_a_secret_was_guessed(opened):
    def cost(guessed):
        model = opened()
        for scope, text in ((1, LONG[40:100]), (2, LONG[40 : 40 + guessed] + ROWS[6][guessed:60])):
            before = computed(model)
            ids = with_scopes(LONG[:40] + text, {40: scope})
            next(model.next_token_logits([LogitsRow(ids, 1)], Keep.ALL))
        return computed(model) - before

    assert cost(0) == cost(9) == cost(55) == cost(60)
