"""Walks a folder that a guest may be changing, to measure it."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress


def below(folder: str, device: int) -> Iterator[os.stat_result]:
    waiting = [folder]
    while waiting:
        with suppress(OSError), os.scandir(waiting.pop()) as entries:  # the guest may delete anything
            for entry in entries:
                with suppress(OSError):
                    if (found := entry.stat(follow_symlinks=False)).st_dev == device:
                        yield found
                        if stat.S_ISDIR(found.st_mode):
                            waiting.append(entry.path)
