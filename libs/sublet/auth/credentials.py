"""Finding and reading credentials, and the other versioned files that hold secrets."""

import os
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from msgspec.structs import replace

from sublet.contracts.base import Versioned
from sublet.contracts.credentials import Credentials
from sublet.errors import SubletError
from sublet.host import paths
from sublet.host.state_file import Refuse, StateFile

_V = TypeVar("_V", bound=Versioned)

_IF_DAMAGED = Refuse("get a fresh copy")


def read(path: str | os.PathLike[str], kind: type[_V]) -> _V:
    if found := StateFile(path, kind, _IF_DAMAGED).read():
        return found
    raise SubletError(f"cannot read {path}: No such file or directory")


def write(path: Path, record: Versioned) -> None:
    """Store a record, making its folder if need be. Raises `SubletError`."""
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SubletError(f"cannot make {path.parent}: {error.strerror}") from None
    StateFile(path, type(record), _IF_DAMAGED, indented=True).write(record)


def from_url(url: str) -> Credentials:
    """Credentials from one URL, or several between commas. The first may hold a user and password."""
    try:
        parts = [
            urlsplit(one if "://" in one else f"nats://{one}") for one in url.replace(" ", "").split(",")
        ]
        urls = tuple(
            f"{it.scheme}://{it.netloc.rpartition('@')[2]}{'' if it.port else ':4222'}" for it in parts
        )
        if not all(it.hostname and it.scheme in ("nats", "tls") for it in parts):
            raise ValueError
    except ValueError:
        raise SubletError(f"{url.rpartition('@')[2]!r} is not a URL like nats://host:4222") from None
    user, password = parts[0].username, parts[0].password
    return Credentials(urls=urls, user=user and unquote(user), password=password and unquote(password))


def resolve(url: str | None, file: str | os.PathLike[str] | None) -> Credentials | None:
    """Credentials from a URL, a file or both. What the URL says outranks what the file says."""
    found = read(file, Credentials) if file else None
    given = from_url(url) if url else None
    if not (found and given):
        return found or given
    return replace(
        found, urls=given.urls, user=given.user or found.user, password=given.password or found.password
    )


def usual_file() -> str | None:
    usual = paths.credentials_file()
    return os.environ.get("SUBLET_CREDENTIALS") or (usual if os.path.exists(usual) else None)


def of_this_user(url: str | None = None, file: str | os.PathLike[str] | None = None) -> Credentials | None:
    """The credentials that the caller names, else NATS_URL and SUBLET_CREDENTIALS, else the config folder's file."""
    url = url or (None if file else os.environ.get("NATS_URL"))
    if not (file or "@" in (url or "")):
        file = usual_file()
    return resolve(url, file)
