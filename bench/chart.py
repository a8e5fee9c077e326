"""Draw a comparison's tokens per second, from its JSON file."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from bench.engines import ENGINES, OURS
from bench.results import Results, setting

_BLUE, _GREY, _INK = "#0969da", "#afb8c1", "#24292f"
_STYLE: dict[Any, Any] = {
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 8.5,
    "text.color": _INK,
    "ytick.labelcolor": _INK,
    # Text stays text and ids are stable, for a small file whose diffs can be read.
    "svg.fonttype": "none",
    "svg.hashsalt": "chart",
}


def draw_chart(results: Results, path: Path) -> None:
    """A panel for each workload, with each engine at its best, batched or a text at a time.

    int8 gives other answers, so it is drawn only when nothing else ran.
    """
    names = [name for name in results["engines"] if ENGINES[name].precision != "int8"]
    names = names or list(results["engines"])
    workloads = results["workloads"].values()
    with matplotlib.rc_context(_STYLE):
        size = (max(2 + 1.5 * len(workloads), 8), 1.1 + 0.26 * len(names))
        figure = Figure(figsize=size, layout="constrained")
        panels = figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0]
        for panel, workload in zip(panels, workloads, strict=True):
            speeds = [
                max(x["tokens_per_second"] for x in workload["latencies"] if x["engine"] == name)
                for name in names
            ]
            bars = panel.barh(
                [results["engines"][name]["title"] for name in names],
                speeds,
                height=0.7,
                color=[_BLUE if name == OURS else _GREY for name in names],
            )
            panel.bar_label(bars, fmt="{:,.0f}", padding=3)
            two_lines = re.sub(r" (?=\d)", "\n", workload["title"], count=1)
            panel.set_title(two_lines, loc="left", fontsize="medium")
            panel.set(xlim=(0, 1.4 * max(speeds)), xticks=[], frame_on=False)
            panel.tick_params(left=False)
        panels[0].invert_yaxis()
        figure.suptitle(
            "Tokens per second, each engine at its best", x=0.005, ha="left", weight="bold"
        )
        figure.supxlabel(setting(results), x=0.005, ha="left", fontsize="small")
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a file written by bench.compare")
    parser.add_argument("chart", type=Path, help="the .svg or .png file to write")
    arguments = parser.parse_args()
    draw_chart(json.loads(arguments.results.read_text()), arguments.chart)


if __name__ == "__main__":
    main()
