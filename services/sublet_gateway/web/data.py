"""The page's data. What every user may list is fetched once for all, and the rest with each user's own login."""

import asyncio
import time
from collections import defaultdict, deque
from typing import Annotated

from msgspec import Meta, Struct

from sublet.accounting import report, timeline
from sublet.client.aio import AsyncClient
from sublet.contracts import scheduler_api
from sublet.contracts.accounting import Report, Transition
from sublet.contracts.health import Pulse
from sublet.contracts.jobs import JobState
from sublet.errors import JobNotFound, Unreachable
from sublet_gateway.web import panels
from sublet_gateway.web.cache import Cache
from sublet_gateway.web.sessions import Session

_LARGE_FLEET_GPUS = 200
_LONGEST_SECONDS = 30 * 86400
# This is more than the broker keeps.
_EVENTS_KEPT = 2**19
_JOBS_LISTED = 200
_VIOLATIONS_LISTED = 50


class View(Struct, frozen=True):
    """What a user has chosen to look at."""

    seconds: Annotated[int, Meta(ge=1, le=_LONGEST_SECONDS)] = 86400
    node: Annotated[str, Meta(max_length=64)] = ""
    state: JobState | None = None
    mine: bool = False
    array: Annotated[str, Meta(max_length=32)] | None = None


class PageData:
    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self._cursor = 0
        self._events: deque[Transition] = deque(maxlen=_EVENTS_KEPT)
        self._fleets = Cache[panels.Fleet](0.5)
        self._histories = Cache[dict[str, list[Transition]]](1)
        self._pulses = Cache[list[Pulse]](10)
        self._uses = Cache[scheduler_api.Uses](1)
        self._reports = Cache[Report](2)
        self._jobs = Cache[object](0.5)
        self._violations = Cache[object](5)

    async def fleet(self) -> panels.Fleet:
        async def fetch() -> panels.Fleet:
            gpus = await self._client.gpus()
            self._fleets.fresh_seconds = 3 if len(gpus) > _LARGE_FLEET_GPUS else 0.5
            return panels.Fleet(gpus)

        return await self._fleets.get(None, fetch)

    async def jobs(self, session: Session, view: View) -> object:
        async def fetch() -> object:
            states = [view.state] if view.state else []
            try:
                jobs = await session.client.jobs(
                    states=states, limit=_JOBS_LISTED, only_mine=view.mine, array=view.array
                )
            except JobNotFound:
                jobs = []
            return {"rows": [panels.job_row(it) for it in reversed(jobs)], "more": len(jobs) == _JOBS_LISTED}

        return await self._jobs.get((session.caller, view.state, view.mine, view.array), fetch)

    async def lanes(self, session: Session, view: View) -> object:
        gpus, history = (await self.fleet()).in_focus(view.node), await self._history()
        uses, now = await self._uses_of(session, view), time.time()
        events = (it for node in {gpu.node for gpu in gpus} for it in history.get(node, ()))
        oldest = min((own[0].at for own in history.values()), default=now)
        return panels.lanes(timeline.of_fleet(events, gpus, now - view.seconds, now, oldest), gpus, uses.uses)

    async def report(self, session: Session, view: View) -> Report:
        async def fetch() -> Report:
            fleet, history = await self.fleet(), await self._history()
            uses, now = await self._uses_of(session, view), time.time()
            events = (it for own in history.values() for it in own)
            needless = await self._client.needless_evictions(now - view.seconds)
            return await asyncio.to_thread(
                lambda: report.build(
                    timeline.of_fleet(events, fleet.gpus, now - view.seconds, now),
                    uses,
                    session.caller,
                    None,
                    needless,
                )
            )

        return await self._reports.get((session.caller, view.seconds), fetch)

    async def health(self, view: View) -> object:
        fleet = await self.fleet()
        node = "" if fleet.small else fleet.in_focus(view.node)[0].node
        pulses = await self._pulses.get(
            (node, view.seconds), lambda: self._client.pulses(node, within_seconds=view.seconds)
        )
        return panels.health(fleet, pulses) | {"node": node}

    async def violations(self, session: Session) -> object:
        async def fetch() -> object:
            try:
                found = await session.client.violations()
            except Unreachable as error:
                return {"rows": [], "problem": str(error)}
            newest = sorted(found, key=lambda it: (it.state != "active", -it.id))[:_VIOLATIONS_LISTED]
            return {"rows": newest, "problem": None}

        return await self._violations.get(session.caller, fetch)

    async def _uses_of(self, session: Session, view: View) -> scheduler_api.Uses:
        return await self._uses.get(
            (session.caller, view.seconds), lambda: session.client.uses(time.time() - view.seconds)
        )

    async def _history(self) -> dict[str, list[Transition]]:
        """Every node's transitions. Only the new ones are fetched."""

        async def fetch() -> dict[str, list[Transition]]:
            page = await self._client.transitions_after(self._cursor)
            self._cursor = page.cursor
            self._events += page.transitions
            by_node = defaultdict(list)
            for event in self._events:
                by_node[event.node].append(event)
            return by_node

        return await self._histories.get(None, fetch)
