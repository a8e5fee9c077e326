"""Sample where both threads' time goes on one of the models. It needs Linux's `perf`.

All but the GEMM micro-kernels and attention counts as the rest: so do the epilogues and the
encoding, which the GEMM benchmark counts as part of a GEMM.
"""

import argparse
import os
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime as ort

from bench import ROOT
from bench.harness import machine
from bench.harness.tables import print_table
from bench.inputs.models import FULL_SIZE, TITLES, Models
from bench.inputs.workloads import Texts, Workload, workloads_for
from onnxruntime_ep_amx import _native

# The installed library has lost its symbols.
LIBRARY = ROOT / "build" / "editable" / "ep_plugin" / "libonnxruntime_ep_amx.so"
GEMM = "GEMM micro-kernels, with converting the weights"
ATTENTION = "Attention"
# A mangled symbol belongs to the first part that matches it. A number is the length of a name.
PARTS = {
    "Epilogues: scales, residual, activation, head norms, rotary embedding": "10EpilogueOf",
    ATTENTION: r"^(?!.*GroupRun).*([Aa]ttention|RelativeScores|ChannelBalance|PageWriter|_slots)",
    "Norms and encoding the activations": r"prepare_rows|\dencode|hadamard|3dot|norm_row",
    GEMM: r"^(?!.*GemmOf).*(multiply|stream_|5stage|expand_int4)",
    "Handing out tasks, and waiting for the other threads": r"GemmWorker|GemmOf|Crew|Leader",
    "ONNX Runtime and all else": "",
}


def sample(work: Callable[[], object], seconds: int) -> Counter[str]:
    """Repeat `work` under perf, and count the samples in each part."""
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "perf.data")
        record = ["perf", "record", "--quiet", "--no-buildid-cache", "-F", "500", "-o", str(data)]
        with subprocess.Popen([*record, "-p", str(os.getpid()), "sleep", str(seconds)]) as perf:
            while perf.poll() is None:
                work()
        if perf.returncode != 0:
            raise SystemExit("perf could not record: see /proc/sys/kernel/perf_event_paranoid.")
        script = ["perf", "script", "-i", str(data), "-F", "ip,sym", "--no-demangle"]
        symbols = subprocess.run(script, check=True, capture_output=True, text=True).stdout
    return Counter(
        next(part for part, pattern in PARTS.items() if re.search(pattern, symbol))
        for symbol in symbols.splitlines()
    )


def shares(
    session: ort.InferenceSession, workload: Workload, texts: Texts, seconds: int
) -> dict[str, float]:
    random = np.random.default_rng(0)

    inputs = [value.name for value in session.get_inputs()]

    def run() -> None:
        batch = workload.draw(random, texts)
        session.run(None, {name: batch.get(name, 0 * batch["input_ids"]) for name in inputs})

    run()
    samples = sample(run, seconds)
    share = {part: samples[part] / samples.total() for part in (GEMM, ATTENTION, *PARTS)}
    return share | {"The rest, together": 1 - share[GEMM] - share[ATTENTION]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=TITLES, default=FULL_SIZE)
    parser.add_argument("--questions", type=Path, help="a CSV, for an encoder's batch of questions")
    parser.add_argument("--workloads", nargs="+", default=["32", "128", "512"])
    parser.add_argument("--library", type=Path, default=LIBRARY, help="one that has its symbols")
    parser.add_argument("--weights", choices=["bf16", "int8"], default="bf16")
    parser.add_argument("--seconds", type=int, default=20, help="for each workload")
    args = parser.parse_args()
    if not shutil.which("perf"):
        parser.error("perf is not installed; on Debian it is the package linux-perf")

    if not args.library.is_file():
        parser.error(f"there is no file {args.library}")
    models = Models(args.model, questions=args.questions)
    texts = models.texts()
    workloads = workloads_for(texts, models.is_encoder)
    if not set(args.workloads) <= set(workloads):
        parser.error(f"the workloads here are {', '.join(workloads)}")

    machine.pin_to_cores()
    options = ort.SessionOptions()
    options.intra_op_num_threads = machine.THREADS
    options.register_custom_ops_library(str(args.library))
    session = ort.InferenceSession(models.our_graph(args.weights), options)
    columns = [shares(session, workloads[name], texts, args.seconds) for name in args.workloads]
    print_table(
        f"{TITLES[args.model]} on {machine.cpu_name()}, {_native.selected_isa()} back end, "
        f"{args.weights} weights",
        ["Share of the time", *args.workloads],
        ([part, *(f"{column[part]:.1%}" for column in columns)] for part in columns[0]),
    )
