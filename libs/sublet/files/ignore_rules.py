"""Which files of a folder are not sent: those that ignore files name, and those that never belong in a job's code."""

import os
import re
import subprocess
import warnings
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from sublet.errors import SubletError
from sublet.formats.text import decode_text
from sublet.host import paths

GIT_FILE, OWN_FILE = ".gitignore", ".subletignore"
# Why something is left out, other than by an ignore file.
SECRET, ENVIRONMENT, GENERATED = "secrets", "virtualenvs", "version control and caches"

# A file of at most this size is searched for keys.
MOST_SEARCHED_BYTES = 2**16

_SECRET_NAME = re.compile(
    r"(?is)\.env([._-].*)?|.*\.(env|key|p12|pfx|ppk|keytab)|\.envrc|id_(rsa|dsa|ecdsa|ed25519)(_sk)?|kaggle\.json"
    r"|\.(ssh|aws|azure|kube|gnupg|netrc|pypirc|pgpass|s3cfg|git-credentials)"
)
_SAMPLE_NAME = re.compile(r"(?is)(.*[._-])?(example|sample|template|dist)(\.env)?")
_SECRET_TEXT = re.compile(
    # A private key, also within JSON, and not a program's mention of one.
    rb"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn])+(?:[A-Za-z0-9+/]{40}|Proc-Type:|Version:|Comment:)"
    # Sublet's credentials, a fleet's roster, and the login of `sublet up`.
    rb'|"urls":\s*\[[^\]]{0,2000}\],\s*"user":\s*"[^"]{0,200}",\s*"password":\s*"'
    rb'|"role":\s*"\w+",\s*"password":\s*"[^"]{20}|"nats_url":\s*"nats://[^"/]{1,200}@'
)
_GENERATED_NAMES = frozenset(
    (
        *(".git", ".hg", ".svn", ".jj", "__pycache__", ".ipynb_checkpoints"),
        *(".mypy_cache", ".pytest_cache", ".ruff_cache", ".tox", ".nox", ".pixi"),
    )
)
_MOST_IGNORE_BYTES = 2**20


class IgnoreFile(NamedTuple):
    """The patterns in one file, which hold beneath `folder`. That is an absolute path with a slash at its end."""

    folder: str
    name: str
    text: str


def is_environment(names: Collection[str]) -> bool:
    """Whether a folder with these names in it is a virtualenv or a conda environment. A folder's may end in a slash."""
    return "pyvenv.cfg" in names or "conda-meta" in names or "conda-meta/" in names


def reason_by_names_in(names: Collection[str]) -> str | None:
    """Why to leave out a folder that holds these. Sublet's state folder has its logins, and its store."""
    return ENVIRONMENT if is_environment(names) else SECRET if paths.SUPERVISOR_LOCK in names else None


def is_generated(name: str) -> bool:
    return name in _GENERATED_NAMES or name.startswith(".sublet-")


def reason_by_name(name: str) -> str | None:
    if is_generated(name):
        return GENERATED
    return SECRET if _SECRET_NAME.fullmatch(name) and not _SAMPLE_NAME.fullmatch(name) else None


def holds_a_key(data: bytes) -> bool:
    is_suspect = b"PRIVATE KEY" in data or b'"password"' in data or b'"nats_url"' in data
    return is_suspect and bool(_SECRET_TEXT.search(data))


def read(folder: str, name: str) -> tuple[IgnoreFile, ...]:
    """The ignore file of this name in a folder, if there is one."""
    path = os.path.join(folder, name)
    if not os.path.isfile(path):
        return ()
    with open(path, "rb") as file:
        data = file.read(_MOST_IGNORE_BYTES + 1)
    try:
        if len(data) > _MOST_IGNORE_BYTES:
            raise ValueError("it is over 1 MiB; shorten it")
        # A comment may be in any encoding, since git takes bytes.
        text = decode_text(re.sub(rb"(?m)^#[^\r\n\0]*", b"", data))
    except ValueError as error:
        raise SubletError(f"cannot read {path}: {error}") from None
    return (IgnoreFile(os.path.join(folder, ""), os.path.basename(name), os.fsdecode(text.encode())),)


def _personal_file(repository: str) -> str:
    """The path of the user's own ignore file, which git heeds in every repository."""
    with suppress(FileNotFoundError):  # git is not installed
        command = ["git", "-C", repository, "config", "--path", "--get", "core.excludesFile"]
        if named := subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).stdout.strip():
            return os.fsdecode(named)
    return os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git/ignore")


def inherited(top: str) -> tuple[IgnoreFile, ...]:
    """The ignore files that hold in a folder because it lies in a git repository, outermost first."""
    folders = [top]
    while not os.path.lexists(os.path.join(folders[-1], ".git")):
        if folders[-1] == "/":
            return ()
        folders.append(os.path.dirname(folders[-1]))
    found = read(folders[-1], _personal_file(folders[-1])) + read(folders[-1], ".git/info/exclude")
    for above, inner in zip(folders[:0:-1], folders[-2::-1], strict=True):
        found += read(above, GIT_FILE) + read(above, OWN_FILE)
        if ignored_by(
            found, f"{inner}/"
        ):  # it is no part of that repository, whose rules would leave nothing
            return ()
    return found


def ignored_by(files: tuple[IgnoreFile, ...], path: str) -> str | None:
    """The name of the file that ignores an absolute path. A folder's path ends in a slash.

    As in git, the last pattern that matches decides, and a deeper file before one above it. Sublet's own go first.
    """
    for file in sorted(files, key=lambda it: it.name == OWN_FILE)[::-1]:
        if pattern := _last_match(file, path):
            return None if pattern.is_negated else GIT_FILE if file.name != OWN_FILE else OWN_FILE
    return None


def is_asked_for(files: tuple[IgnoreFile, ...], path: str) -> bool:
    """Whether a .subletignore has a line like `!.env` for a path. One with wildcards could leak a secret by chance."""
    patterns = (_last_match(it, path) for it in files if it.name == OWN_FILE)
    return any(it and it.is_negated and it.is_literal for it in patterns)


class _Pattern(NamedTuple):
    regex: re.Pattern[str]
    is_negated: bool
    is_literal: bool
    only_folders: bool


def _last_match(file: IgnoreFile, path: str) -> _Pattern | None:
    inner, (any_of_them, patterns) = path.removeprefix(file.folder).rstrip("/"), _patterns(file.text)
    if not any_of_them.fullmatch(inner):
        return None
    return next(
        (it for it in patterns if it.regex.fullmatch(inner) and (path[-1] == "/" or not it.only_folders)),
        None,
    )


@lru_cache(maxsize=256)
def _patterns(text: str) -> tuple[re.Pattern[str], list[_Pattern]]:
    """A file's patterns, last first, and one that matches wherever any of them does."""
    from pathspec.patterns.gitignore.basic import GitIgnoreBasicPattern

    patterns = []
    for line in reversed(re.split(r"[\r\n]", text)):
        line = line if line.endswith("\\ ") else line.rstrip()
        # pathspec's expressions also match all that lies beneath a path. Whole matches of this form do not.
        plain = re.sub(r"/\*\*$", "/**/*", line.removesuffix("/"))
        with (
            suppress(ValueError, re.error),
            warnings.catch_warnings(action="ignore"),
        ):  # git skips a bad line too
            expression, ignores = GitIgnoreBasicPattern.pattern_to_regex(plain)
            if expression:
                regex = re.compile(".+" if expression == "." else expression, re.DOTALL)
                patterns.append(
                    _Pattern(regex, not ignores, not re.search(r"[*?[]", line), line.endswith("/"))
                )
    return re.compile("|".join(it.regex.pattern for it in patterns), re.DOTALL), patterns
