"""The asyncio client, which can do all that the commands do."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Self, Unpack, cast

from msgspec.structs import replace

from sublet.bus.connection import Full, NoResponders
from sublet.client import job_selection, local_node, local_sensor
from sublet.client.connection import ClusterConnection, PathLike
from sublet.client.job_selection import Filters, StateFilters, build_filter
from sublet.client.watch import Watch
from sublet.contracts import policies as policy_api
from sublet.contracts import scheduler_api as api
from sublet.contracts import subjects
from sublet.contracts.accounting import Report, Transition
from sublet.contracts.base import encode
from sublet.contracts.cli_output import Fetched
from sublet.contracts.credentials import Credentials
from sublet.contracts.gpus import Gpu, NeedlessEviction, TrainingResumed
from sublet.contracts.health import Pulse
from sublet.contracts.health_api import ClearQuarantine, GetHealth, NodeHealth, SensorRequest, SetQuarantine
from sublet.contracts.jobs import MAX_SWEEP_BYTES, Job, JobState, LogChunk, Retry, Submission
from sublet.contracts.owner_api import BreakClaim, Claim, ListClaims
from sublet.contracts.policies import Policies, Standing, Violation
from sublet.contracts.rpc import Reply, Request, all_pages, encode_request
from sublet.contracts.snapshots import SentFolder
from sublet.errors import JobNotFound, JobRejected, SubletError, Unreachable
from sublet.formats import documents
from sublet.jobspec import arrays, job_options
from sublet.jobspec.job_options import Command, JobOptions, listed
from sublet.telemetry import tracing

JobId = str | int

_SUBMIT_SECONDS = 1.0
_SUBMIT_RETRY_SECONDS = 15.0
_NOT_ACCEPTING = (
    "the broker is not taking jobs: its disk is full, it is choosing a leader, no scheduler has ever run, "
    "or these credentials cannot submit"
)
# Jobs that are named are checked together. Those of "all" go in smaller steps, so that the scheduler stays responsive.
_CANCEL_ALL_BATCH = 1000


class AsyncClient:
    """A client of one cluster. It connects on first use, and again whenever it has to.

    With no arguments it finds the cluster as the commands do: by SUBLET_STATE, SUBLET_CREDENTIALS
    and NATS_URL, or the default places.
    Wherever a job's id is asked for, "last" is the caller's newest job.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        state: PathLike | None = None,
        credentials: PathLike | Credentials | None = None,
    ) -> None:
        self._connection = ClusterConnection(url, state, credentials)
        self._state = state
        # What has been said of each folder that was sent, so that a loop of submissions says it once.
        self._reports: set[str] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._connection.close()

    async def ask(self, request: Request[Reply]) -> Reply:
        """Send any request of the scheduler's or the policy service's, and return its reply."""
        return await self._connection.ask(request)

    async def submit(self, command: Command, *, check: bool = True, **options: Unpack[JobOptions]) -> str:
        """Queue a job and return its id, once it is on the broker's disk.

        Raises `JobRejected` if no node could ever run it. `check=False` does not wait to find out.
        """
        return await self.enqueue(job_options.build(command, options), check=check)

    async def send(self, folder: PathLike) -> SentFolder:
        """Send a folder as it is now. Every job that is given the result as its `sync` runs that state of it."""
        from sublet.client import sending

        return await sending.send(self._connection, folder, self._reports)

    async def enqueue(self, asked: Submission | Retry, *, check: bool = True) -> str:
        """Like `submit`, for a submission that is already built. The caller's folder and variables are not added."""
        if isinstance(asked, Submission):
            check = check or asked.key is not None  # only the scheduler knows if it is a repeat
            if "last" in asked.after:
                last = (await self.job("last")).id
                asked = replace(asked, after=tuple(last if it == "last" else it for it in asked.after))
            if asked.sync:
                from sublet.client import sending

                asked = await sending.with_folder_sent(self._connection, asked, asked.sync, self._reports)
        body = encode_request(asked)
        if isinstance(asked, Submission) and asked.packed_lines and len(body) > MAX_SWEEP_BYTES:
            raise JobRejected("the lines are too long for one array, even compressed; split the file")
        tracer, span, began = tracing.Tracer("client"), tracing.new_trace(), time.time()
        job_id = str(await self._store(body, {tracing.HEADER: span} if tracer.enabled else {}))
        tracer.record("submit", span, None, began, time.time(), {"job_id": job_id})
        if check:
            with suppress(Unreachable):  # the job is safe, and the scheduler will judge it when it is back
                job = await self.job(job_id)
                if job.state == "rejected":
                    raise JobRejected(f"job {job_id} was rejected: {job.reason}")
                return job.id
        return job_id

    async def retry(
        self,
        job_id: JobId,
        *,
        failed: bool = False,
        fresh: bool = False,
        time: float | str | None = None,
        mem: int | str | None = None,
    ) -> str:
        """Queue a new job like one that has finished. It resumes from that job's files, unless it is `fresh`.

        With `failed`, only an array's tasks that did not succeed are run. `time` and `mem` replace the old limits.
        """
        return await self.enqueue(
            job_options.build_retry((await self.job(job_id)).id, failed, fresh, time, mem)
        )

    async def get(
        self,
        job_id: JobId,
        path: str | None = None,
        *,
        to: PathLike = ".",
        overwrite: bool = False,
        older: bool = False,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Fetched:
        """Fetch a job's newest snapshot, or with `path` one file or folder of it. Each task of an array gets a folder.

        A local file that differs is an error, unless `overwrite` is set. `older` takes the snapshot before.
        """
        from sublet.client import results

        job = await self.job(job_id)
        tasks = await self.jobs(array=job.id) if job.array else [job]
        if not (sources := [it for it in tasks if it.snapshot]):
            raise SubletError(results.why_none(job, tasks))
        return await results.fetch(
            self._connection, job, sources, path, os.fspath(to), overwrite, older, on_progress
        )

    async def bring_back(self, job_id: JobId) -> Fetched:
        """Put the results of a finished job with `sync` into the folder that was sent, as `sublet run` does."""
        from sublet.client import bringing_back

        job = await self.job(job_id)
        tasks = await self.jobs(array=job.id) if job.array else [job]
        return await bringing_back.bring_back(self._connection, job, tasks)

    async def discard(self, *job_ids: JobId) -> api.Discarded:
        """Remove the stored files of finished jobs, to free their room. No folder of the user's own is touched."""
        return await self.ask(api.DiscardFiles(tuple(await job_selection.expand(self.ask, job_ids))))

    async def run(self, command: Command, **options: Unpack[JobOptions]) -> Job:
        """Submit a job and wait for it to finish. Leaving early, by cancellation, cancels the job."""
        job_id = await self.submit(command, **options)
        try:
            return await self.wait(job_id)
        except asyncio.CancelledError:
            with suppress(Unreachable):
                await self.cancel(job_id, reason="its caller was interrupted")
            raise

    async def job(self, job_id: JobId) -> Job:
        return (await self.ask(api.GetJob(str(job_id)))).jobs[0]

    async def jobs(
        self,
        *,
        states: Iterable[JobState] = (),
        limit: int | None = None,
        only_mine: bool = False,
        array: JobId | None = None,
        ids: JobId | Iterable[JobId] | None = None,
        **filters: Unpack[Filters],
    ) -> list[Job]:
        """List jobs, oldest first. With `limit`, the newest so many. With `array`, its tasks that have had their turn.

        `ids` lists only those jobs and tasks, like "9_1-50". Filters are `name`, `user`, `node`, `since` and `before`.
        """
        array_id, states = None if array is None else str(array), listed(states, "states")
        if limit is not None and limit <= 0:
            return []
        if ids is not None and array is not None:
            raise SubletError(f"give ids or an array, not both; name its tasks like {array}_1-50")
        if (wanted := build_filter(filters)) or ids is not None:
            wanted = replace(wanted or api.JobFilter(), states=tuple(dict.fromkeys(states)))
            return await job_selection.find(self.ask, api.FindJobs(wanted, limit, only_mine, array_id), ids)
        pages = await all_pages(self.ask, api.ListJobs(states, None, limit, only_mine, array_id))
        return [job for page in pages for job in page.jobs][::-1]

    async def wait(self, job_id: JobId, timeout: float | None = None) -> Job:
        """The job, once it has finished. Raises `TimeoutError` after `timeout` seconds."""
        async with asyncio.timeout(timeout), aclosing(self.watch(job_id, output=False)) as updates:
            async for job in updates:
                if isinstance(job, Job) and job.finished:
                    return job
        raise AssertionError("a watch ends with the finished job")

    def watch(self, job_id: JobId, *, output: bool = True) -> AsyncGenerator[Job | LogChunk, None]:
        """The job each time it changes, and its output as it comes. The last item is the finished job."""
        return Watch(self._connection, str(job_id), output).to_the_end()

    async def logs(
        self, job_id: JobId, *, attempt: int | None = None, follow: bool = False, tail: int | None = None
    ) -> AsyncGenerator[LogChunk, None]:
        """The output of every attempt, or of one. Each ends with a line that says why it ended.

        With `tail`, it starts so many lines from the end. For an array, that holds for each task.
        """
        if tail is not None and tail < 0:
            raise SubletError("tail cannot be negative; give how many of the last lines to show")
        if attempt is not None:
            job = await self.job(job_id)
            if job.array:
                task = f"{job.id}_{arrays.indices(job.array.indices)[0]}"
                raise JobNotFound(
                    f"job {job.id} is an array, whose tasks have the attempts; name one, like {task}"
                )
            numbers = [it.number for it in job.attempts]
            if attempt not in numbers:
                has = f"{numbers[0]} to {numbers[-1]}" if numbers else "none yet"
                raise JobNotFound(f"job {job.id} has no attempt {attempt}; it has {has}")
        watch = Watch(self._connection, str(job_id), True, attempt, tail)
        async with aclosing(watch.to_the_end() if follow else watch.so_far()) as updates:
            async for item in updates:
                if isinstance(item, LogChunk):
                    yield item

    async def cancel(self, *job_ids: JobId, reason: str = "", **filters: Unpack[StateFilters]) -> list[str]:
        """Cancel jobs in any state; "all" is every unfinished job of the caller's, and "9_1-50" a range of tasks.

        Filters narrow the ids down. With no ids they pick among the caller's jobs, or those of `user`.
        Returns those that had not finished. One that runs is `cancelled` once its guest has gone.
        """
        if wanted := build_filter(filters):
            return await self._change(api.ChangeJobs("cancel", reason=reason), job_ids, wanted)
        named = [it for it in await job_selection.expand(self.ask, job_ids) if it != "all"]
        mine = await self.jobs(states=("queued", "running"), only_mine=True) if "all" in job_ids else []
        cancelled: dict[str, None] = {}
        for ids, batch in ((named, api.MOST_NAMED), ([job.id for job in mine], _CANCEL_ALL_BATCH)):
            for start in range(0, len(ids), batch):
                request = api.CancelJobs(tuple(ids[start : start + batch]), reason)
                cancelled |= dict.fromkeys((await self.ask(request)).job_ids)
        return list(cancelled)

    async def hold(self, *job_ids: JobId, reason: str = "", **filters: Unpack[StateFilters]) -> list[str]:
        """Keep jobs from starting until `release`, and return their ids. They are picked as in `cancel`."""
        return await self._change(api.ChangeJobs("hold", reason=reason), job_ids, build_filter(filters))

    async def release(self, *job_ids: JobId, **filters: Unpack[StateFilters]) -> list[str]:
        """Let held jobs start, and return their ids."""
        return await self._change(api.ChangeJobs("release"), job_ids, build_filter(filters))

    async def update(
        self, *job_ids: JobId, priority: int | None = None, time: float | str | None = None
    ) -> list[str]:
        """Change waiting jobs' priority or time limit, and return their ids. It is an error if none of them waits."""
        return await self._change(job_selection.build_update(priority, time), job_ids, None)

    async def _change(
        self, request: api.ChangeJobs, job_ids: Iterable[JobId], wanted: api.JobFilter | None
    ) -> list[str]:
        return (await job_selection.change(self.ask, request, job_ids, wanted)).touched

    async def why(self, job_id: JobId) -> api.Explanation:
        return await self.ask(api.ExplainJob(str(job_id)))

    async def gpus(self) -> list[Gpu]:
        return [gpu for page in await all_pages(self.ask, api.ListGpus()) for gpu in page.gpus]

    async def status(self) -> api.Status:
        if self._connection.fleet():
            return await self.fleet_status()
        return local_node.status(self._connection.state)

    async def fleet_status(self) -> api.Status:
        """The services as the leading scheduler sees them."""
        return await self.ask(api.GetStatus())

    async def claims(self) -> list[Claim]:
        """The claims in force on this machine."""
        return await asyncio.to_thread(local_node.ask_nodes, ListClaims(), self._state)

    async def unclaim(self, claim_id: str) -> Claim:
        """Break a claim on this machine. Its owner's processes are left alone."""
        return (await asyncio.to_thread(local_node.ask_nodes, BreakClaim(claim_id), self._state))[0]

    async def drain(
        self, node: str, gpus: Iterable[int] = (), *, reason: str = "", detach: bool = False
    ) -> api.Drains:
        """Take a node's GPUs, or some of them, out of lending. Their jobs are stopped and requeued."""
        return await self.ask(api.DrainGpus(node, listed(gpus, "gpus"), reason, detach))

    async def undrain(self, node: str, gpus: Iterable[int] = ()) -> api.Drains:
        """Lift the drain of these GPUs, or else that of the whole node. Returns the drains that stay."""
        return await self.ask(api.DrainGpus(node, listed(gpus, "gpus"), undo=True))

    async def health(self, node: str | None = None) -> NodeHealth:
        """Ask a node's sensor. In this method and the next three, `node` is for admins; the default is this machine."""
        return await self._ask_sensor(node, GetHealth())

    async def pulse(
        self, node: str | None = None, gpus: Iterable[int] = (), *, runs: int | None = None
    ) -> Pulse:
        """Have a node pulse its GPUs, and wait. Those that are in use come back as `could_not_run`."""
        return await local_sensor.pulse(lambda it: self._ask_sensor(node, it), listed(gpus, "gpus"), runs)

    async def quarantine(
        self, node: str | None = None, gpus: Iterable[int] = (), *, reason: str = ""
    ) -> NodeHealth:
        """Lend these GPUs no more, until `clear_quarantine`. Their jobs are stopped and requeued."""
        return await self._ask_sensor(node, SetQuarantine(listed(gpus, "gpus"), reason))

    async def clear_quarantine(self, node: str | None = None, gpus: Iterable[int] = ()) -> NodeHealth:
        return await self._ask_sensor(node, ClearQuarantine(listed(gpus, "gpus")))

    async def pulses(self, node: str = "", *, within_seconds: float = 7 * 86400) -> list[Pulse]:
        """Past pulses of one node or of all, oldest first."""
        pages = await all_pages(self.ask, api.ListPulses(node, within_seconds))
        return [pulse for page in pages for pulse in page.pulses]

    async def transitions(self) -> list[Transition]:
        """Every GPU's changes between its owner and idleness, for as far back as they are kept."""
        return list((await self.transitions_after(0)).transitions)

    async def transitions_after(self, cursor: int) -> api.Transitions:
        """The transitions that have come since the answer that gave this cursor."""
        pages = await all_pages(self.ask, api.ListTransitions(cursor))
        return replace(pages[-1], transitions=tuple(it for page in pages for it in page.transitions))

    async def needless_evictions(self, since: float) -> list[NeedlessEviction]:
        """Each time that the CUDA hold evicted guests for a program that then used no GPU."""
        return [
            it
            for page in await all_pages(self.ask, api.ListNeedlessEvictions(since))
            for it in page.evictions
        ]

    async def uses(self, since: float) -> api.Uses:
        """The caller's attempts, or for an admin everybody's, that ran at or after this Unix time."""
        pages = await all_pages(self.ask, api.ListUses(since))
        found = tuple(use for page in pages for use in page.uses)
        return api.Uses(found, kept_since=max(page.kept_since for page in pages))

    async def caller(self) -> api.Caller:
        """Who the broker takes these credentials for."""
        return await self.ask(api.GetCaller())

    async def report(self, *, within_seconds: float = 7 * 86400, price: float | None = None) -> Report:
        """GPU-hours idle, lent and wasted, and every hand-back. `price` is that of one GPU-hour."""
        from sublet.accounting import report, timeline

        since = time.time() - within_seconds
        caller, events = await self.caller(), await self.transitions()
        uses, gpus, now = await self.uses(since), await self.gpus(), time.time()
        needless = await self.needless_evictions(since)
        return report.build(timeline.of_fleet(events, gpus, since, now), uses, caller, price, needless)

    async def apply_policies(self, file: PathLike) -> Policies:
        """Replace all of the fleet's policies with those in a file. For admins."""
        document = documents.read(Path(file), "policy file", '{"policy": []}')
        return await self.ask(policy_api.ApplyPolicies(document))

    async def policies(self) -> Policies:
        return await self.ask(policy_api.ListPolicies())

    async def violations(self, user: str | None = None, *, only_active: bool = False) -> list[Violation]:
        """List violations, oldest first. With no user: the caller's, or for an admin everybody's."""
        pages = await all_pages(self.ask, policy_api.ListViolations(user, only_active))
        return [it for page in pages for it in page.violations][::-1]

    async def pardon(self, which: int | str, *, reason: str = "") -> list[Violation]:
        """End a violation, by its id, or all of a user's, by their name. For admins."""
        number, user = (which, None) if isinstance(which, int) else (None, which)
        return list((await self.ask(policy_api.Pardon(number, user, reason))).violations)

    async def standing(self, user: str | None = None) -> Standing:
        """Which limits hold on a user, or why none does."""
        return await self.ask(policy_api.ExplainLimits(user))

    async def _ask_sensor(self, node: str | None, request: Request[Reply]) -> Reply:
        if node is None:
            return await asyncio.to_thread(local_sensor.ask, local_sensor.node_here(self._state), request)
        return cast(Reply, await self.ask(api.AskSensor(node, cast(SensorRequest, request))))

    async def training_resumed(self, node: str, gpus: Iterable[int | str] = ()) -> None:
        """Tell a node that its owner is at work. This needs an owner's or an admin's credentials."""
        event, bus = encode(TrainingResumed(listed(gpus, "gpus"))), await self._connection.bus()
        try:
            await bus.store(subjects.training_resumed(node), event)
        except NoResponders:
            raise Unreachable(
                "nothing took the event; it needs an owner's or an admin's credentials"
            ) from None

    async def _store(self, body: bytes, headers: dict[str, str]) -> int:
        """Store a submission. Once sent it may have landed, so it is sent again under the same id."""
        loop = asyncio.get_running_loop()
        message_id = os.urandom(16).hex()
        await self._connection.bus()
        began, maybe_landed = loop.time(), False
        while True:
            try:
                bus = await self._connection.bus()
                return await bus.store(
                    subjects.SUBMIT_DIRECT,
                    body,
                    timeout=_SUBMIT_SECONDS,
                    message_id=message_id,
                    headers=headers,
                )
            except (Full, Unreachable) as error:
                # When one broker of three is full, the other two may have stored the job, and soon take over.
                if isinstance(error, Full) and bus.replicas == 1 and not maybe_landed:
                    raise Full(
                        f"{error}, so the job was not queued; tell the admin, who can run: sublet doctor"
                    ) from None
                await self._connection.move_on()
                maybe_landed = maybe_landed or not isinstance(error, NoResponders)
                if loop.time() - began > (_SUBMIT_RETRY_SECONDS if maybe_landed else _SUBMIT_SECONDS):
                    if maybe_landed:
                        raise Unreachable(
                            f"{error}; the job may have been queued, see: sublet jobs"
                        ) from None
                    raise Unreachable(f"{_NOT_ACCEPTING}; nothing was queued") from None
                await asyncio.sleep(0.1)
