"""Markdown tables, which read well in a terminal and paste into the docs."""

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]], names: int = 1) -> str:
    """The first `names` columns go to the left, and the others, with figures, to the right."""
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * w if i < names else ":".rjust(w, "-") for i, w in enumerate(widths)])
    padded = (
        [*map(str.ljust, line[:names], widths), *map(str.rjust, line[names:], widths[names:])]
        for line in lines
    )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)


def print_table(
    title: str, header: Sequence[str], rows: Iterable[Sequence[str]], names: int = 1
) -> None:
    print(f"\n{title}\n\n{table(header, rows, names)}", flush=True)
