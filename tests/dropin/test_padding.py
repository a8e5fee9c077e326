"""Places under a mask of 0 hold what stock ONNX Runtime computes there."""

import functools

import numpy as np
import onnx
import pytest
import torch

from onnxruntime_ep_amx import Embedder
from onnxruntime_ep_amx.running.sessions import open_session
from onnxruntime_ep_amx.stored import cache
from onnxruntime_ep_amx.tools.optimize import optimize_model
from tests.dropin.graphs import PAD, ROWS, feeds_of, save_graph, unit_tokens
from tests.dropin.models import TOLERANCE, ours, stock
from tests.support.checkpoints import make_tokenizer

# The errors of the two layers that it takes for padding to disturb a token.
TWO_LAYERS = 2**0.5 * TOLERANCE


def hide_with(number):
    """Older exporters hide a key with other numbers than the lowest float."""

    def change(path):
        model = onnx.load(path)
        constants = [a.t for node in model.graph.node for a in node.attribute if a.name == "value"]
        lowest = [
            x
            for x in constants
            if np.array_equal(onnx.numpy_helper.to_array(x).ravel(), [np.finfo("f").min])
        ]
        assert lowest
        for tensor in lowest:
            tensor.raw_data = np.float32(number).tobytes()
        onnx.save(model, path)

    return change


# The family, the options of `save_graph`, a change to the graph, and its `keyless`.
FAMILIES = {
    "absolute positions": ("bert", {}, None, "mean"),
    "a mask of -10,000": ("mpnet", {}, hide_with(-1e4), "softmax"),
    "a window": ("modernbert", {"num_hidden_layers": 2}, None, "mean"),
    "causal": ("qwen3", {}, None, "mean"),
    "a causal window": ("mistral", {"attention": "sdpa"}, None, "zeros"),
}


@pytest.fixture(scope="module")
def family(prepared, tmp_path_factory):
    @functools.cache
    def graph(name):
        kind, options, change, _ = FAMILIES[name]
        path = save_graph(tmp_path_factory.mktemp("family"), kind, **options)
        if change:
            change(path)
        ours(path)
        return path

    return graph


def fused_graph(path):
    (entry,) = cache.entries(str(path))
    assert "refusal" not in entry.facts, entry.facts
    return entry.folder / "model.onnx"


def attributes(path, op_type):
    nodes = [
        x
        for x in onnx.load(path, load_external_data=False).graph.node
        if x.op_type == op_type and x.domain
    ]
    return [{a.name: onnx.helper.get_attribute_value(a) for a in x.attribute} for x in nodes]


def tokens_computed(path, feeds):
    model = onnx.load(path)
    (pack,) = (node for node in model.graph.node if node.op_type == "PackTokens")
    model.graph.output.insert(0, onnx.ValueInfoProto(name=pack.output[0]))
    onnx.save(model, path.parents[1] / "counting.onnx")
    return len(open_session(path.parents[1] / "counting.onnx").run(None, feeds)[0])


def assert_close(actual, expected):
    """Place by place, so that no wrong one hides among the others."""
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() < TWO_LAYERS


@pytest.mark.parametrize("name", FAMILIES)
def test_without_a_pad_id_every_place_is_stocks(family, name, isa):
    path, feeds = family(name), feeds_of()
    feeds["input_ids"][feeds["input_ids"] == PAD] = 0
    (layers,) = attributes(fused_graph(path), "Layers")
    assert (layers["keyless"].decode(), len(layers["windows"])) == (FAMILIES[name][3], 2)
    assert_close(
        open_session(fused_graph(path)).run(None, feeds)[0], stock(path).run(None, feeds)[0]
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_places_with_the_pad_id_repeat_a_rows_first(family, name, notices):
    path, feeds = family(name), feeds_of()
    (actual,), (expected,) = ours(path).run(None, feeds), stock(path).run(None, feeds)
    assert not notices()
    for row, states, reference in zip(ROWS, actual, expected, strict=True):
        pads = [column for column, kind in enumerate(row) if kind == "." and "1" in row]
        np.testing.assert_array_equal(states[pads], states[pads[:1] * len(pads)])
        # A first pad that sees no key averages over the others, which are not quite stock's.
        sees_repeats = row[0] == "." and (
            name == "a window" or ("causal" in name and row[-1] == ".")
        )
        repeats = pads if sees_repeats else pads[1:]
        assert_close(np.delete(states, repeats, 0), np.delete(reference, repeats, 0))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_token_has_the_same_bits_in_any_batch(family, name, isa):
    graph, feeds = fused_graph(family(name)), feeds_of()
    session = open_session(graph)
    (together,) = session.run(None, feeds)
    (skipping,) = open_session(graph, config={"ep.amx.skip_padding": "1"}).run(None, feeds)
    attended = feeds["attention_mask"] == 1
    np.testing.assert_array_equal(together[attended], skipping[attended])
    for index, row in enumerate(ROWS):
        row = row.rstrip(".") or row
        (alone,) = session.run(None, {k: x[index, None, : len(row)] for k, x in feeds.items()})
        compared = attended[index, : len(row)] | (len(row) == len(ROWS[0]))
        np.testing.assert_array_equal(alone[0, compared], together[index, : len(row)][compared])


def test_the_pad_id_saves_all_but_one_place_of_a_row(family):
    path, feeds = family("absolute positions"), feeds_of(ROWS[:5])
    assert tokens_computed(fused_graph(path), feeds) == feeds["attention_mask"].sum() + 4


def test_a_model_given_as_bytes_computes_every_place(family):
    path = family("absolute positions")
    (actual,), (expected,) = (
        x.run(None, feeds_of()) for x in (ours(path.read_bytes()), stock(path))
    )
    assert_close(actual, expected)
    assert not np.array_equal(actual, expected)


def unit_tokens_and_spans(states, mask):
    start, end = states[..., :2].sub(9).split(1, dim=-1)
    return unit_tokens(states, mask), start.squeeze(-1), end.squeeze(-1)


def test_callers_that_sum_under_the_mask_or_take_an_argmax(prepared, tmp_path):
    path, feeds = save_graph(tmp_path, "bert", unit_tokens_and_spans), feeds_of(ROWS[:3])
    (units, *logits), (expected, *spans) = (x.run(None, feeds) for x in (ours(path), stock(path)))
    fused_graph(path)
    mask = feeds["attention_mask"][..., None]
    assert_close((units * mask).sum(axis=1), (expected * mask).sum(axis=1))
    for actual, reference in zip(logits, spans, strict=True):
        assert reference.max() < 0  # So zeros would win.
        np.testing.assert_allclose(actual.max(axis=1), reference.max(axis=1), atol=0.5)
        np.testing.assert_allclose(actual[:, :4], reference[:, :4], rtol=TWO_LAYERS)


def counted(states, mask):
    return states[torch.arange(mask.shape[0]), mask.sum(dim=1) - 1]


def first_and_mean(states, mask):
    return states[:, 0], (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(1) + 1


# The family, its head and ending, and rows whose padding that does not read.
POOLINGS = {
    "first": ("bert", "none", lambda x, _: x[:, 0], ROWS[1:3]),
    "first and mean": ("bert", "none", first_and_mean, ROWS[1:3]),
    "last": ("qwen3", "none", lambda x, _: x[:, -1], (ROWS[3], ROWS[6])),
    "counted": ("qwen3", "none", counted, ROWS[1:2]),
    "last_not_pad": ("qwen3", "score", lambda x, _: x, ROWS[4:5]),
}


@pytest.mark.parametrize("name", POOLINGS)
def test_a_padded_place_is_pooled_as_stock_pools_it(prepared, name, tmp_path, notices):
    kind, head, finish, usual = POOLINGS[name]
    path = save_graph(tmp_path, kind, finish, head, num_labels=24)
    feeds = feeds_of(ROWS[:-1] if name == "counted" else ROWS)  # Index -1 is in another row there.
    results = ours(path).run(None, feeds), stock(path).run(None, feeds)
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)
    assert not notices()
    feeds = feeds_of(usual)
    assert tokens_computed(fused_graph(path), feeds) == feeds["attention_mask"].sum()


def test_a_mask_with_a_rule_of_its_own_is_left_to_onnx_runtime(prepared, tmp_path, notices):
    path = save_graph(tmp_path, "qwen3")
    hide_with(-2e5)(path)  # It neither swallows the scores nor keeps them.
    feeds = feeds_of(ROWS[5:8])
    assert_close(ours(path).run(None, feeds)[0], stock(path).run(None, feeds)[0])
    assert "a rule of its own for padding" in notices()[0]


def test_a_task_class_pools_attended_tokens_where_the_graph_takes_the_last_place(tmp_path):
    path = save_graph(tmp_path / "graph", "qwen3", lambda x, _: x[:, -1])
    make_tokenizer().save_pretrained(path.parent)
    embedder = Embedder(optimize_model(path, tmp_path / "out"))
    texts = ["good", "the movie was bad, no yes"]
    np.testing.assert_array_equal(embedder.encode(texts)[0], embedder.encode(texts[:1])[0])
