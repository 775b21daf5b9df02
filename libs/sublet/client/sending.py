"""Sending a folder to the store, for jobs to run in."""

import asyncio
import os
import sys
from functools import partial

from msgspec.structs import replace

from sublet import console
from sublet.client.connection import ClusterConnection, PathLike
from sublet.contracts import storage
from sublet.contracts.jobs import Submission
from sublet.contracts.snapshots import SENT_FOLDER, SentFolder
from sublet.errors import JobRejected, SubletError, Unreachable
from sublet.files import blobs, manifests, send_cache
from sublet.files.send_listing import Listing
from sublet.files.send_packing import Packing
from sublet.files.storage_link import NoRoom
from sublet.files.transfer import Transfer
from sublet.jobspec import copy_paths, sync_option
from sublet.units import format_size

# The second is for an upload, which may have to wait for other users'.
_OUTAGE_SECONDS, _UPLOAD_OUTAGE_SECONDS = 10, 60
_TRIES = 5


def _give_up_after(patience_seconds: float, error: Unreachable, seconds: float) -> None:
    if seconds > patience_seconds:
        raise Unreachable(f"cannot send the folder: {error}; nothing was queued")


async def with_folder_sent(
    connection: ClusterConnection, asked: Submission, sent: SentFolder, reports: set[str]
) -> Submission:
    """The submission as it is to be queued. The store keeps its folder until the scheduler has admitted it."""
    transfer = Transfer(connection.bus, partial(_give_up_after, _OUTAGE_SECONDS))
    if not sent.manifest:
        sent = await send(connection, sent.folder, reports, for_a_job=True)
    elif (await transfer.ask(storage.HoldManifest(sent.manifest))).missing:
        raise JobRejected(f"the store no longer has what was sent of {sent.folder}; send it again")
    if copy_paths.may_name_the_original(asked, sent):
        entries = (await transfer.get_manifests([sent.manifest]))[0].get(SENT_FOLDER, {})
        asked = copy_paths.in_copy(asked, sent, entries)
    sent = replace(sent, imports=copy_paths.imports_of(asked, sent))
    return replace(asked, sync=sent, env=copy_paths.search_paths(asked, sent))


async def send(
    connection: ClusterConnection, folder: PathLike, reports: set[str], for_a_job: bool = False
) -> SentFolder:
    """Send what the store lacks of a folder. Its report goes to standard error, unless `reports` has it."""
    top = sync_option.to_send(folder).folder
    await connection.bus()
    try:
        before = await asyncio.to_thread(send_cache.read, top)
        listing = await asyncio.to_thread(Listing, top, before)
        if (report := "\0".join(listing.report())) not in reports:
            reports.add(report)
            for line in report.split("\0"):
                console.note(line)
        manifest = await _store(connection, listing, before, for_a_job)
    except NoRoom as error:
        advice = "to send less, name what the job does not need in .subletignore"
        raise NoRoom(f"cannot send {top}: {error}; {advice}") from None
    except OSError as error:
        advice = "name it in .subletignore, if the job does not need it"
        raise SubletError(f"cannot send {error.filename or top}: {error.strerror}; {advice}") from None
    count, size = len(listing.files), listing.size_bytes
    return SentFolder(folder=top, manifest=blobs.name_of(manifest), file_count=count, size_bytes=size)


async def _store(
    connection: ClusterConnection, listing: Listing, before: send_cache.Remembered, for_a_job: bool
) -> bytes:
    """Returns the manifest, once the store has it with all its blobs."""
    asking = Transfer(connection.bus, partial(_give_up_after, _OUTAGE_SECONDS))
    is_same = not listing.changed and listing.fingerprint() == before.fingerprint
    hold = storage.HoldManifest(blobs.name_of(before.manifest), os.urandom(8).hex(), for_a_job)
    if is_same and not (await asking.ask(hold)).missing:
        manifest = before.manifest
    else:
        await asking.ask(storage.GetUptime())
        entries = manifests.decode(before.manifest).get(SENT_FOLDER, {}) if before.manifest else {}
        manifest = await _upload(connection, Packing(listing, entries), hold)
    if (after := listing.remembered._replace(manifest=manifest, fingerprint=listing.fingerprint())) != before:
        await asyncio.to_thread(send_cache.write, listing.top, after)
    return manifest


async def _upload(connection: ClusterConnection, packing: Packing, hold: storage.HoldManifest) -> bytes:
    line = console.StatusLine()
    transfer = Transfer(
        connection.bus, partial(_give_up_after, _UPLOAD_OUTAGE_SECONDS), lease_id=hold.send_id
    )
    try:
        for _ in range(_TRIES):
            remaining, parts = packing.unread_bytes, packing.blobs()
            while part := await asyncio.to_thread(next, parts, None):
                if sys.stderr.isatty():
                    line.set(f"sending: {format_size(max(remaining, 0))} to go")
                await transfer.put(*part, 0, max(remaining, 0))
                remaining -= len(part[1])
            manifest = await asyncio.to_thread(packing.manifest)
            await transfer.put(name := blobs.name_of(manifest), manifest, 0, 0)
            if not (missing := (await transfer.ask(replace(hold, manifest=name))).missing):
                return manifest
            packing.forget(set(missing))
    finally:
        line.clear()
    raise SubletError("the store loses what is sent to it; tell the admin, who can run: sublet doctor")
