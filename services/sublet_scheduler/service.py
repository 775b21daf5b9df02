"""The scheduler's process: it stands by, replays the journal, and then leads for as long as its connection lasts."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress

import msgspec

from sublet.bus.connection import Bus, Incoming, Refused
from sublet.bus.leader import CommitBarrier, Leader
from sublet.bus.reconnect import stay_connected
from sublet.bus.streams import FLEET, FLEET_SUBJECTS, LIMITS, SUBMISSIONS, Stored, Streams
from sublet.config.schema import Config
from sublet.contracts import subjects
from sublet.contracts.base import DECODE_ERRORS, Now, encode
from sublet.contracts.gpus import NodeReport
from sublet.contracts.jobs import Job
from sublet.contracts.leases import Grant, LeaseEvent
from sublet.contracts.usage import GpuLimits
from sublet.daemon.main import Context
from sublet.errors import SubletError, Unreachable
from sublet.host.event_loop import first_of, now, pause
from sublet.telemetry import tracing
from sublet_scheduler import telemetry
from sublet_scheduler.api.job_events import JobEvents
from sublet_scheduler.api.old_checkpoints import CheckpointStore
from sublet_scheduler.api.queries import without_secrets
from sublet_scheduler.api.routes import Routes
from sublet_scheduler.api.storage_requests import StorageRequests
from sublet_scheduler.jobs import snapshots
from sublet_scheduler.journal import JOURNAL_HAS_GAPS, Journal, Replayed
from sublet_scheduler.nodes.view import QUIET_SECONDS
from sublet_scheduler.notify.allowed import Allowed
from sublet_scheduler.notify.notifier import Notifier, Sends
from sublet_scheduler.placement import fair_share
from sublet_scheduler.state import Decisions, SchedulerRules, State

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_PENALTIES_SECONDS = 1.0
_FIRST_TERM_TRIES = 5
_NODE_CHECK_SECONDS = 1.0
_STEP_DOWN_SECONDS = 2
_IN_DOUBT = (
    "the broker's store lost part of the journal, so this job may have run; to run it again: sublet retry"
)

_decode_report = msgspec.json.Decoder(NodeReport).decode
_decode_event = msgspec.json.Decoder(LeaseEvent).decode


class Term:
    """One unbroken time as the leader."""

    def __init__(
        self, context: Context, bus: Bus, journal: Journal, state: State, commits: CommitBarrier, sends: Sends
    ) -> None:
        self._bus = bus
        self._streams = Streams(bus)
        self._commits = commits
        self._journal = journal
        self._state = state
        self._telemetry = telemetry.Telemetry(context.tracer, state.jobs.values())
        self._routes = Routes(bus, state, context.config.scheduler.requests_per_second, commits.committed)
        self._checkpoint_store = CheckpointStore(bus, state, context.config.checkpoints, commits.committed)
        self._storage_requests = StorageRequests(state, context.supervisor_id, commits.committed)
        self._new_node = asyncio.Event()
        self._subscriptions: list[Callable[[], Awaitable[None]]] = []
        self._subscribed_at = 0.0
        self._job_events = JobEvents()
        self._notifier = Notifier(context.config, state, commits.committed, sends)
        self._stopping = context.stopping

    async def run(self) -> None:
        if self._journal.in_doubt:
            for job_id in list(self._state.jobs):
                self._cancel_if_in_doubt(job_id)
        await self._listen_to_nodes()
        await self._read_penalties()
        submissions = f"{subjects.SUBMIT}.*"
        await first_of(
            self._commit_until_stopped(),
            self._streams.follow(SUBMISSIONS, submissions, self._state.last_submission, self._on_submission),
            self._routes.serve(),
            self._checkpoint_store.serve(),
            self._storage_requests.serve(self._bus),
            self._maintain_nodes(),
            self._follow_penalties(),
            self._notifier.serve(),
        )

    async def _follow_penalties(self) -> None:
        changed = asyncio.Event()
        await self._bus.subscribe(subjects.limits_key(None), lambda _: changed.set())
        while True:
            await pause(changed, QUIET_SECONDS)
            await asyncio.sleep(_TICK_SECONDS)  # it was heard on its way to the bucket
            await self._read_penalties()

    async def _read_penalties(self) -> None:
        """Read users' penalties, but give up soon: placement must not wait for a bucket that cannot be read."""
        with suppress(Unreachable, Refused, TimeoutError, *DECODE_ERRORS):
            async with asyncio.timeout(_PENALTIES_SECONDS):
                found = await self._streams.last(LIMITS, subjects.limits_key(None))
            self._state.shares.penalize(
                msgspec.json.decode(found[1], type=GpuLimits).penalties if found else ()
            )

    async def _listen_to_nodes(self) -> None:
        """Subscribe afresh to nodes' reports and events. A KV watcher would go quiet without saying so."""
        for unsubscribe in self._subscriptions:
            await unsubscribe()
        self._subscriptions = [
            await self._bus.subscribe(FLEET_SUBJECTS, self._on_report),
            await self._bus.subscribe("lease.event.*", self._on_lease_event),
        ]
        self._subscribed_at = now().clock

    async def _maintain_nodes(self) -> None:
        """Make the slow requests to the broker about nodes, which placement must not wait for."""
        with suppress(Unreachable, Refused):  # without it, each node is heard within a heartbeat
            async with aclosing(self._streams.read(FLEET, FLEET_SUBJECTS)) as entries:
                async for entry in entries:
                    if subjects.name_in(entry.subject, 2) in self._state.nodes:
                        self._on_report(entry)
        with_consumer: set[str] = set()
        while True:
            with suppress(Unreachable, Refused):
                for node in self._state.nodes.keys() - with_consumer:
                    await self._streams.create_training_consumer(node)
                    with_consumer.add(node)
            silent = {name for name, node in self._state.nodes.items() if node.silence(now().clock)}
            self._telemetry.note_silence(silent)
            # Brokers in a cluster can lose track of a subscription. What is missed meanwhile is sent again.
            due = self._bus.replicas > 1 and now().clock - self._subscribed_at > QUIET_SECONDS
            if due and (silent or not self._state.nodes):
                await self._listen_to_nodes()
            await pause(self._new_node, _NODE_CHECK_SECONDS)

    def _cancel_if_in_doubt(self, job_id: str) -> None:
        if int(job_id.partition("_")[0]) <= self._journal.in_doubt:
            self._state.cancel(job_id, f"{_IN_DOUBT} {job_id}", now())

    def _on_submission(self, message: Stored) -> None:
        if message.subject == subjects.LOST_SUBMISSION:
            self._state.last_submission = message.sequence
            return
        traceparent = tracing.from_headers(message.headers)
        if traceparent is None:
            self._telemetry.untraced.add(str(message.sequence))
        user = subjects.name_in(message.subject, 2)
        traceparent = traceparent or tracing.new_trace()
        self._state.submit(message.sequence, user, message.data, traceparent, message.stored_at, now())
        self._cancel_if_in_doubt(str(message.sequence))
        self._commits.wake()

    def _on_report(self, message: Incoming | Stored) -> None:
        try:
            report = _decode_report(message.data)
        except DECODE_ERRORS as error:
            log.warning("ignored a report", extra={"subject": message.subject, "error": str(error)})
            return
        name = subjects.name_in(message.subject, 2)
        if name not in self._state.nodes:
            self._new_node.set()
        self._state.report(name, report, now())
        self._commits.wake()

    def _on_lease_event(self, message: Incoming) -> None:
        try:
            event = _decode_event(message.data)
        except DECODE_ERRORS as error:
            log.warning("ignored an event", extra={"subject": message.subject, "error": str(error)})
            return
        self._state.lease_event(subjects.name_in(message.subject, 2), event, now())
        self._commits.wake()

    async def _commit_until_stopped(self) -> None:
        """Store decisions a batch at a time. What arrives while one batch is being stored makes the next."""
        ticked_at = 0.0
        while not self._stopping.is_set():
            moment = now()
            if moment.clock - ticked_at >= _TICK_SECONDS / 2:
                ticked_at = moment.clock
                self._state.tick(moment)
                self._journal.learn(self._state.matcher.idle_forecast.learned)
                self._telemetry.note_breaker(self._state.overruled)
            with self._commits.committing():
                decisions = await self._commit(moment)
            self._notifier.note(decisions.changes)
            for change in decisions.changes:
                self._telemetry.note(change, moment.wall)
                if change.after.finished and change.before and change.before.checkpoint:
                    self._checkpoint_store.sweep_due.set()
            await self._journal.drop_old_submissions()
            if self._journal.compacting:
                await self._journal.finish_compaction(self._state.node_records)
            elif not self._state.more_to_place:
                await self._commits.wait_for_work(_TICK_SECONDS)
        await self._journal.step_down()

    async def _commit(self, moment: Now) -> Decisions:
        """Store what has been decided, and only then tell nodes and users."""
        decisions = self._state.take(moment)
        last_submission = self._state.last_submission
        changed = {change.after.id: change.after for change in decisions.changes}
        rewritten = self._journal.compaction_step(self._state.jobs)
        if changed or rewritten or decisions.nodes:
            with telemetry.JOURNAL_WRITE.time():
                await self._journal.write([*changed.values(), *rewritten], decisions.nodes, last_submission)
        if last_submission >= self._journal.in_doubt:
            self._journal.in_doubt = 0
        if self._journal.heartbeat_due:
            await self._journal.write_heartbeat(last_submission)
        for node, command in decisions.commands:
            headers = None
            if isinstance(command, Grant) and (job := self._state.jobs.get(command.launch.job_id)):
                headers = {tracing.HEADER: telemetry.lease_span(job, command.lease_id)}
            await self._bus.publish(subjects.lease_command(node), encode(command), headers)
        for job in self._job_events.due(changed, moment.clock):
            await self._bus.publish(subjects.job_event(job.user, job.id), encode(without_secrets(job)))
        for user in {it.after.user for it in decisions.changes if _gives_up_files(it.before, it.after)}:
            await self._bus.publish(subjects.STORAGE_UNWANTED, user.encode())
        return decisions


def _gives_up_files(before: Job | None, after: Job) -> bool:
    had = before and before.files and snapshots.manifests_of(before)
    return bool(had and not set(had) <= set(snapshots.manifests_of(after)))


def _rules(config: Config, personal: bool) -> SchedulerRules:
    settings, share = config.scheduler, config.fair_share
    return SchedulerRules(
        settings.node_timeout,
        settings.history,
        settings.jobs_per_user,
        breaker_pct=config.health.breaker_pct,
        reserve_after_seconds=settings.reserve_after,
        shared_checkpoints=config.checkpoints.shared,
        fair_share=fair_share.ShareRules(share.half_life, share.weights, share.caps, share.cap),
        policy=settings.policy,
        keep_files_seconds=config.storage.keep,
        own_folders=personal and not config.guests.sandbox,
        notify_refusal=Allowed(config.notify, config.mail).why_refuse,
    )


class Scheduler:
    def __init__(self, context: Context, leader: Leader) -> None:
        self._context = context
        self._leader = leader
        self._started = False
        self._failed_starts = 0
        # All that it knew when its last term ended, in case the broker comes back with less.
        self._remembered: Replayed | None = None
        self._sends: Sends = {}

    async def session(self, bus: Bus) -> None:
        streams = Streams(bus)
        try:
            # A cluster keeps its streams, and asking after them would wait for each one's own election.
            if not self._started or bus.replicas == 1:
                await streams.create(self._context.config.scheduler.log_storage)
            # Under `sublet up` there is no standing by, and ready means leading.
            if not self._context.personal:
                self._say_ready()
            while not self._context.stopping.is_set():
                await self._try_to_lead(bus, streams)
        except (Unreachable, Refused) as error:
            if self._context.personal and not self._started:
                self._failed_starts += 1
            if self._failed_starts >= _FIRST_TERM_TRIES:
                raise SubletError(f"the scheduler cannot use the broker's store: {error}") from None
            raise

    def _say_ready(self) -> None:
        if not self._started:
            self._started = True
            self._context.ready()

    async def _try_to_lead(self, bus: Bus, streams: Streams) -> None:
        journal = Journal(bus, streams, self._leader.name)
        await self._leader.wait_for_doubt(journal)
        if not self._leader.led_last:
            self._remembered = None
        remembered = self._remembered
        replayed = await journal.prepare(now().wall, remembered.epoch if remembered else 0)
        lost = remembered and (
            replayed.has_gaps or replayed.in_doubt or replayed.changes < remembered.changes
        )
        if remembered and lost:
            replayed = self._remembered = remembered._replace(epoch=replayed.epoch)
        elif replayed.has_gaps:
            raise Refused(JOURNAL_HAS_GAPS)
        state = State(
            replayed.epoch, _rules(self._context.config, self._context.personal), now(), replayed.learned
        )
        state.restore(replayed.jobs.values(), replayed.nodes, replayed.last_submission, now())
        await streams.open_submissions(state.last_submission)
        if not await self._leader.wait_for_turn(journal):
            return
        if lost:
            log.warning("the journal has lost changes; writing it again from memory")
            await journal.replace_all(replayed)
        self._remembered = None
        del replayed, remembered  # or these would keep old copies of every job for the whole term
        with self._leader.leading() as commits:
            try:
                await journal.write_heartbeat()
                self._say_ready()
                log.info("leading", extra={"epoch": state.epoch, "jobs": len(state.jobs)})
                telemetry.LEADER.set(1)
                await Term(self._context, bus, journal, state, commits, self._sends).run()
            finally:
                self._remembered = journal.contents(state.jobs, state.node_records, state.last_submission)
                telemetry.stepped_down()


async def serve(context: Context) -> None:
    leader = Leader(context.supervisor_id, context.stopping)
    session = Scheduler(context, leader).session
    await first_of(
        stay_connected(context.credentials, "scheduler", session), leader.stopped(_STEP_DOWN_SECONDS)
    )
