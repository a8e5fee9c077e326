from concurrent.futures import ThreadPoolExecutor

import onnxruntime as ort
import pytest
from onnxruntime import InferenceSession

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.running.sessions import open_session
from onnxruntime_ep_amx.stored import cache
from tests.dropin.models import assert_agrees, is_fused, one_thread, ours, stock


def test_sessions_inside_are_ours_and_stay_so(bert):
    cache.clear()  # The passes open sessions too.
    with amx.accelerate(), ThreadPoolExecutor(1) as pool:
        sessions = [
            InferenceSession(path_or_bytes=bert, sess_options=one_thread()),
            ort.InferenceSession(bert, one_thread(), providers=ort.get_available_providers()),
            pool.submit(stock, bert).result(),
            ours(bert),
        ]
        assert not is_fused(open_session(bert, threads=1))
    for session in sessions:
        assert type(session) is amx.InferenceSession
        assert is_fused(session)
        assert_agrees(session, stock(bert))


def test_blocks_nest_and_an_error_ends_them(bert):
    before = InferenceSession.__init__
    with pytest.raises(KeyError), amx.accelerate():
        with amx.accelerate():
            pass
        assert is_fused(stock(bert))
        raise KeyError
    assert InferenceSession.__init__ is before
    assert not is_fused(stock(bert))


def test_a_librarys_subclass_keeps_its_methods(bert):
    class Counting(InferenceSession):
        def __init__(self, path):
            self.runs = 0
            super().__init__(path, one_thread())

        def run(self, *arguments):
            self.runs += 1
            return super().run(*arguments)

    with amx.accelerate():
        session = Counting(bert)
    assert isinstance(session, Counting)
    assert is_fused(session)
    assert session.runs == 1


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_gpu_is_left_alone(bert, notices):
    with amx.accelerate():
        session = InferenceSession(bert, one_thread(), ["CUDAExecutionProvider"])
    assert not is_fused(session)
    assert not notices()
