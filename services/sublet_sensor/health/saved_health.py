"""health.json, the file in which a node keeps its GPUs' health across restarts."""

import errno
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import get_args

from sublet.config.schema import Config
from sublet.contracts.base import Versioned
from sublet.contracts.health import REASONS, Clears
from sublet.contracts.stored import NewerRecord
from sublet.errors import SubletError
from sublet.host import paths
from sublet.host.event_loop import in_thread
from sublet.host.state_file import Refuse, StateFile
from sublet_sensor.health.gpu_health import SavedGpuHealth

log = logging.getLogger(__name__)

_IF_DAMAGED = Refuse("mend it, or delete it to forget this node's quarantines")


class Saved(Versioned, frozen=True):
    # By UUID.
    gpus: dict[str, SavedGpuHealth]


def _folder(config: Config) -> str:
    folder = config.health.directory or paths.persistent_dir(config.node.directory)
    setting = "node.directory" if folder == config.node.directory else "health.directory"
    advice = f"set {setting} to a folder of this user's"
    try:
        os.makedirs(folder, exist_ok=True)
        if not os.access(folder, os.W_OK, effective_ids=True):
            raise SubletError(f"cannot write in {folder}; {advice}")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # on a full disk, `save` makes it later
            raise SubletError(f"cannot use {folder}: {error.strerror}; {advice}") from None
    if folder == paths.FLEET_NODE_DIR:
        log.warning("quarantines will not survive a reboot; set health.directory")
    return folder


class SavedHealth:
    def __init__(self, config: Config) -> None:
        self.folder = Path(_folder(config))
        self._file = StateFile(self.folder / "health.json", Saved, _IF_DAMAGED)
        # What the file held at the start.
        self.saved: Mapping[str, SavedGpuHealth] = (self._file.read() or Saved({})).gpus
        # Messages may carry any value in these two fields, but this sensor could never clear such a fault.
        for fault in (it for gpu in self.saved.values() for it in gpu.faults):
            if fault.check not in REASONS or fault.clears not in get_args(Clears):
                raise NewerRecord(str(self._file.path), f"it has the fault {fault.check}/{fault.clears}")

    async def save(self, gpus: dict[str, SavedGpuHealth]) -> None:
        """Write the file if it differs, as it does after being deleted or damaged. Raises `SubletError`."""
        try:
            await self._file.save(Saved(gpus))
        except SubletError:
            with suppress(OSError):  # if the folder was removed, the next save can then succeed
                await in_thread(partial(os.makedirs, self.folder, exist_ok=True))
            raise
