"""Carries blobs to the store and back. A node goes straight to a folder or to S3 while that works."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from sublet.bus.connection import Bus
from sublet.contracts import storage
from sublet.contracts.rpc import Reply, Request
from sublet.errors import SubletError, Unreachable
from sublet.files import blob_folder, blobs, manifests
from sublet.files.storage_link import StorageLink
from sublet.host.accounts import acting_as
from sublet.host.event_loop import all_of

log = logging.getLogger(__name__)

_T = TypeVar("_T")

_RETRY_SECONDS = 0.25
_HTTP_SECONDS = 60
# More would only wait in the broker's memory.
_BLOBS_AT_ONCE = 3


async def for_each(items: Iterable[_T], work: Callable[[_T], Coroutine[Any, Any, None]]) -> None:
    """Work on a few blobs at a time. The first error stops the rest."""
    remaining = iter(items)

    async def take_turns() -> None:
        for item in remaining:
            await work(item)

    await all_of(*(take_turns() for _ in range(_BLOBS_AT_ONCE)))


class Transfer:
    """One lease's or one user's link to the storage service.

    An outage is waited out. `on_outage` is given each error and the seconds since the first, and may raise it.
    """

    def __init__(
        self,
        connect: Callable[[], Awaitable[Bus]],
        on_outage: Callable[[Unreachable, float], None],
        *,
        lease_id: str | None = None,
        user: str | None = None,
    ) -> None:
        # The manifests of the snapshot that is being read.
        self.reading: tuple[str, ...] = ()
        self._link = StorageLink(connect, on_outage)
        self._on_outage = on_outage
        self._lease_id = lease_id
        self._user = user
        self._direct = lease_id is not None

    async def ask(self, request: Request[Reply]) -> Reply:
        return (await self._persist(lambda: self._link.ask(request)))[0]

    async def put(self, blob: str, data: bytes, save: int, remaining_bytes: int) -> None:
        """Store a blob, unless the store has it. Raises `NoRoom`."""
        lease_id = self._lease_id or ""

        async def offer_and_send() -> None:
            offer = storage.OfferBlob(
                lease_id=lease_id, save=save, blob=blob, remaining_bytes=remaining_bytes, direct=self._direct
            )
            place, _ = await self._link.ask(offer)
            if place.stored:
                return
            if not (place.url or place.folder):
                pieces = enumerate(blobs.pieces(data))
                await all_of(*(self._carry(storage.WritePiece(lease_id, blob, n), it) for n, it in pieces))
            elif await self._directly(place, blob, data) is None:
                await offer_and_send()

        await self._persist(offer_and_send)

    async def get(self, blob: str) -> bytes:
        """A blob's bytes, once they have been checked against its name. Raises `Damaged`."""
        data = None
        if self._direct and self._lease_id:
            place = await self.ask(storage.LocateBlob(self._lease_id, blob))
            data = await self._directly(place, blob) if place.url or place.folder else None
        if data is None:
            pieces = await all_of(*(self._read_piece(blob, n) for n in range(blobs.piece_count(blob))))
            data = b"".join(pieces)
        if await asyncio.to_thread(blobs.name_of, data) != blob:
            with suppress(SubletError):
                await self._link.ask(storage.CheckBlob(blob=blob, lease_id=self._lease_id, user=self._user))
            raise blobs.Damaged(f"a part of it is damaged in the store (blob {blob[:12]})")
        return data

    async def get_manifests(self, names: Sequence[str | None]) -> list[manifests.Folders]:
        self.reading = tuple(filter(None, names))
        return [await asyncio.to_thread(manifests.decode, await self.get(it)) if it else {} for it in names]

    async def _read_piece(self, blob: str, index: int) -> memoryview:
        request = storage.ReadPiece(
            blob=blob, index=index, manifests=self.reading, lease_id=self._lease_id, user=self._user
        )
        return await self._persist(lambda: self._carry(request))

    async def _carry(
        self, request: storage.ReadPiece | storage.WritePiece, piece: bytes | memoryview = b""
    ) -> memoryview:
        async with self._link.turn():
            return (await self._link.ask(request, piece))[1]

    async def _directly(self, place: storage.BlobPlace, blob: str, data: bytes | None = None) -> bytes | None:
        """Write `data`, or else read the blob. If that fails, it returns None, and the service carries the rest."""
        try:
            return await asyncio.to_thread(_use_folder if place.folder else _use_url, place, blob, data)
        except OSError as error:
            if self._direct:
                log.warning(
                    "cannot reach storage.url; using the storage service", extra={"error": str(error)}
                )
            self._direct = False
            return None

    async def _persist(self, attempt: Callable[[], Awaitable[_T]]) -> _T:
        clock, since = asyncio.get_running_loop().time, None
        while True:
            try:
                return await attempt()
            except Unreachable as error:
                since = since or clock()
                self._on_outage(error, clock() - since)
            await asyncio.sleep(_RETRY_SECONDS)


def _use_folder(place: storage.BlobPlace, blob: str, data: bytes | None) -> bytes:
    with acting_as(place.owner):
        if data is None:
            return blob_folder.read(place.folder or "", blob, 0, blobs.size_of(blob))
        blob_folder.write(place.folder or "", blob, [data])
        return b""


def _use_url(place: storage.BlobPlace, blob: str, data: bytes | None) -> bytes:
    import http.client
    import urllib.request

    if not (url := place.url or "").startswith(("https://", "http://")):
        raise OSError("the storage service gave an address that is not HTTP")
    request = urllib.request.Request(url, data, method="GET" if data is None else "PUT")
    request.add_header("Content-Type", "application/octet-stream")
    try:
        with urllib.request.urlopen(request, timeout=_HTTP_SECONDS) as response:
            answer: bytes = response.read(blobs.size_of(blob))
    except http.client.HTTPException as error:
        raise OSError(repr(error)) from None
    if data is None and len(answer) < blobs.size_of(blob):
        raise OSError("the answer was cut short")
    return answer
