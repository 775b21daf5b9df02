"""Fetching the files of a job, or of an array's tasks, into a local folder."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from sublet.client.connection import ClusterConnection
from sublet.contracts.cli_output import Fetched
from sublet.contracts.jobs import Job
from sublet.contracts.snapshots import CHANGES_FOLDER, CHECKPOINT_FOLDER, SENT_FOLDER, Entry
from sublet.errors import SubletError, Unreachable
from sublet.files import blobs, download, folder_tree, manifests
from sublet.files.download import Download
from sublet.files.relative_paths import ancestors, is_under, joined
from sublet.files.set_aside import SetAside
from sublet.files.transfer import Transfer
from sublet.host import umask
from sublet.units import plural

# Takes the bytes that have come, and the bytes in all.
OnProgress = Callable[[int, int], None]

# Where the checkpoint folder's files go, if the job kept other folders too.
_CHECKPOINT_NAME = "sublet-checkpoint"
_OUTAGE_SECONDS = 10
_MOST_NAMED = 3


class _Wanted(NamedTuple):
    job: Job
    manifests: tuple[str, ...]
    # By path beneath the target folder.
    entries: dict[str, Entry]


def why_none(job: Job, tasks: Sequence[Job]) -> str:
    """Why a job, or every task of an array, has no snapshot."""
    if job.unsaved:
        return f"job {job.id} has no saved files: {job.unsaved}"
    if any(it.files and it.files.kept_until and not it.files.holds_sent for it in tasks):
        return f"the files of job {job.id} were discarded, or were older than storage.keep"
    if not job.finished:
        return f"job {job.id} has saved nothing yet; try again later, or see: sublet job {job.id}"
    if job.state != "succeeded":
        return f"job {job.id} ended ({job.state}) before any file of it was saved; see: sublet logs {job.id}"
    if job.sync:
        return f"job {job.id} made or changed no file in its folder; see: sublet logs {job.id}"
    if job.keep:
        return f"job {job.id} left no files in {', '.join(job.keep)}; see: sublet logs {job.id}"
    return (
        f"job {job.id} kept no files; name the folder that it writes to, as in: sublet run --keep out -- ..."
    )


def _give_up_late(error: Unreachable, seconds: float) -> None:
    if seconds > _OUTAGE_SECONDS:
        raise error


def transfer_for(connection: ClusterConnection, job: Job) -> Transfer:
    return Transfer(connection.bus, _give_up_late, user=job.user)


async def sent_entries(transfer: Transfer, job: Job) -> dict[str, Entry]:
    """The files that were sent with a job, if the store still has their list."""
    with suppress(blobs.Damaged):
        if job.sync and job.sync.manifest:
            data = await transfer.get(job.sync.manifest)
            return (await asyncio.to_thread(manifests.decode, data)).get(SENT_FOLDER, {})
    return {}


async def fetch(
    connection: ClusterConnection,
    job: Job,
    sources: Sequence[Job],
    path: str | None,
    to: str,
    overwrite: bool,
    older: bool,
    on_progress: OnProgress,
) -> Fetched:
    """Fetch the snapshots of `sources`, which is the job or else its tasks. Nothing is written if any file would be lost."""
    transfer = transfer_for(connection, job)
    wanted = [await _wanted_of(transfer, it, path, older, in_array=it is not job) for it in sources]
    if not any(it.entries for it in wanted):
        hint = f" (a path begins with its kept folder, like {job.keep[0]}/)" if job.keep else ""
        raise SubletError(f"job {job.id} has no file {path!r}{hint}; leave that out to get all of its files")
    # What did not succeed may have left a file half written.
    sent = await sent_entries(transfer, job) if job.state == "succeeded" else {}
    try:
        os.makedirs(to, exist_ok=True)
        with folder_tree.closing(os.open(to, os.O_RDONLY | os.O_DIRECTORY)) as top:
            total = sum(entry.kind != "folder" for it in wanted for entry in it.entries.values())
            await asyncio.to_thread(_leave_out_what_is_here, top, to, wanted, overwrite, sent)
            files = [entry for it in wanted for entry in it.entries.values() if entry.kind != "folder"]
            size, done = sum(it.size for it in files), 0

            def advance(size_bytes: int) -> None:
                nonlocal done
                on_progress(done := done + size_bytes, size)

            aside = SetAside(top, job.id)
            for it in wanted:
                await _write(transfer, top, it, overwrite, sent, aside, advance)
    except OSError as error:
        raise SubletError(
            f"cannot write to {to}: {error.strerror or error}; give another folder with --to"
        ) from None
    without = job.array.size - len(sources) if job.array else 0
    folder = os.path.abspath(to)
    return Fetched(
        job.id, folder, len(files), size, total - len(files), without, set_aside=aside.path_in(folder)
    )


async def _wanted_of(transfer: Transfer, job: Job, path: str | None, older: bool, in_array: bool) -> _Wanted:
    snapshots = job.files.snapshots if job.files else ()
    if len(snapshots) <= older:
        raise SubletError(f"job {job.id} has only one snapshot; leave out --older")
    try:
        parts = await transfer.get_manifests(snapshots[older].manifests)
    except blobs.Damaged as error:
        raise _damaged(job, error) from None
    entries: dict[str, Entry] = {}
    for number, part in enumerate(parts):
        for name, listed in part.items():
            folder = _local_folder(job, name)
            for inner, entry in listed.items():
                local = f"{folder}/{inner}".lstrip("/")
                if (
                    (first := entries.get(local))
                    and entry.kind != "folder"
                    and contents(first) != contents(entry)
                ):
                    local = f"node-{number}/{local}"  # another node wrote a different file of this name
                entries.setdefault(local, entry)
    if path:
        root = {os.path.normpath(path)}
        entries = {k: it for k, it in entries.items() if is_under(k, root) or root == {"."}}
    prefix, mask = f"{job.id}/" if in_array else "", umask.current()
    return _Wanted(
        job, transfer.reading, {prefix + k: replace(it, mode=it.mode & ~mask) for k, it in entries.items()}
    )


def _local_folder(job: Job, name: str) -> str:
    """Where one folder of a manifest goes. A job that sent a folder has its files laid out as they are in that."""
    if name == CHECKPOINT_FOLDER:
        return _CHECKPOINT_NAME if job.keep or job.sync else ""
    if not job.sync:
        return name
    return "" if name == CHANGES_FOLDER else joined(job.sync.within(job.cwd) or "", name)


def contents(entry: Entry) -> object:
    return entry.kind, entry.target, entry.digest or entry.blobs


def _leave_out_what_is_here(
    top: int, to: str, wanted: list[_Wanted], overwrite: bool, sent: Mapping[str, Entry]
) -> None:
    different = []
    for it in wanted:
        for path, entry in list(it.entries.items()):
            try:
                if download.is_same(top, path, entry):
                    del it.entries[path]
                    continue
            except FileNotFoundError:
                continue
            except NotADirectoryError:
                above = next(
                    it for it in reversed([*ancestors(path)]) if not _is_folder(os.path.join(to, it))
                )
                raise _in_the_way(os.path.join(to, above), "a folder") from None
            if entry.kind == "folder" or _is_folder(os.path.join(to, path)):
                raise _in_the_way(os.path.join(to, path), f"a {entry.kind}")
            if not _is_as_sent(top, path, sent):
                different.append(path)
    if different and not overwrite:
        names = ", ".join(os.path.normpath(os.path.join(to, it)) for it in sorted(different)[:_MOST_NAMED])
        raise SubletError(
            f"{plural(len(different), 'local file')} would be replaced by a different one ({names}), so nothing was "
            "written; add --overwrite, or give another folder with --to"
        )


def _is_as_sent(top: int, path: str, sent: Mapping[str, Entry]) -> bool:
    with suppress(FileNotFoundError):
        return path in sent and sent[path].kind != "folder" and download.is_same(top, path, sent[path])
    return False


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _in_the_way(path: str, kind: str) -> SubletError:
    return SubletError(
        f"{os.path.normpath(path)} is not {kind}, as the job's is; move it, or give another folder with --to"
    )


async def _write(
    transfer: Transfer,
    top: int,
    wanted: _Wanted,
    overwrite: bool,
    sent: Mapping[str, Entry],
    aside: SetAside,
    advance: Callable[[int], None],
) -> None:
    fetching = Download(top, f".sublet-get-{os.urandom(8).hex()}", wanted.entries)
    transfer.reading = wanted.manifests
    try:
        await fetching.fetch(transfer, advance)
        for path in sorted(wanted.entries):
            if not overwrite and _is_as_sent(top, path, sent):
                aside.take(path)
            fetching.place(path, replace=overwrite)
    except blobs.Damaged as error:
        raise _damaged(wanted.job, error) from None
    finally:
        fetching.finish()


def _damaged(job: Job, error: blobs.Damaged) -> SubletError:
    has_older = job.files and len(job.files.snapshots) > 1
    advice = (
        "for the one before it, add --older" if has_older else "name a path to get the files that are whole"
    )
    return SubletError(f"the snapshot of job {job.id} cannot be fetched: {error}; {advice}")
