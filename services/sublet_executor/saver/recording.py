"""Turns an upload into this node's part of the job's next snapshot."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from msgspec.structs import replace

from sublet.contracts import storage
from sublet.contracts.snapshots import Entry, NodeSave
from sublet.errors import SubletError
from sublet.files import blobs, manifests
from sublet.files.download import InThread
from sublet.files.transfer import Transfer
from sublet_executor.core import file_kinds
from sublet_executor.core.settling import Choice
from sublet_executor.saver.kept_folder import KeptFolder
from sublet_executor.saver.protocol import Ending, Recorded
from sublet_executor.saver.upload import Upload

_MOST_TRIES = 4

_Entries = dict[KeptFolder, dict[str, Entry]]


class Recording:
    def __init__(
        self,
        lease_id: str,
        recorded: Recorded,
        transfer: Transfer,
        as_guest: InThread,
        on_progress: Callable[[], None],
    ) -> None:
        self.recorded = recorded
        self._lease_id = lease_id
        self._transfer = transfer
        self._as_guest = as_guest
        self._on_progress = on_progress
        self._saves = 0
        # The entries that were last recorded, and their record. A node of several repeats it every second.
        self._last: tuple[_Entries, NodeSave] | None = None

    async def save(self, upload: Upload, settled: bool, ending: Ending | None) -> None:
        """Send the files and record them. Raises `Changed`, `NoRoom`, or `SubletError` if it is refused."""
        self._saves += 1
        await upload.send(self._transfer, self._saves, self._as_guest, self._on_progress)
        entries = upload.entries()
        work_at = max((it.work_at for it in upload.choices.values() if it.work_at), default=None)
        for _ in range(_MOST_TRIES):
            save = replace(
                self._last[1]
                if self._last and self._last[0] == entries
                else await self._store_manifest(entries),
                # It must differ from the last, even if only an older file has come to rest since.
                work_at=max(work_at, (self.recorded.work_at or 0) + 1e-3)
                if work_at
                else self.recorded.work_at,
                settled=settled,
                final=ending is not None,
                complete=ending == "finished",
            )
            self._last = None
            if not (missing := (await self._transfer.ask(storage.RecordSave(self._lease_id, save))).missing):
                self.recorded = replace(self.recorded, manifest=save.manifest, work_at=save.work_at)
                self._last = entries, save
                for folder, after in entries.items():
                    folder.entries = after
                return
            await self._send_again(entries, upload, set(missing))
        raise SubletError(
            "the store loses what is sent to it; ask the admin to check that every node sees the same storage.url"
        )

    async def _store_manifest(self, entries: _Entries) -> NodeSave:
        folders = {folder.place.name: it for folder, it in entries.items()}
        name = None
        if any(folders.values()):
            data = await asyncio.to_thread(manifests.encode, folders)
            await self._transfer.put(name := blobs.name_of(data), data, self._saves, len(data))
        files = [it for it in manifests.entries_of(folders) if it.kind != "folder"]
        return NodeSave(
            manifest=name,
            size_bytes=sum(it.size for it in files),
            file_count=len(files),
            resumed_from=self.recorded.resumed_from,
        )

    async def _send_again(self, entries: _Entries, first: Upload, missing: set[str]) -> None:
        """Send the files whose blobs the store has lost. One that has changed since is left out, with its step's folder."""
        choices = {}
        for folder, listed in entries.items():
            chosen, settling = first.choices[folder], folder.settling
            lost = {path for path, it in listed.items() if missing.intersection(it.blobs)}
            stored = {path: chosen.take.get(path) or settling.saved.get(path) for path in lost}
            logs = {it for it in lost if it in chosen.growing or file_kinds.kind_of(it) == "log"}
            take = {k: it for k in lost if (it := settling.listing.get(k)) and (it == stored[k] or k in logs)}
            steps = set(map(file_kinds.step_folder_of, lost - take.keys())) - {None}
            for path in [
                it for it in listed if it in lost or it in steps or file_kinds.step_folder_of(it) in steps
            ]:
                del listed[path]
            take = {path: it for path, it in take.items() if file_kinds.step_folder_of(path) not in steps}
            choices[folder] = Choice(take, frozenset(folder.entries), frozenset(logs))
        with ExitStack() as stack:
            upload: Upload = await self._as_guest(partial(Upload, choices, stack))
            await upload.send(self._transfer, self._saves, self._as_guest, self._on_progress)
        for folder, sent in upload.entries().items():
            entries[folder].update(sent)
