"""Tiny models with endings of their own, and batches with every kind of padding."""

import json

import numpy as np
import torch

from tests.support.checkpoints import VOCAB_SIZE, make_model
from tests.support.families import CASES, Case
from tests.support.graphs import torch_export

PAD, MASK = 1, 4
# 1 is attended. Under a mask of 0, a dot has the pad id and M has another.
ROWS = (
    "1" * 90,
    "1" * 70 + "." * 20,
    "111" + "." * 87,
    "." * 83 + "1" * 7,
    "..." + "1" * 80 + "." * 7,
    "1" * 9 + "M" * 81,
    "M" * 50 + "1" * 40,
    "11M1" + "M" * 30 + "1" * 40 + "MM" + "1" * 14,
    "." * 90,
)


def feeds_of(rows=ROWS):
    kinds = np.array([list(row) for row in rows])
    words = np.array(
        [
            np.random.default_rng(list(row.strip(".").encode())).integers(5, VOCAB_SIZE, 99)
            for row in rows
        ]
    )
    words = np.take_along_axis(words, np.cumsum(kinds == "1", axis=1), axis=1)
    ids = np.select([kinds == ".", kinds == "M"], [PAD, MASK], words)
    return {"input_ids": ids, "attention_mask": (kinds == "1").astype(np.int64)}


class Ending(torch.nn.Module):
    def __init__(self, model, finish):
        super().__init__()
        self.model, self.finish = model, finish

    def forward(self, input_ids, attention_mask):
        result = self.model(input_ids=input_ids, attention_mask=attention_mask)[0]
        return self.finish(result, attention_mask)


def unit_tokens(states, _):
    return states / states.norm(dim=-1, keepdim=True)


def save_graph(folder, name, finish=lambda x, _: x, head="none", attention="eager", **config):
    """Writes the graph, and beside it a config that names the pad id."""
    case = CASES.get(name, Case(name))
    model = make_model(case.family, head, **case.config | {"pad_token_id": PAD} | config)
    model.set_attn_implementation(attention)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"pad_token_id": PAD}))
    names = ["input_ids", "attention_mask"]
    path = folder / "model.onnx"
    return torch_export(Ending(model, finish), path, opset=18, dynamo=False, input_names=names)
