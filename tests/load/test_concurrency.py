"""Threads, sessions and processes give the same bits as one thread."""

import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
from numpy.testing import assert_equal

from tests.load.traffic import Traffic


def all_at_once(work, count):
    barrier = threading.Barrier(count)

    def start(index):
        barrier.wait()
        return work(index)

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(start, range(count)))


@pytest.mark.parametrize("pool", [1, 3])
def test_many_threads_on_one_session(traffic, pool):
    session = traffic.open(pool)
    assert_equal(all_at_once(lambda _: traffic.serve(session), 6), [traffic.expected] * 6)


def test_first_runs_that_race_to_keep_the_prefix(traffic):
    for _ in range(20):
        session = traffic.open()
        firsts = all_at_once(lambda i, on=session: on.run(None, traffic.requests[i])[0], 4)
        assert_equal(firsts, traffic.expected[:4])
        assert_equal(traffic.serve(session), traffic.expected)


def test_sessions_of_two_models_opened_and_closed_by_many_threads(exported, isa):
    models = [Traffic(exported(name).folder) for name in ("prompted", "reranker")]

    def come_and_go(index):
        for turn in range(4):
            traffic = models[(index + turn) % 2]
            assert_equal(traffic.serve(traffic.open(1 + turn % 2)), traffic.expected)

    all_at_once(come_and_go, 4)


def test_sessions_keep_their_own_back_end(traffic, monkeypatch):
    session = traffic.open()
    monkeypatch.setenv("ORT_AMX_ISA", "portable")
    traffic.serve(traffic.open())
    assert_equal(traffic.serve(session), traffic.expected)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_with_their_own_sessions(traffic, method):
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as workers:
        results = [workers.submit(traffic.serve) for _ in range(2)]
        assert_equal([result.result() for result in results], [traffic.expected] * 2)


@pytest.mark.parametrize("pool", [1, 2])
@pytest.mark.parametrize("has_run", [False, True])
def test_a_forked_worker_on_its_parents_session(traffic, pool, has_run):
    session = traffic.open(pool)
    if has_run:
        traffic.serve(session)
    worker = multiprocessing.get_context("fork").Process(
        target=lambda: assert_equal(traffic.serve(session), traffic.expected)
    )
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    assert_equal(traffic.serve(session), traffic.expected)
