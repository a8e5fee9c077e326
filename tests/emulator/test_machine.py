"""A CPU with AMX, and a system or a process that gets in its way."""

import errno

import pytest

from onnxruntime_ep_amx.running.runtime import available_isas
from onnxruntime_ep_amx.stored.folder import MODEL_FILE
from tests.emulator.host import counts

PRELUDE = """
import ctypes, os, sys
import numpy as np, onnxruntime as ort, onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.cli.info import info

def open_model():
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.register_custom_ops_library(amx.get_library_path())
    session, ids = ort.InferenceSession(sys.argv[1], options), np.arange(3, 73).reshape(2, 35)
    return lambda: session.run(None, {"input_ids": ids, "attention_mask": ids**0})[0].tobytes()
"""
SMALL_SIGNAL_STACK = """
stack = ctypes.create_string_buffer(8192)
description = (ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack))
assert ctypes.CDLL(None).sigaltstack(description, None) == 0
"""
NEXT_BEST = next(name for name in available_isas() if name != "amx")


@pytest.fixture
def run(python, exported):
    model = exported("classifier").folder / MODEL_FILE

    def run(code, *arguments, **variables):
        variables = {"ORT_AMX_ISA": ""} | variables
        return python("-c", PRELUDE + code, model, *arguments, **variables)

    return run


def test_amx_is_chosen_when_it_is_granted(run):
    process = run("info(); open_model()()")
    assert process.returncode == 0 and "Back end: amx\n" in process.stdout, process.stdout
    assert counts(process)["multiplies"] > 0 or "amx" in available_isas()


@pytest.mark.parametrize(
    ("setup", "variables", "reason"),
    [
        ("", {"AMX_EMULATOR_REFUSAL": str(errno.EPERM)}, "(arch_prctl: Operation not permitted)"),
        ("", {"AMX_EMULATOR_REFUSAL": str(errno.EINVAL)}, "(arch_prctl: Invalid argument)"),
        (SMALL_SIGNAL_STACK, {}, "a thread's signal stack is too small"),
    ],
    ids=["sandbox", "old kernel", "small signal stack"],
)
def test_the_next_back_end_runs_when_it_is_refused(run, setup, variables, reason):
    code = f"""
info()
chosen = open_model()()
os.environ["ORT_AMX_ISA"] = "{NEXT_BEST}"
assert chosen == open_model()()
"""
    process = run(setup + code, **variables)
    assert process.returncode == 0 and not counts(process), process.stdout
    assert f"Back end: {NEXT_BEST}\n" in process.stdout
    explanations = [line for line in process.stdout.splitlines() if reason in line]
    assert sum("unavailable" in line for line in explanations) == 1
    warning = f"onnxruntime-ep-amx: running {NEXT_BEST} and not amx"  # in the session's log
    assert sum(warning in line for line in explanations) == 1


def test_forcing_amx_is_an_error_when_it_is_refused(run):
    process = run("open_model()", ORT_AMX_ISA="amx", AMX_EMULATOR_REFUSAL=str(errno.EPERM))
    assert process.returncode == 1 and "ORT_AMX_ISA asks for amx, but the kernel" in process.stdout


def test_another_library_on_our_thread_keeps_its_tile_configuration(run, instructions):
    code = """
from tests.emulator.tiles import config
unit, logits = ctypes.CDLL(sys.argv[2]), open_model()
expected = logits()
theirs, found = config(rows=[8] * 8, row_bytes=[32] * 8), ctypes.create_string_buffer(64)
unit.configure(theirs)
assert logits() == expected
unit.store_configuration(found)
assert found.raw == theirs
unit.multiply_bf16(*(ctypes.create_string_buffer(1024) for _ in range(3)))
unit.release()
assert logits() == expected
unit.store_configuration(found)
assert found.raw == bytes(64)
"""
    process = run(code, instructions, ORT_AMX_ISA="amx")
    assert process.returncode == 0, process.stdout
