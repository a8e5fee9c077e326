"""The provider's options, given with its device or with its name."""

import json

import numpy as np
import onnxruntime as ort
import pytest

import onnxruntime_ep_amx as amx
from tests.provider.graphs import OUTPUTS, claims, make_model, open_session, weights
from tests.support.reference import padded, random_rows

PROVIDER = "AmxExecutionProvider"
MODEL = make_model("y = MatMul(x, w)", w=weights())


def by_device(model, provider_options):
    return open_session(model, amx.session_options(provider_options))


def by_name(model, provider_options, operators=True):
    amx.session_options()  # This registers the library.
    if PROVIDER not in ort.get_available_providers():
        pytest.skip("this ONNX Runtime does not know a plugin by its name")
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if operators:
        options.register_custom_ops_library(amx.get_library_path())
    source = model.SerializeToString() if model is MODEL else model
    providers = [(PROVIDER, provider_options), "CPUExecutionProvider"]
    return ort.InferenceSession(source, options, providers, enable_fallback=False)


both_ways = pytest.mark.parametrize("open_with", [by_device, by_name])


@both_ways
def test_each_session_has_its_own_back_end(exported, monkeypatch, open_with):
    model, inputs = exported("classifier").folder / "model.onnx", padded(random_rows([33, 12]))
    best = amx.available_isas()[0]
    monkeypatch.setenv("ORT_AMX_ISA", "mmx")  # The option comes first.
    sessions = {isa: open_with(model, {"isa": isa}) for isa in (best, "portable")}
    results = set()
    for isa, session in sessions.items():
        monkeypatch.setenv("ORT_AMX_ISA", isa)
        (logits,) = session.run(None, inputs)
        np.testing.assert_array_equal(logits, open_session(model).run(None, inputs)[0])
        results.add(logits.tobytes())
    assert len(results) == len(sessions)


@both_ways
@pytest.mark.parametrize(("variable", "option"), [("", "1"), ("", True), ("1", "0")])
def test_small_models(outruns_stock, monkeypatch, open_with, variable, option):
    monkeypatch.setenv("ORT_AMX_SMALL_MODELS", variable)
    assert claims(open_with(MODEL, {"small_models": option})) == ([] if variable else ["MatMul"])


@both_ways
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"small_model": "1"}, "there is no option 'small_model'; the options are isa, small"),
        ({"small_models": "maybe"}, "small_models must be 0 or 1, not 'maybe'"),
        ({"isa": "mmx"}, "the option isa must be amx, .* not 'mmx'"),
        ({"decisions_file": "."}, "cannot write the decisions_file"),
    ],
)
def test_a_bad_option_is_refused(open_with, options, cause):
    with pytest.raises(Exception, match=cause):
        open_with(MODEL, options)


def test_the_name_alone_does_not_bring_the_operators(exported):
    """The manual says so. This fails once ONNX Runtime lifts the limit."""
    with pytest.raises(Exception, match=r"onnxruntime_ep_amx:\w+\(-1\) is not a registered"):
        by_name(exported("classifier").folder / "model.onnx", {}, operators=False)


def test_decisions_are_json_whatever_a_node_is_called(outruns_stock, tmp_path):
    model = make_model("p = MatMul(x, w) y = MatMul(p, h)", w=weights(), h=weights(OUTPUTS, 3))
    model.graph.node[0].name = name = 'a "b"\\\n\x1b é'
    by_device(model, {"decisions_file": tmp_path / "decisions"})
    took, left = map(json.loads, (tmp_path / "decisions").read_bytes().splitlines())
    assert took == {"node": name, "operator": "MatMul", "taken": True, "reason": "constant weights"}
    assert (left["taken"], "under 256" in left["reason"]) == (False, True)
