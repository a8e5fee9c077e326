"""Every benchmark starts, and its README names it."""

import re
import sys

import pytest

from bench import ROOT
from bench.__main__ import MODULES, main


@pytest.mark.parametrize("name", MODULES)
def test_a_benchmark_starts_and_is_listed(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["bench", name, "--help"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert capsys.readouterr().out.startswith(f"usage: python -m bench {name} ")
    assert re.search(rf"\| `{name}[ `]", (ROOT / "bench/README.md").read_text())
