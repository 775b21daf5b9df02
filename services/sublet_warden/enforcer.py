"""Sets the wanted limits on each user's slice, and restores the original values. Every call here may block.

`reconcile` and `lift_all` raise `OSError` when something cannot be read. What they had not yet changed stays as it is.
"""

import errno
import logging
from contextlib import suppress
from functools import cache

from msgspec.structs import replace

from sublet.bus.limits_feed import Entry
from sublet.config.schema import Warden
from sublet.contracts.base import DECODE_ERRORS
from sublet.contracts.stored import NewerRecord, decode_stored
from sublet.contracts.usage import Applied, HostLimits
from sublet.errors import SubletError
from sublet_warden import saved_limits, systemd, wanted_limits
from sublet_warden.gpu_users import GpuUsers
from sublet_warden.process_stats import safe_text
from sublet_warden.saved_limits import OriginalValue, SavedLimits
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

# A user's uid, and a resource of their slice.
_Key = tuple[int, Resource]


class Enforcer:
    def __init__(
        self, slices: Slices, accounts: UserLookup, gpu_users: GpuUsers, store: SavedLimits, settings: Warden
    ) -> None:
        self.applied: tuple[Applied, ...] = ()
        self._slices = slices
        self._accounts = accounts
        self._gpu_users = gpu_users
        self._store = store
        self._enforcing = settings.enforce
        self._peaks = wanted_limits.Peaks(_PEAK_INTERVALS * settings.interval)
        self._by_systemd = systemd.owns(store.saved.root)
        self._problems: dict[int, str] = {}
        self._write_problem: str | None = None

    @property
    def next_end(self) -> float | None:
        return min((it.ends_at for it in self._store.saved.orders if it.ends_at is not None), default=None)

    def take(self, entry: Entry | None, heard_at: float) -> None:
        """Take this host's entry in the limits bucket, or None if the bucket has none."""
        saved = self._store.saved
        if entry is None:
            # The broker may have lost its data, so timed limits run their course, and endless ones end.
            timed = tuple(it for it in saved.orders if it.ends_at is not None)
            self._store.saved = replace(saved, revision=None, orders=timed)
        elif (revision := (entry.sequence, entry.stored_at)) != saved.revision:
            what = "the record of this host's limits"
            try:
                asked = decode_stored(entry.data, HostLimits, what) if entry.data else HostLimits(0)
            except (NewerRecord, *DECODE_ERRORS) as error:
                fields = {"error": str(error)}
                log.warning("cannot read this host's limits, so the last ones stand", extra=fields)
                return
            orders = wanted_limits.with_deadlines(asked, entry.age_seconds, heard_at)
            self._store.saved = replace(saved, revision=revision, orders=orders)

    def reconcile(self) -> None:
        unexpired = wanted_limits.unexpired(self._store.saved.orders, saved_limits.now().clock)
        self._store.saved = replace(self._store.saved, orders=unexpired)
        view = cache(self._gpu_users.view)
        goals: dict[_Key, int] = {}
        limited: dict[int, tuple[str, str | None]] = {}
        for uid, account in self._accounts.of(self._slices.uids() if unexpired else ()).items():
            if not (own := [it.limit for it in unexpired if wanted_limits.covers(it.limit, account)]):
                continue
            if not self._enforcing:
                limited[uid] = account.name, "this warden only reports; set warden.enforce"
                continue
            exemption = None if all(it.named for it in own) else view().shield(self._slices.pids(uid))
            values, obstacle = wanted_limits.wanted(own, exemption)
            goals |= {(uid, resource): value for resource, value in values.items()}
            limited[uid] = account.name, obstacle
        problems = self._apply(goals)
        self.applied = tuple(
            self._describe(uid, name, problems.get(uid) or obstacle)
            for uid, (name, obstacle) in limited.items()
        )

    def lift_all(self) -> None:
        self._apply({})

    def _apply(self, goals: dict[_Key, int]) -> dict[int, str]:
        """Set these limits, and restore every other changed value. Returns what stood in the way, by uid."""
        problems: dict[int, str] = {}
        known = {
            (it.uid, it.resource): it for it in self._store.saved.earlier if not self._slice_was_recreated(it)
        }
        # Lifting needs no disk, so it comes first.
        for key in known.keys() - goals.keys():
            if problem := self._move_toward(known[key], None):
                problems[key[0]] = problem
            else:
                original = known.pop(key)
                if self._by_systemd and not original.had_drop_in:
                    systemd.remove_drop_in(*key)
        new = {key: self._read_original(*key) for key in goals.keys() - known.keys()}
        try:
            self._save_originals(known | new)
            known |= new
            self._write_problem = None
        except SubletError as error:  # an original that is not on disk could not be restored after a crash
            with suppress(SubletError):
                self._save_originals(known)
            problem = f"{error}, so no new limit is set"
            if problem != self._write_problem:
                log.error("cannot save the limits", extra={"error": problem})
            self._write_problem = problem
            problems |= {uid: problem for uid, _ in new}
        for key in goals.keys() & known.keys():
            if problem := self._move_toward(known[key], goals[key]):
                problems[key[0]] = problem
        for uid, problem in problems.items() - self._problems.items():
            log.warning("a limit is not as asked", extra={"uid": uid, "error": problem})
        self._problems = problems
        return problems

    def _save_originals(self, originals: dict[_Key, OriginalValue]) -> None:
        self._store.saved = replace(self._store.saved, earlier=tuple(originals.values()))
        self._store.flush()

    def _read_original(self, uid: int, resource: Resource) -> OriginalValue:
        return OriginalValue(
            uid=uid,
            resource=resource,
            value=self._slices.limit(uid, resource),
            inode=None if self._by_systemd else self._slices.inode(uid, resource),
            had_drop_in=self._by_systemd and systemd.has_drop_in(uid, resource),
        )

    def _slice_was_recreated(self, original: OriginalValue) -> bool:
        return not self._by_systemd and original.inode != self._slices.inode(original.uid, original.resource)

    def _move_toward(self, original: OriginalValue, asked: int | None) -> str | None:
        """Move toward a limit as far as is harmless, never loosening the original. Returns why it fell short."""
        uid, resource = original.uid, original.resource
        goal = value = wanted_limits.tighter(asked, original.value)
        present = self._slices.limit(uid, resource)
        if resource == "memory" and goal is not None and (present is None or goal < present):
            if (unreclaimable := self._slices.unreclaimable_bytes(uid)) is not None:
                peak = self._peaks.note(uid, unreclaimable, saved_limits.now().clock)
                value = wanted_limits.harmless_memory(goal, present, peak)
            elif self._slices.pids(uid):
                return f"cannot read the user's memory use; {_ADVICE[errno.ENOENT]}"
        # systemd keeps a limit for a user who has logged out, though no file shows it.
        if value != present or (asked is None and self._by_systemd):
            set_limit = systemd.set_limit if self._by_systemd else self._slices.set_limit
            try:
                set_limit(uid, resource, value)
            except OSError as error:
                advice = _ADVICE.get(error.errno or 0, "it will be tried again")
                return f"cannot set the {resource} limit ({error.strerror or error}); {advice}"
            log.info("set a limit", extra={"uid": uid, "resource": resource, "from": present, "to": value})
            if self._by_systemd and value is not None and asked and self._slices.limit(uid, resource) is None:
                return f"systemd took the {resource} limit, but the kernel does not show it yet"
        if value != goal:
            return "more memory is in use than the limit allows; it is lowered as use falls"
        return None

    def _describe(self, uid: int, name: str, obstacle: str | None) -> Applied:
        held = {it.resource for it in self._store.saved.earlier if it.uid == uid}
        cpu, memory = (self._slices.limit(uid, it) if it in held else None for it in RESOURCES)
        return Applied(
            user=name,
            cpu_cores=cpu and cpu / CORE,
            memory_bytes=memory,
            obstacle=obstacle and safe_text(obstacle),
        )
