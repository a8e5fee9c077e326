"""Every link between the pages leads to a file, and to a heading in it."""

import re

import pytest

from tests.support.pages import ROOT, SNIPPET

PAGES = sorted(page for folder in (".", "docs", "bench") for page in (ROOT / folder).glob("*.md"))


def prose(page):
    return SNIPPET.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    file, _, anchor = link.partition("#")
    target = page.parent / (file or page.name)
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_readme_lists_every_page():
    readme = prose(ROOT / "README.md")
    assert [x.name for x in (ROOT / "docs").glob("*.md") if f"(docs/{x.name})" not in readme] == []
