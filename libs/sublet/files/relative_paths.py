"""Paths within a kept folder, as text. The folder itself is the empty path."""

import posixpath
from collections.abc import Collection, Iterator


def parent(path: str) -> str:
    return path.rpartition("/")[0]


def last_name(path: str) -> str:
    return path.rpartition("/")[2]


def joined(folder: str, path: str) -> str:
    return posixpath.normpath(posixpath.join(folder, path))


def ancestors(path: str) -> Iterator[str]:
    """The folders above a path, deepest first."""
    while path := parent(path):
        yield path


def is_under(path: str, roots: Collection[str]) -> bool:
    """Whether a path is one of these, or lies beneath one."""
    return bool(roots) and (path in roots or any(it in roots for it in ancestors(path)))
