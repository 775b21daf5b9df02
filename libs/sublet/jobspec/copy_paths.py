"""Paths by which a job would reach its original folder, and not its copy, on a node that has both."""

import glob
import json
import os
import shutil
import sys
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, product

from msgspec.structs import replace

from sublet.contracts.jobs import Submission
from sublet.contracts.shell import FOLDER_LISTS
from sublet.contracts.snapshots import Entry, SentFolder
from sublet.files.relative_paths import is_under, joined, last_name
from sublet.jobspec import arrays, placeholders

_MOST_IMPORTS = 64


def may_name_the_original(asked: Submission, sent: SentFolder) -> bool:
    """Whether `in_copy` could change anything, and so needs the list of what was sent."""
    words = (_program(asked), *asked.command[1:])
    return any(_inside(sent, _split(it)[1]) for it in words) or any(
        _split(it)[1].startswith("/") for it in chain(_lines(asked), *(asked.grid or {}).values())
    )


def in_copy(asked: Submission, sent: SentFolder, entries: Mapping[str, Entry]) -> Submission:
    """Make relative each absolute path of a sent file, in the command, a grid or an array's lines.

    So is a path of the command's that lies in a kept folder, and a sent program that it finds on PATH.
    """
    start, grid = sent.within(asked.cwd) or ".", asked.grid or {}
    kept = {joined(start, it) for it in asked.keep}
    files = {path for path, it in entries.items() if it.kind == "file"}
    links = (path for path, it in entries.items() if it.kind == "link")
    files |= {it for it in links if sent.within(os.path.realpath(f"{sent.folder}/{it}")) in files}
    last_names = set(map(last_name, files))

    def is_sent(path: str) -> bool:
        names = [it for it in dict.fromkeys(placeholders.names_in([path])) if it in grid]
        each = (dict(zip(names, it, strict=True)) for it in product(*map(grid.__getitem__, names)))
        texts = placeholders.Texts([path], {}, ())
        return all(os.path.normpath(texts.filled(placeholders.PLAIN, it).command[0]) in files for it in each)

    def relative(word: str) -> str | None:
        flag, value = _split(word)
        if (path := _inside(sent, value)) and (is_sent(path) or is_under(path, kept)):
            return f"{flag}./{os.path.relpath(f'/{path}', f'/{start}')}{'/' if value.endswith('/') else ''}"
        return None

    def values(given: Iterable[str]) -> tuple[str, ...]:
        # There may be a million, on a slow filesystem, so only those with a sent file's name are looked up.
        return tuple((last_name(it) in last_names and relative(it)) or it for it in given)

    program, *arguments = asked.command
    lines = tuple(_lines(asked))
    return replace(
        asked,
        command=(relative(_program(asked)) or program, *(relative(it) or it for it in arguments)),
        grid=asked.grid and {name: values(it) for name, it in grid.items()},
        packed_lines=asked.packed_lines if (new := values(lines)) == lines else arrays.pack(new),
    )


def search_paths(asked: Submission, sent: SentFolder) -> dict[str, str]:
    """The job's variables. An entry that reaches the folder by a link gets its real path too, which a node can tell."""

    def spellings(entry: str) -> tuple[str, ...]:
        is_by_a_link = entry.startswith("/") and sent.within(entry) is None
        real = os.path.realpath(entry) if is_by_a_link else entry
        return (real, entry) if is_by_a_link and sent.within(real) is not None else (entry,)

    return asked.env | {
        name: ":".join(it for entry in asked.env[name].split(":") for it in spellings(entry))
        for name in asked.env.keys() & FOLDER_LISTS
    }


def imports_of(asked: Submission, sent: SentFolder) -> tuple[str, ...]:
    """The parts of the folder that the job's Python would import from: by PYTHONPATH, or by `pip install -e`."""
    folders = [*asked.env.get("PYTHONPATH", "").split(":")]
    for prefix in _prefixes(asked.env, asked.command[0]):
        for packages in glob.glob(f"{glob.escape(prefix)}/lib/python*/site-packages"):
            folders += _editable_in(packages)
    inside = (sent.within(os.path.realpath(it)) for it in folders if it.startswith("/"))
    return tuple(dict.fromkeys(it for it in inside if it is not None))[:_MOST_IMPORTS]


def _program(asked: Submission) -> str:
    """The command's first word, or where the job's PATH leads for it on this machine."""
    name = asked.command[0]
    return name if "/" in name else shutil.which(name, path=asked.env.get("PATH", "")) or name


def _lines(asked: Submission) -> Iterable[str]:
    return arrays.lines(asked.packed_lines) if asked.packed_lines else ()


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
