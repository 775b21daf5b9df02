"""The blobs that are arriving through the broker, a piece at a time. There is room for only a few, so senders wait."""

import asyncio
from typing import NamedTuple

from sublet.contracts.snapshots import PIECE_BYTES
from sublet.errors import Unreachable
from sublet.files import blobs

# With more, the broker could have so much waiting for this service that it would cut the connection.
NODES_AT_ONCE, USERS_AT_ONCE = 5, 2
_WAIT_SECONDS = 15
_SILENCE_SECONDS = 10


class _Upload(NamedTuple):
    pieces: dict[int, bytes]
    timer: asyncio.TimerHandle


class Uploads:
    """A key is a lease's id, or what stands for one, and a blob's name."""

    def __init__(self, at_once: int) -> None:
        self._turns = asyncio.Semaphore(at_once)
        self._uploads: dict[tuple[str, str], _Upload] = {}

    async def begin(self, key: tuple[str, str]) -> None:
        async with asyncio.timeout(_WAIT_SECONDS):
            await self._turns.acquire()
        self._drop(key)
        self._keep(key, {})

    def add(self, key: tuple[str, str], index: int, piece: bytes) -> list[bytes] | None:
        """Take a piece. With the last, it returns them all, and the caller must then call `end`."""
        size = min(blobs.size_of(key[1]) - index * PIECE_BYTES, PIECE_BYTES)
        if len(piece) != size or not (upload := self._uploads.pop(key, None)):
            raise Unreachable("the upload was interrupted")
        upload.timer.cancel()
        upload.pieces[index] = piece
        if len(upload.pieces) == blobs.piece_count(key[1]):
            return [piece for _, piece in sorted(upload.pieces.items())]
        self._keep(key, upload.pieces)
        return None

    def end(self) -> None:
        self._turns.release()

    def _keep(self, key: tuple[str, str], pieces: dict[int, bytes]) -> None:
        self._uploads[key] = _Upload(
            pieces, asyncio.get_running_loop().call_later(_SILENCE_SECONDS, self._drop, key)
        )

    def _drop(self, key: tuple[str, str]) -> None:
        if upload := self._uploads.pop(key, None):
            upload.timer.cancel()
            self.end()
