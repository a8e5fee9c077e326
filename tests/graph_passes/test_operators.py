"""Each native operator against its reference body."""

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

from onnxruntime_ep_amx.graph_passes import operators
from onnxruntime_ep_amx.graph_passes.constants import add_constant
from onnxruntime_ep_amx.graph_passes.rewriting import DOMAIN
from onnxruntime_ep_amx.graph_passes.weight_packing import pack_weights
from onnxruntime_ep_amx.running.sessions import open_session
from onnxruntime_ep_amx.stored.onnx_files import save_model
from tests.support.graphs import interpret
from tests.support.operator_bodies import BODIES
from tests.support.reference import FP32_TOLERANCE, padded, random_rows, relative_error

# The error of one product. Rounding to bf16 moves an operand by at most 2^-8 of itself. int8 has
# steps of 1/127 of a group's largest element, some 3 deviations: 0.7% in each of two operands.
PRODUCT = {"bf16": 2.0**-8, "int8": 2.0**-6}
FORMATS = list(PRODUCT)

TOKENS, HIDDEN, FFN = 37, 72, 108
HEADS = {"heads": 6, "kv_heads": 2, "head_dim": 20}
LIMITS = {"vocab_size": 419, "max_length": 512}


class Case:
    """A graph of a few operators on seeded inputs."""

    def __init__(self, folder):
        self.folder, self.feeds, self.random = folder, {}, np.random.default_rng(0)
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": 23, DOMAIN: 1}, name="case")

    def feed(self, array):
        value = ir.val(f"input_{len(self.feeds)}", ir.DataType.from_numpy(array.dtype), array.shape)
        self.graph.inputs.append(value)
        self.feeds[value.name] = array
        return value

    def noise(self, *shape):
        return self.feed(self.random.standard_normal(shape, np.float32))

    def weights(self, *shape):
        array = self.random.standard_normal(shape) / (shape[1] ** 0.5 if shape[1:] else 1)
        return add_constant(self.graph, "weights", array.astype(ml_dtypes.bfloat16).astype("f"))

    def op(self, op_type, *inputs, outputs=1, domain=DOMAIN, **attributes):
        node = ir.node(op_type, inputs, attributes, domain=domain, num_outputs=outputs)
        self.graph.append(node)
        return node.outputs if outputs > 1 else node.outputs[0]

    def pack(self, feeds, outputs=4, **attributes):
        inputs = [self.feed(array) for array in feeds.values()]
        return self.op("PackTokens", *inputs, outputs=outputs, **LIMITS, **attributes)

    def check(self, *outputs, within, weights="bf16"):
        self.graph.outputs.extend(outputs)
        model = ir.Model(self.graph, ir_version=11)
        expected = interpret(model, self.feeds)
        pack_weights(model, weights)
        ir.passes.common.RemoveUnusedNodesPass()(model)
        operators.register_schemas()
        ir.passes.common.ShapeInferencePass()(model)
        actual = open_session(save_model(model, self.folder)).run(None, self.feeds)
        for value, result, reference in zip(outputs, actual, expected, strict=True):
            assert result.dtype == reference.dtype == value.dtype.numpy()
            for dim, size in zip(value.shape, result.shape, strict=True):
                assert not isinstance(dim, int) or dim == size
            assert relative_error(result, reference) <= within


@pytest.fixture
def case(tmp_path, isa):
    return Case(tmp_path)


def ragged(lengths=(70, 1, 33, 9)):
    """No two rows begin alike, so the kernel's tokens are in the reference's order."""
    feeds = padded([[3 + index, *row[1:]] for index, row in enumerate(random_rows(lengths))])
    feeds["attention_mask"][0, 10:13] = 0
    feeds["attention_mask"][2, :4] = 0
    feeds["input_ids"][3, 7:] = 0
    return feeds


def test_every_operator_has_a_schema_and_a_body():
    assert operators.SCHEMAS.keys() == operators.OUTPUT_SHAPES.keys() == BODIES.keys()


@pytest.mark.parametrize("pooling", ["none", "last", "last_not_pad"])
@pytest.mark.parametrize("given_positions", [False, True])
def test_pack_tokens(case, pooling, given_positions):
    feeds = ragged()
    feeds["attention_mask"][1] = 0
    if given_positions:
        feeds["position_ids"] = 5 + 2 * np.arange(70)[None]
    tokens, positions, _, rows = case.pack(feeds, pooling=pooling, pad_id=0)
    case.check(tokens, positions, rows, within=0)


@pytest.mark.parametrize("pooling", ["none", "first", "last_not_pad"])
def test_pack_tokens_for_an_encoder(case, pooling):
    feeds = ragged()
    feeds["attention_mask"][1] = 0
    tokens, positions, _, rows, cells = case.pack(feeds, 5, pooling=pooling, pad_id=0, causal=0)
    case.check(tokens, positions, rows, cells, within=0)


def test_pack_tokens_with_marked_cells(case):
    feeds = ragged()
    feeds["attention_mask"][1] = 0
    feeds["position_ids"] = np.arange(70)[None]
    feeds["logits_mask"] = feeds["attention_mask"] * (np.arange(70) % 11 == 9)
    tokens, positions, _, rows = case.pack(feeds, pooling="marked")
    case.check(tokens, positions, rows, within=0)


def test_sum_tokens(case):
    feeds = ragged()
    rows = case.pack(feeds, pooling="none")[3]
    x = case.noise(int(feeds["attention_mask"].sum()), 13)
    case.check(case.op("SumTokens", x, rows, case.noise(4, 70)), within=FP32_TOLERANCE)


@pytest.mark.parametrize(("pooling", "logarithms"), [("max", 1), ("sum", 2)])
def test_sparse_head(case, pooling, logarithms):
    feeds = ragged()
    rows = case.pack(feeds, pooling="none")[3]
    x = case.noise(int(feeds["attention_mask"].sum()), HIDDEN)
    head = case.weights(FFN, HIDDEN), case.weights(FFN)
    y = case.op("SparseHead", x, rows, *head, pooling=pooling, logarithms=logarithms)
    case.check(y, within=PRODUCT["bf16"])


def test_unpack_tokens(case):
    feeds = ragged()
    rows = case.pack(feeds, pooling="none")[3]
    x = case.noise(int(feeds["attention_mask"].sum()), 13)
    case.check(case.op("UnpackTokens", x, rows), within=0)


@pytest.mark.parametrize(("weights", "within"), [("bf16", 0), ("int8", PRODUCT["int8"])])
def test_embedding(case, weights, within):
    rows = case.op("Embedding", case.feed(np.array([74, 0, 33, 33])), case.weights(75, HIDDEN))
    case.check(rows, within=within, weights=weights)


def test_rotary_table(case):
    frequencies = add_constant(case.graph, "frequencies", np.logspace(0, -6, 10, dtype="f"))
    positions = case.feed(np.array([0, 1, 2, 77, 511, 40_959]))
    case.check(case.op("RotaryTable", positions, frequencies), within=FP32_TOLERANCE)


@pytest.mark.parametrize("weights", FORMATS)
@pytest.mark.parametrize("options", ["", "bias", "gains", "bias gains rows"])
def test_qkv_projection(case, options, weights):
    outputs = case.op(
        "QkvProjection",
        case.noise(TOKENS, HIDDEN),
        case.weights(HIDDEN),
        case.weights(200, HIDDEN),
        case.noise(TOKENS, 20),
        case.weights(200) if "bias" in options else None,
        *(case.weights(20) if "gains" in options else None for _ in "qk"),
        case.feed(np.array([36, 0, 17, 17])) if "rows" in options else None,
        outputs=2,
        epsilon=0.1,
        **HEADS,
    )
    case.check(*outputs, within=PRODUCT[weights], weights=weights)


@pytest.mark.parametrize("pooled", [False, True])
def test_attention(case, pooled):
    feeds = ragged()
    tokens = int(feeds["attention_mask"].sum())
    _, _, plan, rows = case.pack(feeds, pooling="last")
    q, kv = case.noise(4 if pooled else tokens, 120), case.noise(tokens, 80)
    result = case.op("Attention", q, kv, plan, rows if pooled else None, scale=0.2, **HEADS)
    case.check(result, within=2 * PRODUCT["bf16"])


@pytest.mark.parametrize("weights", FORMATS)
@pytest.mark.parametrize("options", ["", "bias", "residual", "bias residual"])
def test_linear(case, options, weights):
    result = case.op(
        "Linear",
        case.noise(TOKENS, 120),
        case.weights(HIDDEN, 120),
        case.weights(HIDDEN) if "bias" in options else None,
        case.noise(TOKENS, HIDDEN) if "residual" in options else None,
    )
    case.check(result, within=PRODUCT[weights], weights=weights)


@pytest.mark.parametrize("weights", FORMATS)
def test_gated_mlp(case, weights):
    x, gain = case.noise(TOKENS, HIDDEN), case.weights(HIDDEN)
    gate_up, down = case.weights(2 * FFN, HIDDEN), case.weights(HIDDEN, FFN)
    result = case.op("GatedMlp", x, gain, gate_up, down, epsilon=0.1)
    case.check(result, within=2 * PRODUCT[weights], weights=weights)


@pytest.mark.parametrize(("activation", "rows"), [("gelu", FFN), ("gelu_tanh", 2 * FFN)])
def test_mlp(case, activation, rows):
    x, up, down = case.noise(TOKENS, HIDDEN), case.weights(rows, HIDDEN), case.weights(HIDDEN, FFN)
    biases = case.weights(rows), case.weights(HIDDEN)
    result = case.op("Mlp", x, up, down, None, *biases, x, activation=activation)
    case.check(result, within=2 * PRODUCT["bf16"])


def test_attention_with_a_window_and_buckets(case):
    feeds, sizes = ragged(), HEADS | {"kv_heads": 6}
    tokens = int(feeds["attention_mask"].sum())
    plan = case.pack(feeds, pooling="none", causal=0)[2]
    buckets = add_constant(case.graph, "buckets", np.arange(15) // 3)
    tables = case.weights(5, 6), case.weights(5, 120), case.weights(5, 120)
    q, kv = case.noise(tokens, 120), case.noise(tokens, 240)
    result = case.op(
        "Attention", q, kv, plan, None, buckets, *tables, scale=0.2, window=11, **sizes
    )
    case.check(result, within=2 * PRODUCT["bf16"])


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize(("sees_keys", "keyless"), [(1, "zeros"), (0, "mean"), (1, "softmax")])
def test_attention_of_padding(case, causal, sees_keys, keyless):
    feeds, sizes = ragged(), HEADS | {"kv_heads": 6}
    feeds["attention_mask"][1] = 0
    _, _, plan, rows, cells = case.pack(
        feeds, 5, pooling="none", causal=causal, share=0, shows_padding=1
    )
    buckets = add_constant(case.graph, "buckets", np.arange(15) // 3)
    tables = case.weights(5, 6), case.weights(5, 120), case.weights(5, 120)
    cells.dtype = ir.DataType.INT64
    # The kernel and the reference list the tokens in different orders.
    q, kv = (case.op("Gather", case.noise(4 * 70, width), cells, domain="") for width in (120, 240))
    sizes |= {"padding_sees_keys": sees_keys, "keyless": keyless}
    result = case.op(
        "Attention", q, kv, plan, None, buckets, *tables, scale=0.2, window=11, **sizes
    )
    case.check(case.op("UnpackTokens", result, rows), within=2 * PRODUCT["bf16"])


def test_recurrent_mixers(case):
    feeds = ragged()
    tokens = int(feeds["attention_mask"].sum())
    plan = case.pack(feeds, pooling="none")[2]
    x, taps = case.noise(tokens, 3 * 21), case.weights(3, 21)
    convolved = case.op("ShortConvolution", x, plan, taps, kernel_size=3, channels=21)

    sizes = {"key_heads": 2, "value_heads": 4, "key_dim": 9, "value_dim": 21, "kernel_size": 4}
    rates = add_constant(case.graph, "rates", np.float32([0.01, 0.1, 1, 10]))
    weights = case.weights(4, 120), rates, case.weights(4), case.weights(21)
    x = case.noise(tokens, 120 + 8 + 84)
    recalled = case.op("GatedDeltaRule", x, plan, *weights, epsilon=1e-5, **sizes)
    case.check(convolved, recalled, within=FP32_TOLERANCE)


def test_layer_norm(case):
    x, gain, bias = case.noise(TOKENS, 75), case.weights(75), case.weights(75)
    case.check(case.op("LayerNorm", x, gain, bias, epsilon=0.1), within=FP32_TOLERANCE)


def test_rms_norm(case):
    result = case.op("RmsNorm", case.noise(TOKENS, 75), case.weights(75), epsilon=0.1)
    case.check(result, within=FP32_TOLERANCE)


@pytest.mark.parametrize("biased", [False, True])
def test_head(case, biased):
    bias = case.weights(3) if biased else None
    case.check(
        case.op("Head", case.noise(TOKENS, 75), case.weights(3, 75), bias), within=FP32_TOLERANCE
    )
