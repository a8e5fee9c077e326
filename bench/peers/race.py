"""One workload: check each engine's answer, and then time those that are right."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from bench.harness.ratios import Ratio
from bench.harness.timing import Timing, calls_in_a_turn, interleave
from bench.inputs.workloads import Batch, Workload, without_padding
from bench.peers.engines import OURS, OURS_INT8, Output
from bench.peers.results import Rounds, WorkloadResult, Wrong
from bench.peers.worker import Request, Worker
from onnxruntime_ep_amx.messages import log

# The relative error that still counts as the same model. fp32 differs only in the order of its
# sums. On real weights, one token in a hundred is off by 0.05 in PyTorch's bf16, and by 0.22 in
# int8 with a scale for each row. 4 bits lose more still. Unrelated logits are about 1.4 apart.
TOLERANCE = {"fp32": 1e-3, "bf16": 0.05, "int8": 0.25, "int4": 0.6}
# A call this long hides the cost of a new shape, so its check serves as the first round.
NO_WARM_UP_SECONDS = 0.5
CLOSE_TO_THE_BEST = 0.1


@dataclass(frozen=True)
class Limits:
    rounds: int  # The fewest.
    seconds: float  # After these, no further round is played for the sake of precision.


class Contender(NamedTuple):
    engine: str
    unpadded: bool = False

    @property
    def is_ours(self) -> bool:
        return self.engine in (OURS, OURS_INT8)

    def request(self, batch: Batch) -> Request:
        return without_padding(batch) if self.unpadded else [batch]


def race(
    workers: Mapping[str, Worker],
    workload: Workload,
    check: tuple[Batch, Output],
    draw: Callable[[], Batch],
    limits: Limits,
) -> WorkloadResult:
    """`check` is a batch with its reference output."""
    contenders = [Contender(name) for name in workers]
    if workload.is_padded:
        contenders += [Contender(x.engine, unpadded=True) for x in contenders if not x.is_ours]
    first_seconds, wrong = _check(workers, contenders, workload, *check)

    def turn(contender: Contender, batches: list[Batch]) -> float:
        return workers[contender.engine].time([contender.request(batch) for batch in batches])

    fastest = min(first_seconds.values(), default=math.inf)
    is_long = fastest > NO_WARM_UP_SECONDS
    if not is_long:
        fastest = turn(min(first_seconds, key=first_seconds.__getitem__), [draw()])
    timings = interleave(
        {contender: partial(turn, contender) for contender in first_seconds},
        lambda: [draw() for _ in range(calls_in_a_turn(fastest))],
        rounds=limits.rounds,
        seconds=limits.seconds,
        referee=who_plays_on,
        first_round=first_seconds if is_long else None,
    )
    timed = [
        Rounds(engine=x.engine, unpadded=x.unpadded, seconds=[float(f"{s:.4g}") for s in t.seconds])
        for x, t in timings.items()
    ]
    return WorkloadResult(title=workload.title, timed=timed, wrong=wrong)


def who_plays_on(timings: Mapping[Contender, Timing]) -> list[Contender]:
    """Us, and the peers that may yet be the fastest of a kind whose ratio is not yet precise."""
    ours = [x for x in timings if x.is_ours]
    kinds = defaultdict(list)
    for contender in timings:
        if not contender.is_ours:
            kinds[contender.unpadded].append(contender)

    peers = []
    for kind in kinds.values():
        base = timings[(ours or kind)[0]].seconds
        ratios = {x: Ratio.of(timings[x].seconds, base) for x in kind}
        best = min(kind, key=lambda x: ratios[x].median)
        if not (ours and ratios[best].is_precise):
            peers += [x for x in kind if not _is_clearly_slower(timings[x], timings[best])]
    return ours + peers if peers or not kinds else []


def _is_clearly_slower(timing: Timing, best: Timing) -> bool:
    """Twice as slow in one round, 1.5 times in two, and so on, until it is 1.1 times in ten."""
    ratio = Ratio.of(timing.seconds, best.seconds)
    return ratio.median > 1 + max(1 / ratio.rounds, CLOSE_TO_THE_BEST)


def _check(
    workers: Mapping[str, Worker],
    contenders: list[Contender],
    workload: Workload,
    batch: Batch,
    expected: Output,
) -> tuple[dict[Contender, float], list[Wrong]]:
    """The seconds that each right contender took, and the wrong ones. We must be right."""
    right, wrong = {}, []
    for contender in contenders:
        worker = workers[contender.engine]
        output, seconds = worker.run(contender.request(batch))
        error, allowed = relative_error(output, expected), TOLERANCE[worker.engine.precision]
        if error is not None and error <= allowed:
            right[contender] = seconds
            continue
        message = (
            f"{worker.title} disagrees with transformers in fp32 on {workload.title}: its relative "
            f"error is {error or math.nan:.2g}, and {allowed} is allowed."
        )
        if contender.is_ours:
            raise SystemExit(message)
        log.warning(f"{message} It is left out there.")
        wrong.append(Wrong(engine=contender.engine, unpadded=contender.unpadded, error=error))
    return right, wrong


def errors_against(reference: str, outputs: Mapping[str, Output], ours: str) -> dict[str, float]:
    """Each library's. The run ends unless we agree as bf16 does, and the others as fp32 does."""
    errors = {}
    for name, output in outputs.items():
        error = relative_error(output, outputs[reference])
        if error is None or error > TOLERANCE["bf16" if name == ours else "fp32"]:
            raise SystemExit(f"{name} disagrees with {reference}: its relative error is {error}.")
        errors[name] = error
    return errors


def relative_error(output: Output, expected: Output) -> float | None:
    """None if the output is not finite."""
    error = float(np.linalg.norm(output - expected) / np.linalg.norm(expected))
    return error if math.isfinite(error) else None
