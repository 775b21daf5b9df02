"""Checkpoints kept in a folder that all nodes share. Every call blocks."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import IO

from sublet_executor.guests.accounts import Account
from sublet_executor.workspace.archive import pack, unpack
from sublet_executor.workspace.lease_folders import enter, remove


class SharedCheckpoints:
    """A job's folder on the shared filesystem. Attempt N works in `N-LEASE`, and commits to `N.tar`.

    An attempt begins by renaming the newest commit to its own number, or by making an empty one, so
    whatever an earlier attempt commits after that is never the newest.
    """

    def __init__(self, path: str, attempt: int, account: Account | None) -> None:
        self.descriptor = enter(path, account)
        self._attempt = attempt
        self._own = f"{attempt}.tar"

    def take_over(self, folder: int) -> set[str]:
        """Seed this attempt's folder, and clear away what earlier ones left."""
        numbered = {
            name: int(found[1])
            for name in os.listdir(self.descriptor)
            if (found := re.fullmatch(r"([0-9]+)(\.tar|\.draft|-lease_\w+)", name))
        }
        commits = [
            name for name, number in numbered.items() if name == f"{number}.tar" and number <= self._attempt
        ]
        if commits:
            self.rename(max(commits, key=numbered.__getitem__))
        names: set[str] = set()
        if commits or self._attempt > 1:
            with self._open(self._own, os.O_RDONLY | os.O_CREAT, "rb") as file:
                names = unpack(file, folder) if os.fstat(file.fileno()).st_size else set()
        for name in [name for name, number in numbered.items() if number < self._attempt]:
            self.discard(name)
        return names

    def draft(self, folder: int, names: Mapping[str, float]) -> str:
        name = f"{self._attempt}.draft"
        with self._open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, "wb") as file:
            pack(folder, names, file, float("inf"))
            os.fsync(file.fileno())
        return name

    def rename(self, name: str) -> None:
        os.rename(name, self._own, src_dir_fd=self.descriptor, dst_dir_fd=self.descriptor)

    def discard(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(name, dir_fd=self.descriptor)
        remove(name, self.descriptor)

    def _open(self, name: str, flags: int, mode: str) -> IO[bytes]:
        return open(os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=self.descriptor), mode)
