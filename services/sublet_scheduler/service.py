"""The scheduler's shell. Each connection to the broker is one term: replay the journal, then serve."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing
from functools import cache, partial

import msgspec

from sublet.bus.connection import Bus, Fenced, Incoming
from sublet.bus.session import stay_connected
from sublet.bus.streams import FLEET, FLEET_SUBJECTS, SUBMISSIONS, Stored, Streams
from sublet.contracts import subjects
from sublet.contracts.base import DECODE_ERRORS, encode
from sublet.contracts.gpus import NodeReport
from sublet.contracts.leases import Grant, LeaseEvent
from sublet.errors import SubletError
from sublet.service import Context, first_of, now, pause
from sublet.telemetry import tracing
from sublet_scheduler import telemetry
from sublet_scheduler.desk import Desk
from sublet_scheduler.journal import Journal
from sublet_scheduler.queries import without_secrets
from sublet_scheduler.state import Decisions, State

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5

_decode_report = msgspec.json.Decoder(NodeReport).decode
_decode_event = msgspec.json.Decoder(LeaseEvent).decode


class Term:
    def __init__(self, context: Context, bus: Bus, streams: Streams, journal: Journal, state: State) -> None:
        self._bus = bus
        self._streams = streams
        self._journal = journal
        self._state = state
        self._telemetry = telemetry.Telemetry(context.tracer, state.jobs.values())
        self._desk = Desk(bus, streams, state, context.config.scheduler.admins, self._committed)
        self._work = asyncio.Event()
        self._next_commit = asyncio.Event()
        self._with_consumer: set[str] = set()

    async def run(self, ready: Callable[[], None]) -> None:
        # The bucket's subjects are watched directly: a KV watcher goes quiet without saying so.
        await self._bus.subscribe(FLEET_SUBJECTS, self._on_report)
        await self._bus.subscribe("lease.event.*", self._on_lease_event)
        async with aclosing(self._streams.read(FLEET, FLEET_SUBJECTS)) as entries:
            async for entry in entries:
                self._on_report(entry)
        ready()
        submissions = f"{subjects.SUBMIT}.*"
        await first_of(
            self._commit_for_ever(),
            self._streams.follow(SUBMISSIONS, submissions, self._state.last_submission, self._on_submission),
            self._desk.serve(),
        )

    def _on_submission(self, message: Stored) -> None:
        traceparent = tracing.from_headers(message.headers)
        if traceparent is None:
            self._telemetry.untraced.add(str(message.sequence))
        user = subjects.name_in(message.subject, 2)
        traceparent = traceparent or tracing.new_trace()
        self._state.submit(message.sequence, user, message.data, traceparent, message.stored_at, now())
        self._work.set()

    def _on_report(self, message: Incoming | Stored) -> None:
        try:
            report = _decode_report(message.data)
        except DECODE_ERRORS as error:
            log.warning("ignored a report", extra={"subject": message.subject, "error": str(error)})
            return
        self._state.report(subjects.name_in(message.subject, 2), report, now())
        self._work.set()

    def _on_lease_event(self, message: Incoming) -> None:
        try:
            event = _decode_event(message.data)
        except DECODE_ERRORS as error:
            log.warning("ignored an event", extra={"subject": message.subject, "error": str(error)})
            return
        self._state.lease_event(subjects.name_in(message.subject, 2), event, now())
        self._work.set()

    async def _committed(self) -> None:
        """Wait until all that has been decided so far is in the journal."""
        self._work.set()
        await self._next_commit.wait()

    async def _commit_for_ever(self) -> None:
        """What arrives while one batch is being stored makes the next."""
        ticked_at = 0.0
        while True:
            moment = now()
            if moment.clock - ticked_at >= _TICK_SECONDS / 2:
                ticked_at = moment.clock
                self._state.tick(moment)
            commit, self._next_commit = self._next_commit, asyncio.Event()
            decisions = self._state.take(moment)
            changed = {change.after.id: change.after for change in decisions.changes}
            again = self._journal.snapshot_step(self._state.jobs)
            if changed or again or decisions.hardware:
                with telemetry.JOURNAL_WRITE.time():
                    await self._journal.write([*changed.values(), *again], decisions.hardware)
            await self._act(decisions)
            for job in changed.values():
                await self._bus.publish(subjects.job_event(job.user, job.id), encode(without_secrets(job)))
            commit.set()
            for change in decisions.changes:
                self._telemetry.note(change, moment.wall)
            if self._journal.in_snapshot:
                await self._journal.finish_snapshot(
                    {name: it.hardware for name, it in self._state.nodes.items()}
                )
            else:
                await pause(self._work, _TICK_SECONDS)

    async def _act(self, decisions: Decisions) -> None:
        if len(self._with_consumer) < len(self._state.nodes):
            for node in self._state.nodes.keys() - self._with_consumer:
                await self._streams.create_training_consumer(node)
                self._with_consumer.add(node)
        for node, command in decisions.commands:
            headers = None
            if isinstance(command, Grant) and (job := self._state.jobs.get(command.launch.job_id)):
                headers = {tracing.HEADER: telemetry.lease_span(job, command.lease_id)}
            await self._bus.publish(subjects.lease_command(node), encode(command), headers)


async def _serve_term(context: Context, ready: Callable[[], None], bus: Bus) -> None:
    settings = context.config.scheduler
    streams = Streams(bus)
    await streams.create(settings.log_storage)
    journal = Journal(bus, streams)
    replayed = await journal.take_over(now().wall)
    state = State(replayed.epoch, settings.node_timeout, settings.history, now())
    state.restore(replayed.jobs.values(), replayed.hardware, replayed.last_submission, now())
    replayed.jobs.clear()
    log.info("leading", extra={"epoch": state.epoch, "jobs": len(state.jobs)})
    try:
        await Term(context, bus, streams, journal, state).run(ready)
    except Fenced:
        raise SubletError("another scheduler has taken over the journal; run only one") from None


async def serve(context: Context) -> None:
    term = partial(_serve_term, context, cache(context.ready))
    await first_of(stay_connected(context.config.nats.url or "", "scheduler", term), context.stopping.wait())
