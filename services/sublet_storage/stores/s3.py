"""A store in an S3 bucket, through obstore. Nodes get signed URLs, and never the keys."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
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
        with self._translating():
            with suppress(FileNotFoundError):
                start = index * PIECE_BYTES
                if start == 0 or await self.has(
                    user, blob
                ):  # S3 refuses a range past the end of one cut short
                    key = _key(user, blob)
                    return bytes(
                        await obstore.get_range_async(self._store, key, start=start, length=PIECE_BYTES)
                    )
            raise missing(blob)

    async def has(self, user: str, blob: str) -> bool:
        with self._translating(), suppress(FileNotFoundError):
            return (await obstore.head_async(self._store, _key(user, blob)))["size"] == blobs.size_of(blob)
        return False

    async def delete(self, user: str, blob: str) -> None:
        with self._translating(), suppress(FileNotFoundError):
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
            text = " ".join(str(error).partition("\n\nDebug source")[0].split())
            code = re.search(r"<Code>(\w+)</Code>", text)
            problem = f"the storage service cannot use {self._url} (storage.url): {code[1] if code else text[-200:]}"
            raise (NoRoom if any(it in text for it in _NO_ROOM) else Unreachable)(problem) from None


def _key(user: str, blob: str) -> str:
    return f"{subjects.token(user)}/{blob}"
