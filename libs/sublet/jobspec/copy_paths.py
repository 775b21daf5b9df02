"""Paths by which a job would reach its original folder, and not its copy, on a node that has both."""

import glob
import json
import os
import sys
import urllib.parse
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from sublet.contracts.jobs import Submission
from sublet.contracts.snapshots import SentFolder
from sublet.files.relative_paths import is_under, joined

_MOST_IMPORTS = 64


def names_the_original(asked: Submission, sent: SentFolder) -> bool:
    return any(_inside(sent, _split(word)[1]) for word in asked.command)


def command_in_copy(asked: Submission, sent: SentFolder, files: Collection[str]) -> tuple[str, ...]:
    """The command, with each absolute path of a sent file or in a kept folder made relative."""
    start = sent.within(asked.cwd) or "."
    kept = {joined(start, it) for it in asked.keep}

    def relative(word: str) -> str:
        flag, value = _split(word)
        if (path := _inside(sent, value)) and (path in files or is_under(path, kept)):
            return f"{flag}./{os.path.relpath(f'/{path}', f'/{start}')}{'/' if value.endswith('/') else ''}"
        return word

    return tuple(map(relative, asked.command))


def imports_of(asked: Submission, sent: SentFolder) -> tuple[str, ...]:
    """The parts of the folder that the job's Python would import from: by PYTHONPATH, or by `pip install -e`."""
    folders = [*asked.env.get("PYTHONPATH", "").split(":")]
    for prefix in _prefixes(asked.env, asked.command[0]):
        for packages in glob.glob(f"{glob.escape(prefix)}/lib/python*/site-packages"):
            folders += _editable_in(packages)
    inside = (sent.within(os.path.realpath(it)) for it in folders if it.startswith("/"))
    return tuple(dict.fromkeys(it for it in inside if it is not None))[:_MOST_IMPORTS]


def _split(word: str) -> tuple[str, str]:
    """`--config=/a/b` has a flag and a value. Any other word is a value."""
    flag, sign, value = word.partition("=")
    return (flag + sign, value) if sign and "/" not in flag else ("", word)


def _inside(sent: SentFolder, value: str) -> str | None:
    if not value.startswith("/"):
        return None
    above, name = os.path.split(os.path.normpath(value))
    return sent.within(os.path.join(os.path.realpath(above), name))


def _prefixes(env: Mapping[str, str], program: str) -> set[str]:
    named = {env.get("VIRTUAL_ENV") or env.get("CONDA_PREFIX") or sys.prefix}
    return named | ({os.path.dirname(os.path.dirname(program))} if "/bin/" in program else set())


def _editable_in(packages: str) -> Iterator[str]:
    """A line of a .pth file names a folder. An installer that uses an import hook instead records the project's."""
    for path in sorted(glob.glob(f"{glob.escape(packages)}/*.pth")):
        with suppress(OSError, ValueError), open(path, encoding="utf-8-sig") as file:
            yield from file.read().splitlines()
    for hook in sorted(glob.glob(f"{glob.escape(packages)}/__editable__.*.pth")):
        record = os.path.basename(hook).removeprefix("__editable__.").removesuffix(".pth")
        with (
            suppress(OSError, ValueError, KeyError),
            open(f"{packages}/{record}.dist-info/direct_url.json") as file,
        ):
            yield urllib.parse.unquote(json.load(file)["url"].removeprefix("file://"))
