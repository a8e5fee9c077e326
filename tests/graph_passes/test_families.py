"""The standard graph of each family, fused and then run by the reference bodies in float32."""

import numpy as np
import onnxruntime as ort
import pytest

from onnxruntime_ep_amx.export import export_model
from onnxruntime_ep_amx.stored.onnx_files import load_model
from tests.support.families import CASES
from tests.support.graphs import fuse_unpacked, interpret
from tests.support.reference import FP32_TOLERANCE, padded, random_rows, relative_error

# Gemma adds its residuals after a norm, and a mean is a sum divided by a count.
MAY_BE_LEFT = {"Add", "Cast", "Div", "Max", "ReduceSum", "Unsqueeze"}


@pytest.mark.parametrize("name", CASES)
def test_every_layer_is_fused_and_computes_the_same(name, tmp_path):
    checkpoint = CASES[name].save(tmp_path / "checkpoint")
    path = export_model(checkpoint, tmp_path / "standard", fuse=False) / "model.onnx"
    model = load_model(path)
    feeds = padded(random_rows([70, 1, 30, 9]))
    feeds["attention_mask"][0, 20:23] = feeds["attention_mask"][2, :4] = 0
    if len(model.graph.inputs) == 3:
        feeds["token_type_ids"] = np.indices((4, 70))[1] // 5 % 2
    (expected,) = ort.InferenceSession(path).run(None, feeds)

    report = fuse_unpacked(model, max_length=200, prefix=[5, 6])
    assert relative_error(interpret(model, feeds)[0], expected) < FP32_TOLERANCE
    # ELECTRA widens its embeddings with one more Linear.
    layers = report.fused["Linear"] - (name == "electra")
    assert report.fused["Attention"] == report.fused["Mlp"] == layers >= 2
    assert not report.notes and report.left.keys() <= MAY_BE_LEFT
    assert report.pooled_last_layer == (report.pooling != ("sum",))
    (pack,) = (node for node in model.graph if node.op_type == "PackTokens")
    assert ("prefix" in pack.attributes) == report.causal == ("causal" not in pack.attributes)
