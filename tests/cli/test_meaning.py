"""Conversations, prompts and instructions mean in a job what they mean to the task classes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.stored.folder import MANIFEST_KEY

CHAT = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"


@pytest.fixture
def described(cli, exported):
    def copy(name, **description):
        config = shutil.copytree(exported(name).folder, Path("model")) / "config.json"
        content = json.loads(config.read_text())
        content[MANIFEST_KEY] |= description
        config.write_text(json.dumps(content))
        return "model"

    return copy


def result(cli, *arguments):
    return json.loads(cli(*arguments, "--output-format", "jsonl").out)


@pytest.mark.parametrize("input", ["in.jsonl", "in.parquet"])
def test_a_list_of_messages_is_a_conversation(cli, described, input):
    folder = described("classifier", chat_template=CHAT)
    row = {"text": [{"role": "user", "content": "why"}, {"role": "assistant", "content": "good"}]}
    Path("in.jsonl").write_text(json.dumps(row))
    pq.write_table(pa.Table.from_pylist([row]), "in.parquet")
    formatted = "<|im_start|>user\nwhy<|im_end|><|im_start|>assistant\ngood<|im_end|>"
    expected = result(cli, "classify", folder, formatted, "--special-tokens")
    assert result(cli, "classify", folder, "--input", input) == expected | row


def test_a_classifier_takes_an_instruction(cli, exported, described):
    folder = described("classifier", template="{instruction}: {text}")
    expected = result(cli, "classify", exported("classifier").folder, "why: good")
    given = result(cli, "classify", folder, "good", "--instruction", "why")
    assert given["score"] == expected["score"]


def test_an_embedder_takes_a_prompts_name_and_need_not_normalize(cli, described):
    folder = described("embedder", template=None, prompts={"query": "why: "})
    flags = ["--prompt-name", "query", "--no-normalize"]
    vector = np.float32(result(cli, "embed", folder, "good", *flags)["embedding"])
    length = np.linalg.norm(vector)
    assert abs(length - 1) > 0.1
    assert vector / length == pytest.approx(amx.Embedder(folder).encode("why: good")[0])
