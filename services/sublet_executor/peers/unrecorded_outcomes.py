"""Outcomes that the scheduler has not yet recorded.

They are normally recorded within milliseconds. Those that are not go to a file, so that a restart of the
executor while the broker is away does not run a finished job again.
"""

import asyncio
import logging
from pathlib import Path

from sublet.contracts.leases import LeaseEnded
from sublet.errors import SubletError
from sublet.host.state_file import SetAside, StateFile

log = logging.getLogger(__name__)

_SAVE_AFTER_SECONDS = 0.2


class UnrecordedOutcomes:
    def __init__(self, node_dir: str) -> None:
        self._file = StateFile(
            Path(node_dir, "outcomes.json"),
            list[LeaseEnded],
            SetAside("an attempt whose outcome was only there counts as lost, and its job runs again"),
        )
        self.outcomes = {outcome.lease_id: outcome for outcome in self._file.read() or ()}
        self._overdue = set(self.outcomes)
        self._changed = asyncio.Event()

    def add(self, outcome: LeaseEnded) -> None:
        if outcome.lease_id not in self.outcomes:
            asyncio.get_running_loop().call_later(_SAVE_AFTER_SECONDS, self._save_soon, outcome.lease_id)
        elif outcome.lease_id in self._overdue:
            self._changed.set()
        self.outcomes[outcome.lease_id] = outcome

    def recorded(self, lease_id: str) -> None:
        self.outcomes.pop(lease_id, None)
        self._overdue.discard(lease_id)

    async def keep_saved(self) -> None:
        await self._file.keep(
            lambda: [it for it in self.outcomes.values() if it.lease_id in self._overdue], self._changed
        )

    async def save_all(self) -> None:
        try:
            await self._file.save(list(self.outcomes.values()))
        except SubletError as error:
            log.error("cannot save outcomes", extra={"error": str(error), "lease_ids": list(self.outcomes)})

    def _save_soon(self, lease_id: str) -> None:
        if lease_id in self.outcomes:
            self._overdue.add(lease_id)
            self._changed.set()
