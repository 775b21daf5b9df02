"""The policy service's shell. Each connection to the broker is one term: read the records, then serve."""

import asyncio
import logging
from contextlib import suppress
from typing import get_args

import msgspec

from sublet.bus.connection import Bus, Incoming
from sublet.bus.reconnect import stay_connected
from sublet.bus.streams import Streams
from sublet.contracts import subjects
from sublet.contracts.base import DECODE_ERRORS
from sublet.contracts.policies import Channel, Record
from sublet.contracts.usage import HostUsage
from sublet.daemon.main import Context
from sublet.host.event_loop import first_of, now, pause
from sublet_policy import telemetry
from sublet_policy.engine.evaluator import Evaluator, EvaluatorRules
from sublet_policy.engine.usage_windows import UsageWindows
from sublet_policy.inputs.prometheus import Prometheus
from sublet_policy.limits_publisher import LimitsPublisher
from sublet_policy.notify.pending import PendingNotices
from sublet_policy.notify.senders import Senders
from sublet_policy.records import HEARTBEAT_SECONDS, RecordStore
from sublet_policy.routes import Routes

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
# Between savings of GPU-hours, checks of the bucket, and clearings of what is too old to keep.
_CHORES_SECONDS = 60
_WIND_DOWN_SECONDS = 4

_decode_usage = msgspec.json.Decoder(HostUsage).decode


class Term:
    def __init__(self, context: Context, bus: Bus, store: RecordStore, judge: Evaluator) -> None:
        self._context = context
        self._bus = bus
        self._store = store
        self._judge = judge
        self._bucket = LimitsPublisher(bus)
        self._telemetry = telemetry.Telemetry(judge)
        self._work = asyncio.Event()
        self._next_commit = asyncio.Event()
        self._limits_stale = True
        self._must_write = False
        self._complained_of: set[str] = set()

    async def run(self, prometheus: Prometheus, pending_notices: PendingNotices) -> None:
        can_query = bool(self._context.config.policy.prometheus)
        telemetry.LEADER.set(1)
        try:
            await first_of(
                self._listen_to_wardens(),
                self._commit_until_stopped(pending_notices),
                Routes(self._bus, self._judge, self._bucket, can_query, self._committed).serve(),
                prometheus.serve(self._judge, self._work.set),
                *(
                    pending_notices.serve(it, self._judge, self._confirmed, self._context.stopping)
                    for it in get_args(Channel)
                ),
            )
        finally:
            self._telemetry.close()

    async def _listen_to_wardens(self) -> None:
        """Brokers in a cluster can lose track of a subscription, so it is made again now and then."""
        while True:
            unsubscribe = await self._bus.subscribe("usage.*", self._on_usage)
            await (asyncio.sleep(_CHORES_SECONDS) if self._bus.replicas > 1 else asyncio.Future())
            await unsubscribe()

    def _on_usage(self, message: Incoming) -> None:
        host = subjects.name_in(message.subject, 1)
        try:
            usage = _decode_usage(message.data)
        except DECODE_ERRORS as error:
            if host not in self._complained_of:
                self._complained_of.add(host)
                log.warning("ignored a report", extra={"host": host, "error": str(error)})
            return
        active, is_new = len(self._judge.active), host not in self._judge.meters.hosts
        self._judge.observe(host, usage, now().wall)
        self._limits_stale |= is_new
        if is_new or len(self._judge.active) != active:
            self._work.set()

    async def _committed(self) -> None:
        """Wait until all that has been decided so far is stored, and its limits are in the bucket."""
        self._work.set()
        await self._next_commit.wait()

    async def _confirmed(self) -> None:
        """The same, with a write that shows that this is still the leader."""
        self._must_write = True
        await self._committed()

    async def _commit_until_stopped(self, pending_notices: PendingNotices) -> None:
        chores_at = 0.0
        while not self._context.stopping.is_set() or pending_notices.busy:
            if chores := now().clock >= chores_at:
                chores_at, self._limits_stale = now().clock + _CHORES_SECONDS, True
                await self._bucket.read()
                self._judge.forget_old(now().wall)
            await self._commit(with_tallies=chores)
            await pause(self._work, _TICK_SECONDS)
        await self._commit(with_tallies=True)
        await self._store.step_down()

    async def _commit(self, with_tallies: bool) -> None:
        commit, self._next_commit = self._next_commit, asyncio.Event()
        self._judge.tick(now().wall)
        changes = self._judge.take(with_tallies)
        due = self._bucket.due(self._judge) if changes.write or self._limits_stale else {}
        must_write, self._must_write, self._limits_stale = self._must_write, False, False
        if not changes.write and (must_write or due or changes.drop):
            await self._store.mark()
        for record in changes.write:
            await self._store.write(record)
        await self._bucket.write(due)
        commit.set()
        self._telemetry.note(changes.write)
        for record in changes.drop:
            await self._store.drop(record)
            await self._keep_the_lead()
        await self._keep_the_lead()

    async def _keep_the_lead(self) -> None:
        if now().clock - self._store.written_at >= HEARTBEAT_SECONDS:
            await self._store.mark()


class Service:
    def __init__(self, context: Context) -> None:
        config, senders = context.config, Senders(context.config)
        self._context = context
        self._rules = EvaluatorRules(
            senders.channels, config.mail.on_end, config.policy.keep, config.policy.max_active
        )
        self._meters = UsageWindows()
        self._prometheus = Prometheus(config.policy)
        self._pending_notices = PendingNotices(senders)
        self._held: dict[str, Record] = {}
        self._started = False
        self._not_leading = asyncio.Event()
        self._not_leading.set()

    async def session(self, bus: Bus) -> None:
        """Being fenced ends it, and the next one stands by."""
        # A fleet of login nodes needs no scheduler, so the bucket may not be there yet.
        await Streams(bus).create(self._context.config.scheduler.log_storage, update=False)
        if not self._started:
            self._started = True
            self._context.ready()
        # A supervisor gives each restart the same name, so that it need not wait out its own term.
        store = RecordStore(bus, self._context.supervisor_id, self._held)
        await store.wait_for_turn()
        self._not_leading.clear()
        try:
            judge = Evaluator(self._rules, self._meters, await store.take_over(), now().wall)
            log.info("leading", extra={"policies": len(judge.policies), "active": len(judge.active)})
            await Term(self._context, bus, store, judge).run(self._prometheus, self._pending_notices)
        finally:
            self._not_leading.set()
        await asyncio.Future()  # it has stepped down, and must not take over again

    async def wind_down(self) -> None:
        await self._context.stopping.wait()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._not_leading.wait(), _WIND_DOWN_SECONDS)


async def serve(context: Context) -> None:
    service = Service(context)
    await first_of(stay_connected(context.credentials, "policy", service.session), service.wind_down())
