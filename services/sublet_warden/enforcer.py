"""Bringing each slice to the limits that hold on it, and back. Every call here may block.

`reconcile` and `lift_all` raise `OSError` when something cannot be read. What they had not yet changed stays as it is.
"""

import errno
import logging
from contextlib import suppress
from functools import cache

import msgspec
from msgspec.structs import replace

from sublet.bus.limits_feed import Entry
from sublet.config.schema import Warden
from sublet.contracts.base import DECODE_ERRORS, FORMAT_VERSION
from sublet.contracts.usage import Applied, HostLimits
from sublet.errors import SubletError
from sublet_warden import saved_limits, systemd, wanted_limits
from sublet_warden.gpu_users import GpuUsers
from sublet_warden.process_stats import text
from sublet_warden.saved_limits import Earlier, SavedLimits
from sublet_warden.slices import Slices
from sublet_warden.user_lookup import UserLookup
from sublet_warden.wanted_limits import CORE, RESOURCES, Resource

log = logging.getLogger(__name__)

_PEAK_INTERVALS = 6
_ADVICE = {
    errno.EACCES: "run the warden as root",
    errno.EROFS: "the warden needs the cgroup file system writable",
    errno.ENOENT: "enable that controller for the cgroups in warden.root",
    errno.EINVAL: "on cgroup v1 a quota must lie between its parent's and its children's",
}

_Goals = dict[tuple[int, Resource], int]


class Enforcer:
    def __init__(
        self, slices: Slices, accounts: UserLookup, node: GpuUsers, kept: SavedLimits, settings: Warden
    ) -> None:
        self.applied: tuple[Applied, ...] = ()
        self._slices = slices
        self._accounts = accounts
        self._node = node
        self._store = kept
        self._enforcing = settings.enforce
        self._peaks = wanted_limits.Peaks(_PEAK_INTERVALS * settings.interval)
        self._by_systemd = systemd.owns(kept.saved.root)
        self._problems: dict[int, str] = {}
        self._write_problem: str | None = None

    @property
    def next_end(self) -> float | None:
        return min((it.ends_at for it in self._store.saved.orders if it.ends_at is not None), default=None)

    def take(self, entry: Entry | None, heard_at: float) -> None:
        saved = self._store.saved
        if entry is None:  # a broker that has lost its data ends no penalty early, and keeps none for ever
            timed = tuple(it for it in saved.orders if it.ends_at is not None)
            self._store.saved = replace(saved, revision=None, orders=timed)
        elif (revision := (entry.sequence, entry.stored_at)) != saved.revision:
            try:
                asked = msgspec.json.decode(entry.data, type=HostLimits) if entry.data else HostLimits(0)
                if asked.v > FORMAT_VERSION:
                    raise msgspec.DecodeError("they are from a newer Sublet; upgrade this one")
            except DECODE_ERRORS as error:
                log.warning(
                    "cannot read this host's limits, so the last ones stand", extra={"error": str(error)}
                )
                return
            orders = wanted_limits.take(asked, entry.age_seconds, heard_at)
            self._store.saved = replace(saved, revision=revision, orders=orders)

    def reconcile(self) -> None:
        orders = wanted_limits.live(self._store.saved.orders, saved_limits.now().clock)
        self._store.saved = replace(self._store.saved, orders=orders)
        view = cache(self._node.view)
        goals: _Goals = {}
        limited: dict[int, tuple[str, str | None]] = {}
        for uid, account in self._accounts.of(self._slices.uids() if orders else ()).items():
            if not (own := [it.limit for it in orders if wanted_limits.covers(it.limit, account)]):
                continue
            if not self._enforcing:
                limited[uid] = account.name, "this warden only reports; set warden.enforce"
                continue
            shield = None if all(it.named for it in own) else view().shield(uid, self._slices.pids(uid))
            values, obstacle = wanted_limits.wanted(own, shield)
            goals |= {(uid, resource): value for resource, value in values.items()}
            limited[uid] = account.name, obstacle
        problems = self._reach(goals)
        self.applied = tuple(
            self._describe(uid, name, problems.get(uid) or obstacle)
            for uid, (name, obstacle) in limited.items()
        )

    def lift_all(self) -> None:
        self._reach({})

    def _reach(self, goals: _Goals) -> dict[int, str]:
        """Set these, and put back every other value. Returns what stood in the way, by user."""
        problems: dict[int, str] = {}
        known = {(it.uid, it.resource): it for it in self._store.saved.earlier if not self._outlived(it)}
        # Lifting needs no disk, so it comes first.
        for key in known.keys() - goals.keys():
            if problem := self._move(known[key], None):
                problems[key[0]] = problem
            elif (earlier := known.pop(key)) and self._by_systemd and not earlier.had_drop_in:
                systemd.remove_drop_in(*key)
        new = {key: self._note(*key) for key in goals.keys() - known.keys()}
        try:
            self._remember(known | new)
            known |= new
            self._write_problem = None
        except SubletError as error:  # what is not on disk could not be put back after a crash
            with suppress(SubletError):
                self._remember(known)
            problem = f"{error}, so no new limit is set"
            if problem != self._write_problem:
                log.error("cannot save the limits", extra={"error": problem})
            self._write_problem = problem
            problems |= {uid: problem for uid, _ in new}
        for key in goals.keys() & known.keys():
            if problem := self._move(known[key], goals[key]):
                problems[key[0]] = problem
        for uid, problem in problems.items() - self._problems.items():
            log.warning("a limit is not as asked", extra={"uid": uid, "error": problem})
        self._problems = problems
        return problems

    def _remember(self, earlier: dict[tuple[int, Resource], Earlier]) -> None:
        self._store.saved = replace(self._store.saved, earlier=tuple(earlier.values()))
        self._store.flush()

    def _note(self, uid: int, resource: Resource) -> Earlier:
        return Earlier(
            uid=uid,
            resource=resource,
            value=self._slices.limit(uid, resource),
            inode=None if self._by_systemd else self._slices.identity(uid, resource),
            had_drop_in=self._by_systemd and systemd.has_drop_in(uid, resource),
        )

    def _outlived(self, earlier: Earlier) -> bool:
        return not self._by_systemd and earlier.inode != self._slices.identity(earlier.uid, earlier.resource)

    def _move(self, earlier: Earlier, asked: int | None) -> str | None:
        """Go as far toward a limit as is harmless. It never loosens the earlier one. Returns why it is not there."""
        uid, resource = earlier.uid, earlier.resource
        goal = value = wanted_limits.tighter(asked, earlier.value)
        present = self._slices.limit(uid, resource)
        if resource == "memory" and goal is not None and (present is None or goal < present):
            if (pinned := self._slices.pinned_bytes(uid)) is not None:
                value = wanted_limits.harmless_memory(
                    goal, present, self._peaks.note(uid, pinned, saved_limits.now().clock)
                )
            elif self._slices.pids(uid):
                return f"cannot read the user's memory use; {_ADVICE[errno.ENOENT]}"
        # systemd keeps a limit for a user who has logged out, though no file shows it.
        if value != present or (asked is None and self._by_systemd):
            try:
                (systemd.set_limit if self._by_systemd else self._slices.set_limit)(uid, resource, value)
            except OSError as error:
                advice = _ADVICE.get(error.errno or 0, "it will be tried again")
                return f"cannot set the {resource} limit ({error.strerror or error}); {advice}"
            log.info("set a limit", extra={"uid": uid, "resource": resource, "from": present, "to": value})
            if self._by_systemd and value is not None and asked and self._slices.limit(uid, resource) is None:
                return f"systemd took the {resource} limit, but the kernel does not show it yet"
        return (
            None
            if value == goal
            else "more memory is in use than the limit allows; it is lowered as use falls"
        )

    def _describe(self, uid: int, name: str, obstacle: str | None) -> Applied:
        held = {it.resource for it in self._store.saved.earlier if it.uid == uid}
        cpu, memory = (self._slices.limit(uid, it) if it in held else None for it in RESOURCES)
        return Applied(
            user=name, cpu_cores=cpu and cpu / CORE, memory_bytes=memory, obstacle=obstacle and text(obstacle)
        )
