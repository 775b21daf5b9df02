"""Outcomes that the scheduler has not yet recorded.

They are normally recorded within milliseconds. Those that are not go to a file, off the event loop, so
that a restart of the executor while the broker is away does not run a finished job again.
"""

import asyncio
import logging
from pathlib import Path

import msgspec

from sublet import paths
from sublet.contracts.base import DECODE_ERRORS, FORMAT_VERSION, encode
from sublet.contracts.leases import LeaseEnded
from sublet.errors import SubletError

log = logging.getLogger(__name__)

_SAVE_SECONDS = 0.2
_RETRY_SECONDS = 1.0


class Outbox:
    def __init__(self, node_dir: str) -> None:
        self._path = Path(node_dir, "outcomes.json")
        self.outcomes = {outcome.lease_id: outcome for outcome in self._load()}
        self._saved = set(self.outcomes)
        self._added = asyncio.Event()

    def add(self, outcome: LeaseEnded) -> None:
        self.outcomes[outcome.lease_id] = outcome
        self._added.set()

    async def keep_saved(self) -> None:
        while True:
            if not self._saved:
                await self._added.wait()
            self._added.clear()
            await asyncio.sleep(_SAVE_SECONDS)
            await self.save()

    async def save(self) -> None:
        outcomes = dict(self.outcomes)
        if set(outcomes) != self._saved:
            try:
                await asyncio.to_thread(paths.write_atomically, self._path, encode(list(outcomes.values())))
            except OSError as error:
                log.warning("cannot save outcomes", extra={"error": str(error)})
                await asyncio.sleep(_RETRY_SECONDS)
                self._added.set()
            else:
                self._saved = set(outcomes)

    def _load(self) -> list[LeaseEnded]:
        try:
            outcomes = msgspec.json.decode(self._path.read_bytes(), type=list[LeaseEnded])
        except FileNotFoundError:
            return []
        except DECODE_ERRORS as error:
            log.error("saved outcomes are damaged; their jobs count as lost", extra={"error": str(error)})
            return []
        if any(outcome.v > FORMAT_VERSION for outcome in outcomes):
            raise SubletError(f"{self._path} was written by a newer Sublet; upgrade this one")
        return outcomes
