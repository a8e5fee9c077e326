"""Every family's layers run wholly in the fused operators."""

import pytest
from numpy.testing import assert_array_equal

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.export import export_model
from onnxruntime_ep_amx.export.families import read_architecture
from onnxruntime_ep_amx.graph_passes.operators import optional
from onnxruntime_ep_amx.stored.folder import MODEL_FILE, read_config
from onnxruntime_ep_amx.stored.onnx_files import load_model
from tests.support.families import FUSED
from tests.support.graphs import stacked_layers, unstacked
from tests.support.reference import open_rows, random_rows

COSTLY = {
    *("Attention", "Gelu", "Gemm", "LayerNormalization", "MatMul", "Relu", "RMSNormalization"),
    *("RotaryEmbedding", "Sigmoid", "Softmax", "Tanh"),
}


@pytest.mark.parametrize(("case", "task"), FUSED)
def test_nothing_is_left_unfused(family, exported, case, task):
    folder = exported(family(case, task))
    graph, model = load_model(folder / MODEL_FILE).graph, read_architecture(read_config(folder))
    assert not COSTLY & {node.op_type for node in graph if node.domain != _native.DOMAIN}

    (stack,) = (node for node in graph if node.op_type == "Layers")
    assert len(stacked_layers(graph)) == len(model.layers)
    assert list(stack.attributes["windows"].value) == [layer.window or 0 for layer in model.layers]

    reads_one_token = task == "classify" and model.sequence_head.pooling != "mean"
    assert bool(optional(stack, "query_rows")) == reads_one_token


@pytest.mark.parametrize("case", ["bert", "modernbert", "gemma3", "qwen2 with a window"])
def test_the_parts_give_the_bits_of_the_whole(family, exported, tmp_path, isa, case):
    """So an older folder gets what a new one gets. The rows fill several groups."""
    checkpoint, rows = family(case, "classify"), random_rows([*range(1, 50), 130])
    with unstacked():
        parts = export_model(checkpoint, tmp_path)
    assert "Attention" in {node.op_type for node in load_model(parts / MODEL_FILE).graph}
    assert_array_equal(open_rows(exported(checkpoint), threads=2)(rows), open_rows(parts)(rows))
