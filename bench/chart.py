"""Draw our lead over the fastest peer, from one CPU's results."""

import argparse
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from bench.ratios import Ratio
from bench.results import Results, lead, model_title, read_cpu, setting

_BLUE, _INK = "#54aeff", "#24292f"
STYLE: dict[Any, Any] = {
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 8.5,
    "text.color": _INK,
    "ytick.labelcolor": _INK,
    # Text stays text and ids are stable, for a small file whose diffs can be read.
    "svg.fonttype": "none",
    "svg.hashsalt": "chart",
}


def draw_chart(models: list[Results], path: Path) -> None:
    """A panel for each model, and a bar for each workload, with its confidence interval."""
    bars = [_ratios(results) for results in models]
    columns = min(2, len(models))
    rows = -(-len(models) // columns)
    longest = max(ratio.high for ratios in bars for ratio in ratios.values())
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9, 0.7 + 1.9 * rows), layout="constrained")
        for index, (results, ratios) in enumerate(zip(models, bars, strict=True)):
            panel = figure.add_subplot(rows, columns, index + 1)
            medians = [x.median for x in ratios.values()]
            below = [x.median - x.low for x in ratios.values()]
            above = [x.high - x.median for x in ratios.values()]
            drawn = panel.barh(
                list(ratios), medians, 0.7, xerr=[below, above], color=_BLUE, error_kw={"lw": 0.8}
            )
            panel.bar_label(drawn, [f"{x:.2f}x" for x in medians], padding=3)
            panel.axvline(1, color=_INK, linewidth=0.6, linestyle=":")
            panel.set_title(model_title(results), loc="left", fontsize="medium", weight="bold")
            panel.set(xlim=(0, 1.2 * longest), xticks=[], frame_on=False)
            panel.tick_params(left=False)
            panel.invert_yaxis()
        title = "Speed over the fastest 16- or 32-bit peer, which is the dotted line"
        figure.suptitle(title, x=0.005, ha="left", weight="bold")
        figure.supxlabel(setting(models), x=0.005, ha="left", fontsize="small")
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _ratios(results: Results) -> dict[str, Ratio]:
    return {
        "The same, unpadded for the peers" if unpadded else workload["title"]: found.ratio
        for name, workload in results["workloads"].items()
        for unpadded in (False, True)
        if (found := lead(results, name, unpadded=unpadded))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a CPU's folder in bench/results/")
    parser.add_argument("chart", type=Path, help="the .svg or .png file to write")
    arguments = parser.parse_args()
    models = read_cpu(arguments.results)
    if not models:
        parser.error(f"{arguments.results} holds no results")
    draw_chart(models, arguments.chart)


if __name__ == "__main__":
    main()
