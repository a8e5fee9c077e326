from functools import partial

from hypothesis import given, settings
from hypothesis import strategies as st

from onnxruntime_ep_amx.running import batching
from onnxruntime_ep_amx.running.batching import MAX_RUN_TOKENS, TOKEN_BUDGET, BatchCost
from onnxruntime_ep_amx.text.tokenizing import common_length
from tests.support.reference import random_rows


def batches(rows, **model):
    return batching.batches(rows, partial(BatchCost, **model))


def distinct_tokens(rows):
    root, count = {}, 0
    for row in rows:
        node = root
        for token in row:
            count += token not in node
            node = node.setdefault(token, {})
    return count


@settings(derandomize=True, deadline=None, max_examples=30)
@given(lengths=st.lists(st.integers(0, 3000), max_size=30), fused=st.booleans())
def test_every_row_runs_once_within_the_budget(lengths, fused):
    rows = random_rows(lengths)
    found = list(batches(rows, fused=fused))
    assert sorted(index for batch in found for index in batch) == list(range(len(rows)))
    for batch in found:
        members = [rows[index] for index in batch]
        cost = distinct_tokens(members) if fused else len(batch) * max(map(len, members))
        assert cost <= TOKEN_BUDGET or len(batch) == 1


@settings(derandomize=True, deadline=None, max_examples=30)
@given(query=st.integers(5, 1000), document=st.integers(5, 500))
def test_twenty_documents_cost_within_a_tenth_of_their_distinct_tokens(query, document):
    (start,) = random_rows([query], seed=1)
    rows = [start + row for row in random_rows([document] * 20)]
    runs = [[rows[index] for index in batch] for batch in batches(rows, fused=True)]
    assert sum(map(distinct_tokens, runs)) <= 1.1 * distinct_tokens(rows)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(rows=st.lists(st.lists(st.integers(0, 2), max_size=6), max_size=12))
def test_rows_cost_their_distinct_tokens_in_any_order(rows):
    rows = [[*row, 3 + index] for index, row in enumerate(rows)]
    cost = BatchCost(fused=True, extra=5)
    for row in rows:
        cost.add(row)
    assert cost.tokens == distinct_tokens(rows) + 5 * len(rows)


def test_identical_rows_stay_under_the_limit_of_a_run():
    sizes = [len(batch) for batch in batches([[7] * 512] * 600, fused=True)]
    assert max(sizes) * 512 == MAX_RUN_TOKENS


def test_a_bidirectional_model_gets_no_credit_for_a_shared_prefix():
    sizes = [len(batch) for batch in batches([[7] * 512] * 9, fused=True, causal=False)]
    assert max(sizes) * 512 == TOKEN_BUDGET


def test_cached_tokens_do_not_count_against_the_budget():
    rows = [row + [index] * 16 for row in random_rows([1500] * 3) for index in range(20)]
    assert len(list(batches(rows, fused=True))) == 3
    assert len(list(batches(rows, fused=True, cached=lambda _: 1500))) == 1


def test_the_cache_is_asked_only_about_rows_that_may_go_further_in_it():
    held = [1, 2, 3, 9, 9]
    rows = [[0, 0, 0, 1], [0, 0, 0, 2], [1, 2, 3], [1, 2, 3, 4], [1, 2, 3, 9, 9, 9]]
    asked = []

    def cached(row):
        asked.append(row)
        return common_length(row[:-1], held)

    assert list(batches(rows, fused=True, cached=cached)) == [[0, 1, 2, 3, 4]]
    assert asked == [rows[0], *rows[2:]]
