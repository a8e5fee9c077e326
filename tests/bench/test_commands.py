"""Every benchmark starts, and the docs agree with bench/."""

import re
import sys

import pytest

from bench import ROOT
from bench.__main__ import MODULES, main
from bench.peers import report


@pytest.mark.parametrize("name", MODULES)
def test_a_benchmark_starts_and_is_listed(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["bench", name, "--help"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert capsys.readouterr().out.startswith(f"usage: python -m bench {name} ")
    assert re.search(rf"\| `{name}[ `]", (ROOT / "bench/README.md").read_text())


def test_the_pages_hold_the_tables_of_the_stored_results():
    pages, tables = "".join(page.read_text() for page in report.PAGES), report.tables()
    assert all(table in pages for table in tables.values()), "run `python -m bench report --write`"
    assert report.filled(report.filled(pages, dict.fromkeys(tables, "Outdated")), tables) == pages
