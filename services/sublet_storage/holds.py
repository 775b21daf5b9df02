"""The folders that one user has sent, in the time before a job's record names them.

A submission is acknowledged before any scheduler has read it, so the holds are stored, and outlast this service.
"""

import time
from contextlib import suppress

from sublet.bus.connection import Bus, Full
from sublet.bus.streams import FILES, HELD_PREFIX, Streams
from sublet.contracts import subjects
from sublet.contracts.base import DECODE_ERRORS, encode
from sublet.contracts.storage import HeldManifests
from sublet.contracts.stored import decode_stored

# A scheduler that leads has admitted a submission within the first of these. The second is for a folder with no job.
_LEAST_SECONDS, _MOST_SECONDS = 60, 3600
_MOST_HELD = 1000


class Holds:
    """Call its methods with the user's lock."""

    def __init__(self, bus: Bus, user: str) -> None:
        self._bus = bus
        self._subject = f"{HELD_PREFIX}.{subjects.token(user)}"
        self._until: dict[str, float] = {}
        self._read_at: float | None = None

    def __bool__(self) -> bool:
        return bool(self._until)

    async def add(self, manifest: str, for_a_job: bool) -> None:
        await self._read()
        until = max(
            self._until.get(manifest, 0), time.time() + (_LEAST_SECONDS if for_a_job else _MOST_SECONDS)
        )
        others = [it for it in self._until.items() if it[0] != manifest][1 - _MOST_HELD :]
        await self._write(dict(others) | {manifest: until})

    async def in_force(self) -> set[str]:
        """The manifests that are still held. After an outage of any length, each stays until the scheduler has caught up."""
        if time.monotonic() - await self._read() >= _LEAST_SECONDS:
            left = {name: until for name, until in self._until.items() if time.time() < until}
            if left != self._until:
                with suppress(Full):  # a sweep must go on, to make room
                    await self._write(left)
                self._until = left
        return set(self._until)

    async def _read(self) -> float:
        if self._read_at is None:
            if found := await Streams(self._bus).last(FILES, self._subject):
                with suppress(*DECODE_ERRORS):
                    self._until = decode_stored(found[1], HeldManifests, "the list of sent folders").until
            self._read_at = time.monotonic()
        return self._read_at

    async def _write(self, until: dict[str, float]) -> None:
        await self._bus.store(self._subject, encode(HeldManifests(until)))
        self._until = until
