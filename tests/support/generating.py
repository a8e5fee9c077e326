"""Small language models, exported to generate, and what transformers makes of them."""

import functools
import json
from pathlib import Path

import pytest
import torch

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.generation.engine import Engine
from tests.support.checkpoints import make_checkpoint
from tests.support.families import GEMMA, QWEN_WINDOW, WINDOW
from tests.support.folders import Exported

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONFIGS = {
    "qwen3": {},
    "llama": {"tie_word_embeddings": True},
    "gemma3_text": GEMMA | {"final_logit_softcapping": 7.0},
    "mistral": {"sliding_window": WINDOW},
    "qwen2": QWEN_WINDOW,
}


def make_language_model(folder, family="qwen3", generation=None, **config):
    """`generation` replaces generation_config.json."""
    make_checkpoint(folder, family, "causal", **CONFIGS[family] | config)
    Path(folder, "chat_template.jinja").write_text(CHAT_TEMPLATE)
    if generation is not None:
        Path(folder, "generation_config.json").write_text(json.dumps(generation))
    return Path(folder)


@functools.cache
def _export(root, family, weights):
    place = root / "language_models" / f"{family}-{weights}"
    checkpoint = make_language_model(place / "checkpoint", family)
    options = {"fuse": False} if weights == "fp32" else {"weights": weights}
    return Exported(checkpoint, amx.export_model(checkpoint, place / "out", **options))


@pytest.fixture(scope="session")
def language_model(tmp_path_factory):
    root = tmp_path_factory.getbasetemp()
    return lambda family="qwen3", weights="bf16": _export(root, family, weights)


@torch.no_grad()
def all_logits(reference, ids):
    return reference(torch.tensor([ids]), use_cache=False).logits[0].float().numpy()


def greedy_ids(reference, ids, count):
    made = reference.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)
    return made[0, len(ids) :].tolist()


def finish(engine):
    deltas = []
    while engine:
        deltas += engine.step()
    return deltas


def tokens_of(reply, deltas):
    return [token for delta in deltas if delta.reply is reply for token in delta.tokens]


def alone(model, prompt, options, **settings):
    engine = Engine(model, **settings)
    reply = engine.add(prompt, options)
    return reply, tokens_of(reply, finish(engine))
