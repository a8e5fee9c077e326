"""Draw latency against throughput, from the results of serve.py."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from bench.chart import STYLE

_COLOURS = ["#0969da", "#bc4c00", "#57606a"]


def draw_curves(models: list[dict[str, Any]], path: Path) -> None:
    """A panel for each model, a line for each server, and a point for each number of clients."""
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(4.5 * len(models), 3.8), layout="constrained")
        panels = figure.subplots(1, len(models), squeeze=False)[0]
        for panel, results in zip(panels, models, strict=True):
            for (title, points), colour in zip(results["curves"].items(), _COLOURS, strict=False):
                rates, medians, tails = ([p[key] for p in points] for key in ("rate", "p50", "p95"))
                panel.plot(rates, medians, "o-", color=colour, markersize=3.5, label=title)
                panel.vlines(rates, medians, tails, color=colour, linewidth=0.7)
                for point in points:
                    panel.annotate(
                        point["clients"],
                        (point["rate"], point["p50"]),
                        (4, -7),
                        textcoords="offset points",
                        color=colour,
                        fontsize="small",
                    )
            panel.set_title(results["title"], loc="left", fontsize="medium", weight="bold")
            panel.set(xlabel="Questions a second", ylabel="Latency, ms", yscale="log")
            panel.set_xlim(0, 1.05 * panel.get_xlim()[1])
            panel.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:,g}")
            panel.yaxis.set_minor_formatter(NullFormatter())
            panel.spines[["top", "right"]].set_visible(False)
            panel.legend(frameon=False, loc="upper right")
        title = "Median latency, with a line up to the 95th percentile, by the number of clients"
        figure.suptitle(title, x=0.005, ha="left", weight="bold")
        figure.supxlabel(models[0]["machine"], x=0.005, ha="left", fontsize="small")
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="what serve.py has written")
    parser.add_argument("chart", type=Path, help="the .svg or .png file to write")
    arguments = parser.parse_args()
    draw_curves([json.loads(path.read_text()) for path in arguments.results], arguments.chart)


if __name__ == "__main__":
    main()
