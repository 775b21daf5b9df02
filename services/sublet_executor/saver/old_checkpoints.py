"""Restores a checkpoint that a node of version 0.1 saved: a tar file, in the broker or in `checkpoints.shared`."""

import asyncio
import hashlib
import os
import re
import shutil
import tarfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import IO

from sublet.bus.connection import Bus
from sublet.contracts import subjects
from sublet.contracts.base import encode
from sublet.contracts.checkpoints import Checkpoint, GetPiece
from sublet.contracts.rpc import unwrap
from sublet.errors import SubletError, Unreachable
from sublet.files import folder_tree

_REQUEST_SECONDS = 10
_RETRY_SECONDS = 0.25


async def download(
    connect: Callable[[], Awaitable[Bus]], node: str, lease_id: str, checkpoint: Checkpoint, file: IO[bytes]
) -> None:
    """Raises `SubletError` if it is gone or damaged. An outage is waited out."""
    cursor, digest = 0, hashlib.sha256()
    while file.tell() < checkpoint.size_bytes:
        request = GetPiece(lease_id, cursor)
        with suppress(Unreachable):
            bus = await connect()
            reply = await bus.request(subjects.checkpoint(node), encode(request) + b"\n", _REQUEST_SECONDS)
            head, _, piece = reply.partition(b"\n")
            if (answer := unwrap(request.read_reply(head, "this node"))).refusal:
                raise SubletError(answer.refusal)
            if not answer.interrupted:
                cursor = answer.cursor
                digest.update(piece)
                file.write(piece)
                continue
        await asyncio.sleep(_RETRY_SECONDS)
    if digest.hexdigest() != checkpoint.sha256:
        raise SubletError("it was damaged in the store")
    file.seek(0)


def open_newest(job_folder: str) -> IO[bytes] | None:
    """Attempt N's archive is `N.tar`. An empty one says that there was none."""
    with suppress(FileNotFoundError), folder_tree.closing(os.open(job_folder, folder_tree.FOLDER)) as folder:
        if numbers := [int(it[:-4]) for it in os.listdir(folder) if re.fullmatch(r"[0-9]+\.tar", it)]:
            name = f"{max(numbers)}.tar"
            if os.lstat(name, dir_fd=folder).st_size:
                return open(folder_tree.open_file(folder, name), "rb")
    return None


def unpack(source: IO[bytes], top: int) -> set[str]:
    """Unpack into an empty folder, and return the names at its top. Raises `SubletError` if it is damaged."""
    try:
        with source, tarfile.TarFile(fileobj=source) as archive:
            for entry in archive:
                if {"", ".", ".."}.intersection(entry.name.split("/")):
                    raise tarfile.TarError(f"it holds the name {entry.name[:60]!r}")
                with folder_tree.parent_of(top, entry.name) as (folder, name):
                    if entry.isdir():
                        os.mkdir(name, 0o700, dir_fd=folder)
                    elif entry.issym():
                        os.symlink(entry.linkname, name, dir_fd=folder)
                    elif entry.isfile() and (data := archive.extractfile(entry)):
                        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                        with open(
                            os.open(name, flags, entry.mode & 0o777 | 0o600, dir_fd=folder), "wb"
                        ) as file:
                            shutil.copyfileobj(data, file)
            for entry in (it for it in archive if it.isdir() or it.isfile()):
                os.utime(entry.name, (entry.mtime, entry.mtime), dir_fd=top, follow_symlinks=False)
            return {it.name.partition("/")[0] for it in archive}
    except (tarfile.TarError, ValueError, OverflowError) as error:
        raise SubletError(f"its checkpoint is damaged ({error}); to start again, submit it anew") from None
