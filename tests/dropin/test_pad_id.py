"""Which id the files beside a graph say that its callers pad with."""

import json

import pytest

from onnxruntime_ep_amx.stored.pad_id import pad_id_files, read_pad_id
from tests.dropin.models import batch, ours

TOKENS = [{"id": id, "content": text} for id, text in enumerate(["<s>", "<pad>", "[MASK]", "<m>"])]
CONFIG = {"config": {"pad_token_id": 0}}
VOCABULARY = {"tokenizer": {"added_tokens": TOKENS, "padding": None}}


def pads_with(id):
    return {"tokenizer": {"added_tokens": TOKENS, "padding": {"pad_id": id}}}


@pytest.mark.parametrize("place", ["model.onnx", "onnx/model.onnx"])
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, None),
        (CONFIG, 0),
        ({"config": {"pad_token_id": [0, 1]}}, None),
        (CONFIG | pads_with(1), 1),
        (CONFIG | VOCABULARY | {"tokenizer_config": {"pad_token": "<pad>"}}, 1),
        (VOCABULARY | {"special_tokens_map": {"pad_token": {"content": "<pad>"}}}, 1),
        ({"tokenizer_config": {"pad_token": "<pad>", "added_tokens_decoder": {1: TOKENS[1]}}}, 1),
        (CONFIG | pads_with(2), 0),
        (pads_with(3) | {"tokenizer_config": {"pad_token": "<m>", "mask_token": "<m>"}}, None),
        (CONFIG | {"tokenizer": {"added_tokens": 7}}, None),
        (CONFIG | {"tokenizer": []}, None),
    ],
)
def test_the_files_tell(tmp_path, place, files, expected):
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    assert read_pad_id(pad_id_files(tmp_path / place)) == expected


def test_a_session_follows_a_change_in_them(bert):
    feeds = batch()
    feeds["input_ids"] *= feeds["attention_mask"]

    def repeats_padding():
        states = ours(bert).run(None, feeds)[0]
        return (states[1, -1] == states[1, -2]).all()

    assert not repeats_padding()
    bert.with_name("config.json").write_text('{"pad_token_id": 0}')
    assert repeats_padding()
