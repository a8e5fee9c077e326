"""Print the tables of docs/performance.md and the README, from bench/results/."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from bench import targets
from bench.engines import OURS_INT8
from bench.results import FOLDER, Lead, Results, Rounds, Wrong, lead, model_title, read_cpu, setting
from bench.tables import print_table
from bench.workloads import QUESTIONS

# Virtual machines blur a CPU's name, but not its family and model.
CPU_NAMES = {
    "family 25, model 1)": "AMD Zen 3, AVX2",
    "family 25, model 17)": "AMD Zen 4, AVX-512",
    "family 26, model 2)": "AMD Zen 5, AVX-512",
    "family 6, model 85)": "Intel Skylake, AVX-512 without VNNI",
    "family 6, model 106)": "Intel Ice Lake, AVX-512 with VNNI",
}


def print_details(results: Results) -> None:
    """Every engine on every workload."""
    cells: dict[str, dict[str, str]] = {}
    for name, workload in results["workloads"].items():
        for x in workload["timed"]:
            text = f"{_milliseconds(median(x['seconds']))} ({len(x['seconds'])})"
            cells.setdefault(_label(results, x), {})[name] = text
        for wrong in workload["wrong"]:
            cells.setdefault(_label(results, wrong), {})[name] = "wrong"
    print_table(
        f"{model_title(results)}: median ms (rounds). A clearly slower peer plays fewer rounds.",
        ["Engine", *results["workloads"]],
        ([label, *(row.get(x, "") for x in results["workloads"])] for label, row in cells.items()),
    )
    print_table(
        "Engines",
        ["Engine", "Load, s", "Peak memory, GB", "Error"],
        (
            [
                x["title"],
                f"{x['load_seconds']:.2f}",
                f"{x['peak_bytes'] / 1e9:.2f}",
                _percent(x["error"]),
            ]
            for x in results["engines"].values()
        ),
    )


def print_speed(models: list[Results]) -> None:
    """One CPU's table, and the peers that were wrong."""
    header = ["Model", "Work", "Fastest peer", "Its ms", "Our ms", "Ratio (95% interval)", "Rounds"]
    rows = [row for results in models for row in _speed_rows(results)]
    print_table(f"{setting(models)}.", [*header, "Target"], rows, names=3)
    for results in models:
        faults: dict[str, list[str]] = {}
        for workload in results["workloads"].values():
            for x in workload["wrong"]:
                fault = f"{workload['title']} ({_percent(x['error'])})"
                faults.setdefault(_label(results, x), []).append(fault)
        for label, places in faults.items():
            where = ", ".join(places)
            print(f"\nLeft out for its error on {model_title(results)}: {label}, at {where}.")


def _speed_rows(results: Results) -> Iterator[list[str]]:
    for int8 in (False, True):
        for name, workload in results["workloads"].items():
            for unpadded in (False,) if int8 else (False, True):
                found = lead(results, name, int8=int8, unpadded=unpadded)
                if found is None:
                    continue
                target = targets.target(results["cpu_kind"], results["model"], name)
                yield [
                    model_title(results) + (", int8" if int8 else ""),
                    "The same, which the peer gets unpadded" if unpadded else workload["title"],
                    found.peer,
                    _milliseconds(found.peer_seconds),
                    _milliseconds(found.our_seconds),
                    str(found.ratio),
                    str(found.ratio.rounds),
                    _verdict(found, targets.INT8 if int8 else None if unpadded else target),
                ]


def print_errors(models: list[Results]) -> None:
    """Engines in fp32 have none to speak of, and are there for their memory."""
    titles = {name: x["title"] for results in models for name, x in results["engines"].items()}

    def cell(results: Results, name: str) -> str:
        x = results["engines"].get(name)
        return f"{_percent(x['error'])}, {x['peak_bytes'] / 1e9:.1f}" if x else ""

    print_table(
        "Each engine's error, and its peak memory in GB:",
        ["Engine", *map(model_title, models)],
        ([title, *(cell(results, name) for results in models)] for name, title in titles.items()),
    )


def print_summary(cpus: list[list[Results]]) -> None:
    print_table(
        "Our speed on two cores, over the fastest 16- or 32-bit peer, and in int8 over their int8:",
        [
            "CPU",
            "Model",
            "One text",
            "A padded batch",
            "The same, unpadded for the peers",
            "int8",
            "int8's error: ours, the peers'",
        ],
        (_summary_row(results) for models in cpus for results in models),
        names=2,
    )


def _summary_row(results: Results) -> list[str]:
    lengths = [name for name in results["workloads"] if name.isdigit()]
    batch = QUESTIONS if QUESTIONS in results["workloads"] else "ragged"
    int8 = {name: x["error"] for name, x in results["engines"].items() if x["precision"] == "int8"}
    ours = int8.pop(OURS_INT8, None)
    theirs = sorted(error for error in int8.values() if error is not None)
    errors = " to ".join(dict.fromkeys(map(_percent, theirs[:1] + theirs[-1:])))
    return [
        cpu_title(results),
        f"{model_title(results)}, {lengths[0]} to {int(lengths[-1]):,} tokens",
        _span([lead(results, name) for name in lengths]),
        _span([lead(results, batch)]),
        _span([lead(results, batch, unpadded=True)]),
        _span([lead(results, name, int8=True) for name in lengths]),
        f"{_percent(ours)}, {errors}" if ours and errors else "",
    ]


def cpu_title(results: Results) -> str:
    cpu = results["cpu"]
    return next((title for key, title in CPU_NAMES.items() if cpu.endswith(key)), cpu)


def _label(results: Results, contender: Rounds | Wrong) -> str:
    title = results["engines"][contender["engine"]]["title"]
    return f"{title}, unpadded" if contender["unpadded"] else title


def _span(leads: list[Lead | None]) -> str:
    ratios = sorted(x.ratio.median for x in leads if x)
    ends = dict.fromkeys(f"{ratio:.1f}" for ratio in ratios[:1] + ratios[-1:])
    return f"{' to '.join(ends)}x" if ends else ""


def _verdict(found: Lead, target: float | None) -> str:
    if target is None:
        return ""
    return f"{target:g}x, {'met' if found.ratio.median >= target else 'missed'}"


def _milliseconds(seconds: float) -> str:
    decimals = (seconds < 0.01) + (seconds < 0.1)
    return f"{seconds * 1e3:,.{decimals}f}"


def _percent(error: float | None) -> str:
    return "NaN" if error is None else f"{error:.{2 if error < 0.01 else 1}%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--details", type=Path, help="print every engine of this one file instead")
    details = parser.parse_args().details
    if details:
        print_details(json.loads(details.read_text()))
        return
    cpus = [read_cpu(folder) for folder in sorted(FOLDER.iterdir()) if folder.is_dir()]
    for models in cpus:
        print(f"\n### {cpu_title(models[0])}")
        print_speed(models)
        print_errors(models)
    print_summary(cpus)


if __name__ == "__main__":
    main()
