"""A file that records when the sensor last watched its GPUs, so that time after a crash is not counted as idle."""

import os
from contextlib import suppress
from pathlib import Path


class CrashMarker:
    """An empty file that exists until the sensor stops cleanly. Its modification time is the record."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "watching"
        self.crashed_at: float | None = None
        with suppress(OSError):
            self.crashed_at = os.stat(self._path).st_mtime

    def touch(self) -> None:
        with suppress(OSError):
            self._path.touch()

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()
