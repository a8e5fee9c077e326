"""What a comparison found, in the form of its JSON file."""

from typing import TypedDict


class EngineResult(TypedDict):
    title: str
    load_seconds: float
    peak_bytes: int
    error: float  # Relative L2 distance of the logits from transformers in fp32.


class Latency(TypedDict):
    engine: str
    one_at_a_time: bool  # Each text went in a call of its own, without padding.
    median: float
    p95: float
    tokens_per_second: float  # Padding does not count.
    seconds: list[float]


class Speedup(TypedDict):
    engine: str
    over: str
    ratio: float  # Of the medians.
    target: float | None


class WorkloadResult(TypedDict):
    title: str
    latencies: list[Latency]
    speedups: list[Speedup]


class Results(TypedDict):
    cpu: str
    back_end: str
    threads: int
    shape: str
    versions: dict[str, str]
    engines: dict[str, EngineResult]
    workloads: dict[str, WorkloadResult]


def label(results: Results, latency: Latency) -> str:
    title = results["engines"][latency["engine"]]["title"]
    return f"{title}, one at a time" if latency["one_at_a_time"] else title


def setting(results: Results) -> str:
    return (
        f"{results['shape']} shape, random weights, {results['threads']} threads of "
        f"{results['cpu']}, {results['back_end']} back end"
    )
