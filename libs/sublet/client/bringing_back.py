"""Putting a job's results into the folder that was sent with it, as if it had run there. No local file is lost."""

import asyncio
import os
from collections.abc import Mapping, Sequence

from sublet.client import results
from sublet.client.connection import ClusterConnection
from sublet.contracts.cli_output import Fetched
from sublet.contracts.jobs import Job
from sublet.contracts.snapshots import CHANGES_FOLDER, Entry
from sublet.errors import SubletError
from sublet.files import blobs, download, folder_tree, ignore_rules
from sublet.files.download import Download
from sublet.files.relative_paths import joined
from sublet.files.set_aside import SetAside
from sublet.files.transfer import Transfer

# A file's times come from a clock that can be a tick behind.
_TICK_SECONDS = 0.01
_CHANGED_HERE = "they were changed here after the job was submitted"
_IN_THE_WAY = "a link, or something of another kind, is in their way here"
_SECRET_HERE = "they would replace secrets of yours that were not sent"
_DISPUTED = "several tasks or nodes wrote different files of one name"
_MAY_BE_TORN = "they lie outside the kept folders, and the job did not succeed"


async def bring_back(connection: ClusterConnection, job: Job, tasks: Sequence[Job]) -> Fetched:
    """`tasks` has the job itself, or else the tasks of its array."""
    if not (job.sync and job.finished):
        why = "has not finished" if job.sync else "sent no folder"
        raise SubletError(f"job {job.id} {why}; fetch its files with: sublet get {job.id}")
    transfer, folder = results.transfer_for(connection, job), job.sync.folder
    try:
        sent = await results.sent_entries(transfer, job)
        entries, left = await _results_of(transfer, tasks, sent)
        if not entries:
            return Fetched(job.id, folder, 0, 0, 0, left=left)
        with folder_tree.closing(os.open(folder, os.O_RDONLY | os.O_DIRECTORY)) as top:
            arrival = _Arrival(top, job, sent, left)
            wanted = await asyncio.to_thread(
                lambda: {k: it for k, it in entries.items() if arrival.wants(k, it)}
            )
            fetching = Download(top, f".sublet-get-{os.urandom(8).hex()}", wanted)
            try:
                await fetching.fetch(transfer, lambda _: None)
                files = arrival.place(fetching)
            finally:
                fetching.finish()
    except (OSError, blobs.Damaged) as error:
        raise SubletError(
            f"cannot bring the results of job {job.id} back to {folder}: {getattr(error, 'strerror', error)}; "
            f"fetch them with: sublet get {job.id} --to DIR"
        ) from None
    aside = arrival.set_aside.path_in(folder)
    size = sum(it.size for it in files)
    return Fetched(job.id, folder, len(files), size, arrival.unchanged, left=left, set_aside=aside)


async def _results_of(
    transfer: Transfer, tasks: Sequence[Job], sent: Mapping[str, Entry]
) -> tuple[dict[str, Entry], dict[str, str]]:
    """The entries to write, by path within the sent folder, and the paths that are left in the store."""
    entries: dict[str, Entry] = {}
    left: dict[str, str] = {}
    for task in tasks:
        start = (task.sync and task.sync.within(task.cwd)) or ""
        roots = {it: joined(start, it) for it in task.keep} | {CHANGES_FOLDER: ""}
        for part in await transfer.get_manifests(task.snapshot.manifests) if task.snapshot else ():
            for name in part.keys() & roots.keys():
                for inner, entry in part[name].items():
                    path = joined(roots[name], inner)
                    if path in sent and results.contents(sent[path]) == results.contents(entry):
                        continue  # this task left it as it was, and another may have changed it
                    if name == CHANGES_FOLDER and task.state != "succeeded":
                        left |= {} if entry.kind == "folder" else {path: _MAY_BE_TORN}
                    elif results.contents(entries.setdefault(path, entry)) != results.contents(entry):
                        left[path] = _DISPUTED
    return {path: it for path, it in entries.items() if left.get(path) != _DISPUTED}, left


class _Arrival:
    """Decides what becomes of each local file. Every method blocks."""

    def __init__(self, top: int, job: Job, sent: Mapping[str, Entry], left: dict[str, str]) -> None:
        self.unchanged = 0
        self.set_aside = SetAside(top, job.id)
        self._top, self._job, self._sent, self._left = top, job, sent, left
        self._to_replace: set[str] = set()

    def wants(self, path: str, entry: Entry) -> bool:
        """Whether to write this result."""
        sent, why = self._sent.get(path), None
        try:
            if download.is_same(self._top, path, entry):
                self.unchanged += entry.kind != "folder"
                return False
            with folder_tree.parent_of(self._top, path) as (folder, name):
                found = os.lstat(name, dir_fd=folder)
            if entry.kind == "folder" or download.is_same(self._top, path, Entry("folder", 0, 0)):
                why = _IN_THE_WAY
            elif sent:
                why = None if download.is_same(self._top, path, sent) else _CHANGED_HERE
            elif ignore_rules.SECRET in map(ignore_rules.reason_by_name, path.split("/")):
                why = _SECRET_HERE
            else:
                why = None if found.st_ctime < self._job.submitted_at - _TICK_SECONDS else _CHANGED_HERE
            self._to_replace.add(path)
        except FileNotFoundError:
            self._to_replace.discard(path)
            return True
        except NotADirectoryError:
            why = _IN_THE_WAY
        if why and entry.kind != "folder":
            self._left[path] = why
        return not why

    def place(self, fetched: Download) -> list[Entry]:
        """Returns the files that were written. Each is judged again, since fetching may have taken long."""
        files = []
        for path, entry in sorted(fetched.entries.items()):
            if self.wants(path, entry):
                if path in self._to_replace:
                    self.set_aside.take(path)
                fetched.place(path)
                files += [] if entry.kind == "folder" else [entry]
        return files
