"""Decides from a driver's sample who is using a GPU: a guest, a display server or the owner.

What a guest leaves behind for a moment is still the guest's: its PID in the driver's list, its memory and
its utilization. Any other use that cannot be explained is the owner's.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from sublet.contracts.sensor_link import Guest, Offered
from sublet.units import format_size
from sublet_sensor.drivers.interface import Process, Sample
from sublet_sensor.paused_owner import PausedOwner
from sublet_sensor.slow_exit import SlowExit

if TYPE_CHECKING:
    from sublet.config.schema import Harvest

# Utilization covers the driver's last sample period, which is up to a second.
_LINGER_SECONDS = 2.0
# A guest's short-lived child can be dead before it is first seen, and its memory can outlast its
# entry in the list. For this long such traces on a leased GPU are taken to be the guest's.
_BENEFIT_OF_DOUBT_SECONDS = 2.0


class Finding(Struct, frozen=True, kw_only=True):
    """What one sample showed. At most one of the three reasons (`unknown`, `owner`, `unfit`) is set."""

    unknown: str | None = None
    owner: str | None = None
    unfit: str | None = None
    # The leases whose processes are listed, and whether memory is in use that no process accounts for.
    guests: tuple[str, ...] = ()
    residue: bool = False
    # An owner is on the GPU, but paused.
    resident: bool = False
    # The only sign of an owner is utilization, with no process and no memory behind it.
    phantom: bool = False

    @property
    def resets_clock(self) -> bool:
        return bool(self.unknown or self.owner or self.unfit)


class _GuestProcess(NamedTuple):
    lease_id: str
    start_ticks: int | None
    # Set for a PID that was already dead when first listed.
    doubted_since: float | None = None


class Attribution:
    """Tells guests from the owner on one GPU, over a series of samples."""

    def __init__(self, rules: "Harvest") -> None:
        self.last_guest_at: float | None = None
        self.accepted_offer: Offered | None = None
        self._rules = rules
        self._guest: Guest | None = None
        self._node_guests: Sequence[Guest] = ()
        self._guest_pids: dict[int, _GuestProcess] = {}
        self._unexplained_since: float | None = None
        self._paused_owner = PausedOwner(rules.idle_utilization_pct)
        self._slow_exit = SlowExit(rules.stuck_after, rules.unexplained_memory)

    def set_guests(self, on_this_gpu: Guest | None, on_node: Sequence[Guest]) -> None:
        if (on_this_gpu and on_this_gpu.lease_id) != (self._guest and self._guest.lease_id):
            self._slow_exit = SlowExit(self._rules.stuck_after, self._rules.unexplained_memory)
        self._guest, self._node_guests = on_this_gpu, on_node

    def split(self, processes: Sequence[Process], now: float) -> tuple[list[Process], list[Process]]:
        """The guests' processes and the owner's. Display servers are in neither list."""
        listed = [p for p in processes if not _is_display(p, self._rules)]
        guests = [p for p in listed if self._is_guest(p, now)]
        return guests, [p for p in listed if not self._is_guest(p, now)]

    def examine(self, sample: Sample, previous: Finding, offer: Offered | None, now: float) -> Finding:
        rules, guest = self._rules, self._guest
        if unknown := _why_unknown(sample, rules):
            return Finding(unknown=unknown)
        processes = sample.processes or ()
        self._guest_pids = {p.pid: known for p in processes if (known := self._match_guest(p, now))}
        guests = tuple(sorted({known.lease_id for known in self._guest_pids.values()}))
        _, owners = self.split(processes, now)
        if guest or guests:
            self.last_guest_at = now

        # Managed memory is not counted per process, so any guest or owner may account for the excess.
        excess = (sample.memory_used_bytes or 0) - sum(p.memory_bytes or 0 for p in processes)
        residue = excess > rules.unexplained_memory and not (guests or owners)
        self._slow_exit.observe([p for p in processes if self._is_surely_leases(p)], excess, now)
        unexplained = residue and not self._slow_exit.explains(excess)
        if not unexplained:
            self._unexplained_since = None
        elif self._unexplained_since is None:
            self._unexplained_since = now

        finding = Finding(guests=guests, residue=residue)
        if unfit := _why_unfit(sample, rules):
            return replace(finding, unfit=unfit)
        # An offer counts only if it comes from the GPU's owner.
        if offer and not ((owners or offer.claimed) and all(p.uid == offer.uid for p in owners)):
            offer = None
        self.accepted_offer = offer
        if owners and (rules.idle_rule == "quiet" or offer):
            return replace(finding, owner=self._resident_owner(sample, owners, now), resident=True)
        self._paused_owner.forget()
        if owners:
            self.last_guest_at = None
            return replace(finding, owner=_describe(owners))
        if unexplained and not self._may_be_guests(self._unexplained_since, now):
            return replace(finding, owner=f"{format_size(excess)} is in use by no listed process")
        if guest and guest.pulse and previous.phantom:  # only a sample after the pulse can tell
            return replace(previous, guests=guests, residue=residue)
        owner = None if guest or guests else self._owners_utilization(sample, previous, now)
        return replace(finding, owner=owner, phantom=bool(owner and not processes))

    def _match_guest(self, process: Process, now: float) -> _GuestProcess | None:
        """A guest's PID is remembered for as long as the driver lists it, unless it has been reused."""
        known = self._guest_pids.get(process.pid)
        if known and process.start_ticks in (known.start_ticks, None):
            return known
        for guest in self._node_guests:
            if guest.keeper_pid in process.ancestors or (process.pid == guest.pid and not process.exists):
                return _GuestProcess(guest.lease_id, process.start_ticks)
        if self._guest and not process.exists:
            return _GuestProcess(self._guest.lease_id, None, doubted_since=now)
        return None

    def _is_guest(self, process: Process, now: float) -> bool:
        if (known := self._guest_pids.get(process.pid)) is None:
            return False
        return known.doubted_since is None or self._may_be_guests(known.doubted_since, now)

    def _is_surely_leases(self, process: Process) -> bool:
        """Whether a process is known, with no benefit of the doubt, to belong to this GPU's own lease."""
        known, guest = self._guest_pids.get(process.pid), self._guest
        return bool(known and guest and known.lease_id == guest.lease_id and known.doubted_since is None)

    def _may_be_guests(self, since: float | None, now: float) -> bool:
        """Whether a dead PID or unlisted memory, first seen at `since`, still counts as this GPU's guest's."""
        if self._guest is None or since is None:
            return False
        return self._guest.phase in ("stopping", "returning") or now - since <= _BENEFIT_OF_DOUBT_SECONDS

    def _had_guest_recently(self, now: float) -> bool:
        return self.last_guest_at is not None and now - self.last_guest_at <= _LINGER_SECONDS

    def _resident_owner(self, sample: Sample, owners: list[Process], now: float) -> str | None:
        """Why the GPU cannot be lent beside an owner that stays on it, or None if it can."""
        recent = self._had_guest_recently(now)
        utilization_pct = None if recent else sample.utilization_pct
        reason = self._paused_owner.sign_of_work(owners, utilization_pct, self.accepted_offer, now)
        if not recent:
            self.last_guest_at = None
            if not reason and (sample.memory_free_bytes or 0) <= self._rules.quiet_headroom:
                reason = "there is no room beyond the headroom"
        return f"{_describe(owners)}: {reason}" if reason else None

    def _owners_utilization(self, sample: Sample, previous: Finding, now: float) -> str | None:
        """Utilization above the threshold is the owner's, unless a guest left it behind."""
        recent = self._had_guest_recently(now)
        if (sample.utilization_pct or 0) <= self._rules.idle_utilization_pct:
            if not recent:
                self.last_guest_at = None
            return None
        # Killing a process mid-kernel can leave an empty GPU reading 100% until its next use.
        left_by_guest = recent or (self.last_guest_at is not None and not sample.processes)
        if left_by_guest and not previous.phantom:
            return None
        self.last_guest_at = None
        if sample.processes:
            return f"utilization is {sample.utilization_pct}%"
        return (
            f"utilization reads {sample.utilization_pct}% with no process and no memory; "
            "if it stays so, a pulse or any other CUDA program resets the counter"
        )


def _why_unknown(sample: Sample, rules: "Harvest") -> str | None:
    if sample.mig:
        return "MIG is on, which hides utilization and processes"
    if sample.private_pids and not rules.lend_in_pid_namespace:
        return (
            "Sublet is in a private PID namespace and would not see the owner's processes; "
            "use the host's (docker run --pid=host), or if everything that uses the GPUs is in this "
            "container, as in a rented pod, set harvest.lend_in_pid_namespace"
        )
    for name, value in (
        ("its processes", sample.processes),
        ("utilization", sample.utilization_pct),
        ("memory in use", sample.memory_used_bytes),
    ):
        if value is None:
            return f"the driver does not report {name}"
    return None


def _why_unfit(sample: Sample, rules: "Harvest") -> str | None:
    # /proc cuts the name of another user's process to 15 characters.
    if any(p.kind == "mps" or p.program.startswith("nvidia-cuda-mps") for p in sample.processes or ()):
        return "MPS is running, and killing one of its clients can damage the others"
    if sample.compute_mode == "prohibited":
        return "its compute mode is PROHIBITED"
    if sample.compute_mode == "exclusive" and not rules.lend_exclusive:
        return (
            "it is in exclusive compute mode, so a guest would lock its owner out; "
            "if owners always claim first, set harvest.lend_exclusive"
        )
    return None


def _is_display(process: Process, rules: "Harvest") -> bool:
    return (
        process.kind == "graphics"
        and process.program in rules.display_programs
        and process.memory_bytes is not None
        and process.memory_bytes <= rules.display_memory
    )


def _describe(owners: list[Process]) -> str:
    first = owners[0]
    name = (first.program or "unknown program") if first.exists else "exited, but its memory is held"
    others = f" and {len(owners) - 1} more" if len(owners) > 1 else ""
    return f"in use by PID {first.pid} ({name}){others}"
