"""The key-value cache changes no bit of a result, and keeps what it says it keeps."""

import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from numpy.testing import assert_array_equal

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.running.kv_cache import Keep, KvCache
from onnxruntime_ep_amx.running.model import Model
from onnxruntime_ep_amx.running.sessions import open_session, warn_once
from onnxruntime_ep_amx.stored.folder import MODEL_FILE, read_config
from onnxruntime_ep_amx.text.encoding import Encoded
from tests.operators.nodes import REFUSALS
from tests.support.reference import padded, random_rows

FORMAT_1 = Path(__file__).with_name("format_1")


def megabytes(folder, tokens):
    """Of a cache that holds one row of so many tokens, a whole number of pages."""
    config = read_config(folder)
    head = 2 * 32 * (4 + 2 * 32 * -(-config["head_dim"] // 32))  # Scales, and 16-bit channels.
    pages = tokens // 16 if tokens <= 32 else tokens // 32 + 1
    return pages * head * config["num_hidden_layers"] * config["num_key_value_heads"] / 2**20


class Marked:
    """A classifier's graph, edited to take marks and positions, and to fail on request."""

    def __init__(self, folder, place, tokens):
        model = onnx.load(folder / MODEL_FILE)
        graph = model.graph
        packing = next(node for node in graph.node if node.op_type == "PackTokens")
        packing.input[2:] = ["position_ids", "logits_mask"]
        next(each for each in packing.attribute if each.name == "pooling").s = b"marked"
        index, first = next(each for each in enumerate(graph.node) if each[1].op_type == "Layers")
        graph.node.insert(index + 1, onnx.helper.make_node("Reshape", ["y", "shape"], first.output))
        first.output[0] = "y"
        for name in ("position_ids", "logits_mask", "shape"):
            graph.input.append(
                onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT64, None)
            )
        del graph.value_info[:]
        graph.output[0].type.tensor_type.ClearField("shape")
        onnx.save(model, place / "marked.onnx")
        self._open(place, megabytes(folder, tokens))

    def _open(self, place, budget):
        self.cache = KvCache(budget)
        self.session = open_session(place / "marked.onnx", 1, self.cache.session_config)

    def run(self, feed, keep=Keep.ALL, shape=(0, 0), options=None):
        with self.cache.run(keep):
            return self.session.run(None, feed | {"shape": np.int64(shape)}, options)[0]

    def uncached(self, feed):
        return self.session.run(None, feed | {"shape": np.int64([0, 0])})[0]

    def computes(self, feed, keep=Keep.ALL):
        before = self.cache.stats().missed_tokens
        assert_array_equal(self.run(feed, keep), self.uncached(feed))
        return self.cache.stats().missed_tokens - before


def marking(rows, last=1, side="right"):
    feed = padded(rows, side)
    mask = feed["attention_mask"]
    feed["position_ids"] = np.indices(mask.shape)[1]
    feed["logits_mask"] = mask * (mask[:, ::-1].cumsum(1)[:, ::-1] <= last)
    return feed


def traffic(seed, runs):
    """Rows that grow, go back and branch off each other, some with holes or odd positions."""
    random = np.random.default_rng(seed)
    rows = random_rows([5, 40, 140], seed=0)
    for _ in range(runs):
        for index in range(len(rows)):
            row = rows[random.integers(len(rows)) if random.random() < 0.2 else index]
            back = random.integers(len(row)) if random.random() < 0.15 else random.integers(4)
            rows[index] = (
                row[: len(row) - back] + random.integers(3, 6, random.integers(1, 20)).tolist()
            )
        feed = marking(rows, random.integers(5), random.choice(["left", "right"]))
        row, column = (random.integers(size) for size in feed["input_ids"].shape)
        if random.random() < 0.3:
            feed["attention_mask"][row, column] = feed["logits_mask"][row, column] = 0
        elif random.random() < 0.4:
            feed["position_ids"][row, column:] += 3
        yield feed, Keep(random.integers(3))


@pytest.fixture
def windowed(family, exported):
    """One of its layers has a window, and the other has none."""
    return exported(family("qwen2 with a window", "classify"), weights="bf16")


@pytest.mark.parametrize("tokens", [16, 160, 4096])
def test_no_bit_changes(windowed, tmp_path, isa, tokens):
    model = Marked(windowed, tmp_path, tokens)
    for feed, keep in traffic(tokens, 25):
        model.computes(feed, keep)
    stats = model.cache.stats()
    assert stats.hit_tokens > 0 and stats.held_tokens <= model.cache.capacity == tokens
    assert stats.bytes <= megabytes(windowed, tokens) * 2**20
    assert tokens != 160 or stats.evicted_tokens > 0


def test_rows_that_share_only_their_first_page_decode_to_their_own_bits(windowed, tmp_path, isa):
    """In int16 a page's encoding depends on the row's first two pages."""
    model, (start, *replies) = Marked(windowed, tmp_path, 320), random_rows([20, 50, 50])
    for end in (48, 49, 50):
        for reply in replies:
            model.computes(marking([start + reply[:end]]))


def test_many_threads_with_runs_that_fail_or_are_terminated(windowed, tmp_path):
    model = Marked(windowed, tmp_path, 320)

    def work(seed):
        for turn, (feed, keep) in enumerate(traffic(seed // 2, 24)):
            if turn % 3 == 0:
                with pytest.raises(REFUSALS, match="Reshape"):
                    model.run(feed, keep, shape=(1, 1))
            elif turn % 3 == 1:
                options = ort.RunOptions()
                threading.Timer(turn * 2e-5, setattr, (options, "terminate", True)).start()
                with suppress(*REFUSALS):
                    model.run(feed, keep, options=options)
            model.computes(feed, keep)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    # No page has stayed pinned.
    feed = marking(random_rows([320], seed=9))
    assert [model.computes(feed) for _ in range(2)] == [320, 1]


def test_replies_that_fill_the_cache_compute_only_their_new_tokens(windowed, tmp_path):
    prompt, *replies = random_rows([21, 60, 60, 60])
    model = Marked(windowed, tmp_path, 3 * KvCache.room_for(21 + 60 + 3))
    assert model.computes(marking([prompt[:9]], last=0)) == 9
    assert model.computes(marking([prompt], last=0)) == 12
    assert model.computes(marking([prompt], last=0)) == 0
    for end in range(1, 61):  # Each step guesses three tokens, wrongly.
        rows = [prompt + reply[:end] + [1, 2, 1] for reply in replies]
        assert model.computes(marking(rows, last=4)) == 3 * 4
    assert model.cache.stats().overflow_tokens == 0


def test_wrong_guesses_take_no_room(windowed, tmp_path):
    model, (row,) = Marked(windowed, tmp_path, 4096), random_rows([100])
    for end in range(1, 101):
        model.run(marking([[*row[:end], 1, 2, 1]], last=4))
    assert model.cache.stats().bytes <= megabytes(windowed, KvCache.room_for(103) - 32) * 2**20


def test_a_row_past_the_budget_is_right_and_reported(windowed, caplog):
    warn_once.cache_clear()
    small, off = (Model(windowed, kv_cache_mb=megabytes(windowed, n)) for n in (32, 0))
    (row,) = random_rows([50])
    for end in (32, 49, 50):
        assert not caplog.records or end == 50
        rows = [Encoded(row[:end])]
        assert_array_equal(small.run(rows, Keep.ALL), off.run(rows))
    assert small.cache.cached(row) == 32 and small.cache.stats().overflow_tokens == 17 + 18
    assert len(caplog.records) == 1 and "holds 32 tokens" in caplog.text


def test_cached_tokens_do_not_count_against_the_limit_of_a_run(windowed, tmp_path):
    model, (row,) = Marked(windowed, tmp_path, 1024), random_rows([1000])
    many = marking([row] * 140)
    with pytest.raises(REFUSALS, match="the limit for one run"):
        model.run(many)
    expected = model.run(marking([row]))
    assert_array_equal(model.run(many), expected.repeat(140, 0))


def test_texts_that_never_return_neither_fill_the_cache_nor_flush_it(windowed):
    model = Model(windowed, kv_cache_mb=megabytes(windowed, 1280))
    texts = iter(random_rows([100] * 200, seed=1))
    policies = random_rows([150, 201, 250])
    model.run([Encoded(next(texts)) for _ in range(40)])
    assert model.cache.stats().bytes == 0

    for policy in policies * 3:
        model.run([Encoded(policy + next(texts)[:9])])
    for _ in range(30):
        model.run([Encoded(next(texts))])
    model.run([Encoded(next(texts)) for _ in range(40)])
    for policy in policies:
        assert len(policy) - 8 < model.cache.cached([*policy, 1]) <= len(policy)
    assert model.cache.stats().held_tokens <= 150 + 201 + 250 + 3 * 9 + 1280 // 4


def test_the_least_recently_used_row_goes_first_and_from_its_end(windowed, tmp_path):
    model, (a, b, c) = Marked(windowed, tmp_path, 7 * 32), random_rows([64, 64, 64])
    for row in (a, b, a, c):
        model.run(marking([row]))
    assert [model.cache.cached([*row, 1]) for row in (a, b, c)] == [64, 32, 64]
    assert model.cache.stats().evicted_tokens == 32


def test_qwen3s_shape_takes_16_bits_a_value(checkpoint, exported):
    """An eighth of 2,048 MB, for an eighth of its heads."""
    shape = {"num_hidden_layers": 28, "num_key_value_heads": 1, "head_dim": 128}
    folder = exported(checkpoint(num_attention_heads=1, **shape))
    assert Model(folder, kv_cache_mb=2048 / 8).cache.capacity == 18_400


def test_bulk_work_keeps_a_start_that_its_rows_share(windowed):
    model, (policy, *texts) = Model(windowed), random_rows([300, *[9] * 10])
    model.run([Encoded(policy + text) for text in texts], Keep.REPEATED)
    assert model.cache.cached([*policy, 1]) == model.cache.stats().held_tokens == 300


@pytest.mark.parametrize("tokens", [0, 1, 64, 4096])
def test_a_stored_folder_with_a_template(tokens):
    """With too small a cache, or none, the template's start is kept as it is in a raw session."""
    folder = FORMAT_1 / "bf16"
    texts = json.loads((FORMAT_1 / "expected.json").read_text())["texts"]
    texts += [f"{'the movie was good ' * 9}{text}" for text in texts]
    expected = amx.Classifier(folder, kv_cache_mb=0).predict(texts)
    classifier = amx.Classifier(folder, kv_cache_mb=megabytes(folder, tokens))
    for _ in range(2):
        assert [classifier.predict(text)[0] for text in texts] == expected
    assert (classifier._model.cache.stats().hit_tokens > 0) == (tokens > 1)


def test_a_model_that_cannot_use_a_cache_has_none(family, exported):
    model = Model(exported(family("llama, bidirectional", "classify"), weights="bf16"))
    model.run([Encoded(random_rows([100])[0])], Keep.REPEATED)
    assert model.cache.capacity == model.cache.stats().bytes == 0


def test_a_cache_serves_one_session_and_goes_with_its_owner(windowed):
    model = Model(windowed)
    model.run([Encoded([5])])
    config = model.cache.session_config
    with pytest.raises(ValueError, match="in use by another session"):
        open_session(windowed / MODEL_FILE, 1, config)
    del model
    gc.collect()
    with pytest.raises(ValueError, match="there is no key-value cache"):
        open_session(windowed / MODEL_FILE, 1, config)


@pytest.mark.parametrize("budget", [-1, float("nan"), 2**70])
def test_a_bad_budget(windowed, budget):
    with pytest.raises(ValueError, match="kv_cache_mb must be from 0"):
        amx.Classifier(windowed, kv_cache_mb=budget)
