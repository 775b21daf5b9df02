"""Taking possession of the node's folder."""

from __future__ import annotations

import fcntl
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from sublet import paths
from sublet.contracts.base import DECODE_ERRORS, encode
from sublet.contracts.leases import Drain, SetDrains
from sublet.errors import SubletError
from sublet_executor import cgroups, leftovers

if TYPE_CHECKING:
    from sublet.config import Config

log = logging.getLogger(__name__)


def move_in(config: Config) -> Path | None:
    """Become this node's only executor and clear what the last one left. Returns the guests' cgroup."""
    folder = Path(config.node.directory)
    try:
        claims = folder / paths.CLAIMS_DIR
        claims.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o755)
        claims.chmod(0o1777)
        (folder / paths.GUESTS_LOCK).touch()
        (folder / paths.GUESTS_LOCK).chmod(0o644)
        # Left open: the lock lasts as long as the process.
        fcntl.lockf(
            os.open(folder / "executor.lock", os.O_WRONLY | os.O_CREAT, 0o600), fcntl.LOCK_EX | fcntl.LOCK_NB
        )
    except BlockingIOError:
        raise SubletError(
            f"another executor is running in {folder}; stop it, or set node.directory"
        ) from None
    except OSError as error:
        raise SubletError(
            f"cannot use {folder}: {error.strerror}; set node.directory to a folder of this user's"
        ) from None
    leftovers.clear(str(folder))
    cgroup = None if config.node.containment == "subreaper" else cgroups.create(str(folder))
    if cgroup:
        leftovers.note_cgroup(str(folder), cgroup)
    elif config.node.containment == "cgroup":
        raise SubletError(
            'node.containment is "cgroup", but this process may not make a cgroup v2 child with cgroup.kill; '
            'run it under systemd with Delegate=yes on Linux 5.14 or later, or use "auto"'
        )
    log.info("containing guests", extra={"containment": "cgroup" if cgroup else "subreaper"})
    return cgroup


class SavedDrains:
    """The node's copy of its drains, so that they hold across a restart while the scheduler is away."""

    def __init__(self, node_dir: str) -> None:
        self._path = Path(node_dir, "drains.json")
        self._writer = ThreadPoolExecutor(1)

    def load(self) -> tuple[Drain, ...]:
        with suppress(OSError, *DECODE_ERRORS):
            return msgspec.json.decode(self._path.read_bytes(), type=SetDrains).drains
        return ()

    def save_later(self, drains: tuple[Drain, ...]) -> None:
        self._writer.submit(paths.write_atomically, self._path, encode(SetDrains(0, drains)))
