"""Masks, padding and pooling in raw sessions, on the standard graph and the fused one."""

import numpy as np
import pytest
import torch

from onnxruntime_ep_amx.stored.onnx_files import load_model
from tests.support.checkpoints import token_ids
from tests.support.reference import (
    FP32_TOLERANCE,
    load_reference,
    padded,
    random_rows,
    reference_embeddings,
    reference_logits,
    relative_error,
)
from tests.support.sessions import open_raw

PAD = 2  # Also the end-of-text token.
ROWS = random_rows([3, 1, 18, 9, 40, 7, 7, 21])


@pytest.fixture(params=["standard", "fused"])
def check(request, exported, isa):
    """Asserts that an export gives, on `inputs`, what `outputs_of` gets from transformers."""
    fuse = request.param == "fused"

    def check(checkpoint, inputs, outputs_of, rows=slice(None), **options):
        expected = outputs_of(load_reference(checkpoint))
        bf16_error = relative_error(
            outputs_of(load_reference(checkpoint, torch.bfloat16)), expected
        )
        outputs = open_raw(exported(checkpoint, fuse=fuse, **options))(inputs)
        assert np.isfinite(outputs).all()
        assert relative_error(outputs[rows], expected) <= (bf16_error if fuse else FP32_TOLERANCE)

    return check


def each_alone(rows, label_ids=None):
    return lambda model: reference_logits(model, rows, label_ids)


def as_one_batch(inputs):
    tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
    return lambda model: model(**tensors).logits.detach().float().numpy()


@pytest.fixture
def with_pad_id(checkpoint):
    return checkpoint(num_labels=19, pad_token_id=PAD)


@pytest.mark.parametrize("side", ["left", "right"])
def test_without_a_pad_id_the_mask_decides(check, checkpoint, side):
    check(checkpoint(num_labels=19), padded(ROWS, side), each_alone(ROWS))


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_with_another_id_than_the_configs(check, with_pad_id, side):
    check(with_pad_id, padded(ROWS, side, pad_id=50), each_alone(ROWS))


def test_a_row_with_nothing_attended(check, with_pad_id):
    check(with_pad_id, padded([[], *ROWS, []]), each_alone(ROWS), rows=slice(1, -1))


def test_an_empty_row_leaves_the_others_bits(with_pad_id, exported, isa):
    run = open_raw(exported(with_pad_id, fuse=True))
    np.testing.assert_array_equal(run(padded([[], *ROWS]))[1:], run(padded(ROWS)))
    assert np.isfinite(run(padded([[], []], length=4))).all()


def test_a_hole_keeps_its_width(check, with_pad_id):
    inputs = padded(random_rows([40, 33, 20, 12]), pad_id=PAD)
    for row, hole in enumerate([slice(5, 35), slice(1, 2), slice(0, 19, 2), slice(7, 11)]):
        inputs["attention_mask"][row, hole] = 0
    check(with_pad_id, inputs, as_one_batch(inputs))


def test_a_score_head_passes_over_an_attended_pad_id(check, with_pad_id):
    rows = [[*ROWS[0], PAD], [*ROWS[2], PAD, PAD], [PAD, *ROWS[3], PAD, 9], [PAD, PAD, PAD]]
    inputs = padded(rows, pad_id=PAD)
    check(with_pad_id, inputs, as_one_batch(inputs))
    check(with_pad_id, padded(rows, "left", pad_id=PAD), each_alone(rows))


def test_an_embedder_pools_a_closing_pad_id(check, with_pad_id):
    rows = [[*row, PAD] for row in ROWS]
    inputs = padded(rows, pad_id=PAD)
    check(with_pad_id, inputs, lambda model: reference_embeddings(model, rows), task="embed")


def test_label_tokens_pool_a_closing_pad_id(check, checkpoint):
    rows, labels = [[*row, PAD] for row in ROWS], ("yes", "no", " good", " bad", " neutral")
    causal = checkpoint(head="causal", pad_token_id=PAD)
    check(causal, padded(rows, pad_id=PAD), each_alone(rows, token_ids(labels)), labels=labels)


def test_int8_leaves_the_head_exact(checkpoint, exported):
    source = checkpoint(num_labels=19, dtype=torch.float32)
    graph = load_model(exported(source, weights="int8") / "model.onnx").graph
    (head,) = (node for node in graph if node.op_type == "Head")
    expected = load_reference(source).score.weight.detach().numpy()
    np.testing.assert_array_equal(head.inputs[1].const_value.numpy(), expected)
