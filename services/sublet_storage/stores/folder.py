"""A store in a folder, which nodes use directly if they have it too."""

import asyncio
import errno
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal, TypeVar

from sublet.contracts import subjects
from sublet.contracts.snapshots import BLOB_NAME, PIECE_BYTES
from sublet.contracts.storage import BlobPlace, DiskSpace
from sublet.errors import Unreachable
from sublet.files import blob_folder, blobs
from sublet.files.storage_link import NoRoom
from sublet.host import paths
from sublet.host.accounts import acting_as
from sublet_storage.stores.interface import Store, missing

_T = TypeVar("_T")

_OLD_DRAFT_SECONDS = 3600


def _make(folder: str) -> None:
    with suppress(FileExistsError):
        os.mkdir(folder, 0o700)
        paths.sync_folder(os.path.dirname(folder))


class FolderStore(Store):
    """`above` is the admin's folder. The store is a folder of its own in there, with one inside for each user."""

    def __init__(self, above: str, name: str) -> None:
        self._above = above
        self._root = os.path.join(above, name)
        self._owner: tuple[int, int] | None = None

    async def make(self) -> None:
        await self._run(partial(_make, self._root))

    async def write(self, user: str, blob: str, pieces: Sequence[bytes | memoryview]) -> None:
        await self._run(lambda: blob_folder.write(self._made_folder(user), blob, pieces))

    async def read_piece(self, user: str, blob: str, index: int) -> bytes:
        def read() -> bytes:
            try:
                return blob_folder.read(self._folder(user), blob, index * PIECE_BYTES, PIECE_BYTES)
            except FileNotFoundError:
                os.stat(self._root)  # raises if the filesystem is not mounted, which is only an outage
                raise missing(blob) from None

        return await self._run(read)

    async def has(self, user: str, blob: str) -> bool:
        def look() -> bool:
            try:
                return os.stat(f"{self._folder(user)}/{blob}").st_size == blobs.size_of(blob)
            except FileNotFoundError:
                return False

        return await self._run(look)

    async def delete(self, user: str, blob: str) -> None:
        def unlink() -> None:
            with suppress(FileNotFoundError):
                os.unlink(f"{self._folder(user)}/{blob}")

        await self._run(unlink)

    async def listing(self) -> dict[str, set[str]]:
        return await self._run(self._list)

    async def place(self, user: str, blob: str, method: Literal["GET", "PUT"]) -> BlobPlace:
        folder = await self._run(partial(self._made_folder, user)) if method == "PUT" else self._folder(user)
        return BlobPlace(folder=folder, owner=self._owner)

    async def flush(self, user: str) -> None:
        await self._run(lambda: paths.sync_folder(self._made_folder(user)))

    async def space(self) -> DiskSpace:
        disk = await self._run(partial(os.statvfs, self._above))
        return DiskSpace(disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize)

    def _folder(self, user: str) -> str:
        return f"{self._root}/{subjects.token(user)}"

    def _made_folder(self, user: str) -> str:
        _make(self._folder(user))
        return self._folder(user)

    def _list(self) -> dict[str, set[str]]:
        """List the blobs, and remove the drafts of writers that died."""
        found: dict[str, set[str]] = {}
        for user in os.scandir(self._root):
            for file in os.scandir(user) if user.is_dir(follow_symlinks=False) else ():
                if re.fullmatch(BLOB_NAME, file.name):
                    found.setdefault(subjects.name_in(user.name, 0), set()).add(file.name)
                elif file.name.startswith(blob_folder.DRAFT_PREFIX):
                    with suppress(FileNotFoundError):
                        if file.stat().st_mtime < time.time() - _OLD_DRAFT_SECONDS:
                            os.unlink(file)
        return found

    async def _run(self, work: Callable[[], _T]) -> _T:
        def run() -> _T:
            # Root uses the store as its owner, since the service runs as that account, and NFS may not trust root.
            if self._owner is None:
                with suppress(FileNotFoundError):
                    self._owner = (found := os.stat(self._root)).st_uid, found.st_gid
            with acting_as(self._owner):
                return work()

        try:
            return await asyncio.to_thread(run)
        except OSError as error:
            problem = f"the storage service cannot use {self._above} (storage.url): {error.strerror}"
            if error.errno == errno.ENOENT:
                problem += f"; mount it, or if {self._root} was lost for good, make that folder again"
            raise (NoRoom if error.errno in (errno.ENOSPC, errno.EDQUOT) else Unreachable)(problem) from None
