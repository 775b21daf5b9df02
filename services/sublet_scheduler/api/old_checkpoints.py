"""The checkpoints of nodes that run version 0.1, which go on saving while a fleet is upgraded.

A newer node downloads such a checkpoint once, and saves it as a snapshot. A node reaches only those of its own jobs.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from sublet.bus.connection import Bus, Full, Refused
from sublet.bus.object_store import ObjectStore
from sublet.bus.streams import Streams
from sublet.config.schema import Checkpoints
from sublet.contracts.checkpoints import Answer, Checkpoint, Commit, GetPiece, PutPiece
from sublet.contracts.jobs import Job
from sublet.contracts.rpc import Failure
from sublet.daemon.rpc import Envelope, Limits, Router
from sublet.errors import Unreachable
from sublet.host.event_loop import first_of, now, pause
from sublet.units import format_size
from sublet_scheduler.state import State

_SWEEP_SECONDS = 30
_STORAGE_BYTES = 4 * 2**30
_LIMITS = Limits(at_once=8, in_all=256)
_SUPERSEDED = Answer(refusal="its attempt is over")


class _Upload(NamedTuple):
    name: str
    size: int = 0
    pieces: int = 0


def _as_answer(failure: Failure) -> Answer:
    return Answer(interrupted=True) if failure.code == "unavailable" else Answer(refusal=failure.error)


class CheckpointStore:
    def __init__(
        self, bus: Bus, state: State, settings: Checkpoints, committed: Callable[[], Awaitable[None]]
    ) -> None:
        self._bus = bus
        self._objects = ObjectStore(bus)
        self._state = state
        self._settings = settings
        self._committed = committed
        self._created = False
        # By job id. A job has one upload at a time.
        self._uploads: dict[str, _Upload] = {}
        self.sweep_due = asyncio.Event()
        routes = [GetPiece.route(self._read), PutPiece.route(self._write), Commit.route(self._write)]
        self.router = Router("the scheduler", routes, _LIMITS, refusal=_as_answer, attachments=True)

    async def serve(self) -> None:
        await first_of(self._sweep(), self.router.serve_bus(self._bus, users="checkpoint.*"))

    async def _read(self, envelope: Envelope, request: GetPiece) -> Answer | tuple[Answer, bytes]:
        if (job := await self._job(envelope.caller, request.lease_id)) is None:
            return _SUPERSEDED
        found = job.checkpoint and await self._objects.piece(job.checkpoint.name, request.cursor)
        return (Answer(found[0]), found[1]) if found else Answer(refusal="the broker no longer has it")

    async def _write(self, envelope: Envelope, request: PutPiece | Commit) -> Answer:
        if (job := await self._job(envelope.caller, request.lease_id)) is None:
            return _SUPERSEDED
        if request.lease_id != job.attempts[-1].lease_id:
            return Answer(refusal="only the first node of a job commits")
        try:
            if isinstance(request, PutPiece):
                return await self._put(job, request, envelope.attachment)
            return await self._commit(envelope.caller, job, request)
        except Full:
            self._uploads.pop(job.id, None)
            self.sweep_due.set()
            return Answer(refusal="the broker has no room for it (checkpoints.storage)")

    async def _job(self, node: str, lease_id: str) -> Job | None:
        """The job, if this node still has the lease. The store's bucket is made on first use."""
        job = self._state.job_on(node, lease_id)
        if job and not self._created:
            await Streams(self._bus).create_checkpoints(self._settings.storage or _STORAGE_BYTES)
            self._created = True
        return job

    async def _put(self, job: Job, request: PutPiece, data: bytes) -> Answer:
        name = f"{job.id}-{request.upload}"
        upload = self._uploads.get(job.id) if request.offset else _Upload(name)
        if not (data and upload and upload[:2] == (name, request.offset)) or (
            job.checkpoint and job.checkpoint.name == name
        ):
            return Answer(interrupted=True)
        if (limit := self._settings.max_size) is not None and upload.size + len(data) > limit:
            return Answer(refusal=f"it is over the limit of {format_size(limit)} (checkpoints.max_size)")
        self._uploads[job.id] = _Upload(name, upload.size + len(data), upload.pieces + 1)
        await self._objects.append(name, data)
        return Answer()

    async def _commit(self, node: str, job: Job, request: Commit) -> Answer:
        upload = self._uploads.get(job.id)
        if not (upload and upload[:2] == (f"{job.id}-{request.upload}", request.size_bytes)):
            return Answer(interrupted=True)
        await self._objects.seal(upload.name, upload.size, upload.pieces, request.sha256)
        if not self._state.job_on(node, request.lease_id):
            return _SUPERSEDED
        checkpoint = Checkpoint(upload.name, upload.size, request.sha256, job.attempts[-1].number)
        self._state.put(replace(self._state.jobs[job.id], checkpoint=checkpoint), now())
        await self._committed()
        self.sweep_due.set()
        return Answer()

    async def _sweep(self) -> None:
        """Delete what no job needs: checkpoints that were replaced or whose job is over, and broken uploads."""
        while True:
            await pause(self.sweep_due, _SWEEP_SECONDS)
            jobs = self._state.jobs
            self._uploads = {
                key: it for key, it in self._uploads.items() if key in jobs and jobs[key].open_attempt
            }
            with suppress(Unreachable, Refused):
                unwanted = [name for name in await self._objects.names() if not self._wanted(name)]
                if unwanted:
                    await self._committed()  # or a crash could bring back a record that names one of them
                for name in unwanted:
                    await self._objects.delete(name)

    def _wanted(self, name: str) -> bool:
        job = self._state.jobs.get(job_id := name.partition("-")[0])
        return any(it and it.name == name for it in (job and job.checkpoint, self._uploads.get(job_id)))
