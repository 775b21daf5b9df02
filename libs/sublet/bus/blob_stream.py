"""Blobs in the broker's stream `FILES`, with a subject for each piece. Only the hub account may use this."""

import json

from sublet.bus.connection import Bus
from sublet.bus.streams import BLOB_PREFIX, FILES, Streams
from sublet.contracts import subjects
from sublet.errors import Unreachable

_API_SECONDS = 20


def _subject(user: str, blob: str, index: int) -> str:
    return f"{BLOB_PREFIX}.{subjects.token(user)}.{blob}.{index}"


class BlobStream:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._streams = Streams(bus)

    async def write(self, user: str, blob: str, index: int, piece: bytes | memoryview) -> None:
        await self._bus.store(_subject(user, blob, index), bytes(piece), timeout=_API_SECONDS)

    async def read(self, user: str, blob: str, index: int) -> bytes | None:
        subject = _subject(user, blob, index)
        if piece := await self._bus.request(f"$JS.API.DIRECT.GET.{FILES}.{subject}", b"", _API_SECONDS):
            return piece
        # Any broker may answer a direct request, and that one may be behind. Only the leader knows what is missing.
        found = await self._streams.last(FILES, subject)
        return found and found[1]

    async def delete(self, user: str, blob: str, index: int) -> None:
        await self._streams.drop_subject(FILES, _subject(user, blob, index))

    async def listing(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        offset, total = 0, 1
        while offset < total:
            request = json.dumps({"subjects_filter": f"{BLOB_PREFIX}.>", "offset": offset}).encode()
            answer = json.loads(
                await self._bus.request(f"$JS.API.STREAM.INFO.{FILES}", request, _API_SECONDS)
            )
            if "error" in answer:
                raise Unreachable(f"the broker cannot list its files ({answer['error'].get('description')})")
            page = answer["state"].get("subjects") or ()
            for subject in page:
                found.setdefault(subjects.name_in(subject, 1), set()).add(subject.split(".")[2])
            offset, total = offset + len(page), answer["total"] if page else 0
        return found
