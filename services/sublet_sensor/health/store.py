"""What a node remembers of its GPUs' health, in one file."""

from __future__ import annotations

import asyncio
import logging
import os
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from sublet import paths
from sublet.contracts.base import DECODE_ERRORS, FORMAT_VERSION, Versioned, encode
from sublet.errors import SubletError
from sublet_sensor.health.record import Kept

if TYPE_CHECKING:
    from sublet.config import Config

log = logging.getLogger(__name__)


class Saved(Versioned, frozen=True):
    # By UUID.
    gpus: dict[str, Kept]


def _folder(config: Config) -> str:
    folder = config.health.directory or paths.kept_dir(config.node.directory)
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        setting = "node.directory" if folder == config.node.directory else "health.directory"
        raise SubletError(
            f"cannot use {folder}: {error.strerror}; set {setting} to a folder of this user's"
        ) from None
    if folder == paths.FLEET_NODE_DIR:
        log.warning("quarantines will not survive a reboot; set health.directory")
    return folder


class Store:
    def __init__(self, config: Config) -> None:
        self.folder = Path(_folder(config))
        self._path = self.folder / "health.json"
        self._writer = ThreadPoolExecutor(1)
        self.saved: Mapping[str, Kept] = self._load()

    async def save(self, gpus: dict[str, Kept]) -> None:
        if gpus != self.saved:
            job = self._writer.submit(paths.write_atomically, self._path, encode(Saved(gpus)))
            try:
                await asyncio.wrap_future(job)
            except OSError as error:
                raise SubletError(f"cannot write {self._path}: {error.strerror}") from None
            self.saved = gpus

    def _load(self) -> dict[str, Kept]:
        try:
            data = self._path.read_bytes()
            if msgspec.json.decode(data, type=Versioned).v > FORMAT_VERSION:
                raise SubletError(f"{self._path} was written by a newer Sublet; upgrade this one")
            return msgspec.json.decode(data, type=Saved).gpus
        except FileNotFoundError:
            return {}
        except (OSError, *DECODE_ERRORS) as error:
            raise SubletError(
                f"cannot read {self._path} ({error}); mend it, or delete it to forget this node's quarantines"
            ) from None
