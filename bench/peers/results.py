"""What a comparison found on one model, as its JSON file holds it, and the ratios in that."""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import TypedDict

from bench import ROOT
from bench.harness.ratios import Ratio
from bench.inputs.models import TITLES
from bench.peers.engines import OURS, OURS_INT8

FOLDER = ROOT / "bench" / "results"  # It has a folder for each CPU, with a file for each model.


class EngineResult(TypedDict):
    title: str
    precision: str
    load_seconds: float
    peak_bytes: int
    error: float | None  # Relative L2 distance from transformers in fp32. None stands for NaN.


class Rounds(TypedDict):
    engine: str
    unpadded: bool  # Texts of different lengths went in different calls.
    seconds: list[float]  # Fewer, if it was clearly slower than another of its kind.


class Wrong(TypedDict):
    engine: str
    unpadded: bool
    error: float | None


class WorkloadResult(TypedDict):
    title: str
    timed: list[Rounds]
    wrong: list[Wrong]


class Results(TypedDict):
    model: str
    cpu: str
    back_end: str
    threads: int
    release: str
    versions: dict[str, str]
    engines: dict[str, EngineResult]
    workloads: dict[str, WorkloadResult]


@dataclass(frozen=True)
class Lead:
    """Us against the fastest peer of one kind."""

    our_seconds: float
    peer: str
    peer_seconds: float
    ratio: Ratio


def lead(
    results: Results, workload: str, *, int8: bool = False, unpadded: bool = False
) -> Lead | None:
    """The fastest is the one that we lead by least, of those that were timed to the end."""
    timed = results["workloads"][workload]["timed"] if workload in results["workloads"] else []
    ours = next((x["seconds"] for x in timed if x["engine"] == (OURS_INT8 if int8 else OURS)), None)
    peers = [
        x
        for x in timed
        if x["engine"] not in (OURS, OURS_INT8)
        and x["unpadded"] == unpadded
        and (results["engines"][x["engine"]]["precision"] == "int8") == int8
    ]
    if not ours or not peers:
        return None
    peer = min(peers, key=lambda x: (-len(x["seconds"]), Ratio.of(x["seconds"], ours).median))
    title = results["engines"][peer["engine"]]["title"] + (", unpadded" if unpadded else "")
    theirs = peer["seconds"]
    return Lead(median(ours[: len(theirs)]), title, median(theirs), Ratio.of(theirs, ours))


def read_cpu(folder: Path) -> list[Results]:
    """One CPU's results, from the smallest model to the largest."""
    paths = (folder / f"{model}.json" for model in TITLES)
    return [json.loads(path.read_text()) for path in paths if path.exists()]


def write(results: Results, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1, allow_nan=False) + "\n")


def model_title(results: Results) -> str:
    return TITLES.get(results["model"], results["model"])


def setting(results: Results) -> str:
    threads = f"{results['threads']} threads of {results['cpu']}"
    return f"{threads}, {results['back_end']} back end, release {results['release']}"
