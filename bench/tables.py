"""Results as Markdown tables, which read well in a terminal and paste into the docs."""

from collections.abc import Iterable, Sequence

from bench.results import Results, label, setting


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Names go in the first column, to the left, and figures in the others, to the right."""
    lines = [header, *rows]
    first, *others = (max(map(len, column)) for column in zip(*lines, strict=True))
    lines.insert(1, ["-" * first, *(":".rjust(width, "-") for width in others)])
    print(f"\n{title}\n")
    for name, *figures in lines:
        cells = [name.ljust(first), *map(str.rjust, figures, others)]
        print(f"| {' | '.join(cells)} |", flush=True)


def print_comparison(results: Results) -> None:
    print(setting(results))
    print_table(
        "Engines",
        ["Engine", "Load, s", "Peak memory, GB", "Error"],
        (
            [
                engine["title"],
                f"{engine['load_seconds']:.2f}",
                f"{engine['peak_bytes'] / 1e9:.2f}",
                f"{engine['error']:.1e}",
            ]
            for engine in results["engines"].values()
        ),
    )
    for workload in results["workloads"].values():
        print_table(
            f"{workload['title']}, {len(workload['latencies'][0]['seconds'])} rounds",
            ["Engine", "Median, ms", "95th percentile, ms", "Tokens/s"],
            (
                [
                    label(results, latency),
                    f"{latency['median'] * 1e3:,.1f}",
                    f"{latency['p95'] * 1e3:,.1f}",
                    f"{latency['tokens_per_second']:,.0f}",
                ]
                for latency in workload["latencies"]
            ),
        )
    speedups = [
        [
            f"{name}: {speedup['engine']} over {speedup['over']}",
            f"{speedup['ratio']:.2f}x",
            _verdict(speedup["ratio"], speedup["target"]),
        ]
        for name, workload in results["workloads"].items()
        for speedup in workload["speedups"]
    ]
    if speedups:
        print_table("Speed-ups", ["Workload", "Ratio", "Target"], speedups)


def _verdict(ratio: float, target: float | None) -> str:
    if target is None:
        return ""
    return f"{target:.2f}x, {'met' if ratio >= target else 'MISSED'}"
