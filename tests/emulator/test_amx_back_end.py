"""The other folders' tests, run again on the shipped library's tile instructions."""

import pytest

from onnxruntime_ep_amx.running.runtime import available_isas
from tests.emulator.host import counts

pytestmark = pytest.mark.skipif(
    "amx" in available_isas(), reason="those tests run on the hardware, through the `isa` fixture"
)

ONE_MODEL = "tests/models/test_accuracy.py::test_logits[amx-qwen3]"
# In one process, as each spends ten seconds on importing torch.
TESTS = [
    "tests/operators",
    "tests/load",
    "tests/models/test_accuracy.py",
    "tests/models/test_invariance.py",
    "tests/models/test_smollm2.py::test_no_further_from_fp32_than_pytorch_in_bf16[amx-smollm2]",
    "tests/models/test_smollm2.py::test_int8",
    "tests/generation/test_engine.py::test_decoded_logits_are_the_bits_of_a_prefill",
]


def run_tests(python, *arguments):
    # pytest's fault handler would take SIGILL away from the emulator.
    plugins = ["-p", "no:faulthandler", "-p", "no:cacheprovider", "-p", "tests.emulator.plugin"]
    # The emulator's last words go to file descriptor 2, which the default capture would hide.
    return python("-m", "pytest", "-q", "--tb=short", "--capture=sys", *plugins, *arguments)


def test_they_pass(python):
    process = run_tests(python, "-rp", *TESTS)
    assert process.returncode == 0, process.stdout
    assert [each for each in TESTS if f"PASSED {each}" not in process.stdout] == []
    assert counts(process)["multiplies"] > 10_000


@pytest.mark.parametrize(
    ("mistake", "failure"),
    [
        ("layout", "assert relative_error("),
        ("small tiles", "assert relative_error("),
        ("short tiles", "#UD: the tiles' shapes do not fit a product"),
    ],
)
def test_they_find_a_mistake(python, mistake, failure):
    process = run_tests(python, ONE_MODEL, "--mistake", mistake)
    assert process.returncode != 0 and failure in process.stdout, process.stdout
