"""The examples in README.md and docs/."""

import re
import tomllib
from pathlib import Path

from sublet.config import load
from sublet.jobspec import job_file
from sublet_policy.inputs import policy_file

ROOT = Path(__file__).parents[2]
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


def read_pages(root):
    """The text of each page of the manual under this folder, by its file's name."""
    return {it.name: it.read_text() for it in [root / "README.md", *sorted(root.glob("docs/*.md"))]}


PAGES = read_pages(ROOT)


def blocks(language, pages=PAGES):
    """The fenced blocks in this language, each with the name of its page."""
    return [
        (page, code)
        for page, text in pages.items()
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


def load_toml_blocks(pages, folder):
    """Load each TOML block as the kind of file that it is. Returns the functions that loaded any."""
    (folder / "rates.txt").write_text("0.1\n")
    file, used = folder / "example.toml", set()
    for _, code in blocks("toml", pages):
        file.write_text(code)
        keys = tomllib.loads(code)
        is_policy = isinstance(keys.get("policy"), list)  # [policy] is a section of the settings
        loader = job_file.read if "command" in keys else policy_file.read if is_policy else load.load
        loader(file)
        used.add(loader)
    return used
