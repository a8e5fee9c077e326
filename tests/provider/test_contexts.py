"""EPContext models: saved once, mapped afterwards, and refused if anything is amiss."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx import _native
from tests.provider.graphs import (
    INPUTS,
    OUTPUTS,
    QKV,
    claims,
    every_kernel,
    make_model,
    normal,
    open_session,
    run_stock,
    weights,
)
from tests.support.reference import padded, random_rows

X = {"x": normal(2, 5, INPUTS)}
FORMAT_1 = Path(__file__).with_name("context_1")


def configured(**entries):
    options = amx.session_options()
    for name, value in entries.items():
        options.add_session_config_entry(f"ep.context_{name}", str(value))
    return options


def save(model, path, **entries):
    return open_session(model, configured(enable=1, file_path=path, **entries))


def assert_same(session, other, inputs=X):
    for ours, theirs in zip(session.run(None, inputs), other.run(None, inputs), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.fixture
def stored(tmp_path):
    """A copy of the stored model, and its context."""
    folder = shutil.copytree(FORMAT_1, tmp_path / "stored")
    return folder / "model.onnx", folder / "model_amx.bin"


def set_attributes(path, **values):
    model = onnx.load(path)
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name in values:
                attribute.s = str(values[attribute.name]).encode()
    onnx.save(model, path)


@pytest.mark.parametrize("embed", [0, 1])
def test_a_saved_model_gives_the_same_bits_anywhere(outruns_stock, tmp_path, embed):
    (tmp_path / "old").mkdir()
    saving = save(every_kernel(), tmp_path / "old/m.onnx", embed_mode=embed)
    folder = (tmp_path / "old").rename(tmp_path / "new")
    assert {x.name for x in folder.iterdir()} == {"m.onnx"} | (set() if embed else {"m_amx.bin"})
    session = open_session(folder / "m.onnx")
    assert claims(session) == ["EPContext"] * 3
    assert_same(session, saving)
    assert_same(session, open_session(every_kernel()))


def test_weights_are_stored_once_and_mapped(outruns_stock, tmp_path):
    onnx.save(every_kernel(), tmp_path / "m.onnx")
    open_session(tmp_path / "m.onnx", configured(enable=1))
    context = tmp_path / "m_ctx_amx.bin"
    shapes = [(sum(QKV.values()), INPUTS), (OUTPUTS, QKV["v"])]
    packed = sum(_native.packed_size(*shape, "bf16") for shape in shapes)
    assert packed < context.stat().st_size + (tmp_path / "m_ctx.onnx").stat().st_size < packed + 1e4

    session = open_session(tmp_path / "m_ctx.onnx")
    assert Path("/proc/self/maps").read_text().count(str(context)) == 1
    del session
    assert str(context) not in Path("/proc/self/maps").read_text()


def test_saving_again_harms_no_model_and_no_session(outruns_stock, tmp_path):
    path, other = tmp_path / "m.onnx", make_model("y = MatMul(x, w)", w=weights())
    saving = save(every_kernel(), path)
    with pytest.raises(Exception, match="exist"):
        save(other, path)
    session = open_session(path)
    path.unlink()
    save(other, path)
    assert_same(session, saving)


def test_a_branch_is_left_to_the_cpu_provider(outruns_stock, tmp_path, capfd):
    body = """y = If(c) <then_branch = a () => (float[N, M] r) { r = MatMul(x, w) },
                         else_branch = b () => (float[N, M] r) { r = Neg(x) }>"""
    model = make_model(body, "float[N, K] x, bool c", w=weights())
    options = configured(enable=1, file_path=tmp_path / "m.onnx")
    assert claims(open_session(model, options, log_level=2)) == []
    assert "0 of 1 MatMul and Gemm nodes: ONNX Runtime cannot save" in capfd.readouterr().err


@pytest.mark.parametrize("folder", ["exported", "unfused"])
def test_whole_models_through_the_compiler(folders, tmp_path, folder):
    source = folders / folder / "model.onnx"
    ort.ModelCompiler(amx.session_options(), source).compile_to_file(str(tmp_path / "m.onnx"))
    inputs = padded(random_rows([9, 4]))
    assert_same(open_session(tmp_path / "m.onnx"), open_session(source), inputs)


def test_a_context_needs_a_place(outruns_stock, tmp_path):
    with pytest.raises(Exception, match=r"cannot write .*m_amx\.bin.*No such file"):
        save(every_kernel(), tmp_path / "missing/m.onnx")


def format_1_source():
    """The model that was saved as the fixture. Its weights are exact in bf16."""
    matrix = (np.arange(256 * 256).reshape(256, 256) % 13 - 6).astype("f") / 8
    body = "p = MatMul(x, w) s = Add(p, b) a = Relu(s) y = Add(a, x)"
    shape = "float[B, T, 256]"
    return make_model(body, f"{shape} x", f"{shape} y", w=matrix, b=np.arange(256, dtype="f") / 64)


def test_format_1_runs_on_every_back_end(isa):
    inputs = {"x": np.sign(normal(2, 5, 256))}
    (expected,) = run_stock(format_1_source(), inputs)
    (actual,) = open_session(FORMAT_1 / "model.onnx").run(None, inputs)
    assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected)


def flipped(offset):
    return lambda data: data[:offset] + bytes([data[offset] ^ 2]) + data[offset + 1 :]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: data[:5], "cut short"),
        (lambda data: data[:-64], "cut short"),
        (lambda data: b"PK" + data[2:], "not a context of this provider"),
        (flipped(4), "format version 3, and this library reads version 1: upgrade"),
        (flipped(70_000), "does not match its checksum"),  # A weight.
        (flipped(-1024 - 44), "does not match its checksum"),  # The activation.
        (flipped(-5), "does not match its checksum"),  # The bias.
    ],
)
def test_a_damaged_context_is_refused(stored, change, cause):
    model, context = stored
    context.write_bytes(change(context.read_bytes()))
    with pytest.raises(Exception, match=f"cannot use the context 'model_amx.bin': .*{cause}"):
        open_session(model)


def test_another_models_context_is_refused(outruns_stock, stored, tmp_path):
    model, context = stored
    other = format_1_source()
    other.graph.initializer[0].raw_data = weights(256, 256).tobytes()
    save(other, tmp_path / "other.onnx")
    shutil.copy(tmp_path / "other_amx.bin", context)
    with pytest.raises(Exception, match="saved with another model"):
        open_session(model)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"source": "OtherExecutionProvider"}, "EPContext"),
        ({"notes": "none"}, "damaged notes"),
        ({"notes": f"{2**64 - 8} 0"}, "cut short"),
        ({"ep_cache_context": "gone.bin"}, "'gone.bin': No such file"),
        ({"ep_cache_context": "."}, "not a file"),
    ],
)
def test_a_damaged_or_foreign_node_is_refused(stored, attributes, cause):
    set_attributes(stored[0], **attributes)
    with pytest.raises(Exception, match=cause):
        open_session(stored[0])


def test_a_node_that_lost_its_residual_is_refused(stored):
    model = onnx.load(stored[0])
    del model.graph.node[0].input[1]
    onnx.save(model, stored[0])
    with pytest.raises(Exception, match="does not fit the node"):
        open_session(stored[0])


def test_a_file_outside_the_folder_is_refused(stored, tmp_path):
    model, context = stored
    outside = context.rename(tmp_path / "stored-beside.bin")
    context.symlink_to(outside)
    for name in (context.name, f"../{outside.name}", outside):
        set_attributes(model, ep_cache_context=name)
        with pytest.raises(Exception, match="lies outside the model's folder"):
            open_session(model)


def test_links_as_in_a_hubs_cache(stored, tmp_path):
    for file in stored:
        (tmp_path / file.name).symlink_to(file)
    assert claims(open_session(tmp_path / "model.onnx")) == ["EPContext"]


def test_a_model_in_bytes_is_told_its_path(stored):
    model = onnx.load(stored[0])
    with pytest.raises(Exception, match=r"ep\.context_file_path must give its path"):
        open_session(model)
    assert claims(open_session(model, configured(file_path=stored[0]))) == ["EPContext"]
