"""The examples in README.md and docs/."""

import re
from pathlib import Path

from tools import reference

ROOT = Path(__file__).parents[2]
PAGES = {it.name: it.read_text() for it in [ROOT / "README.md", *sorted(reference.FOLDER.glob("*.md"))]}

_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


def blocks(language):
    """Each with the name of its page."""
    return [
        (page, code)
        for page, text in PAGES.items()
        for kind, code in _FENCED.findall(text)
        if kind == language
    ]


def mentions():
    """The `sublet ...` spans in the prose, each with the name of its page."""
    return [
        (page, span)
        for page, text in PAGES.items()
        for span in re.findall(r"`([^`]+)`", _FENCED.sub("", text))
        if span.startswith("sublet ")
    ]
