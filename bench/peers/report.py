"""Print the tables of the README and docs/performance.md, from bench/results/."""

import argparse
import json
import re
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from bench import ROOT
from bench.harness.tables import print_table, table
from bench.inputs.workloads import QUESTIONS
from bench.peers.engines import OURS, OURS_INT8
from bench.peers.results import (
    FOLDER,
    Lead,
    Results,
    Rounds,
    Wrong,
    lead,
    model_title,
    read_cpu,
    setting,
)

# Virtual machines blur a CPU's name, but not its family and model.
CPU_NAMES = {
    "family 25, model 1)": "AMD Zen 3",
    "family 25, model 17)": "AMD Zen 4",
    "family 26, model 2)": "AMD Zen 5",
    "family 6, model 85)": "Intel Skylake",
    "family 6, model 106)": "Intel Ice Lake",
    "family 6, model 207)": "Intel Emerald Rapids",
}
HEADLINE_CPU = "Intel Emerald Rapids"
PAGES = [ROOT / "README.md", ROOT / "docs" / "performance.md"]
_PLACE = re.compile(r"(?<=<!-- bench report: )(\w+) -->\n.*?(?=<!-- end -->)", re.DOTALL)


def tables() -> dict[str, str]:
    """Each has its caption, and its name marks its place in a page."""
    cpus = [read_cpu(folder) for folder in sorted(FOLDER.iterdir()) if folder.is_dir()]
    headline = next(models for models in cpus if _cpu_title(models[0]) == HEADLINE_CPU)
    return {
        "headline": headline_table(headline),
        "speed": speed_table(headline),
        "cpus": cpus_table([models for models in cpus if models is not headline]),
        "errors": errors_table(headline),
    }


def filled(page: str, tables: dict[str, str]) -> str:
    return _PLACE.sub(lambda place: f"{place[1]} -->\n{tables[place[1]]}\n\n", page)


def headline_table(models: list[Results]) -> str:
    header = ["Model", "A text of 128 tokens takes", "Speed-up on one text", "On a batch"]
    rows = (
        [
            model_title(results),
            f"{_milliseconds(_our_seconds(results, '128'))} ms",
            _on_one_text(results),
            _on_a_batch(results),
        ]
        for results in models
    )
    return f"{_caption(models)}\n\n{table(header, rows)}"


def speed_table(models: list[Results]) -> str:
    header = ["Model", "Work", "Fastest peer", "Its ms", "Our ms", "Speed-up (95% interval)"]
    header += ["Our int8, ms", "Over their int8"]
    rows = (row for results in models for row in _speed_rows(results))
    return f"{_caption(models)}\n\n{table(header, rows, names=3)}"


def cpus_table(cpus: list[list[Results]]) -> str:
    header = ["CPU", "Back end", "Release", "Model", "One text", "A batch", "One text in int8"]
    rows = (
        [
            *(_cpu_title(results), results["back_end"], results["release"], model_title(results)),
            *(_on_one_text(results), _on_a_batch(results), _on_one_text(results, int8=True)),
        ]
        for models in cpus
        for results in models
    )
    return table(header, rows, names=4)


def errors_table(models: list[Results]) -> str:
    def row(results: Results) -> list[str]:
        engines = results["engines"]
        ours = [engines[name] for name in (OURS, OURS_INT8)]
        peers = [x for x in engines.values() if x not in ours]
        int8 = [x["error"] for x in peers if x["precision"] == "int8" and x["error"] is not None]
        leanest = min(x["peak_bytes"] for x in peers if x["precision"] != "int8")
        return [
            model_title(results),
            *(_percent(x["error"]) for x in ours),
            f"{_percent(min(int8))} to {_percent(max(int8))}",
            *(f"{peak / 1e6:,.0f}" for peak in (ours[0]["peak_bytes"], leanest)),
        ]

    header = ["Model", "Our error", "In int8", "The peers' in int8", "Our peak MB"]
    return f"{_caption(models)}\n\n{table([*header, 'The leanest peer'], map(row, models))}"


def print_details(results: Results) -> None:
    """Every engine on every workload, and then our lead."""
    cells: dict[str, dict[str, str]] = {}
    for name, workload in results["workloads"].items():
        for x in workload["timed"]:
            text = f"{_milliseconds(median(x['seconds']))} ({len(x['seconds'])})"
            cells.setdefault(_label(results, x), {})[name] = text
        for wrong in workload["wrong"]:
            text = f"wrong by {_percent(wrong['error'])}"
            cells.setdefault(_label(results, wrong), {})[name] = text
    print(f"\n{model_title(results)} on {setting(results)}")
    print_table(
        "Median ms (rounds). A clearly slower peer plays fewer rounds.",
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
    print(f"\n{speed_table([results])}")


def _speed_rows(results: Results) -> Iterator[list[str]]:
    for name, workload in results["workloads"].items():
        found, int8 = _least_lead(results, name), lead(results, name, int8=True)
        row = [model_title(results), workload["title"], *[""] * 6]
        if found:
            times = map(_milliseconds, (found.peer_seconds, found.our_seconds))
            row[2:6] = [found.peer, *times, str(found.ratio)]
        if int8:
            row[6:] = [_milliseconds(int8.our_seconds), str(int8.ratio)]
        if found or int8:
            yield row


def _least_lead(results: Results, workload: str) -> Lead | None:
    """The peers get a batch padded or unpadded, whichever suits them better."""
    leads = (lead(results, workload, unpadded=unpadded) for unpadded in (False, True))
    return min(filter(None, leads), key=lambda x: x.ratio.median, default=None)


def _on_one_text(results: Results, int8: bool = False) -> str:
    return _span([lead(results, x, int8=int8) for x in results["workloads"] if x.isdigit()])


def _on_a_batch(results: Results) -> str:
    batch = QUESTIONS if QUESTIONS in results["workloads"] else "ragged"
    return _span([_least_lead(results, batch)])


def _our_seconds(results: Results, workload: str) -> float:
    timed = results["workloads"][workload]["timed"]
    return next(median(x["seconds"]) for x in timed if x["engine"] == OURS)


def _caption(models: list[Results]) -> str:
    first = models[0]
    releases = " and ".join(dict.fromkeys(results["release"] for results in models))
    threads = f"{first['threads']} threads of an {_cpu_title(first)}"
    return f"Release {releases}, on {threads} (the `{first['back_end']}` back end):"


def _cpu_title(results: Results) -> str:
    cpu = results["cpu"]
    return next((title for key, title in CPU_NAMES.items() if cpu.endswith(key)), cpu)


def _label(results: Results, contender: Rounds | Wrong) -> str:
    title = results["engines"][contender["engine"]]["title"]
    return f"{title}, unpadded" if contender["unpadded"] else title


def _span(leads: list[Lead | None]) -> str:
    ratios = sorted(x.ratio.median for x in leads if x)
    ends = dict.fromkeys(f"{ratio:.1f}" for ratio in ratios[:1] + ratios[-1:])
    return f"{' to '.join(ends)}x" if ends else ""


def _milliseconds(seconds: float) -> str:
    decimals = (seconds < 0.01) + (seconds < 0.1)
    return f"{seconds * 1e3:,.{decimals}f}"


def _percent(error: float | None) -> str:
    return "NaN" if error is None else f"{error:.{2 if error < 0.01 else 1}%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--details", type=Path, help="print every engine of this one file instead")
    parser.add_argument("--write", action="store_true", help="put the tables into those pages too")
    arguments = parser.parse_args()
    if arguments.details:
        print_details(json.loads(arguments.details.read_text()))
        return
    made = tables()
    print(*made.values(), sep="\n\n")
    if arguments.write:
        for page in PAGES:
            page.write_text(filled(page.read_text(), made))
