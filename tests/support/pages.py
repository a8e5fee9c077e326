"""The pages of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
SNIPPET = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def snippets(page):
    """The language and the code of each."""
    return SNIPPET.findall((ROOT / page).read_text())
