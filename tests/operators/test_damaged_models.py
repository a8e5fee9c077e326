"""A whole model that is damaged, or asked for too much, gives an error and never a wrong score."""

import multiprocessing
import resource
import shutil

import numpy as np
import onnx
import psutil
import pytest
from numpy.testing import assert_array_equal

from onnxruntime_ep_amx._native import DOMAIN, GRAPH_VERSION, LAYER_INPUTS
from onnxruntime_ep_amx.stored.folder import MODEL_FILE, WEIGHTS_FILE
from tests.operators.nodes import REFUSALS, open_session, with_element
from tests.support.reference import padded, random_rows

INPUTS = padded(random_rows([3, 40, 17]))
MAX_RUN_TOKENS = 131_072


@pytest.fixture
def folder(exported):
    return exported("prompted").folder


def logits(session):
    return session.run(None, INPUTS)[0]


def is_refused(model, expected):
    """If not, the damage must have been harmless, in the first run and in those on its cache."""
    try:
        session = open_session(model)
        results = [logits(session), logits(session)]
    except REFUSALS:
        return True
    assert_array_equal(results, [expected] * 2)
    return False


def test_each_count_mutated(folder):
    model = onnx.load(folder / MODEL_FILE)
    expected = logits(open_session(model))
    mutated = set()
    for node in model.graph.node:
        for attribute in node.attribute:
            if node.domain == DOMAIN and attribute.type == attribute.INT:
                right = attribute.i
                for attribute.i in (0, -1, right - 1, right + 1, 2 * right, 2**30, 2**62):
                    if attribute.name.endswith("_norm") and attribute.i in (0, 1):
                        continue  # A flag, which is no count.
                    refused = is_refused(model, expected)
                    is_known = attribute.name == "version" and 1 <= attribute.i <= GRAPH_VERSION
                    assert refused or is_known or node.op_type == "PackTokens"
                attribute.i = right
                mutated.add(attribute.name)
    assert mutated >= {"heads", "kv_heads", "head_dim", "vocab_size", "max_length"}


def test_operands_that_name_no_fitting_tensor(folder):
    model = onnx.load(folder / MODEL_FILE)
    (node,) = (node for node in model.graph.node if node.op_type == "Layers")
    (operands,) = (each.ints for each in node.attribute if each.name == "operands")
    right, names = list(operands), [name for name, *_ in LAYER_INPUTS]
    qkv, gain = (names.index(name) for name in ("qkv", "attention_gain"))
    for cause, changed in [
        ("entries for each of windows", right[:-1]),
        ("operands holds -2", with_element(right, qkv, -2)),
        ("qkv is missing", with_element(right, qkv, -1)),
        ("qkv is missing", with_element(right, qkv, len(node.input))),
        ("qkv has", with_element(right, qkv, right[gain])),
        ("attention_gain has", with_element(right, gain, right[qkv])),
        ("call for 200 outputs", with_element(right, qkv, right[names.index("down")])),
    ]:
        operands[:] = changed
        with pytest.raises(REFUSALS, match=cause):
            logits(open_session(model))


def test_each_weight_resized(folder):
    model = onnx.load(folder / MODEL_FILE)
    expected = logits(open_session(model))
    operators = [node for node in model.graph.node if node.domain == DOMAIN]
    names = {name for node in operators for name in node.input}
    tensors = [tensor for tensor in model.graph.initializer if tensor.name in names]
    assert len(tensors) > 10
    for tensor in tensors:
        right = onnx.numpy_helper.to_array(tensor)
        for size in (0, right.shape[-1] - 1, right.shape[-1] + 64):
            resized = np.resize(right, (*right.shape[:-1], size))
            tensor.CopyFrom(onnx.numpy_helper.from_array(resized, tensor.name))
            assert is_refused(model, expected), tensor.name
        tensor.CopyFrom(onnx.numpy_helper.from_array(right, tensor.name))


@pytest.mark.parametrize("kept", [None, 0, 0.5, 0.999])
def test_a_missing_or_cut_weights_file(folder, tmp_path, kept):
    shutil.copy(folder / MODEL_FILE, tmp_path)
    if kept is not None:
        weights = (folder / WEIGHTS_FILE).read_bytes()
        (tmp_path / WEIGHTS_FILE).write_bytes(weights[: int(kept * len(weights))])
    with pytest.raises(REFUSALS, match=f"{WEIGHTS_FILE}|out of bounds"):
        logits(open_session(tmp_path / MODEL_FILE))


def test_a_refused_first_run_leaves_the_session_right(folder):
    expected = logits(open_session(folder / MODEL_FILE))
    session = open_session(folder / MODEL_FILE)
    ids, mask = INPUTS.values()
    for cause, bad_ids, bad_mask in [
        ("outside the vocabulary", ids + 10**6, mask),
        (r"attention_mask has the shape \[3, 39\], and must be \[3, 40\]", ids, mask[:, 1:]),
        ("input_ids is empty", ids[:0], mask[:0]),
        ("input_ids is empty", ids[:, :0], mask[:, :0]),
    ]:
        with pytest.raises(REFUSALS, match=cause):
            session.run(None, {"input_ids": bad_ids, "attention_mask": bad_mask})
        assert_array_equal(logits(session), expected)


def refuse_under_a_cap(folder, shape, cause):
    session = open_session(folder / MODEL_FILE)
    expected = logits(session)
    ids = np.random.default_rng(0).integers(0, 100, shape)
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    mapped = psutil.Process().memory_info().vms
    cap = mapped + ids.nbytes + 2**24  # CheckVersion copies the ids before the limits are checked.
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    with pytest.raises(REFUSALS, match=cause):
        session.run(None, inputs)
    assert_array_equal(logits(session), expected)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ((1, 1025), "row 0 has 1025 tokens, and the model's limit is 1024"),
        ((1, 4_000_000), "row 0 has 4000000 tokens"),
        ((MAX_RUN_TOKENS + 1, 1), f"more than {MAX_RUN_TOKENS} tokens"),
        ((4000, 1000), f"more than {MAX_RUN_TOKENS} tokens"),
        ((MAX_RUN_TOKENS // 1024, 1024), "memory|alloc"),  # Within the limits, but not the cap.
    ],
)
def test_limits_under_a_memory_cap(folder, shape, cause):
    # A fork would inherit the heap that earlier tests have freed, and so have room beyond the cap.
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=refuse_under_a_cap, args=(folder, shape, cause))
    process.start()
    process.join()
    assert process.exitcode == 0
