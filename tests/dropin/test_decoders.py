"""Decoders with a key-value cache, as the genai builder writes them."""

import copy
import pickle
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
import transformers

import onnxruntime_ep_amx as amx
from tests.cli.conftest import cli  # noqa: F401
from tests.dropin.models import TOLERANCE, assert_same, one_thread, ours, stock
from tests.dropin.test_quantized import distance
from tests.support.checkpoints import make_checkpoint
from tests.support.quantizing import build_for_genai, padded_batch

pytestmark = pytest.mark.usefixtures("outruns_portable")

# GroupQueryAttention takes heads of a multiple of 16.
SIZES = {"hidden_size": 96, "head_dim": 16, "intermediate_size": 160, "num_hidden_layers": 1}
HIDDEN_STATES = "exclude_lm_head=true"
# The family, its config, the builder's arguments, and an operator that it then writes.
BUILDS = {
    "packed, with a window": ("mistral", {"sliding_window": 5}, ["fp32"], "GroupQueryAttention"),
    "tied": ("qwen3", {"tie_word_embeddings": True}, ["fp32"], "GroupQueryAttention"),
    "int4, tied": (
        "qwen3",
        {"tie_word_embeddings": True},
        ["int4", "accuracy_level=1"],
        "GatherBlockQuantized",
    ),
    "fp16": ("qwen2", {}, ["fp16", HIDDEN_STATES], "RotaryEmbedding"),
}


def built(folder, family, config, arguments):
    make_checkpoint(folder / "checkpoint", family, "causal", dtype=torch.float32, **SIZES | config)
    return build_for_genai(folder / "checkpoint", folder / "genai", *arguments)


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return built(tmp_path_factory.mktemp("decoder"), "llama", {}, ["fp32", HIDDEN_STATES])


def prompt(session, **options):
    feeds = padded_batch(**options)
    feeds["position_ids"] = np.indices(feeds["input_ids"].shape)[1]
    empty = np.zeros((len(feeds["input_ids"]), 2, 0, 16))
    types = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int64)": np.int64}
    return {x.name: feeds.get(x.name, empty).astype(types[x.type]) for x in session.get_inputs()}


def assert_close(actual, expected, feeds):
    """Near, but not stock's own bits."""
    attended = feeds["attention_mask"] == 1
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert 0 < distance(actual[attended].astype("f"), expected[attended].astype("f")) < TOLERANCE


@pytest.mark.parametrize("name", BUILDS)
def test_a_prompt_runs_fused(name, tmp_path, notices):
    *build, operator = BUILDS[name]
    path = built(tmp_path, *build)
    assert operator in {node.op_type for node in onnx.load(path).graph.node}
    with amx.accelerate():
        session = ort.InferenceSession(path, one_thread())
    feeds = prompt(session)
    assert_close(session.run(None, feeds)[0], stock(path).run(None, feeds)[0], feeds)
    assert not notices()


def test_the_signature_is_the_originals(decoder):
    def signature(session):
        return [(x.name, x.type, x.shape) for x in (*session.get_inputs(), *session.get_outputs())]

    assert signature(ours(decoder)) == signature(stock(decoder))


def test_a_generation_loop_gets_stocks_cache_and_steps(decoder):
    def generate(session):
        feeds = prompt(session, lengths=[9])
        outputs = session.run(None, feeds)
        feeds["input_ids"][:] = 0  # The caller may reuse its arrays before it reads.
        _, keys, values = outputs
        step = {"input_ids": np.array([[7]]), "attention_mask": np.ones((1, 10), np.int64)}
        step |= {"past_key_values.0.key": keys, "past_key_values.0.value": values}
        # By now the next prompt need not run twice.
        return [keys, values, *session.run(None, step), *session.run(None, feeds)]

    assert_same(generate(ours(decoder)), generate(stock(decoder)))


def test_the_original_runs_only_once_the_cache_is_read(decoder):
    session = ours(decoder)
    feeds = prompt(session)
    expected = stock(decoder).run(None, feeds)
    with mock.patch.object(session, "_sess", wraps=session._sess) as original:
        outputs = session.run(None, feeds)
        assert len(outputs) == 3
        assert_close(outputs[0], expected[0], feeds)
        assert_same(session.run(["hidden_states"], feeds), outputs[:1])
        assert not original.run.called
        for whole in (copy.copy(outputs), pickle.loads(pickle.dumps(outputs)), [*outputs]):
            assert_same(whole[1:], expected[1:])
        assert original.run.call_count == 1


def test_other_ways_to_the_cache_are_stocks(decoder):
    session = ours(decoder)
    feeds = prompt(session)
    expected = stock(decoder).run(None, feeds)
    assert_same(session.run(["present.0.value", "hidden_states"], feeds), expected[::-2])
    binding = ort.IOBinding(session)
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("present.0.key")
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), expected[1:2])
    del feeds["past_key_values.0.key"]
    with pytest.raises(ValueError, match=r"past_key_values\.0\.key"):
        session.run(None, feeds)


def test_optimize_drops_the_cache_and_follows_a_mask_on_the_left(decoder, tmp_path, notices):
    session = ours(amx.optimize_model(decoder, tmp_path / "fused") / "model.onnx")
    assert any("has no key-value cache" in notice for notice in notices())
    feeds = {name: x[:, ::-1].copy() for name, x in padded_batch().items()}
    model = transformers.AutoModel.from_pretrained(decoder.parent.parent / "checkpoint")
    with torch.no_grad():
        expected = model(**{name: torch.tensor(x) for name, x in feeds.items()})[0].numpy()
    (actual,) = session.run(None, feeds)
    assert_close(actual, expected, feeds)


def test_inspect_runs_it(decoder, cli):  # noqa: F811
    text = cli("inspect", decoder, "--tokens", 8, "--threads", 1).out
    assert "amx.InferenceSession fuses this graph" in text


def cap_scores(model):
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "softcap":
                attribute.f = 2


def bend_the_table(model):
    (table,) = (x for x in model.graph.initializer if x.name == "sin_cache")
    array = onnx.numpy_helper.to_array(table).copy()
    array[700:] *= 0.99
    table.CopyFrom(onnx.numpy_helper.from_array(array, table.name))


@pytest.mark.parametrize(
    ("edit", "reason"), [(cap_scores, "has softcap"), (bend_the_table, "position x frequency")]
)
def test_a_look_alike_runs_on_stock(edit, reason, decoder, tmp_path, notices):
    edit(model := onnx.load(decoder))
    onnx.save(model, path := tmp_path / "edited.onnx")
    session = ours(path)
    assert_same(session.run(None, prompt(session)), stock(path).run(None, prompt(session)))
    (notice,) = notices()
    assert reason in notice
