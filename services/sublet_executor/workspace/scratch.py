"""`Scratch`: the node's folder for leases' folders, and all else that their workspaces share."""

import asyncio
import errno
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

from inotify_simple import INotify

from sublet import __version__
from sublet.config.schema import Config
from sublet.contracts.credentials import Credentials
from sublet.errors import SubletError
from sublet.host import paths
from sublet_executor.saver import protocol
from sublet_executor.workspace import lease_folders
from sublet_executor.workspace.saver_pool import SaverPool
from sublet_executor.workspace.saving import Saving

_THREADS = 32


class Scratch:
    def __init__(self, config: Config, credentials: Credentials | None, helpers: set[int]) -> None:
        self.shared = config.checkpoints.shared
        self.threads = ThreadPoolExecutor(_THREADS)
        # Set when the node is stopping.
        self.is_closing = False
        # By lease.
        self.savings: dict[str, Saving] = {}
        # Closing an inotify instance takes many milliseconds, so those that saw nothing are used again.
        self.spare_inotifies: list[INotify] = []
        # Each path that a job has in every attempt and is in use, with when it is free again if its lease has ended.
        self.paths_in_use: dict[str, asyncio.Future[None] | None] = {}
        named = config.checkpoints.scratch
        above = named or os.path.join(paths.persistent_dir(config.node.directory), "work")
        # A folder that was named may hold other people's files, or another node's. Only this one is ever emptied.
        owner = f"{config.node.name} {config.node.directory}" if named else config.node.directory
        key = hashlib.sha256(os.fsencode(owner)).hexdigest()[:12]
        self.path = os.path.join(os.path.realpath(above), f"sublet-{key}")
        self.savers = None
        if credentials:
            setup = protocol.Setup(
                version=__version__,
                node=config.node.name,
                credentials=credentials,
                settings=config.checkpoints,
                min_free_disk=config.guests.min_free_disk,
                scratch=self.path,
                log_level=config.log_level,
                log_format=config.log_format,
            )
            self.savers = SaverPool(setup, helpers)
        try:
            lease_folders.make_root(self.path)
            if (config.guest_user or config.guest_users) and not os.stat(above).st_mode & 0o011:
                raise SubletError(f"guests' accounts cannot enter {above}; run: chmod o+x {above}")
            for name in os.listdir(self.path):
                self.threads.submit(lease_folders.remove, lease_folders.vacate(os.path.join(self.path, name)))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # each lease tries again, and says so
                advice = "set checkpoints.scratch to a folder of this user's"
                raise SubletError(f"cannot use {self.path}: {error.strerror}; {advice}") from None

    @property
    def problems(self) -> dict[str, str]:
        """Why each lease's files are not being saved."""
        return {lease_id: it.problem for lease_id, it in self.savings.items() if it.problem}

    @property
    def saving_last_files(self) -> int:
        return sum(it.is_closing for it in self.savings.values())

    def hurry(self, lease_id: str | None = None) -> None:
        """Wait no longer for a store that takes nothing: for one lease, or for all because the node is stopping."""
        self.is_closing |= lease_id is None
        for key, it in self.savings.items():
            if lease_id in (None, key):
                it.hurry()
