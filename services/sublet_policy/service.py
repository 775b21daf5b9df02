"""The policy service's process: it stands by, reads the records, and then leads for as long as its connection lasts."""

import asyncio
import logging
from typing import get_args

import msgspec

from sublet.bus.connection import Bus, Incoming
from sublet.bus.leader import CommitBarrier, Leader
from sublet.bus.reconnect import stay_connected
from sublet.bus.streams import POLICY, Streams
from sublet.contracts import subjects
from sublet.contracts.base import DECODE_ERRORS
from sublet.contracts.policies import Channel, Record
from sublet.contracts.usage import HostUsage
from sublet.daemon.main import Context
from sublet.host.event_loop import first_of, now
from sublet_policy import telemetry
from sublet_policy.engine.evaluator import Evaluator, EvaluatorRules
from sublet_policy.engine.usage_windows import UsageWindows
from sublet_policy.inputs.prometheus import Prometheus
from sublet_policy.limits_publisher import LimitsPublisher
from sublet_policy.notify.pending import PendingNotices
from sublet_policy.notify.senders import Senders
from sublet_policy.records import RecordStore
from sublet_policy.routes import Routes

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
# How often GPU-hours are saved, the limits bucket is checked, and what is too old to keep is dropped.
_CHORES_SECONDS = 60
_STEP_DOWN_SECONDS = 4

_decode_usage = msgspec.json.Decoder(HostUsage).decode


class Term:
    """One unbroken time as the leader. A commit also puts its limits in the bucket."""

    def __init__(
        self, context: Context, bus: Bus, store: RecordStore, evaluator: Evaluator, commits: CommitBarrier
    ) -> None:
        self._context = context
        self._bus = bus
        self._store = store
        self._evaluator = evaluator
        self._limits = LimitsPublisher(bus)
        self._telemetry = telemetry.Telemetry(evaluator)
        self._commits = commits
        self._limits_stale = True
        self._must_write = False
        self._warned_hosts: set[str] = set()

    async def run(self, prometheus: Prometheus, pending_notices: PendingNotices) -> None:
        can_query = bool(self._context.config.policy.prometheus)
        telemetry.LEADER.set(1)
        try:
            await first_of(
                self._listen_to_wardens(),
                self._commit_until_stopped(pending_notices),
                Routes(self._bus, self._evaluator, self._limits, can_query, self._commits.committed).serve(),
                prometheus.serve(self._evaluator, self._commits.wake),
                *(
                    pending_notices.serve(it, self._evaluator, self._confirmed, self._context.stopping)
                    for it in get_args(Channel)
                ),
            )
        finally:
            self._telemetry.close()

    async def _listen_to_wardens(self) -> None:
        """Subscribe to usage reports, and again now and then: brokers in a cluster can lose track of a subscription."""
        while True:
            unsubscribe = await self._bus.subscribe("usage.*", self._on_usage)
            await (asyncio.sleep(_CHORES_SECONDS) if self._bus.replicas > 1 else asyncio.Future())
            await unsubscribe()

    def _on_usage(self, message: Incoming) -> None:
        host = subjects.name_in(message.subject, 1)
        try:
            usage = _decode_usage(message.data)
        except DECODE_ERRORS as error:
            if host not in self._warned_hosts:
                self._warned_hosts.add(host)
                log.warning("ignored a report", extra={"host": host, "error": str(error)})
            return
        active, is_new = len(self._evaluator.active), host not in self._evaluator.meters.hosts
        self._evaluator.observe(host, usage, now().wall)
        self._limits_stale |= is_new
        if is_new or len(self._evaluator.active) != active:
            self._commits.wake()

    async def _confirmed(self) -> None:
        """Wait for a commit that writes something, which shows that this is still the leader."""
        self._must_write = True
        await self._commits.committed()

    async def _commit_until_stopped(self, pending_notices: PendingNotices) -> None:
        chores_at = 0.0
        while not self._context.stopping.is_set() or pending_notices.busy:
            if chores := now().clock >= chores_at:
                chores_at, self._limits_stale = now().clock + _CHORES_SECONDS, True
                await self._limits.read()
                self._evaluator.forget_old(now().wall)
            await self._commit(with_tallies=chores)
            await self._commits.wait_for_work(_TICK_SECONDS)
        await self._commit(with_tallies=True)
        await self._store.step_down()

    async def _commit(self, with_tallies: bool) -> None:
        with self._commits.committing():
            self._evaluator.tick(now().wall)
            changes = self._evaluator.take(with_tallies)
            due = self._limits.due(self._evaluator) if changes.write or self._limits_stale else {}
            must_write, self._must_write, self._limits_stale = self._must_write, False, False
            if not changes.write and (must_write or due or changes.drop):
                await self._store.write_heartbeat()
            for record in changes.write:
                await self._store.write(record)
            await self._limits.write(due)
        self._telemetry.note(changes.write)
        for record in changes.drop:
            await self._store.drop(record)
            if self._store.heartbeat_due:
                await self._store.write_heartbeat()
        if self._store.heartbeat_due:
            await self._store.write_heartbeat()


class Service:
    def __init__(self, context: Context, leader: Leader) -> None:
        config, senders = context.config, Senders(context.config)
        self._context = context
        self._rules = EvaluatorRules(
            senders.channels, config.mail.on_end, config.policy.keep, config.policy.max_active
        )
        self._usage_windows = UsageWindows()
        self._prometheus = Prometheus(config.policy)
        self._pending_notices = PendingNotices(senders)
        self._remembered: dict[str, Record] = {}
        self._started = False
        self._leader = leader

    async def session(self, bus: Bus) -> None:
        # A fleet of login nodes needs no scheduler, so the bucket may not be there yet.
        await Streams(bus).create(self._context.config.scheduler.log_storage, update=False)
        if not self._started:
            self._started = True
            self._context.ready()
        await Streams(bus).ensure(POLICY)
        while not self._context.stopping.is_set():
            await self._try_to_lead(bus)

    async def _try_to_lead(self, bus: Bus) -> None:
        store = RecordStore(bus, self._leader.name, self._remembered)
        await self._leader.wait_for_doubt(store)
        if not self._leader.led_last:
            self._remembered.clear()
        records = await store.read()
        if not await self._leader.wait_for_turn(store):
            return
        with self._leader.leading() as commits:
            records = await store.take_over(records)
            evaluator = Evaluator(self._rules, self._usage_windows, records, now().wall)
            del records  # or they would stay in memory for the whole term
            log.info("leading", extra={"policies": len(evaluator.policies), "active": len(evaluator.active)})
            await Term(self._context, bus, store, evaluator, commits).run(
                self._prometheus, self._pending_notices
            )


async def serve(context: Context) -> None:
    leader = Leader(context.supervisor_id, context.stopping)
    session = Service(context, leader).session
    await first_of(stay_connected(context.credentials, "policy", session), leader.stopped(_STEP_DOWN_SECONDS))
