"""Carries a checkpoint to the fleet's object store and back, through the scheduler. An outage is waited out."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from sublet.bus.connection import Bus
from sublet.contracts import subjects
from sublet.contracts.base import encode
from sublet.contracts.checkpoints import PIECE_BYTES, Answer, Checkpoint, Commit, GetPiece, PutPiece
from sublet.contracts.rpc import Request, unwrap
from sublet.errors import SubletError, Unreachable
from sublet_executor.workspace import archive

_REQUEST_SECONDS = 10
_RETRY_SECONDS = 0.25


class CheckpointTransfer:
    def __init__(self, node: str, bus: Callable[[], Bus | None]) -> None:
        self._subject = subjects.checkpoint(node)
        self._bus = bus

    async def download(self, lease_id: str, checkpoint: Checkpoint, file: IO[bytes]) -> None:
        """Download a checkpoint into a file. Raises `SubletError` if it is gone or damaged."""
        cursor = 0
        while file.tell() < checkpoint.size_bytes:
            with suppress(Unreachable):
                answer, piece = await self._ask(GetPiece(lease_id, cursor))
                cursor = answer.cursor
                await asyncio.to_thread(file.write, piece)
        if await asyncio.to_thread(archive.digest, file) != checkpoint.sha256:
            raise SubletError("it was damaged in the store")

    async def upload(self, lease_id: str, file: IO[bytes]) -> None:
        """Upload a file as the lease's checkpoint. Raises `SubletError` if it is refused."""
        sha256 = await asyncio.to_thread(archive.digest, file)
        while True:
            upload, offset = os.urandom(8).hex(), 0
            with suppress(Unreachable):
                while piece := await asyncio.to_thread(os.pread, file.fileno(), PIECE_BYTES, offset):
                    await self._ask(PutPiece(lease_id, upload, offset), piece)
                    offset += len(piece)
                await self._ask(Commit(lease_id, upload, offset, sha256))
                return

    async def _ask(self, request: Request[Answer], data: bytes = b"") -> tuple[Answer, bytes]:
        try:
            if (bus := self._bus()) is None:
                raise Unreachable("off the bus")
            reply = await bus.request(self._subject, encode(request) + b"\n" + data, _REQUEST_SECONDS)
            head, _, data = reply.partition(b"\n")
            answer = unwrap(request.read_reply(head, "this node"))
            if answer.interrupted:
                raise Unreachable("the scheduler lost track of it")
        except Unreachable:
            await asyncio.sleep(_RETRY_SECONDS)
            raise
        if answer.refusal:
            raise SubletError(answer.refusal)
        return answer, data
