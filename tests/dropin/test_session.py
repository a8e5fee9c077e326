"""amx.InferenceSession, against a stock session of the same file."""

from concurrent.futures import Future

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.running.sessions import open_session
from onnxruntime_ep_amx.stored import cache
from tests.dropin.models import assert_agrees, assert_same, batch, is_fused, one_thread, ours, stock
from tests.provider import graphs

WORDS = "model.embeddings.word_embeddings.weight"


def described(values):
    return [(value.name, value.type, value.shape) for value in values]


def metadata(session):
    meta = session.get_modelmeta()
    return {name: getattr(meta, name) for name in dir(meta) if not name.startswith("_")}


def odd_mask():
    feeds = batch()
    feeds["attention_mask"][0, 3] = 2
    return feeds


@pytest.mark.parametrize("form", [str, lambda path: path, lambda path: path.read_bytes()])
def test_it_is_fused_and_looks_like_the_original(bert, form, notices):
    session, reference = ours(form(bert)), stock(bert)
    assert isinstance(session, ort.InferenceSession)
    assert is_fused(session)
    assert_agrees(session, reference)
    assert described(session.get_inputs()) == described(reference.get_inputs())
    assert described(session.get_outputs()) == described(reference.get_outputs())
    assert metadata(session) == metadata(reference)
    assert not notices()


def test_padding_anywhere_and_no_options(bert):
    feeds = batch([9, 9])
    feeds["attention_mask"][0, :3] = feeds["attention_mask"][1, 4:6] = 0
    session = amx.InferenceSession(bert)
    assert is_fused(session)
    assert_agrees(session, stock(bert), feeds)


def test_the_callers_options_hold_and_can_be_used_again(bert, tmp_path):
    options = one_thread(enable_profiling=True, profile_file_prefix=str(tmp_path / "profile"))
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.register_custom_ops_library(amx.get_library_path())
    session = ours(bert, options)
    assert is_fused(session)
    used = session.get_session_options()
    assert used.intra_op_num_threads == 1
    assert used.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    profile = session.end_profiling()
    assert list(map(str, tmp_path.glob("profile*"))) == [profile]

    options.enable_profiling = False
    assert options.enable_mem_pattern
    assert options.log_severity_level == ort.SessionOptions().log_severity_level
    assert is_fused(ours(bert, options))
    assert not is_fused(stock(bert, options))


@pytest.mark.parametrize("how", ["add_initializer", "add_external_initializers"])
def test_weights_from_the_options_are_used(bert, how, notices):
    model = onnx.load(bert)
    (table,) = (x for x in model.graph.initializer if x.name == WORDS)
    array = graphs.normal(*table.dims)
    value, options = ort.OrtValue.ortvalue_from_numpy(array), one_thread()
    if how == "add_initializer":
        options.add_initializer(WORDS, value)
    else:
        onnx.save(model, bert, save_as_external_data=True)
        options.add_external_initializers([WORDS], [value])
    outputs = ours(bert, options).run(None, batch())
    assert_same(outputs, stock(bert, options).run(None, batch()))
    assert not np.allclose(outputs[1], stock(bert).run(None, batch())[1], atol=0.1)
    (notice,) = notices()
    assert "stock ONNX Runtime: its session options" in notice
    assert WORDS in notice


def test_an_optimized_model_that_is_saved_opens_without_us(bert, tmp_path, notices):
    saved = tmp_path / "saved.onnx"
    ours(bert, one_thread(optimized_model_filepath=str(saved)))
    assert_agrees(stock(saved), stock(bert))
    assert notices() == [f"{bert} runs on stock ONNX Runtime: optimized_model_filepath is set"]


def test_a_weight_that_is_an_input_can_be_overridden(bert, notices):
    model = onnx.load(bert)
    (table,) = (x for x in model.graph.initializer if x.name == WORDS)
    model.graph.input.append(onnx.helper.make_tensor_value_info(WORDS, table.data_type, table.dims))
    session, reference = ours(model.SerializeToString()), stock(model.SerializeToString())
    assert [value.name for value in session.get_overridable_initializers()] == [WORDS]
    feeds = batch() | {WORDS: graphs.normal(*table.dims)}
    assert_same(session.run(None, feeds), reference.run(None, feeds))
    assert "its weights are inputs too" in notices()[0]


@pytest.mark.parametrize("small_models", ["1", ""])
def test_another_graph_gets_one_notice(bert, monkeypatch, capfd, notices, small_models):
    monkeypatch.setenv("ORT_AMX_SMALL_MODELS", small_models)
    model = graphs.make_model("y = MatMul(x, w)", w=graphs.weights())
    takes_it = bool(graphs.claims(graphs.open_session(model)))
    feeds = {"x": graphs.normal(7, graphs.INPUTS)}
    for _ in range(2):  # As Chroma opens a session for each call.
        session = ours(model.SerializeToString(), None, ["CPUExecutionProvider"])
    (actual,), (expected,) = session.run(None, feeds), graphs.run_stock(model, feeds)
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert error < graphs.TOLERANCE
    assert (error > 1e-5) == takes_it
    (notice,) = notices()
    assert f"runs on {'AmxExecutionProvider' if takes_it else 'stock ONNX Runtime'}" in notice
    assert notice.endswith("it has no attention")
    assert capfd.readouterr().err.splitlines() == [notice]


def test_an_exported_model_opens_as_it_is(bert, notices, request):
    path = request.config.rootpath / "tests/models/format_1/bf16/model.onnx"
    options = one_thread()
    options.register_custom_ops_library(amx.get_library_path())
    feeds = batch(dtype=np.int64)
    del feeds["token_type_ids"]
    assert_same(ours(path).run(None, feeds), stock(path, options).run(None, feeds))
    assert not notices()


@pytest.mark.parametrize("model", ["missing.onnx", b"no model", 7])
def test_a_bad_model_raises_what_stock_raises(bert, model, notices):
    with pytest.raises(Exception) as expected:
        stock(model)
    with pytest.raises(expected.type) as actual:
        ours(model)
    assert str(actual.value) == str(expected.value)
    assert not notices()


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_gpu_is_left_alone(bert, notices):
    gpu = [("CUDAExecutionProvider", {}), "CPUExecutionProvider"]
    session = ours(bert, None, gpu)
    assert not is_fused(session)
    session.set_providers(["CPUExecutionProvider"])
    assert is_fused(session)
    session.set_providers(gpu)
    assert not is_fused(session)
    assert not notices()


def negative_id():
    feeds = batch()
    feeds["input_ids"][0, 0] = -1
    return feeds


def too_many_tokens():
    return batch([16] * (_native.MAX_RUN_TOKENS // 16 + 1))


@pytest.mark.parametrize("feeds", [odd_mask, negative_id, too_many_tokens])
def test_the_original_runs_what_the_fused_graph_refuses(bert, feeds, notices, capfd):
    session = ours(bert)
    assert_same(session.run(None, feeds()), stock(bert).run(None, feeds()))
    assert is_fused(session)
    session.run(None, odd_mask())
    (notice,) = notices()
    assert "refused a run" in notice
    assert capfd.readouterr().err.splitlines() == [f"{bert} runs fused.", notice]


@pytest.mark.parametrize("shape", [(0, 5), (2, 0), (2, 600)])
def test_odd_shapes_run_wherever_stock_runs_them(bert, shape):
    feeds = {name: np.ones(shape, np.int32) for name in batch()}
    try:
        stock(bert).run(None, feeds)
    except Exception as error:
        try:
            outputs = ours(bert).run(None, feeds)
        except type(error):
            return
        assert not outputs[0].size
    else:
        assert_agrees(ours(bert), stock(bert), feeds)


def test_a_bad_run_raises_what_stock_raises(bert, notices):
    feeds = batch()
    feeds["input_ids"][0, 0] = 10**6
    with pytest.raises(Exception, match="indices element out of data bounds"):
        ours(bert).run(None, feeds)
    assert not notices()


def test_a_terminated_run_is_not_tried_again(bert, monkeypatch):
    session, options = ours(bert), ort.RunOptions()
    options.terminate = True
    bert.write_bytes(b"")  # Another try would fail in other words.
    with pytest.raises(Exception, match="terminate flag"):
        session.run(None, batch(), options)


def test_the_original_outlives_its_file(bert):
    session, expected = ours(bert), stock(bert).run(None, odd_mask())
    bert.unlink()
    assert_same(session.run(None, odd_mask()), expected)


def with_values(session, feeds):
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in feeds.items()}
    return [value.numpy() for value in session.run_with_ort_values(None, values)]


def with_binding(session, feeds):
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    pooled = np.zeros((3, session.get_outputs()[1].shape[1]), np.float32)
    binding.bind_output("last_hidden_state")
    binding.bind_output("pooler_output", "cpu", 0, np.float32, pooled.shape, pooled.ctypes.data)
    session.run_with_iobinding(binding)
    return [binding.copy_outputs_to_cpu()[0], pooled]


def asynchronously(session, feeds):
    future = Future()
    session.run_async(
        None, feeds, lambda outputs, to, error: to.set_result(error or outputs), future
    )
    return future.result(timeout=60)


@pytest.mark.parametrize("run", [with_values, with_binding, asynchronously])
def test_other_ways_to_run(bert, run):
    options = one_thread(intra_op_num_threads=2)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ours(bert, options)
    assert is_fused(session)
    assert_same(run(session, batch()), session.run(None, batch()))
    assert_same(run(session, odd_mask()), stock(bert, options).run(None, odd_mask()))


@pytest.mark.parametrize("place", ["providers", "provider_options", "sess_options"])
def test_our_providers_options_hold(bert, monkeypatch, place):
    (name,), chosen = amx.get_ep_names(), {"isa": "portable"}
    options = amx.session_options(chosen)
    options.intra_op_num_threads = 1
    arguments = {
        "providers": (None, [(name, chosen)]),
        "provider_options": (None, [name], [chosen]),
        "sess_options": (options,),
    }
    actual, default = (ours(bert, *given).run(None, batch()) for given in (arguments[place], ()))
    monkeypatch.setenv("ORT_AMX_ISA", "portable")
    (entry,) = cache.entries()
    assert_same(actual, open_session(entry.folder / "model.onnx", 1).run(None, batch()))
    assert not np.array_equal(actual[0], default[0])
