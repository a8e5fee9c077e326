"""PackTokens on random masks, position ids and shared prefixes.

A token's history is the (id, position, column) of everything that it attends to. The plan is right
if each row finds its own history there, and is as small as can be if none is in it twice.
"""

import functools
from itertools import compress
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from onnx import TensorProto, helper, numpy_helper

from onnxruntime_ep_amx._native import DOMAIN
from tests.operators.nodes import REFUSALS, open_session, run_node, seeded

PAD = 2
RULES = {"vocab_size": 3, "max_length": 12}  # So few ids that rows often begin alike.
IDS = st.integers(0, RULES["vocab_size"] - 1)
POOLINGS = st.sampled_from(["first", "last", "last_not_pad"])


class Batch(NamedTuple):
    input_ids: np.ndarray
    attention_mask: np.ndarray
    position_ids: np.ndarray | None

    def histories(self):
        """Of each row's last attended token."""
        ids, mask, positions = self
        positions = np.arange(ids.shape[1]) if positions is None else positions
        positions = np.broadcast_to(positions, ids.shape)
        for row, attended, places in zip(ids, mask == 1, positions, strict=True):
            places = places[attended] - places[attended][:1]
            columns = np.flatnonzero(attended) - attended.argmax()
            yield tuple(zip(row[attended].tolist(), places.tolist(), columns.tolist(), strict=True))

    def pooled(self, pooling):
        for history in self.histories():
            while pooling == "last_not_pad" and len(history) > 1 and history[-1][0] == PAD:
                history = history[:-1]
            yield history[: 1 if pooling == "first" else None] or ((0, 0, 0),)


@st.composite
def batches(draw):
    rows, length = draw(st.integers(1, 6)), draw(st.integers(1, RULES["max_length"]))
    ids = draw(arrays(np.int64, (rows, length), elements=IDS))
    mask = draw(arrays(np.int64, (rows, length), elements=st.integers(0, 1), fill=st.just(1)))
    ids[mask == 0] = draw(st.sampled_from([0, PAD, -1, 2**40]))
    shapes = st.sampled_from([(1, length), (rows, length)])
    steps = draw(st.none() | arrays(np.int64, shapes, elements=st.integers(0, 3), fill=st.just(1)))
    return Batch(ids, mask, None if steps is None else steps.cumsum(1))


def computed_histories(tokens, positions, plan, cached=()):
    histories = []
    parents, columns = plan[len(plan) - 2 * len(tokens) :].reshape(2, len(tokens))
    for *token, parent in zip(tokens, positions, columns, parents, strict=True):
        if parent >= -1:
            before = histories[parent] if parent >= 0 else ()
        else:  # A cached start, whose length is in the list that follows the plan's header.
            before = cached[: plan[8 + 3 * (-2 - parent)]]
        histories.append((*before, tuple(token)))
    return histories


def starts(histories):
    return [history[: end + 1] for history in histories for end in range(len(history))]


@seeded(150)
@given(batches().filter(lambda batch: batch.attention_mask.any()))
def test_without_pooling(batch):
    *plan, rows = run_node("PackTokens", batch._asdict(), pooling="none", **RULES)
    computed, needed = computed_histories(*plan), starts(batch.histories())
    assert [computed[token] for token in rows[batch.attention_mask == 1]] == needed
    assert (rows[batch.attention_mask == 0] == -1).all()
    assert sorted(computed) == sorted(set(needed))


@seeded(150)
@given(batches(), POOLINGS)
def test_with_pooling(batch, pooling):
    *plan, rows = run_node("PackTokens", batch._asdict(), pooling=pooling, pad_id=PAD, **RULES)
    computed, pooled = computed_histories(*plan), list(batch.pooled(pooling))
    assert [computed[token] for token in rows] == pooled
    assert sorted(computed) == sorted(set(starts(pooled)))


@seeded(100)
@given(batches(), st.data())
def test_with_marked_cells(batch, data):
    attended = batch.attention_mask == 1
    marks = data.draw(arrays(np.int64, attended.shape, elements=st.integers(0, 1))) * attended
    inputs = batch._asdict() | {"logits_mask": marks}
    *plan, rows = run_node("PackTokens", inputs, pooling="marked", **RULES)
    computed, needed = computed_histories(*plan), starts(batch.histories())
    assert [computed[token] for token in rows] == list(compress(needed, marks[attended]))
    assert sorted(computed) == sorted(set(needed))


@seeded(150)
@given(batches(), POOLINGS)
def test_a_bidirectional_plan_shares_nothing_and_keeps_every_token(batch, pooling):
    attributes = {"pooling": pooling, "pad_id": PAD, "causal": 0, "more_outputs": ["cells"]}
    *plan, rows, cells = run_node("PackTokens", batch._asdict(), **attributes, **RULES)
    computed = computed_histories(*plan)
    assert computed == starts(history or ((0, 0, 0),) for history in batch.histories())
    assert [computed[token] for token in rows] == list(batch.pooled(pooling))
    kept = batch.attention_mask.copy()
    kept[~kept.any(axis=1), 0] = 1
    assert cells.tolist() == np.flatnonzero(kept).tolist()


def with_two_layers(inputs, attributes):
    """PackTokens and two Attention nodes. A run can fail at a Reshape between those."""
    outputs = ["tokens", "positions", "plan", "rows"]
    ours = functools.partial(helper.make_node, domain=DOMAIN)
    layout = {"heads": 1, "kv_heads": 1, "head_dim": 2, "scale": 1.0}
    tables = [numpy_helper.from_array(np.zeros((99, n), np.float32), f"table{n}") for n in (2, 4)]
    nodes = [
        ours("PackTokens", inputs, outputs, **attributes),
        helper.make_node("Gather", ["table2", "tokens"], ["q"]),
        helper.make_node("Gather", ["table4", "tokens"], ["kv"]),
        ours("Attention", ["q", "kv", "plan"], ["first"], **layout),
        helper.make_node("Reshape", ["first", "shape"], ["next"]),
        ours("Attention", ["next", "kv", "plan"], ["y"], **layout),
    ]
    graph = helper.make_graph(
        nodes,
        "two layers",
        [helper.make_tensor_value_info(x, TensorProto.INT64, None) for x in (*inputs, "shape")],
        [helper.make_empty_tensor_value_info(name) for name in (*outputs, "y")],
        tables,
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(DOMAIN, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


@seeded(150)
@given(batches(), POOLINGS, st.data())
def test_a_prefix_is_computed_until_attention_has_kept_it(batch, pooling, data):
    shared = batch.input_ids[0, : data.draw(st.integers(0, 6))].clip(0, PAD).tolist()
    prefix = shared + data.draw(st.lists(IDS, min_size=0 if shared else 1, max_size=3))
    fixed = tuple((token, place, place) for place, token in enumerate(prefix))
    pooled = list(batch.pooled(pooling))
    attributes = dict(pooling=pooling, pad_id=PAD, prefix=prefix, **RULES)
    feed = {name: value for name, value in batch._asdict().items() if value is not None}
    session = open_session(with_two_layers(list(feed), attributes))

    def plan_batch(shape=(0, 0)):
        return session.run(None, feed | {"shape": np.int64(shape)})[:4]

    for _ in range(2):  # One layer keeps it, more than once, and the other does not.
        with pytest.raises(REFUSALS, match="Reshape"):
            plan_batch(shape=(1, 1))
    tokens, positions, plan, rows = plan_batch()
    computed = computed_histories(tokens, positions, plan)
    assert [computed[token] for token in rows] == pooled
    assert sorted(computed) == sorted(set(starts([fixed, *pooled])))

    *plan, rows = plan_batch()
    computed = computed_histories(*plan, cached=fixed)
    assert rows.min() >= 0 and [computed[token] for token in rows] == pooled
    # A pooled token is computed even if it lies in the prefix, whose queries are not kept.
    assert sorted(computed) == sorted(set(starts(pooled)) - set(starts([fixed])) | set(pooled))
