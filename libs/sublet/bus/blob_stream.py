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
        # The broker loads a whole block of the stream to answer. Asked for a subject's last message, it keeps that
        # block in memory for 10 s. Asked for the next one, it drops the block once that has been read through.
        request = json.dumps({"next_by_subj": subject}).encode()
        if piece := await self._bus.request(f"$JS.API.DIRECT.GET.{FILES}", request, _API_SECONDS):
            return piece
        # Any broker may answer a direct request, and that one may be behind. Only the leader knows what is missing.
        found = await self._streams.last(FILES, subject)
        return found and found[1]

    async def has(self, user: str, blob: str, index: int) -> bool:
        """This loads no block of the stream."""
        return bool((await self._subjects(_subject(user, blob, index), 0))[0])

    async def delete(self, user: str, blob: str, index: int) -> None:
        await self._streams.drop_subject(FILES, _subject(user, blob, index))

    async def listing(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        offset, total = 0, 1
        while offset < total:
            page, total = await self._subjects(f"{BLOB_PREFIX}.>", offset)
            for subject in page:
                found.setdefault(subjects.name_in(subject, 1), set()).add(subject.split(".")[2])
            offset += len(page)
        return found

    async def _subjects(self, pattern: str, offset: int) -> tuple[list[str], int]:
        """One page of the subjects that match, and how many there are in all."""
        request = json.dumps({"subjects_filter": pattern, "offset": offset}).encode()
        answer = json.loads(await self._bus.request(f"$JS.API.STREAM.INFO.{FILES}", request, _API_SECONDS))
        if "error" in answer:
            raise Unreachable(f"the broker cannot list its files ({answer['error'].get('description')})")
        page = list(answer["state"].get("subjects") or ())
        return page, answer["total"] if page else 0
