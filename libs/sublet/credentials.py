"""Finding and reading credentials, and the other versioned files that hold secrets."""

import os
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote, urlsplit

import msgspec
from msgspec.structs import replace

from sublet import paths
from sublet.contracts.access import Credentials
from sublet.contracts.base import DECODE_ERRORS, FORMAT_VERSION, Versioned, encode
from sublet.errors import SubletError

_V = TypeVar("_V", bound=Versioned)


def read(path: str | os.PathLike[str], kind: type[_V]) -> _V:
    try:
        data = Path(path).read_bytes().removeprefix(b"\xef\xbb\xbf")
        if msgspec.json.decode(data, type=Versioned).v > FORMAT_VERSION:
            raise SubletError(f"{path} was written by a newer Sublet; upgrade this one")
        return msgspec.json.decode(data, type=kind)
    except OSError as error:
        raise SubletError(f"cannot read {path}: {error.strerror}") from None
    except DECODE_ERRORS as error:
        raise SubletError(f"{path} is not as Sublet wrote it ({error}); get a fresh copy") from None


def write(path: Path, record: Versioned) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    paths.write_atomically(path, msgspec.json.format(encode(record)) + b"\n")


def from_url(url: str) -> Credentials:
    """One URL or several between commas. The first may hold a user and password."""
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
    """What the URL says outranks what the file says."""
    found, given = read(file, Credentials) if file else None, from_url(url) if url else None
    if not (found and given):
        return found or given
    return replace(
        found, urls=given.urls, user=given.user or found.user, password=given.password or found.password
    )


def usual_file() -> str | None:
    usual = paths.credentials_file()
    return os.environ.get("SUBLET_CREDENTIALS") or (usual if os.path.exists(usual) else None)


def of_this_user(url: str | None = None, file: str | os.PathLike[str] | None = None) -> Credentials | None:
    """What the caller names, else NATS_URL and SUBLET_CREDENTIALS, else the file in the config folder."""
    url = url or (None if file else os.environ.get("NATS_URL"))
    if not (file or "@" in (url or "")):
        file = usual_file()
    return resolve(url, file)
