"""Submits, watches and cancels the jobs that run workers."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import TypeVar

from sublet.client.aio import AsyncClient
from sublet.client.sent_once import SentOnce
from sublet.contracts.jobs import Job, LogChunk, Submission
from sublet.errors import JobRejected, SubletError, Unreachable
from sublet.futures.errors import WorkerFailed
from sublet.futures.pool import Event, Pool

_T = TypeVar("_T")

_OUTAGE_SECONDS = 300.0
_RETRY_SECONDS = 0.25
# How long a worker that was told to exit has, before its job is cancelled.
_EXIT_SECONDS = 3.0
# How long to wait for a cancelled job to end. After that, the worker must notice by itself.
_CANCEL_SECONDS = 20.0
_CANCEL_REASON = "its executor is done with it"
_STDERR_CHARACTERS = 8000
_NOT_FOUND = 127

MakeError = Callable[[], BaseException]


class _WorkerJob:
    def __init__(self) -> None:
        self.job_id: str | None = None
        self.job: Job | None = None
        self.submitted = asyncio.Event()
        self.ended = asyncio.Event()


class WorkerJobs:
    def __init__(
        self,
        client: AsyncClient,
        group: asyncio.TaskGroup,
        pool: Pool,
        events: asyncio.Queue[Event],
        echo: Callable[[LogChunk], Awaitable[None]] | None,
    ) -> None:
        self._echo = echo
        self._client = client
        self._group = group
        self._pool = pool
        self._events = events
        self._entries: dict[int, tuple[_WorkerJob, asyncio.Task[None]]] = {}
        self.worker_of: dict[str, int] = {}
        self._sent = SentOnce(client.send)

    @property
    def submitting(self) -> bool:
        """Whether a submission is under way, so that an unknown job id may yet turn out to be a worker's."""
        return not all(entry.submitted.is_set() for entry, _ in self._entries.values())

    def start(self, worker: int, submission: Submission) -> None:
        entry = _WorkerJob()
        watching = self._group.create_task(self._submit_and_watch(worker, entry, submission))
        self._entries[worker] = entry, watching

    def stop(self, worker: int, told_to_exit: bool) -> None:
        self._group.create_task(self._end(*self._entries.pop(worker), told_to_exit))

    def explain_failure(self, worker: int, reason: str, report: Callable[[MakeError], None]) -> None:
        """Read the worker's stderr, then call `report` with a function that makes the error."""
        entry, _ = self._entries[worker]

        async def explain() -> None:
            job = entry.job
            error_type = JobRejected if job and job.state == "rejected" else WorkerFailed
            text = f"the worker (job {entry.job_id}) {reason}" if entry.job_id else f"a worker {reason}"
            if job and job.exit_code == _NOT_FOUND and job.attempts[-1].reason == "could_not_start":
                text += "\nTo use another Python, give the executor setup=, image= or python=."
            if job and job.attempts and (stderr := await self._stderr(job)):
                text += f"\nIts stderr on {job.attempts[-1].node} (see: sublet logs {job.id}):\n{stderr}"
            report(lambda: error_type(text))

        self._group.create_task(explain())

    async def _stderr(self, job: Job) -> str:
        text = ""
        with suppress(SubletError):
            async for chunk in self._client.logs(job.id, attempt=job.attempts[-1].number):
                if chunk.stream == "stderr":
                    text = (text + chunk.text)[-_STDERR_CHARACTERS:]
        return text.rstrip()

    async def _submit_and_watch(self, worker: int, entry: _WorkerJob, submission: Submission) -> None:
        async def watch(job_id: str) -> None:
            async with aclosing(self._client.watch(job_id, output=self._echo is not None)) as updates:
                async for job in updates:
                    if isinstance(job, Job):
                        entry.job = job
                        self._events.put_nowait(partial(self._pool.job_changed, worker, job))
                    elif self._echo and job.stream != "sublet":
                        await self._echo(job)

        try:
            submission = await _retrying(partial(self._sent.given_to, submission))
            # If a retry queues a second job, its id is unknown here, so its worker is told to exit.
            job_id = entry.job_id = await _retrying(lambda: self._client.enqueue(submission, check=False))
            self.worker_of[job_id] = worker
            entry.submitted.set()
            await _retrying(lambda: watch(job_id))
            entry.ended.set()
        except SubletError as error:
            what = "is lost" if entry.job_id else "could not start"
            self._events.put_nowait(partial(self._pool.job_lost, worker, f"{what}: {error}"))
        finally:
            entry.submitted.set()

    async def _end(self, entry: _WorkerJob, watching: asyncio.Task[None], told_to_exit: bool) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(entry.ended.wait(), _EXIT_SECONDS if told_to_exit else 0)
        with suppress(TimeoutError, SubletError):
            async with asyncio.timeout(_CANCEL_SECONDS):
                await entry.submitted.wait()
                if (job_id := entry.job_id) and not entry.ended.is_set():
                    await _retrying(lambda: self._client.cancel(job_id, reason=_CANCEL_REASON))
                    await asyncio.wait([watching])
        while watching.cancel():
            await asyncio.wait([watching], timeout=_RETRY_SECONDS)
        self.worker_of.pop(entry.job_id or "", None)


async def _retrying(action: Callable[[], Awaitable[_T]]) -> _T:
    """Await `action`, and try again while the cluster is unreachable, for up to `_OUTAGE_SECONDS`."""
    loop = asyncio.get_running_loop()
    give_up_at = loop.time() + _OUTAGE_SECONDS
    while True:
        try:
            return await action()
        except Unreachable:
            if loop.time() > give_up_at:
                raise
        await asyncio.sleep(_RETRY_SECONDS)
