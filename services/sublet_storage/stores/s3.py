"""A store in an S3 bucket, through obstore. Nodes get signed URLs, and never the keys."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Literal

import obstore
from obstore.exceptions import BaseError
from obstore.store import S3Store

from sublet.contracts import subjects
from sublet.contracts.snapshots import BLOB_NAME, PIECE_BYTES
from sublet.contracts.storage import BlobPlace
from sublet.errors import Unreachable
from sublet.files import blobs
from sublet.files.storage_link import NoRoom
from sublet_storage.stores.interface import Store, missing

_URL_LIFE = timedelta(minutes=10)
_NO_ROOM = ("QuotaExceeded", "StorageFull", "507 Insufficient")
_BAD_KEYS = ("SignatureDoesNotMatch", "InvalidAccessKeyId", "ExpiredToken", "AccessDenied")


class BucketStore(Store):
    """The keys, the region and the endpoint come from the usual AWS_ variables."""

    def __init__(self, url: str, name: str) -> None:
        self._url = url
        with self._translating():
            self._store = S3Store.from_url(f"{url.rstrip('/')}/{name}", retry_config={"max_retries": 2})

    async def write(self, user: str, blob: str, pieces: Sequence[bytes | memoryview]) -> None:
        with self._translating():
            await obstore.put_async(self._store, _key(user, blob), b"".join(pieces), use_multipart=False)

    async def read_piece(self, user: str, blob: str, index: int) -> bytes:
        key, start = _key(user, blob), index * PIECE_BYTES
        with self._translating(), _unless_absent():
            return bytes(await obstore.get_range_async(self._store, key, start=start, length=PIECE_BYTES))
        raise missing(blob)

    async def has(self, user: str, blob: str) -> bool:
        with self._translating(), _unless_absent():
            return (await obstore.head_async(self._store, _key(user, blob)))["size"] == blobs.size_of(blob)
        return False

    async def delete(self, user: str, blob: str) -> None:
        with self._translating(), _unless_absent():
            await obstore.delete_async(self._store, _key(user, blob))

    async def listing(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        with self._translating():
            async for page in obstore.list(self._store, chunk_size=1000):
                for user, _, name in (it["path"].partition("/") for it in page):
                    if re.fullmatch(BLOB_NAME, name):
                        found.setdefault(subjects.name_in(user, 0), set()).add(name)
        return found

    async def place(self, user: str, blob: str, method: Literal["GET", "PUT"]) -> BlobPlace:
        with self._translating():
            return BlobPlace(url=await obstore.sign_async(self._store, method, _key(user, blob), _URL_LIFE))

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            problem = f"the storage service cannot use {self._url} (storage.url): {_explain(error)}"
            raise (NoRoom if any(it in str(error) for it in _NO_ROOM) else Unreachable)(problem) from None


@contextmanager
def _unless_absent() -> Iterator[None]:
    """Leave the block if the object is not there, or ends before the range. A missing bucket is an outage."""
    try:
        yield
    except (FileNotFoundError, BaseError) as error:
        code = _code_of(error)
        if code != "InvalidRange" and (code == "NoSuchBucket" or not isinstance(error, FileNotFoundError)):
            raise


def _code_of(error: Exception) -> str | None:
    found = re.search(r"<Code>(\w+)</Code>", str(error))
    return found[1] if found else None


def _explain(error: Exception) -> str:
    """The usual troubles get the same words each time, so that a repeat is seen to be one."""
    text, code = " ".join(str(error).partition("\n\nDebug source")[0].split()), _code_of(error)
    if code in _BAD_KEYS or (not code and "403 Forbidden" in text):  # an answer to HEAD has no code
        return "its server refuses the keys; the admin must check the scheduler's AWS_ variables"
    if code == "NoSuchBucket":
        return "there is no such bucket; the admin must make it"
    if "error sending request" in text:
        return "its server does not answer"
    return f"its server says {code}" if code else text[-200:]


def _key(user: str, blob: str) -> str:
    return f"{subjects.token(user)}/{blob}"
