"""The life of one lease, as a pure state machine.

    Starting -> Running -> Stopping -> Returning -> returned

A lease only moves right, and may skip a phase. Starting lasts until every preparation step is done. Stopping
lasts until every process of the guest is gone; the outcome is known then, so that the job can move on. Returning
lasts until a later reading shows none of the guest's memory; only then are the GPUs free. The first cause to stop
a lease is its outcome, except that a GPU's fault excuses a command's failure, whose outcome therefore waits for
one reading. An event that does not fit the phase is late or repeated, and changes nothing.

A killed process can wait in the kernel for ever, as on a filesystem that does not answer. It can never run again,
so its lease is returned as soon as a reading shows nothing of it on the GPUs.
"""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from sublet.contracts.base import MAX_TEXT_CHARACTERS, Now
from sublet.contracts.layouts import Rendezvous
from sublet.contracts.leases import (
    EndReason,
    Grant,
    HeldLease,
    LeaseEnded,
    LeasePhase,
    LeaseReturned,
    LeaseStarted,
    Outcome,
    OwnerSignal,
)
from sublet.units import format_duration

# Who asked for a lease: the scheduler, a caller of the node's HTTP API, or the sensor.
Kind = Literal["job", "direct", "pulse"]

# A command that failed has its outcome held this long at most, for the sensor to say if the GPU was to blame.
_BLAME_SECONDS = 1.0


class LeaseRules(Struct, frozen=True, kw_only=True):
    lending: bool
    idle_window_seconds: float
    max_lease_ttl_seconds: float
    renew: bool
    evict_grace_seconds: float
    stop_grace_seconds: float
    stuck_after_seconds: float
    start_timeout_seconds: float = 60
    # Whose jobs the node runs. None is everybody's.
    users: tuple[str, ...] | None = None
    # The names of the steps that must be done before a guest executes.
    preparation: tuple[str, ...] = ("keeper",)


class Cause(Struct, frozen=True):
    status: Outcome
    reason: EndReason
    detail: str
    exit_code: int | None = None
    owner_signal: OwnerSignal | None = None


# Phases.


class Starting(Struct, frozen=True):
    """The guest has not executed. A lease with ranks stays here after its last step, until `AllReserved`."""

    waiting_for: frozenset[str]


class Running(Struct, frozen=True):
    # When the first process was told to execute.
    since: float


class Stopping(Struct, frozen=True):
    cause: Cause
    # SIGKILL is due then, or was sent then.
    kill_at: float
    killed: bool
    # The outcome went out already, because the guest would not die.
    reported: bool = False
    # Since when all that is left of the guest has been killed, and waiting in the kernel.
    blocked_at: float | None = None


class Returning(Struct, frozen=True):
    gone_at: float
    # How the command failed, while that is not yet reported.
    failure: Cause | None = None


class Lease(Struct, frozen=True, kw_only=True):
    grant: Grant
    kind: Kind
    # The granted GPUs, and any that the guest strayed onto, less those seen clean since it went.
    held: frozenset[str]
    expires_at: float
    limit_at: float | None
    phase: Starting | Running | Stopping | Returning
    executed: bool = False
    started_at: float | None = None
    # When an owner first asked for one of its GPUs, and how.
    wanted: tuple[float, OwnerSignal] | None = None
    stuck: bool = False
    # With ranks: which of the node's lent cores are its own, and, once it is reserved, where its peers can find it.
    cores: tuple[int, ...] = ()
    rendezvous: Rendezvous | None = None

    @property
    def id(self) -> str:
        return self.grant.lease_id

    def waits_only_for(self, step: str) -> bool:
        return self.phase == Starting(frozenset({step}))

    @property
    def awaits_blame(self) -> bool:
        return isinstance(self.phase, Returning) and self.phase.failure is not None

    @property
    def guest_name(self) -> str:
        return "a health pulse" if self.kind == "pulse" else f"job {self.grant.launch.job_id}"

    @property
    def phase_name(self) -> LeasePhase:
        return _PHASE_NAMES[type(self.phase)]

    def as_held(self) -> HeldLease:
        gpus, direct = tuple(sorted(self.held)), self.kind != "job"
        return HeldLease(self.id, gpus, self.phase_name, direct, len(self.cores), self.rendezvous)


_PHASE_NAMES: dict[type, LeasePhase] = {
    Starting: "starting",
    Running: "running",
    Stopping: "stopping",
    Returning: "returning",
}


# Events.


class Prepared(Struct, frozen=True):
    step: str
    # Given with the last step of a lease that has ranks.
    rendezvous: Rendezvous | None = None


class AllReserved(Struct, frozen=True):
    first_node: Rendezvous


class Executed(Struct, frozen=True): ...


class Exited(Struct, frozen=True):
    """The command's own process ended. A negative code is a signal."""

    code: int
    signal_name: str = ""


class Stop(Struct, frozen=True):
    cause: Cause
    grace_seconds: float = 0


class Gone(Struct, frozen=True):
    """No process of the guest is left."""


class Blocked(Struct, frozen=True):
    """Every process that is left has been killed, but is waiting in the kernel."""


class SeenClean(Struct, frozen=True):
    uuid: str
    read_at: float


class Renewed(Struct, frozen=True):
    until: float


class Tick(Struct, frozen=True): ...


Event = Prepared | AllReserved | Executed | Exited | Stop | Gone | Blocked | SeenClean | Renewed | Tick


# Effects. Those that are messages go to whoever asked for the lease.


class Prepare(Struct, frozen=True):
    lease_id: str


class Execute(Struct, frozen=True):
    lease_id: str
    first_node: Rendezvous | None = None


class Terminate(Struct, frozen=True):
    lease_id: str


class Kill(Struct, frozen=True):
    lease_id: str


class HandedBack(Struct, frozen=True):
    """An owner got this lease's GPUs back."""

    lease_id: str
    signal: OwnerSignal
    seconds: float


Report = LeaseStarted | LeaseEnded | LeaseReturned
Effect = Prepare | Execute | Terminate | Kill | HandedBack | Report


def begin(
    grant: Grant, kind: Kind, rules: LeaseRules, now: Now, cores: tuple[int, ...] = ()
) -> tuple[Lease, list[Effect]]:
    cap = grant.duration_seconds if kind == "pulse" else rules.max_lease_ttl_seconds
    lease = Lease(
        grant=grant,
        kind=kind,
        phase=Starting(frozenset(rules.preparation)),
        held=frozenset(grant.gpus),
        cores=cores,
        expires_at=now.clock + min(grant.duration_seconds, cap),
        limit_at=None,
    )
    return lease, [Prepare(lease.id)]


def _running(lease: Lease, now: Now) -> Lease:
    """The time limit counts from here, so that restoring files uses none of it."""
    limit = lease.grant.time_limit_seconds
    limit_at = None if limit is None else now.clock + limit
    return replace(lease, phase=Running(now.clock), executed=True, limit_at=limit_at)


def step(lease: Lease, event: Event, rules: LeaseRules, now: Now) -> tuple[Lease | None, list[Effect]]:
    """Return the lease after this event, or None once its GPUs are returned, and the effects to carry out."""
    match lease.phase, event:
        case Starting(waiting_for), Prepared(done, rendezvous) if done in waiting_for:
            if left := waiting_for - {done}:
                return replace(lease, phase=Starting(left)), []
            if lease.grant.launch.ranks:
                return replace(lease, phase=Starting(left), rendezvous=rendezvous), []
            return _running(lease, now), [Execute(lease.id)]
        case Starting(), AllReserved(first_node) if lease.rendezvous:
            return _running(lease, now), [Execute(lease.id, first_node)]
        case Running() | Stopping(), Executed() if lease.executed and lease.started_at is None:
            return replace(lease, started_at=now.wall), [LeaseStarted(lease.id, now.wall)]
        case Starting() | Running(), Exited():
            # The keeper kills whatever the command left behind, unasked.
            return replace(lease, phase=Stopping(_exit_cause(lease, event), now.clock, killed=True)), []
        case Stopping(cause=failure) as phase, Stop(Cause(reason="quarantined") as cause) if _excusable(
            lease, failure
        ):
            return replace(lease, phase=replace(phase, cause=replace(cause, exit_code=failure.exit_code))), []
        case Returning(gone_at, Cause() as failure), Stop(Cause(reason="quarantined") as cause):
            excused = replace(cause, exit_code=failure.exit_code)
            return replace(lease, phase=Returning(gone_at)), [_outcome(lease, excused, now)]
        case _, Stop(cause, grace):
            return _stop(lease, cause, grace, now)
        case Starting() | Running(), Renewed(until) if rules.renew and lease.kind == "job":
            until = min(until, now.clock + rules.max_lease_ttl_seconds)
            return replace(lease, expires_at=max(lease.expires_at, until)), []
        case Starting() | Running(), Tick() if expiry := _expiry(lease, rules, now):
            return _stop(lease, expiry, rules.stop_grace_seconds, now)
        case Running(since), Tick() if (
            lease.started_at is None and now.clock > since + rules.start_timeout_seconds
        ):
            return _stop(lease, _slow_start(lease, rules), 0, now)
        # A pulse that will not die is a sign of its GPU's health, so it stays stuck.
        case Stopping(killed=True, blocked_at=None) as phase, Blocked() if lease.kind != "pulse":
            return replace(lease, phase=replace(phase, blocked_at=now.clock)), []
        case Stopping(blocked_at=blocked_at) as phase, SeenClean(uuid, read_at) if (
            blocked_at is not None and read_at > blocked_at
        ):
            if held := lease.held - {uuid}:
                return replace(lease, held=held), []
            return None, _returned(lease, None if phase.reported else phase.cause, now)
        case Stopping(killed=False) as phase, Tick() if now.clock >= phase.kill_at:
            return replace(lease, phase=replace(phase, kill_at=now.clock, killed=True)), [Kill(lease.id)]
        case Stopping(killed=True, reported=False) as phase, Tick() if (
            now.clock >= phase.kill_at + rules.stuck_after_seconds
        ):
            lease = replace(lease, phase=replace(phase, reported=True), stuck=True)
            return lease, [_outcome(lease, phase.cause, now)]
        case Stopping(cause=cause, reported=False), Gone() if _excusable(lease, cause):
            return replace(lease, phase=Returning(now.clock, cause)), []
        case Stopping(cause=cause, reported=reported), Gone() if not lease.executed:
            return None, _returned(lease, None if reported else cause, now)
        case Stopping(cause=cause, reported=reported), Gone():
            lease = replace(lease, phase=Returning(now.clock))
            return lease, [] if reported else [_outcome(lease, cause, now)]
        case Returning(gone_at, unreported), SeenClean(uuid, read_at) if read_at > gone_at:
            if held := lease.held - {uuid}:
                return replace(lease, held=held), []
            return None, _returned(lease, unreported, now)
        case Returning(gone_at, Cause() as failure), Tick() if now.clock >= gone_at + _BLAME_SECONDS:
            return replace(lease, phase=Returning(gone_at)), [_outcome(lease, failure, now)]
        case Returning(gone_at), Tick() if now.clock >= gone_at + rules.stuck_after_seconds:
            return replace(lease, stuck=True), []
    return lease, []


def never_ran(lease_id: str, cause: Cause, now: Now) -> LeaseEnded:
    return LeaseEnded(
        lease_id=lease_id,
        status=cause.status,
        reason=cause.reason,
        detail=cause.detail[:MAX_TEXT_CHARACTERS],
        node_clock=now.clock,
        ended_at=now.wall,
        exit_code=cause.exit_code,
        owner_signal=cause.owner_signal,
    )


def _excusable(lease: Lease, cause: Cause) -> bool:
    return (cause.status, cause.reason) == ("failed", "exited") and lease.kind == "job"


def _outcome(lease: Lease, cause: Cause, now: Now) -> LeaseEnded:
    if cause.status == "preempted" and lease.kind == "job" and not lease.executed:
        cause = Cause("failed", "refused", cause.detail)
    return replace(never_ran(lease.id, cause, now), started_at=lease.started_at)


def _stop(lease: Lease, cause: Cause, grace_seconds: float, now: Now) -> tuple[Lease, list[Effect]]:
    if cause.owner_signal and lease.wanted is None:
        lease = replace(lease, wanted=(now.clock, cause.owner_signal))
    kill_at = now.clock + grace_seconds
    match lease.phase:
        case Running() if grace_seconds:
            return replace(lease, phase=Stopping(cause, kill_at, killed=False)), [Terminate(lease.id)]
        case Starting() | Running():
            return replace(lease, phase=Stopping(cause, now.clock, killed=True)), [Kill(lease.id)]
        case Stopping(killed=False) as phase if kill_at < phase.kill_at:
            phase = replace(phase, kill_at=kill_at, killed=not grace_seconds)
            return replace(lease, phase=phase), [Kill(lease.id)] if phase.killed else []
    return lease, []


def _returned(lease: Lease, unreported: Cause | None, now: Now) -> list[Effect]:
    effects: list[Effect] = [_outcome(lease, unreported, now)] if unreported else []
    if lease.wanted is None:
        return [*effects, LeaseReturned(lease.id)]
    since, signal = lease.wanted
    seconds = now.clock - since
    return [*effects, LeaseReturned(lease.id, seconds), HandedBack(lease.id, signal, seconds)]


def _exit_cause(lease: Lease, exited: Exited) -> Cause:
    if not lease.executed:
        return Cause("failed", "could_not_start", "its first process died before the command could run", 126)
    if exited.code < 0:
        return Cause("failed", "exited", f"killed by {exited.signal_name}", 128 - exited.code)
    status: Outcome = "failed" if exited.code else "released"
    return Cause(status, "exited", f"exited with code {exited.code}", exited.code)


def _slow_start(lease: Lease, rules: LeaseRules) -> Cause:
    launch = lease.grant.launch
    detail = (
        f"it did not start in {format_duration(rules.start_timeout_seconds)}; check that the node can reach "
        f"its working folder ({launch.cwd or 'its home'}) and its program ({launch.command[0]})"
    )
    return Cause("failed", "could_not_start", detail, 126)


def _expiry(lease: Lease, rules: LeaseRules, now: Now) -> Cause | None:
    if lease.limit_at is not None and lease.limit_at <= min(now.clock, lease.expires_at):
        limit = format_duration(lease.grant.time_limit_seconds or 0)
        return Cause("expired", "time_limit", f"reached its time limit of {limit}")
    if now.clock < lease.expires_at:
        return None
    ttl = format_duration(rules.max_lease_ttl_seconds)
    if rules.renew:
        return Cause("expired", "not_renewed", f"the node heard nothing from the scheduler for {ttl}")
    return Cause("expired", "lease_cap", f"reached this node's limit of {ttl} a lease")
