"""When the sensor last watched its GPUs. After a crash, this keeps the time since from counting as idle."""

import os
from contextlib import suppress
from pathlib import Path


class CrashMarker:
    """An empty file's modification time. The file is there from a sensor's start until it has signed off."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "watching"
        self.broken_off_at: float | None = None
        with suppress(OSError):
            self.broken_off_at = os.stat(self._path).st_mtime

    def mark(self) -> None:
        with suppress(OSError):
            self._path.touch()

    def close(self) -> None:
        with suppress(OSError):
            self._path.unlink()
