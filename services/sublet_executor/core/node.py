"""Everything an executor decides: which grants to take, whom to evict, and when a claim is met.

An event is a method call with the time, which returns the effects to carry out. Others only read the attributes.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence

from msgspec.structs import replace

from sublet import __version__
from sublet.contracts import features
from sublet.contracts.base import MAX_TEXT_CHARACTERS, Now
from sublet.contracts.gpus import Gpu
from sublet.contracts.leases import (
    Drain,
    ExecutorStatus,
    Grant,
    Launch,
    LeaseCommand,
    OwnerSignal,
    Recorded,
    Release,
    Renew,
    SetBreaker,
    SetDrains,
    Start,
    UnreadableGrant,
)
from sublet.contracts.owner_api import DeviceView
from sublet.contracts.sensor_link import STALE_READING_SECONDS, Reading, StartPulse, stall_excuses
from sublet_executor.core import devices, lease
from sublet_executor.core.claims import NodeClaim, NodeClaims
from sublet_executor.core.lease import Cause, Effect, Kind, Lease, LeaseRules, Stop

MAX_GRANT_AGE_SECONDS = 30.0
# A new executor waits this long for the sensor before it tells a claim that the GPUs are empty.
FIRST_READING_SECONDS = 2.0
# An event this young always evicts, however short the idle window.
_FRESH_EVENT_SECONDS = 2.0
_STALE = "its readings stopped"


class NodeState:
    def __init__(self, rules: LeaseRules, start_id: str, dev_filesystem: int, now: Now) -> None:
        self.leases: dict[str, Lease] = {}
        self.claims = NodeClaims()
        # GPUs that another Sublet on this machine may be lending, each with the reason to show.
        self.withheld: dict[str, str] = {}
        # Why no guest may start: the host has too little disk or memory left.
        self.shortage: str | None = None
        self.drains: tuple[Drain, ...] = ()
        self.overruled: tuple[str, ...] = ()
        self.epoch = 0
        self.gpu_count = 0
        self.cores: int | None = None
        self._rules = rules
        self._start_id = start_id
        self._dev_filesystem = dev_filesystem
        self._began = now.clock
        self._readings: dict[str, Reading] = {}
        self._sensor_present = False
        self._closing = False
        # Every lease id that has had its answer, and when it may be forgotten: once its outcome is
        # recorded, and any copy of its grant would be refused as stale.
        self._answered: dict[str, float | None] = {}

    @property
    def gpus(self) -> list[Gpu]:
        return [reading.gpu for reading in self._readings.values()]

    @property
    def own_gpus(self) -> list[Gpu]:
        """The GPUs that `node.gpus` does not leave out."""
        return [reading.gpu for reading in self._readings.values() if not reading.excluded]

    def changes_gpus(self, reading: Reading) -> bool:
        """Whether this reading would change which GPUs the node has, or which are its own."""
        known = self._readings.get(reading.gpu.uuid)
        return known is None or (self.gpu_count, known.excluded) != (reading.gpu_count, reading.excluded)

    @property
    def is_busy(self) -> bool:
        return bool(self.leases or self.claims.by_id)

    @property
    def owner_waits(self) -> bool:
        """Whether a hand-back is under way. Any thread may ask."""
        return any(it.wanted and not it.stuck for it in list(self.leases.values()))

    def readings_of(self, uuids: Iterable[str]) -> list[Reading]:
        return [self._readings[uuid] for uuid in uuids if uuid in self._readings]

    def indices(self, uuids: Iterable[str]) -> tuple[int, ...]:
        return tuple(sorted(self._readings[uuid].gpu.index for uuid in uuids if uuid in self._readings))

    def used_by(self, pid: int) -> frozenset[str]:
        """The GPUs on which the driver lists this process of an owner's."""
        return frozenset(uuid for uuid, reading in self._readings.items() if pid in reading.owner_pids)

    def shown(self, now: Now) -> Iterator[Gpu]:
        """Yield each GPU as last read, corrected for leases that began since and for readings gone stale."""
        for uuid, reading in self._readings.items():
            gpu = reading.gpu
            if holders := self._holders({uuid}):
                state = "leased" if gpu.state == "harvestable" else gpu.state
                gpu = replace(gpu, lease_id=holders[0].id, state=state)
            if not self._fresh(uuid, now) and reading.readable:
                gpu = replace(gpu, state="unknown", reason=_STALE, utilization_pct=None, idle_seconds=None)
                gpu = replace(gpu, memory_used_bytes=None, health=replace(gpu.health, temperature_c=None))
            yield gpu

    def status(self, pid: int, now: Now) -> ExecutorStatus:
        return ExecutorStatus(
            start_id=self._start_id,
            pid=pid,
            version=__version__,
            features=features.KNOWN,
            node_clock=now.clock,
            lending=self._rules.lending and not self._closing,
            renews=self._rules.renew,
            max_lease_ttl_seconds=self._rules.max_lease_ttl_seconds,
            leases=tuple(it.as_held() for it in self.leases.values()),
            overruled=self.overruled,
            cores=self.cores,
            users=self._rules.users,
            trouble=self.shortage,
        )

    def restore(self, unrecorded_lease_ids: Iterable[str], drains: tuple[Drain, ...]) -> None:
        """Take over what an earlier executor saved."""
        self._answered.update(dict.fromkeys(unrecorded_lease_ids))
        self.drains = drains

    def lend_cores(self, count: int) -> None:
        self.cores = count

    def withhold(self, reasons: dict[str, str]) -> None:
        self.withheld = reasons

    def note_shortage(self, text: str | None) -> None:
        self.shortage = text and text[:MAX_TEXT_CHARACTERS]

    # The scheduler.

    def command(self, command: LeaseCommand | UnreadableGrant, now: Now) -> list[Effect]:
        if command.epoch < self.epoch:
            return []
        self.epoch = command.epoch
        match command:
            case Grant(lease_id=lease_id) | UnreadableGrant(lease_id=lease_id) if (
                lease_id not in self._answered
            ):
                self._answered[lease_id] = None
                if isinstance(command, UnreadableGrant):
                    return [lease.never_ran(lease_id, Cause("failed", "refused", command.detail), now)]
                if refusal := self._refusal(command, now):
                    return [lease.never_ran(lease_id, refusal, now)]
                return self.begin(command, "job", now)
            case Start(lease_id=lease_id):
                return self.step(lease_id, lease.AllReserved(command.rendezvous), now)
            case SetDrains(drains=drains):
                return self._drain(drains, now)
            case SetBreaker(overruled=overruled):
                self.overruled = overruled
            case Renew(start_id=self._start_id):
                renewed = lease.Renewed(command.node_clock + command.duration_seconds)
                return [effect for it in command.lease_ids for effect in self.step(it, renewed, now)]
            case Release(lease_id=lease_id):
                if lease_id not in self._answered:
                    self._answered[lease_id] = None
                    return [lease.never_ran(lease_id, Cause("released", "cancelled", command.detail), now)]
                return self.release(lease_id, command.detail, now)
            case Recorded(lease_id=lease_id):
                self._answered[lease_id] = now.clock + MAX_GRANT_AGE_SECONDS
        return []

    def _drain(self, drains: tuple[Drain, ...], now: Now) -> list[Effect]:
        self.drains, effects = drains, []
        for it in list(self.leases.values()):
            for drain in drains:
                if any(map(drain.covers, self.indices(it.held))) and (drain.detach or it.kind != "pulse"):
                    stop = Stop(Cause("preempted", "drained", drain.reason), self._rules.stop_grace_seconds)
                    effects += self.step(it.id, stop, now)
        return effects

    def direct_grant(
        self, lease_id: str, launch: Launch, index: int | None, ttl_seconds: float | None, now: Now
    ) -> Grant | str:
        """Make a grant for the GPU named, or the one idle longest. Returns the reason if there can be none."""
        seconds = min(ttl_seconds or math.inf, self._rules.max_lease_ttl_seconds)
        problem = f"there is no GPU {index}" if index is not None else "no GPU has been read yet"
        for gpu in sorted(self.gpus, key=lambda gpu: (-(gpu.idle_seconds or 0), gpu.index)):
            if index in (None, gpu.index):
                grant = self._own_grant(lease_id, (gpu.uuid,), launch, seconds, now)
                if not (refusal := self._refusal(grant, now)):
                    return grant
                problem = refusal.detail if index is not None else f"no GPU is harvestable ({refusal.detail})"
        return problem

    def pulse_grant(self, asked: StartPulse, python: str, now: Now) -> Grant | str:
        """Make a pulse's grant, or return why not. The sensor has checked all but what it has not heard yet."""
        for uuid in asked.gpus:
            if self._closing or not self._fresh(uuid, now):
                return "the node is stopping, or cannot see the GPU"
            if self._readings[uuid].excluded:
                return "it is not this node's to lend"
            if uuid in self.withheld:
                return self.withheld[uuid]
            if self._holders({uuid}):
                return "a guest came first"
            if uuid in self.claims.claimed() or self.claims.last_seen(uuid) >= asked.decided_at:
                return "the owner came first"
        # The process ends itself when a step hangs. This is for one that is stuck too deep for that.
        seconds = 2 * asked.timeout_seconds + 3 * len(asked.gpus) * (asked.runs + len(asked.gpus))
        launch = Launch(job_id="pulse", attempt=1, user="", command=asked.command(python))
        return self._own_grant(asked.lease_id, asked.gpus, launch, seconds, now)

    def _own_grant(
        self, lease_id: str, gpus: tuple[str, ...], launch: Launch, seconds: float, now: Now
    ) -> Grant:
        return Grant(
            self.epoch,
            lease_id=lease_id,
            gpus=gpus,
            launch=launch,
            start_id=self._start_id,
            node_clock=now.clock,
            duration_seconds=seconds,
            time_limit_seconds=seconds,
        )

    def begin(self, grant: Grant, kind: Kind, now: Now) -> list[Effect]:
        cores = self._free_cores()[: _cores_for(grant)]
        self.leases[grant.lease_id], effects = lease.begin(grant, kind, self._rules, now, cores)
        return effects

    def _free_cores(self) -> tuple[int, ...]:
        taken = {core for it in self.leases.values() for core in it.cores}
        return tuple(core for core in range(self.cores or 0) if core not in taken)

    def release(self, lease_id: str, detail: str, now: Now) -> list[Effect]:
        stop = Stop(Cause("released", "cancelled", detail), self._rules.stop_grace_seconds)
        return self.step(lease_id, stop, now)

    def _refusal(self, grant: Grant, now: Now) -> Cause | None:
        if grant.start_id != self._start_id:  # the executor before this one may have run it
            return Cause("failed", "lost", "the node's executor restarted")
        problem = None
        if not self._rules.lending or self._closing:
            problem = "the node is not lending"
        elif self.shortage:
            problem = self.shortage
        elif self._rules.users is not None and grant.launch.user not in self._rules.users:
            problem = f"the node does not run jobs of {grant.launch.user}"
        elif not 0 <= now.clock - grant.node_clock <= MAX_GRANT_AGE_SECONDS:
            problem = "the grant arrived too late"
        elif not grant.gpus or len(set(grant.gpus)) != len(grant.gpus):
            problem = "the grant must name each of its GPUs once"
        elif _cores_for(grant) > len(self._free_cores()):
            problem = "too few of its cores are free"
        for uuid in grant.gpus:
            problem = problem or self._unavailable(uuid, now)
        return Cause("failed", "refused", problem) if problem else None

    def _unavailable(self, uuid: str, now: Now) -> str | None:
        reading = self._fresh(uuid, now)
        if reading is None:
            return f"there is no fresh reading of {uuid}"
        gpu = reading.gpu
        if self._holders({uuid}) or reading.guests:
            return f"GPU {gpu.index} has a guest"
        if any(drain.covers(gpu.index) for drain in self.drains):
            return f"GPU {gpu.index} is drained"
        if uuid in self.claims.claimed():
            return f"GPU {gpu.index} is claimed"
        if uuid in self.withheld:
            return f"GPU {gpu.index}: {self.withheld[uuid]}"
        if gpu.lendable_in_seconds != 0:
            return f"GPU {gpu.index}: {gpu.reason}"
        # What came before an offer is for the sensor to weigh: it knows whose processes are there.
        seen_at, offer = self.claims.last_seen(uuid), self.claims.offered.get(uuid)
        if now.clock - seen_at < self._rules.idle_window_seconds and not (offer and seen_at <= offer.since):
            return f"the owner of GPU {gpu.index} was just there"
        return None

    # The guests.

    def step(self, lease_id: str, event: lease.Event, now: Now) -> list[Effect]:
        if lease_id not in self.leases:
            return []
        after, effects = lease.step(self.leases[lease_id], event, self._rules, now)
        if after is None:
            del self.leases[lease_id]
        else:
            self.leases[lease_id] = after
        return effects

    def _holders(self, uuids: Collection[str]) -> list[Lease]:
        return [it for it in self.leases.values() if not it.held.isdisjoint(uuids)]

    def _stop(self, leases: Iterable[Lease], stop: Stop, now: Now) -> list[Effect]:
        return [effect for it in list(leases) for effect in self.step(it.id, stop, now)]

    def tick(self, now: Now) -> list[Effect]:
        effects = []
        for it in list(self.leases.values()):
            if not all(self._fresh(uuid, now) or self._stalled(uuid, now) for uuid in it.grant.gpus):
                effects += self.step(it.id, _unreadable(_STALE), now)
            effects += self.step(it.id, lease.Tick(), now)
        self._answered = {
            lease_id: until
            for lease_id, until in self._answered.items()
            if until is None or until >= now.clock or lease_id in self.leases
        }
        return effects

    def evict_all(self, why: str, now: Now) -> list[Effect]:
        """Kill every guest, because the node cannot tell whether an owner has come."""
        return self._stop(self.leases.values(), Stop(Cause("preempted", "executor_stalled", why)), now)

    def close(self, now: Now) -> list[Effect]:
        """Take no more grants, and stop every guest."""
        self._closing = True
        cause = Cause("preempted", "node_stopping", "Sublet was stopped on the node")
        return self._stop(self.leases.values(), Stop(cause, self._rules.stop_grace_seconds), now)

    # The sensor.

    def reading(self, reading: Reading, now: Now) -> list[Effect]:
        uuid, index = reading.gpu.uuid, reading.gpu.index
        known = self._readings.get(uuid)
        if known and reading.read_at < known.read_at:
            return []
        self._sensor_present = True
        self._readings[uuid] = reading
        effects = []
        if known is None or self.gpu_count != reading.gpu_count:
            effects += self._gpus_changed(reading, now)
        if reading.owner:
            detail = f"the owner returned to GPU {index}: {reading.owner}"
            effects += self._evict({uuid}, "process", detail, now)
        if fault := reading.gpu.health.quarantine:
            cause = Cause("preempted", "quarantined", f"GPU {index} was quarantined ({fault.text})")
            guests = [it for it in self._holders({uuid}) if it.kind != "pulse"]
            effects += self._stop(guests, Stop(cause, self._rules.stop_grace_seconds), now)
        for it in list(self.leases.values()):
            if it.id in reading.guests and uuid not in it.grant.gpus:
                self.leases[it.id] = replace(it, held=it.held | {uuid})
                detail = f"it used GPU {index}, which is not in its lease; keep to CUDA_VISIBLE_DEVICES"
                effects += self.step(it.id, Stop(Cause("failed", "wrong_gpu", detail)), now)
            elif uuid in it.held and not reading.readable:
                effects += self.step(it.id, _unreadable(reading.gpu.reason), now)
            elif it.awaits_blame and not (reading.checked or it.wanted):
                continue
            elif uuid in it.held and it.id not in reading.guests and not reading.residue:
                effects += self.step(it.id, lease.SeenClean(uuid, reading.read_at), now)
        return effects

    def sensor_lost(self, now: Now) -> list[Effect]:
        self._sensor_present = False
        return self.tick(now)

    def _fresh(self, uuid: str, now: Now) -> Reading | None:
        reading = self._readings.get(uuid) if self._sensor_present else None
        return reading if reading and now.clock - reading.read_at <= STALE_READING_SECONDS else None

    def _stalled(self, uuid: str, now: Now) -> bool:
        reading = self._readings.get(uuid) if self._sensor_present else None
        return reading is not None and stall_excuses(reading.read_at, reading.stalled_at, now.clock)

    def _gpus_changed(self, reading: Reading, now: Now) -> list[Effect]:
        self.gpu_count = reading.gpu_count
        self._readings = {
            uuid: other
            for uuid, other in self._readings.items()
            if other is reading or (other.gpu.index != reading.gpu.index and other.gpu.index < self.gpu_count)
        }
        return [effect for claim in self.claims.by_id.values() for effect in self._enforce(claim, now)]

    # The owners.

    def claim(
        self, claim_id: str, who: str, view: DeviceView, now: Now, pid: int = 0, signal: OwnerSignal = "claim"
    ) -> list[Effect]:
        if claim_id in self.claims.by_id:
            return []
        claim = self.claims.by_id[claim_id] = NodeClaim(who, view, pid, signal)
        return self._enforce(claim, now)

    def select(self, view: DeviceView) -> devices.Selection:
        return devices.seen_by(view, self.gpus, self.gpu_count, self._dev_filesystem)

    def offer_ended(self, uuids: frozenset[str], now: Now) -> list[Effect]:
        self.claims.end_offer(uuids, now.clock)
        return self._evict(uuids, "claim", "the owner returned: its pause is over", now)

    def is_met(self, claim_id: str, now: Now) -> bool:
        """Whether the claim's owner may go ahead."""
        uuids = self.claims.by_id[claim_id].selection.uuids
        return not (self._holders(uuids) or self.still_held(claim_id, now))

    def still_held(self, claim_id: str, now: Now) -> list[str]:
        """Say what stands between a claim and its GPUs."""
        starting = now.clock - self._began < FIRST_READING_SECONDS
        if starting and (not self._readings or len(self._readings) < self.gpu_count):
            return ["the node has only just started"]
        held = []
        for uuid in self.claims.by_id[claim_id].selection.uuids:
            reading = self._fresh(uuid, now)
            holders = self._holders({uuid})
            name = f"GPU {self._readings[uuid].gpu.index}"
            for it in holders:
                if it.phase_name != "returning":
                    held.append(f"{name} still has processes of {it.guest_name}")
                elif reading and reading.readable:
                    held.append(f"{name} still has memory of {it.guest_name}")
                else:
                    held.append(f"{name} cannot be read, so it may still have memory of {it.guest_name}")
            if reading and reading.guests and not holders:
                held.append(f"{name} still has memory of an earlier guest")
        return sorted(held)

    def training(self, names: Sequence[int | str], age_seconds: float, now: Now) -> list[Effect]:
        if age_seconds > max(self._rules.idle_window_seconds, _FRESH_EVENT_SECONDS):
            return []
        uuids = devices.named_in_event(names, self.gpus)
        self.claims.saw_owner(uuids, now.clock - age_seconds)
        return self._evict(uuids, "training", "the owner returned: training resumed", now)

    def _enforce(self, claim: NodeClaim, now: Now) -> list[Effect]:
        claim.selection = self.select(claim.view)
        claim.evicted += sum(it.phase_name in ("starting", "running") for it in self._holders(claim.uuids))
        return self._evict(claim.uuids, claim.signal, f"the owner returned: claimed by {claim.who}", now)

    def _evict(self, uuids: Collection[str], signal: OwnerSignal, detail: str, now: Now) -> list[Effect]:
        cause = Cause("preempted", "owner_resumed", detail, owner_signal=signal)
        return self._stop(self._holders(uuids), Stop(cause, self._rules.evict_grace_seconds), now)


def _cores_for(grant: Grant) -> int:
    ranks = grant.launch.ranks
    return len(ranks.own) * ranks.threads if ranks else 0


def _unreadable(why: str) -> Stop:
    return Stop(Cause("preempted", "gpu_unreadable", f"the node could no longer see the GPU: {why}"))
