"""The claims that are in force on this node: finding them, and seeing when each has ended.

A claim lasts while anything shows that it is held: a marker, the process that it follows, a lock on its file, or
the connection that made it. It ends when all of those are known to be gone, or when it is told to. So no error and
no deleted file can end one. `claims.json` lets the next executor know which GPUs each claim means, and a claim
that nothing explains means all of them.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from sublet.contracts.base import Versioned
from sublet.contracts.leases import OwnerSignal
from sublet.contracts.owner_api import Claim, TakeClaim
from sublet.host import claim_reader, claim_writer, processes
from sublet.host.event_loop import in_thread, now
from sublet.host.state_file import SetAside, StateFile
from sublet.owner import markers
from sublet_executor.core.lease import Effect
from sublet_executor.core.node import NodeState
from sublet_executor.peers.owner_accounts import OwnerAccounts

log = logging.getLogger(__name__)

# An owner sets its marker just before it asks, so a marker alone is believed only when it is seen twice.
_MARKERS_EVERY_SECONDS = 2.0
# Saving and logging wake threads, which would compete with the hand-back.
_AFTER_HANDBACK_SECONDS = 0.02


class ClaimHolder(Struct):
    request: TakeClaim
    # None if only a lock on the node's folder shows the claim.
    uid: int | None
    pid: int
    since: float
    # False while nothing has said which GPUs it means.
    explained: bool = True
    # Set for a claim that the CUDA hold made: the program that it was made for.
    program: str | None = None


class SavedClaims(Versioned, frozen=True):
    boot_id: str
    holders: tuple[ClaimHolder, ...]
    # Claims that were broken while their owners still held them.
    ended: tuple[str, ...]


def _runs_a_command(request: TakeClaim) -> bool:
    return request.pid != 1 and claim_reader.follows_a_process(request)


def _in_environments(scopes: set[str]) -> Iterator[tuple[TakeClaim, int]]:
    """Yield the claims that running commands have in their variables, each with its UID."""
    for pid in processes.all_pids():
        for entry in os.fsdecode(processes.read(f"/proc/{pid}/environ")).split("\0"):
            name, _, value = entry.partition("=")
            claim_id, words = name.removeprefix(markers.VARIABLE), value.split()
            if claim_id != name and claim_reader.is_id(claim_id) and words[:1] == [str(pid)]:
                uid = processes.uid(pid)
                if uid is not None and scopes.intersection(words):
                    yield TakeClaim(id=claim_id, pid=pid, start_ticks=processes.start_ticks(pid)), uid


class ClaimTable:
    def __init__(
        self,
        node_dir: str,
        real_gpus: bool,
        node: NodeState,
        owners: Sequence[str] | None,
        guest_uids: Collection[int],
        is_guest: Callable[[int], bool],
        apply: Callable[[list[Effect]], None],
        notify: Callable[[], None],
    ) -> None:
        self.holders: dict[str, ClaimHolder] = {}
        self._node_dir = node_dir
        self._node = node
        self.accounts = OwnerAccounts(owners, self._rename)
        self._guest_uids = guest_uids
        self.is_guest = is_guest
        self._apply = apply
        self._notify = notify
        self._scopes = {markers.key(node_dir), *([markers.MACHINE] if real_gpus else [])}
        self._prefixes = [f"claim/{scope}/" for scope in self._scopes]
        # The node's folder, after any that it replaced while claims had locks on them.
        self._folders: list[int] = []
        # Ids that are no claim: a guest's, a stranger's, or one that has ended.
        self._ignored: set[str] = set()
        # Broken claims whose commands may still be running.
        self._broken: dict[str, TakeClaim] = {}
        self._seen_once: set[str] = set()
        self._markers_due: float | None = None
        self._boot_id = processes.boot_id()
        self._changed = asyncio.Event()
        rule = SetAside("each claim that is still held now takes every GPU")
        self._file = StateFile(Path(node_dir, "claims.json"), SavedClaims, rule)
        self._restore(self._file.read())

    def _restore(self, saved: SavedClaims | None) -> None:
        """Take over from the executor before this one."""
        if not (saved and saved.boot_id == self._boot_id):
            saved = SavedClaims(self._boot_id, (), ())
        self._open_folder()
        self._ignored.update(filter(self.is_marked, saved.ended))
        for holder in saved.holders:
            self.take(holder)
        for request, uid in _in_environments(self._scopes):
            if request.id in saved.ended:
                self._ignored.add(request.id)
                self._broken[request.id] = request
            elif request.id not in self.holders and self._may_claim(uid, request.pid):
                self.take(ClaimHolder(request, uid, request.pid, now().wall, explained=False))

    async def keep_saved(self) -> None:
        await self._file.keep(
            lambda: SavedClaims(self._boot_id, tuple(self.holders.values()), tuple(sorted(self._ignored))),
            self._changed,
        )

    def describe(self, claim_id: str) -> Claim:
        holder = self.holders[claim_id]
        gpus = self._node.indices(self._node.claims.by_id[claim_id].selection.uuids)
        return Claim(id=claim_id, user=self._user(holder), pid=holder.pid, gpus=gpus, since=holder.since)

    def _rename(self) -> None:
        """Name each claim again, now that a user's name has been found."""
        for claim_id, holder in self.holders.items():
            self._node.claims.rename(claim_id, self._who(holder))
        self._notify()

    def take(self, holder: ClaimHolder) -> None:
        """Put a claim in force, in place of any guess that was made about it."""
        claim_id = holder.request.id
        guesses = [
            other
            for other, it in self.holders.items()
            if not it.explained
            and it.uid in (None, holder.uid)
            and markers.claim_byte(other) == markers.claim_byte(claim_id)
        ]
        for other in guesses:
            del self.holders[other]
            self._node.claims.end(other, now().clock)
        if claim_id not in self.holders:
            self._ignored.discard(claim_id)
            self.holders[claim_id] = holder
            signal: OwnerSignal = "cuda_init" if holder.program else "claim"
            who = self._who(holder)
            self._apply(self._node.claim(claim_id, who, holder.request.view, now(), holder.pid, signal))
            self._log_and_save_later("claim taken", claim_id=claim_id, uid=holder.uid, pid=holder.pid)

    def ignore(self, claim_id: str) -> None:
        if claim_id not in self.holders:
            self._ignored.add(claim_id)

    def end(self, claim_id: str) -> None:
        self._broken[claim_id] = self.holders.pop(claim_id).request
        self._ignored.add(claim_id)
        self._node.claims.end(claim_id, now().clock)
        self._remove_file(claim_id)
        self._notify()
        self._log_and_save_later("claim ended", claim_id=claim_id)

    def is_held(self, claim_id: str) -> bool:
        """Whether anything other than a connection shows that the claim is held. Raises `OSError` if unsure."""
        return (
            self.is_marked(claim_id)
            or claim_reader.follows_a_process(self.holders[claim_id].request)
            or bool((file := claim_reader.read(self._node_dir, claim_id)) and file.locked)
        )

    def is_marked(self, claim_id: str) -> bool:
        return any(markers.claim_is_locked(folder, claim_id) for folder in self._folders) or any(
            markers.is_taken(prefix + claim_id) for prefix in self._prefixes
        )

    def find_unannounced(self) -> None:
        """Take the claims whose owners did not get through to this executor. Raises `OSError` if unsure."""
        self._open_folder()
        in_files = claim_reader.names(self._node_dir)
        explained = {claim_id for claim_id, it in self.holders.items() if it.explained}
        for claim_id in in_files - self._ignored - explained:
            self._consider_file(claim_id)
        if self._markers_due is None or time.monotonic() >= self._markers_due:
            self._consider_markers(in_files)
            self._markers_due = time.monotonic() + _MARKERS_EVERY_SECONDS

    def _open_folder(self) -> None:
        with suppress(FileNotFoundError):
            if not (self._folders and os.path.samestat(os.fstat(self._folders[-1]), os.stat(self._node_dir))):
                self._folders.append(os.open(self._node_dir, os.O_RDONLY | os.O_DIRECTORY))
        while len(self._folders) > 1 and not markers.locked_claims(self._folders[0]):
            os.close(self._folders.pop(0))

    def _consider_file(self, claim_id: str) -> None:
        file = claim_reader.read(self._node_dir, claim_id)
        request = file and file.request and replace(file.request, id=claim_id)
        if file and (
            file.locked or self.is_marked(claim_id) or (request and claim_reader.follows_a_process(request))
        ):
            if self._may_claim(file.uid, request.pid if request else 0):
                if request:
                    self.take(ClaimHolder(request, file.uid, request.pid, file.since))
                elif claim_id not in self.holders:
                    self._guess(claim_id, file.uid, 0)
                return
        elif request:
            self._remove_file(claim_id)
        self.ignore(claim_id)

    def _consider_markers(self, in_files: set[str]) -> None:
        starting = self._markers_due is None
        names = {name.rpartition("/")[2]: name for name in markers.names(*self._prefixes)}
        locked = {it for folder in self._folders for it in markers.locked_claims(folder)}
        known = self._ignored | self.holders.keys()
        new = set(filter(claim_reader.is_id, names)) - known
        to_check = new | (names.keys() & self.holders.keys()) if starting else new & self._seen_once
        for claim_id in to_check:
            self._consider_name(claim_id, names[claim_id], starting)
        explained = set(map(markers.claim_byte, known | new))
        unnamed = {it for it in locked if markers.claim_byte(it) not in explained}
        # A lock names nobody, so it is believed only if no guest can have made it, nor a user who may not claim.
        if starting or (self.accounts.anyone_may_claim and not self._node.leases):
            for claim_id in unnamed if starting else unnamed & self._seen_once:
                self._guess(claim_id, None, 0)
        self._seen_once = new | unnamed
        self._broken = {it: request for it, request in self._broken.items() if _runs_a_command(request)}
        present, held = in_files | names.keys() | self._broken.keys(), set(map(markers.claim_byte, locked))
        self._ignored = {it for it in self._ignored if it in present or markers.claim_byte(it) in held}

    def _consider_name(self, claim_id: str, name: str, starting: bool) -> None:
        try:
            found = markers.taken_by(name)
        except BlockingIOError:  # the name has been asked too often to say whose it is
            if starting and claim_id not in self.holders:
                self._guess(claim_id, None, 0)
        else:
            if claim_id not in self.holders and found and self._may_claim(found[1], found[0]):
                self._guess(claim_id, found[1], found[0])
            elif claim_id in self.holders and not found and not self.holders[claim_id].request.start_ticks:
                self.end(claim_id)  # its owner let go, and only a forked child's copy keeps the name
        self.ignore(claim_id)

    def _guess(self, claim_id: str, uid: int | None, pid: int) -> None:
        self.take(ClaimHolder(TakeClaim(id=claim_id, pid=pid), uid, pid, now().wall, explained=False))

    def _may_claim(self, uid: int, pid: int) -> bool:
        """Whether this process may claim. A file can name any PID, so under a guests' account the PID is checked."""
        could_be_a_guests = self.is_guest(pid) or (uid in self._guest_uids and processes.uid(pid) != uid)
        return self.accounts.may_claim(uid) and not could_be_a_guests

    def _remove_file(self, claim_id: str) -> None:
        """Delete a claim's file in another thread, since the event loop never waits for a disk write."""
        if os.path.lexists(path := claim_writer.path_of(self._node_dir, claim_id)):
            in_thread(partial(os.unlink, path)).add_done_callback(asyncio.Future.exception)

    def _log_and_save_later(self, message: str, **fields: object) -> None:
        def note() -> None:
            log.info(message, extra=fields)
            self._changed.set()

        asyncio.get_running_loop().call_later(_AFTER_HANDBACK_SECONDS, note)

    def _user(self, holder: ClaimHolder) -> str:
        return "an unknown user" if holder.uid is None else self.accounts.name(holder.uid)

    def _who(self, holder: ClaimHolder) -> str:
        view = holder.request.view
        if view.slurm_job and view.slurm_job_uid is not None and self.accounts.is_admin(holder.uid):
            return f"Slurm job {view.slurm_job[:20]}"
        if holder.program:
            return f"{self._user(holder)}, whose {holder.program} (PID {holder.pid}) started CUDA"
        return self._user(holder) + (f" (PID {holder.pid})" if holder.pid else "")
