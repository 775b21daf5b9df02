"""Each lease's folders: seeded before its guest runs, saved at each commit, and removed after it.

No eviction waits for any of this. Only the report of the outcome does, so that the next attempt sees the last commit.
"""

from __future__ import annotations

import asyncio
import errno
import hashlib
import logging
import os
import tarfile
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, TypeVar

from sublet.config.schema import Config
from sublet.contracts.leases import Grant, LeaseEnded
from sublet.errors import SubletError
from sublet.host import paths
from sublet.units import format_size
from sublet_executor.core.lease import Cause
from sublet_executor.guests.accounts import Account
from sublet_executor.guests.launch_plan import TEMPORARY_FOLDERS, Folders
from sublet_executor.workspace import archive, lease_folders
from sublet_executor.workspace.checkpoint_transfer import CheckpointTransfer
from sublet_executor.workspace.commit_watcher import Commits, CommitWatcher
from sublet_executor.workspace.shared_checkpoints import SharedCheckpoints

log = logging.getLogger(__name__)

_T = TypeVar("_T")
# Called with None, or with why the guest cannot start.
OnReady = Callable[[Cause | None], None]

_LAST_SAVE_SECONDS = 120
# A guest that commits without pause is saved this often at most.
_REST_SECONDS = 1.0
_THREADS = 32
_MOST_NOTED = 10
# A guest chooses its files' times, and can write to its own archives on a shared filesystem.
_FILE_ERRORS = (OSError, tarfile.TarError, RecursionError, ValueError, OverflowError, MemoryError)


class Workspaces:
    """What the workspaces of a node share."""

    def __init__(self, config: Config, transfer: CheckpointTransfer) -> None:
        self.settings = config.checkpoints
        self.transfer = transfer
        self.watcher = CommitWatcher()
        self.threads = ThreadPoolExecutor(_THREADS)
        above = self.settings.scratch or os.path.join(paths.persistent_dir(config.node.directory), "work")
        # The folder above may hold other people's files, or another node's. Only this one is ever emptied.
        key = hashlib.sha256(os.fsencode(f"{config.node.name} {config.node.directory}")).hexdigest()[:12]
        self.scratch = os.path.join(os.path.realpath(above), f"sublet-{key}")
        self.busy: set[asyncio.Task[None]] = set()
        try:
            lease_folders.make_root(self.scratch)
            if (config.guest_user or config.guest_users) and not os.stat(above).st_mode & 0o011:
                raise SubletError(f"guests' accounts cannot enter {above}; run: chmod o+x {above}")
            for name in os.listdir(self.scratch):
                self.threads.submit(lease_folders.remove, os.path.join(self.scratch, name))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # each lease tries again, and says so
                advice = "set checkpoints.scratch to a folder of this user's"
                raise SubletError(f"cannot use {self.scratch}: {error.strerror}; {advice}") from None

    def open(
        self,
        grant: Grant,
        account: Account | None,
        note: Callable[[str], None],
        on_ready: OnReady,
        *,
        with_home: bool = False,
        with_checkpoints: bool = True,
    ) -> Workspace:
        """Start to prepare a lease's folders. `note` adds a line to the job's output."""
        return Workspace(self, grant, account, note, on_ready, with_home, with_checkpoints)


class Workspace:
    """The folders of one lease, and the task that saves its checkpoints."""

    def __init__(
        self,
        common: Workspaces,
        grant: Grant,
        account: Account | None,
        note: Callable[[str], None],
        on_ready: OnReady,
        with_home: bool,
        with_checkpoints: bool,
    ) -> None:
        self.folders = Folders()
        self._common = common
        self._id = grant.lease_id
        self._launch = launch = grant.launch
        self._account = account
        self._note = note
        self._first_node = launch.first_lease_id == grant.lease_id
        self._with_temporary = with_home or bool(launch.ranks and launch.ranks.mpi)
        self._with_checkpoints = with_checkpoints
        self._shared = (common.settings.shared or launch.shared_checkpoints) if with_checkpoints else None
        self._shared_checkpoints: SharedCheckpoints | None = None
        self._folder: int | None = None
        self._watch: int | None = None
        self._wake = asyncio.Event()
        self._commits = Commits(self._wake.set, self._stop_watching_writes)
        self._closed = asyncio.Event()
        self._succeeded = False
        self._on_saved: Callable[[], None] | None = None
        self._last_warning = ""
        self._task = asyncio.create_task(self._run(on_ready))
        common.busy.add(self._task)
        self._task.add_done_callback(self._on_task_done)
        self._transfer: asyncio.Timeout | None = None
        self._saving = False

    def close(self, outcome: LeaseEnded, on_saved: Callable[[], None]) -> None:
        """End the workspace. `on_saved` is called once the last commit is saved, or cannot be, or need not be."""
        self._common.watcher.catch_up()
        # With several nodes the job may yet fail on another.
        alone = not (self._launch.ranks and any(self._launch.ranks.node_of))
        self._succeeded = outcome.exit_code == 0 and alone
        if self._commits.loose and not self._commits.names and outcome.status in ("preempted", "failed"):
            self._note(
                f"{min(self._commits.loose)!r} in SUBLET_CHECKPOINT_DIR is not kept; "
                "write under another name, then rename it, at the top of that folder"
            )
        self._closed.set()
        self._wake.set()
        waits = (self._commits.unsaved or self._saving) and not self._succeeded and not self._task.done()
        loop = asyncio.get_running_loop()
        if self._transfer:
            self._transfer.reschedule(loop.time() + (_LAST_SAVE_SECONDS if waits else 0))
        if waits:
            self._on_saved = on_saved
            self._note_spoiled_commits()  # the log ends before the last save
            loop.call_later(_LAST_SAVE_SECONDS, self._report_saved)  # a shared filesystem can hang for ever
        else:
            on_saved()

    def _report_saved(self) -> None:
        on_saved, self._on_saved = self._on_saved, None
        if on_saved:
            on_saved()

    def _stop_watching_writes(self) -> None:
        def change(folder: int) -> None:
            with suppress(OSError):
                self._as_guest(self._common.watcher.add, folder, False)
            os.close(folder)

        if self._folder is not None:
            with suppress(OSError):
                self._common.threads.submit(change, os.dup(self._folder))

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._common.busy.discard(task)
        if not task.cancelled():
            task.result()

    async def _in_thread(self, work: Callable[..., _T], *arguments: object) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self._common.threads, work, *arguments)

    async def _run(self, on_ready: OnReady) -> None:
        try:
            try:
                await self._prepare()
            except _FILE_ERRORS as error:
                where = self._shared or self._common.scratch
                problem = f"the node cannot prepare its folder in {where}: {getattr(error, 'strerror', None) or error}"
                if self._shared:  # every other node would fail in the same way
                    on_ready(Cause("failed", "could_not_start", problem, 126))
                else:
                    on_ready(Cause("failed", "refused", problem))
            else:
                on_ready(None)
            while not (self._closed.is_set() and (self._succeeded or not self._commits.unsaved)):
                if self._commits.unsaved:
                    await self._save()
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._closed.wait(), _REST_SECONDS)
                else:
                    await self._wake.wait()
                    self._wake.clear()
        finally:
            self._common.watcher.watched.pop(self._watch or 0, None)
            self._report_saved()
            self._common.threads.submit(self._remove)

    async def _prepare(self) -> None:
        checkpoint = self._launch.checkpoint
        if checkpoint is None or self._shared:
            await self._in_thread(self._make, None)
        else:
            with await self._in_thread(self._new_file) as file:
                seed: IO[bytes] | None = None
                try:
                    async with asyncio.timeout(0 if self._closed.is_set() else None) as self._transfer:
                        await self._common.transfer.download(self._id, checkpoint, file)
                    seed = file
                except SubletError as error:
                    self._note(f"it starts without its checkpoint: {error}")
                except TimeoutError:
                    return
                finally:
                    self._transfer = None
                await self._in_thread(self._make, seed)
        if self._watch is not None:
            self._common.watcher.watched[self._watch] = self._commits

    async def _save(self) -> None:
        commits, most_bytes = self._commits, self._common.settings.max_size
        self._common.watcher.catch_up()
        names, commits.unsaved, self._saving = dict(commits.names), False, True
        commits.touched.clear()
        self._note_spoiled_commits()

        def still_whole() -> bool:
            self._common.watcher.catch_up()
            whole = commits.touched.isdisjoint(names)
            commits.unsaved |= not whole
            return whole

        try:
            if names and (shared := self._shared_checkpoints):
                draft = await self._in_thread(self._as_guest, shared.draft, self._folder, names)
                if still_whole():
                    await self._in_thread(self._as_guest, shared.rename, draft)
            elif names:
                with await self._in_thread(self._new_file) as file:
                    await self._in_thread(self._as_guest, archive.pack, self._folder, names, file, most_bytes)
                    if still_whole():
                        seconds = _LAST_SAVE_SECONDS if self._closed.is_set() else None
                        async with asyncio.timeout(seconds) as self._transfer:
                            await self._common.transfer.upload(self._id, file)
        except archive.TooLarge:
            self._warn_not_kept(f"it is over the limit of {format_size(most_bytes)} (checkpoints.max_size)")
        except archive.Changed as error:
            self._common.watcher.catch_up()
            commits.unsaved, name = True, error.args[0]
            if commits.names.get(name) == names[name]:
                del commits.names[name]
                commits.spoiled.add(name)
        except FileNotFoundError:  # the guest is tidying up
            self._common.watcher.catch_up()
            commits.unsaved |= commits.names != names
        except (SubletError, *_FILE_ERRORS) as error:
            self._warn_not_kept(str(error) or "the fleet did not take it in time")
        finally:
            self._saving, self._transfer = False, None

    def _note_spoiled_commits(self) -> None:
        for name in sorted(self._commits.spoiled)[:_MOST_NOTED]:
            self._note(f"{name!r} in SUBLET_CHECKPOINT_DIR changed after its commit, and is left out")
        self._commits.spoiled.clear()

    def _warn_not_kept(self, problem: str) -> None:
        if problem != self._last_warning:
            self._last_warning = problem
            log.warning("a checkpoint was not kept", extra={"lease_id": self._id, "error": problem})
            self._note(f"a checkpoint was not kept: {problem}")

    # These run in threads.

    def _new_file(self) -> IO[bytes]:
        lease_folders.make_root(self._common.scratch)
        return tempfile.TemporaryFile(dir=self._common.scratch)

    def _as_guest(self, work: Callable[..., _T], *arguments: object) -> _T:
        with lease_folders.acting_as(self._account):
            return work(*arguments)

    def _make(self, seed: IO[bytes] | None) -> None:
        launch, account, scratch = self._launch, self._account, self._common.scratch
        names: set[str] = set()
        lease_folders.make_root(scratch)
        temporary = None
        if self._with_temporary:
            temporary = f"{scratch}/{self._id}.tmp"
            self.folders = Folders(None, temporary, (scratch,))  # so that it is removed if the rest fails
            lease_folders.make_root(temporary)
            for name in TEMPORARY_FOLDERS:
                os.close(lease_folders.make(f"{temporary}/{name}", account))
        if not self._with_checkpoints:
            return
        if self._shared:
            root = os.path.realpath(self._shared)
            job_folder, name = f"{root}/{launch.checkpoint_key}", f"{launch.attempt}-{launch.first_lease_id}"
            with lease_folders.acting_as(account):
                try:
                    self._shared_checkpoints, self._folder = self._enter(job_folder, name)
                except FileNotFoundError:  # the attempt before found the job's folder empty, and removed it
                    self._shared_checkpoints, self._folder = self._enter(job_folder, name)
                self.folders = Folders(f"{job_folder}/{name}", temporary, (scratch, root))
                if self._first_node:
                    names = self._shared_checkpoints.take_over(self._folder)
        else:
            self.folders = Folders(f"{scratch}/{self._id}", temporary, (scratch,))
            self._folder = lease_folders.make(f"{scratch}/{self._id}", account)
            if seed:
                names = self._as_guest(archive.unpack, seed, self._folder)
        self._commits.names = dict.fromkeys(names, time.time())
        if self._first_node:
            self._watch = self._as_guest(self._common.watcher.add, self._folder)

    def _enter(self, path: str, name: str) -> tuple[SharedCheckpoints, int]:
        shared_checkpoints = SharedCheckpoints(path, self._launch.attempt, self._account)
        try:
            return shared_checkpoints, lease_folders.enter(name, self._account, shared_checkpoints.descriptor)
        except OSError:
            os.close(shared_checkpoints.descriptor)
            raise

    def _remove(self) -> None:
        checkpoint, temporary, _ = self.folders
        if self._folder is not None:
            os.close(self._folder)
        for path in filter(None, (temporary, None if self._shared_checkpoints else checkpoint)):
            lease_folders.remove(path)
        if self._shared_checkpoints:
            with lease_folders.acting_as(self._account), suppress(OSError):
                if checkpoint and self._first_node:
                    self._shared_checkpoints.discard(os.path.basename(checkpoint))
                    if self._succeeded:
                        self._shared_checkpoints.discard(f"{self._launch.attempt}.tar")
                    os.rmdir(os.path.dirname(checkpoint))
            os.close(self._shared_checkpoints.descriptor)
