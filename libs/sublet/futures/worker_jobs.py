"""The workers' jobs: submitting, following and ending them."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Protocol, TypeVar

from sublet.client.aio import AsyncClient
from sublet.contracts.jobs import Job, Submission
from sublet.errors import JobRejected, SubletError, Unreachable, WorkerFailed

_T = TypeVar("_T")

_OUTAGE_SECONDS = 300.0
_RETRY_SECONDS = 0.25
# For a worker that was told to leave, before its job is cancelled.
_LEAVING_SECONDS = 3.0
# For a job to end once it is no longer wanted. After that, its worker is left to notice by itself.
_ENDING_SECONDS = 20.0
_STDERR_CHARACTERS = 8000


class JobListener(Protocol):
    def job_changed(self, worker: int, job: Job) -> None: ...
    def out_of_reach(self, worker: int, why: str) -> None: ...


class _Post:
    """One worker's job."""

    def __init__(self) -> None:
        self.job_id: str | None = None
        self.job: Job | None = None
        self.submitted = asyncio.Event()
        self.over = asyncio.Event()


class WorkerJobs:
    def __init__(self, client: AsyncClient, group: asyncio.TaskGroup, listener: JobListener) -> None:
        self._client = client
        self._group = group
        self._listener = listener
        self._posts: dict[int, tuple[_Post, asyncio.Task[None]]] = {}
        self.worker_of: dict[str, int] = {}

    @property
    def submitting(self) -> bool:
        """Whether a job that is not known may yet turn out to be one of these."""
        return not all(post.submitted.is_set() for post, _ in self._posts.values())

    def start_workers(self, worker: int, asked: Submission) -> None:
        post = _Post()
        self._posts[worker] = post, self._group.create_task(self._follow(worker, post, asked))

    def release(self, worker: int, told: bool) -> None:
        self._group.create_task(self._end(*self._posts.pop(worker), told))

    def blame(self, worker: int, what: str, report: Callable[[Callable[[], SubletError]], None]) -> None:
        """Calls `report` with a maker of the error, once the worker's stderr has been read."""
        post, _ = self._posts[worker]

        async def explain() -> None:
            job = post.job
            kind = JobRejected if job and job.state == "rejected" else WorkerFailed
            text = f"the worker (job {post.job_id}) {what}" if post.job_id else f"a worker {what}"
            if job and job.attempts and (stderr := await self._stderr(job)):
                text += f"\nIts stderr on {job.attempts[-1].node} (see: sublet logs {job.id}):\n{stderr}"
            report(lambda: kind(text))

        self._group.create_task(explain())

    async def _stderr(self, job: Job) -> str:
        text = ""
        with suppress(SubletError):
            async for chunk in self._client.logs(job.id, attempt=job.attempts[-1].number):
                if chunk.stream == "stderr":
                    text = (text + chunk.text)[-_STDERR_CHARACTERS:]
        return text.rstrip()

    async def _follow(self, worker: int, post: _Post, asked: Submission) -> None:
        async def watch(job_id: str) -> None:
            async with aclosing(self._client.watch(job_id, output=False)) as news:
                async for job in news:
                    if isinstance(job, Job):
                        post.job = job
                        self._listener.job_changed(worker, job)

        try:
            # If a retry queues a second job, that one's worker is a stranger here, and is sent away.
            job_id = post.job_id = await _patiently(lambda: self._client.enqueue(asked, check=False))
            self.worker_of[job_id] = worker
            post.submitted.set()
            await _patiently(lambda: watch(job_id))
            post.over.set()
        except SubletError as error:
            self._listener.out_of_reach(worker, f"{'is lost' if post.job_id else 'could not start'}: {error}")
        finally:
            post.submitted.set()

    async def _end(self, post: _Post, following: asyncio.Task[None], told: bool) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(post.over.wait(), _LEAVING_SECONDS if told else 0)
        with suppress(TimeoutError, SubletError):
            async with asyncio.timeout(_ENDING_SECONDS):
                await post.submitted.wait()
                if (job_id := post.job_id) and not post.over.is_set():
                    await _patiently(
                        lambda: self._client.cancel(job_id, reason="its executor is done with it")
                    )
                    await asyncio.wait([following])
        while following.cancel():
            await asyncio.wait([following], timeout=_RETRY_SECONDS)
        self.worker_of.pop(post.job_id or "", None)


async def _patiently(action: Callable[[], Awaitable[_T]]) -> _T:
    loop = asyncio.get_running_loop()
    give_up_at = loop.time() + _OUTAGE_SECONDS
    while True:
        try:
            return await action()
        except Unreachable:
            if loop.time() > give_up_at:
                raise
        await asyncio.sleep(_RETRY_SECONDS)
