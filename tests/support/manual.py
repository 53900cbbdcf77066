"""Reads the manual's pages: their code blocks, their spans of code, their links and their headings."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]

_FENCED = re.compile(r"^```(.*)\n((?s:.*?))^```$", re.MULTILINE)
_SPAN = re.compile(r"`([^`]+)`")


class Block(NamedTuple):
    kind: str  # what follows the opening fence
    text: str
    line: int


def blocks(page):
    text = page.read_text()
    return [Block(found[1], found[2], text.count("\n", 0, found.start(2)) + 1) for found in _FENCED.finditer(text)]


def _prose(page):
    return _FENCED.sub("", page.read_text())


def spans(page):
    return [" ".join(span.split()) for span in _SPAN.findall(_prose(page))]


def links(page):
    return re.findall(r"\]\(([^)\s]+)\)", _SPAN.sub("", _prose(page)))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", _prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
