"""Every family's layers run wholly in the fused operators."""

import pytest

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.export.families import read_architecture
from onnxruntime_ep_amx.stored.folder import MODEL_FILE, read_config
from onnxruntime_ep_amx.stored.onnx_files import load_model
from tests.support.families import FUSED

COSTLY = {
    *("Attention", "Gelu", "Gemm", "LayerNormalization", "MatMul", "Relu", "RMSNormalization"),
    *("RotaryEmbedding", "Sigmoid", "Softmax", "Tanh"),
}


@pytest.mark.parametrize(("case", "task"), FUSED)
def test_nothing_is_left_unfused(family, exported, case, task):
    folder = exported(family(case, task))
    graph, model = load_model(folder / MODEL_FILE).graph, read_architecture(read_config(folder))
    assert not COSTLY & {node.op_type for node in graph if node.domain != _native.DOMAIN}

    attentions = [node for node in graph if node.op_type == "Attention"]
    windows = [node.attributes.get_int("window") for node in attentions]
    assert windows == [layer.window for layer in model.layers]
    assert sum(node.op_type == "Mlp" for node in graph) == len(model.layers)

    reads_one_token = task == "classify" and model.sequence_head.pooling != "mean"
    query_rows = attentions[-1].inputs[3:4]
    assert any(query_rows) == reads_one_token
