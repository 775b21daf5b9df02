"""Sends the messages that finished jobs still owe, and records each try in the job.

The journal is the only queue: a job owes a message until its record says that it was sent, or given up on. Each user
has a line of their own for each host, with one send at a time in a thread. So a destination that hangs holds up only
that user's other messages to the same host.
"""

import asyncio
import heapq
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from sublet.config.schema import Config
from sublet.contracts import destinations
from sublet.contracts.base import MAX_TEXT_CHARACTERS
from sublet.contracts.job_notices import JobNotice
from sublet.contracts.jobs import Job
from sublet.errors import SubletError
from sublet.host.event_loop import in_thread, now, pause
from sublet.notify import retries
from sublet_scheduler.jobs.table import Change
from sublet_scheduler.state import State

log = logging.getLogger(__name__)

# A host that hangs for every user must not take all the scheduler's descriptors.
_MOST_SENDS_PER_HOST = 64
# A line rests after a failure, so that a long one floods neither its host nor the journal.
_REST_SECONDS = 1.0

# The sends under way, by the job's id and the destination's index. They outlast a term, so that losing the broker for
# a moment does not repeat one.
Sends = dict[tuple[str, int], asyncio.Future[None]]


class _Line(NamedTuple):
    # A heap of when each message is due, its job's id and its destination's index. A first try is due at 0.
    waiting: list[tuple[float, str, int]]
    grown: asyncio.Event


class Notifier:
    """One term's sending."""

    def __init__(
        self, config: Config, state: State, committed: Callable[[], Awaitable[None]], sends: Sends
    ) -> None:
        self._config = config
        self._state = state
        self._committed = committed
        self._sends = sends
        self._lines: dict[tuple[str, str], _Line] = {}
        self._new_lines = asyncio.Queue[tuple[str, str]]()
        self._room = defaultdict[str, asyncio.Semaphore](partial(asyncio.Semaphore, _MOST_SENDS_PER_HOST))
        self._queued: set[tuple[str, int]] = set()
        for job in state.jobs.values():
            if job.notify:
                self._add(job)
        for key in sends.keys() - self._queued:  # another leader has dealt with it
            del sends[key]

    def note(self, changes: Iterable[Change]) -> None:
        for _, job in changes:
            if job.notify and job.id in self._state.jobs:
                self._add(self._state.jobs[job.id])

    def _add(self, job: Job) -> None:
        for index in job.owed_notices:
            if (job.id, index) in self._queued:
                continue
            self._queued.add((job.id, index))
            found = destinations.webhook(job.notify[index])
            key = job.user, found.origin if found else destinations.OWN_MAIL
            if key not in self._lines:
                self._lines[key] = _Line([], asyncio.Event())
                self._new_lines.put_nowait(key)
            heapq.heappush(self._lines[key].waiting, (0.0, job.id, index))
            self._lines[key].grown.set()

    async def serve(self) -> None:
        async with asyncio.TaskGroup() as lines:
            while True:
                lines.create_task(self._empty(await self._new_lines.get()))

    async def _empty(self, key: tuple[str, str]) -> None:
        line = self._lines[key]
        while line.waiting:
            if (seconds := line.waiting[0][0] - now().clock) > 0:
                await pause(line.grown, seconds)
                continue
            _, job_id, index = heapq.heappop(line.waiting)
            async with self._room[key[1]]:
                notice = await self._try(job_id, index)
            if notice.state == "pending":
                heapq.heappush(
                    line.waiting, (now().clock + retries.wait_seconds(notice.tries), job_id, index)
                )
                await asyncio.sleep(_REST_SECONDS)
            else:
                self._queued.remove((job_id, index))
        del self._lines[key]

    async def _try(self, job_id: str, index: int) -> JobNotice:
        await self._committed()  # the job's end and the last try are stored, and this is still the leader
        job, key = self._state.jobs[job_id], (job_id, index)
        error: BaseException | None
        try:
            if key not in self._sends:
                self._sends[key] = in_thread(partial(_send, self._config, job, index))
                # If it fails after this term, nothing may look at the error, and asyncio would log its text.
                self._sends[key].add_done_callback(lambda it: it.exception())
        except RuntimeError as no_thread:
            error = SubletError(f"the scheduler could not start to send it ({no_thread})")
        else:
            await asyncio.wait([self._sends[key]])
            error = self._sends[key].exception()
        job = self._state.jobs[job_id]
        notices = list(job.notices or [JobNotice()] * len(job.notify))
        notices[index] = _after_try(job, notices[index], error)
        self._state.put(replace(job, notices=tuple(notices)), now())
        await self._committed()
        self._sends.pop(key, None)
        return notices[index]


def _send(config: Config, job: Job, index: int) -> None:
    # Only a scheduler that has something to send pays for the mail and HTTP libraries.
    from sublet_scheduler.notify import sender

    sender.send(config, job, index)


def _after_try(job: Job, notice: JobNotice, error: BaseException | None) -> JobNotice:
    notice = JobNotice(state="sent", tries=notice.tries + 1, tried_at=now().wall)
    if error is None:
        return notice
    # The text of an error that nothing expected could hold the URL.
    text = str(error) if isinstance(error, SubletError) else f"the scheduler met a {type(error).__name__}"
    text = text.encode(errors="replace").decode()[:MAX_TEXT_CHARACTERS]
    final = retries.is_final(error, now().wall - (job.ended_at or 0))
    if final or notice.tries == 1:
        what = "gave up on a job's message" if final else "will send a job's message again"
        log.warning(what, extra={"job_id": job.id, "error": text})
    return replace(notice, state="failed" if final else "pending", error=text)
