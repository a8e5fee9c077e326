"""Optimum's decoders with a cache, in the forms in which onnx-community publishes them."""

import numpy as np
import pytest

from tests.dropin.conftest import notices, outruns_portable  # noqa: F401
from tests.dropin.models import TOLERANCE, ours, stock
from tests.dropin.test_quantized import distance
from tests.support import quantizing

pytestmark = pytest.mark.usefixtures("outruns_portable")


def logits(session):
    feeds = quantizing.padded_batch()
    feeds["position_ids"] = np.indices(feeds["input_ids"].shape)[1]
    empty = np.zeros((4, 2, 0, 20), np.float32)
    (result,) = session.run(
        ["logits"], {x.name: feeds.get(x.name, empty) for x in session.get_inputs()}
    )
    return result[feeds["attention_mask"] == 1]


@pytest.fixture
def original(optimum):
    return optimum / "with past" / "graph" / "model.onnx"


@pytest.mark.parametrize("write", [quantizing.float16, quantizing.blocks_then_float16])
def test_fp16_with_a_cache_in_fp32(write, original, tmp_path, notices):  # noqa: F811
    write(original, path := tmp_path / "model.onnx")
    assert 0 < distance(logits(ours(path)), logits(stock(path))) < TOLERANCE
    assert not notices()


def test_dynamically_quantized(original, tmp_path, notices):  # noqa: F811
    quantizing.dynamic()(original, path := tmp_path / "model.onnx")
    expected = logits(stock(original))
    assert distance(logits(ours(path)), expected) < distance(logits(stock(path)), expected)
    assert not notices()
