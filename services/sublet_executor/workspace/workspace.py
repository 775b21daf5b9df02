"""One lease's folders: made before its guest runs, saved by a saver if they hold anything, and removed after it.

No eviction waits for any of this. Only the report of the outcome does, so that the next attempt sees the last save.
"""

import asyncio
import os
import re
import select
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from inotify_simple import INotify
from msgspec.structs import replace

from sublet.contracts.base import MAX_TEXT_CHARACTERS
from sublet.contracts.leases import Grant, LeaseEnded
from sublet.contracts.snapshots import CHANGES_FOLDER, CHECKPOINT_FOLDER
from sublet.files.folder_tree import closing
from sublet.host.accounts import acting_as
from sublet_executor.core.lease import Cause
from sublet_executor.guests.accounts import Account
from sublet_executor.guests.launch_plan import TEMPORARY_FOLDERS, Folders
from sublet_executor.keeper.runtimes.sandbox_contents import CHECKPOINT_PATH
from sublet_executor.saver import protocol, renames
from sublet_executor.workspace import lease_folders
from sublet_executor.workspace.saving import Saving
from sublet_executor.workspace.scratch import Scratch

# Called with None, or with why the guest cannot start.
OnReady = Callable[[Cause | None], None]

# A file's times come from a clock that can be a tick behind.
_TICK_SECONDS = 0.01
# A job's copy of its sent folder: its name in the lease's temporary folder, and its path in a sandbox.
_COPY_NAME, _COPY_PATH = "code", "/run/code"
# After these, a job runs again only if it has retries.
_LAST_REASONS = ("exited", "cancelled", "time_limit", "lease_cap")


class Hooks(NamedTuple):
    # Adds a line to the job's output.
    note: Callable[[str], None]
    on_ready: OnReady
    # What the lease's sandbox would show, if it has one.
    view: Callable[[Folders], list[tuple[str, str]] | None]
    on_problem: Callable[[], None]


class Workspace:
    def __init__(
        self,
        scratch: Scratch,
        grant: Grant,
        account: Account | None,
        hooks: Hooks,
        *,
        with_home: bool,
        is_job: bool,
    ) -> None:
        """Start to prepare the folders."""
        self.folders = Folders()
        # There is none until the lease has something to restore or to save.
        self._saving: Saving | None = None
        self._scratch = scratch
        self._id = grant.lease_id
        self._launch = launch = grant.launch
        self._account = account
        self._hooks = hooks
        self._is_job = is_job
        self._is_first = launch.first_lease_id == grant.lease_id
        self._with_temporary = with_home or bool(
            launch.keep or launch.sync or (launch.ranks and launch.ranks.mpi)
        )
        self._on_several_nodes = bool(launch.ranks and any(launch.ranks.node_of))
        self._with_temporary |= launch.relay  # its socket is there
        self._shared = (scratch.shared or launch.shared_checkpoints) if is_job else None
        self._key = launch.checkpoint_key if re.fullmatch(r"[\w-]+", launch.checkpoint_key) else self._id
        # The checkpoint folder, unless it is on the shared filesystem.
        self._path: str | None = None
        # The temporary folder, if it holds a copy of a sent folder, and so has the same path in every attempt.
        self._lasting_path: str | None = None
        self._inotify: INotify | None = None
        self._watch: int | None = None
        self._keeper_pid: int | None = None
        self._stopping = False
        self._writes_since = time.time()
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(lambda it: it.cancelled() or it.result())

    def guest_runs(self, keeper_pid: int) -> None:
        self._keeper_pid = keeper_pid
        if self._saving:
            self._saving.send(protocol.Running(keeper_pid))

    def guest_stops(self) -> None:
        self._stopping = True
        if self._saving:
            self._saving.send(protocol.Stopping())

    def close(
        self, outcome: LeaseEnded, ended_cleanly: bool, on_saved: Callable[[LeaseEnded], None]
    ) -> LeaseEnded:
        """End the workspace. `on_saved` gets the outcome once the last files are saved, or cannot be, or need not be.

        `ended_cleanly` says that the command exited with code 0, and that nothing of the guest had to be killed.
        Returns the outcome that must stand if the node dies before then.
        """
        ran = self._keeper_pid is not None
        if ran and self._inotify and not self._saving and _is_readable(self._inotify.fileno()):
            self._start_saving(restoring=False)
        if not (saving := self._saving):
            self._end()
            on_saved(outcome)
            return outcome

        def with_period(outcome: LeaseEnded) -> LeaseEnded:
            # A guest wrote nothing after it had gone, but a restore may have gone on for a moment.
            period = self._writes_since, outcome.ended_at if ran else time.time()
            return replace(outcome, wrote=period) if any(it.own for it in saving.places) else outcome

        def on_closed(closed: asyncio.Future[str | None]) -> None:
            self._end()
            if problem := closed.result():
                self._hooks.note(f"its last files were NOT saved: {problem}")
            on_saved(
                with_period(_unsaved(outcome, problem, self._scratch.is_closing) if problem else outcome)
            )

        if self._scratch.is_closing:
            saving.hurry()
        ending: protocol.Ending = (
            "finished" if _succeeded(outcome) else "stopped" if ended_cleanly else "killed"
        )
        saving.send(protocol.Close(ending if ran else None, outcome.reason in _LAST_REASONS))
        saving.closed.add_done_callback(on_closed)
        return with_period(
            _unsaved(outcome, "the node stopped before they were sent", again=True) if ran else outcome
        )

    def _end(self) -> None:
        loop = asyncio.get_running_loop()
        if self._inotify:
            loop.remove_reader(self._inotify.fileno())
        self._scratch.savings.pop(self._id, None)
        for path in self._taken_paths:
            self._scratch.paths_in_use[path] = loop.create_future()
        self._ended.set_result(None)

    async def _run(self) -> None:
        loop, scratch = asyncio.get_running_loop(), self._scratch
        shared = self._shared if self._on_several_nodes else None
        try:
            if self._is_job and not shared:
                self._path = await self._take_path("")
            if self._launch.sync:
                self._lasting_path = await self._take_path(".tmp")
            await loop.run_in_executor(scratch.threads, self._make, shared)
        except OSError as error:
            problem = (
                f"the node cannot prepare its folder in {shared or scratch.path}: {error.strerror or error}"
            )
            # With a shared folder, every other node would fail in the same way.
            self._hooks.on_ready(
                Cause("failed", "could_not_start", problem, 126)
                if shared
                else Cause("failed", "refused", problem)
            )
        else:
            if not self._ended.done():
                self._hooks.on_ready(await self._restore())
        await self._ended
        vacated = await loop.run_in_executor(scratch.threads, self._vacate)
        temporary = self.folders.temporary
        if self._lasting_path:
            temporary = await loop.run_in_executor(scratch.threads, lease_folders.vacate, self._lasting_path)
        for path in self._taken_paths:
            if freed := scratch.paths_in_use.pop(path):
                freed.set_result(None)
        if vacated or temporary:
            await loop.run_in_executor(scratch.threads, self._remove, vacated, temporary)

    @property
    def _taken_paths(self) -> list[str]:
        return [it for it in (self._path, self._lasting_path) if it]

    async def _take_path(self, suffix: str) -> str | None:
        """Without a sandbox, a folder's own path is what the job sees, so every attempt has the same."""
        in_use, path = self._scratch.paths_in_use, f"{self._scratch.path}/{self._key}{suffix}"
        while freed := in_use.get(path):
            await asyncio.shield(freed)
        if self._ended.done():
            return None
        path = f"{self._scratch.path}/{self._id}{suffix}" if path in in_use else path
        in_use[path] = None
        return path

    async def _restore(self) -> Cause | None:
        launch = self._launch
        if not self._inotify:
            return None
        resumes = launch.resume or launch.checkpoint or (self._shared and launch.attempt > 1)
        if launch.keep or launch.sync or resumes:
            if (
                launch.keep
            ):  # so that every file from now on is dated after `_writes_since`, and none from before
                await asyncio.sleep(_TICK_SECONDS)
            if self._ended.done():
                return None
            saving = self._start_saving(restoring=True)
            if failure := await saving.ready:
                if failure.reason != "host_short":
                    return failure
                # The disk may have room once the other guests have gone. With none, waiting would only block the GPU.
                if len(self._scratch.paths_in_use) > max(len(self._taken_paths), 1):
                    return Cause("failed", "refused", failure.detail)
                detail = f"{failure.detail}; when there is room, run: sublet retry"
                return Cause("failed", "could_not_start", detail, failure.exit_code)
            copy = saving.copy
            mounted = [copy] if copy else [it for it in saving.places if it.name and not it.own]
            stand_ins = tuple((it.seen_as, it.folder) for it in mounted if it.seen_as != it.folder)
            self.folders = self.folders._replace(
                stand_ins=stand_ins, copy=(copy.seen_as, copy.folder) if copy else None
            )
        elif self._on_several_nodes:  # the other nodes' snapshots wait for a word from this one
            self._start_saving(restoring=False)
        else:
            asyncio.get_running_loop().add_reader(self._inotify.fileno(), self._start_saving, False)
        return None

    def _start_saving(self, restoring: bool) -> Saving:
        assert self._inotify
        assert self._scratch.savers
        asyncio.get_running_loop().remove_reader(self._inotify.fileno())
        launch, account, hooks = self._launch, self._account, self._hooks
        view, checkpoint = hooks.view(self.folders), None
        if self._watch is not None and (folder := self.folders.checkpoint):
            checkpoint = protocol.Place(
                CHECKPOINT_FOLDER, folder, folder if view is None else CHECKPOINT_PATH
            )
        copy, top = None, f"{self.folders.temporary}/{_COPY_NAME}"
        if launch.sync:
            copy = protocol.Place(CHANGES_FOLDER, top, top if view is None else _COPY_PATH)
        order = protocol.Open(
            lease_id=self._id,
            launch=launch,
            account=(*account.ids, account.groups) if account else None,
            view=view,
            checkpoint=checkpoint,
            stand_ins=tuple(f"{self.folders.temporary}/{name}" for name in self._stand_in_names),
            copy=copy,
            old_archives=self._shared and f"{os.path.normpath(self._shared)}/{self._key}",
            recorded=None if restoring else protocol.Recorded(),
            places=(checkpoint,) if checkpoint else (),
        )
        saving = Saving(self._scratch.savers, order, self._inotify.fileno(), hooks.note, hooks.on_problem)
        self._saving = self._scratch.savings[self._id] = saving
        if self._keeper_pid and not self._stopping:
            saving.send(protocol.Running(self._keeper_pid))
        return saving

    @property
    def _stand_in_names(self) -> list[str]:
        if self._launch.sync:
            return [_COPY_NAME]
        return [f"kept-{number}" for number in range(len(self._launch.keep))]

    # These run in threads.

    def _make(self, shared: str | None) -> None:
        launch, account, scratch = self._launch, self._account, self._scratch.path
        lease_folders.make_root(scratch)
        temporary = None
        if self._with_temporary:
            temporary = self._lasting_path or f"{scratch}/{self._id}.tmp"
            self.folders = Folders(None, temporary, (scratch,))  # so that it is removed if the rest fails
            lease_folders.make_root(temporary)
            for name in (*TEMPORARY_FOLDERS, *self._stand_in_names):
                os.close(lease_folders.make(f"{temporary}/{name}", account))
        if self._path:
            self.folders = Folders(self._path, temporary, (scratch,))
            folder = lease_folders.make(self._path, account)
        elif shared:
            root, name = os.path.realpath(shared), f"{launch.attempt}-{launch.first_lease_id}"
            self.folders = Folders(f"{root}/{self._key}/{name}", temporary, (scratch, root))
            folder = lease_folders.enter_shared(f"{root}/{self._key}", name, account, tidy=self._is_first)
        else:
            return
        with closing(folder):
            try:
                self._inotify = self._scratch.spare_inotifies.pop()
            except IndexError:
                self._inotify = INotify(nonblocking=True)
            if self._path or self._is_first:
                with acting_as(account.ids if account else None):
                    self._watch = renames.watch(self._inotify.fileno(), folder)

    def _vacate(self) -> str | None:
        """Free the checkpoint folder's path. Returns where the folder is now, if it is still to be removed."""
        if self._inotify and self._saving:
            self._inotify.close()
        elif self._inotify:
            with suppress(OSError):
                self._inotify.rm_watch(self._watch or 0)
            self._inotify.read(timeout=0)
            self._scratch.spare_inotifies.append(self._inotify)
        if not self._path:
            return self.folders.checkpoint if self._is_first else None
        try:
            os.rmdir(self._path)
        except OSError:
            return lease_folders.vacate(self._path)
        return None

    def _remove(self, checkpoint: str | None, temporary: str | None) -> None:
        if temporary:
            lease_folders.remove(temporary)
        if checkpoint and self._path:
            lease_folders.remove(checkpoint)
        elif checkpoint:
            lease_folders.leave_shared(checkpoint, self._account)


def _is_readable(descriptor: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(0))


def _succeeded(outcome: LeaseEnded) -> bool:
    return (outcome.reason, outcome.exit_code) == ("exited", 0)


def _unsaved(outcome: LeaseEnded, problem: str, again: bool) -> LeaseEnded:
    """The outcome of a lease whose last files were not saved. It is no success, and with `again` the job runs again."""
    outcome = replace(outcome, unsaved=problem[:MAX_TEXT_CHARACTERS])
    if not _succeeded(outcome):
        return outcome
    detail = f"exited with code 0, but its results were not saved: {problem}"[:MAX_TEXT_CHARACTERS]
    return replace(
        outcome, status="failed", reason="lost" if again else "not_kept", detail=detail, exit_code=None
    )
