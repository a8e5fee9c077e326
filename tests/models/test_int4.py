"""Whole models with int4 weights, on every back end.

`weights_2/` holds packed weights of version 2, which every release must read. Never export it
again. It is a tiny Qwen3 classifier with random weights, and the logits are `reference`'s.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.stored.onnx_files import load_model
from tests.support.families import FUSED
from tests.support.reference import (
    INT8_TOLERANCE,
    load_reference,
    open_rows,
    random_rows,
    reference_logits,
    reference_means,
    reference_outputs,
    relative_error,
)

ROWS = random_rows([1, 2, 15, 16, 17, 33, 64, 131])
STORED = Path(__file__).with_name("weights_2")
# A weight's rounding error is 7.5% in int4, where with its activation's it is 1% in int8.
INT4_TOLERANCE = 7.5 * INT8_TOLERANCE


def packed_matrices(folder):
    inputs = [value for node in load_model(folder / "model.onnx").graph for value in node.inputs]
    arrays = [value.const_value.numpy() for value in inputs if value and value.const_value]
    return [array for array in arrays if array.dtype == np.uint8]


@torch.no_grad()
def reference(checkpoint, folder, rows):
    """transformers' logits, with the weights that the folder has kept."""
    model, kept = load_reference(checkpoint), map(_native.unpack_weights, packed_matrices(folder))
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
        for joined in (qkv, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]):
            parts = torch.from_numpy(next(kept)).split([each.out_features for each in joined])
            for projection, part in zip(joined, parts, strict=True):
                projection.weight.copy_(part)
    return reference_logits(model, rows)


def test_nothing_is_lost_but_by_rounding_the_weights(checkpoint, exported, isa):
    source = checkpoint(num_labels=19, num_hidden_layers=3)
    folder = exported(source, weights="int4")
    expected = reference(source, folder, ROWS)
    assert relative_error(open_rows(folder)(ROWS), expected) <= INT8_TOLERANCE


@pytest.mark.parametrize("task", ["classify", "embed", "tag"])
def test_each_task(family, exported, isa, task):
    source = family(next(case for case, its_task in FUSED[::-1] if its_task == task), task)
    outputs_of = reference_means if task == "embed" else reference_outputs
    outputs = open_rows(exported(source, weights="int4"))(ROWS)
    assert relative_error(outputs, outputs_of(load_reference(source), ROWS)) <= INT4_TOLERANCE


def test_a_stored_folder_gives_its_logits(isa):
    expected = json.loads((STORED / "expected.json").read_text())
    logits = open_rows(STORED / "classifier")(expected["input_ids"])
    assert relative_error(logits, np.array(expected["logits"])) <= INT8_TOLERANCE


def test_the_last_layer_stays_int8(checkpoint, exported):
    folder = exported(checkpoint(num_labels=19, num_hidden_layers=3), weights="int4")
    formats = [_native.describe_weights(packed)[2] for packed in packed_matrices(folder)]
    assert formats == ["int4"] * 8 + ["int8"] * 4
