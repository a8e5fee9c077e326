"""Markdown tables, which read well in a terminal and paste into the docs."""

from collections.abc import Iterable, Sequence


def print_table(
    title: str, header: Sequence[str], rows: Iterable[Sequence[str]], names: int = 1
) -> None:
    """The first `names` columns go to the left, and the others, with figures, to the right."""
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * w if i < names else ":".rjust(w, "-") for i, w in enumerate(widths)])
    print(f"\n{title}\n")
    for line in lines:
        cells = [
            *map(str.ljust, line[:names], widths),
            *map(str.rjust, line[names:], widths[names:]),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
