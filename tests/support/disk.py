"""A small ext4 filesystem that a test mounts for itself, and so may fill and freeze."""

import os
import subprocess
from contextlib import contextmanager, suppress

from tests.support.needs import need_program, need_root


class Disk:
    def __init__(self, folder, mib=64):
        need_root()
        need_program("mkfs.ext4", "e2fsprogs")
        self.path = folder
        self._filler = folder / "filler"
        image = folder.with_name(f"{folder.name}.img")
        folder.mkdir()
        with open(image, "wb") as file:
            file.truncate(mib * 2**20)
        subprocess.run(["mkfs.ext4", "-q", "-m", "0", "-b", "4096", image], check=True)
        subprocess.run(["mount", "-o", "loop", image, folder], check=True)
        folder.chmod(0o777)

    def fill(self):
        """Take every free block. Empty files can still be made, as on a real full disk."""
        assert self.path.is_mount()
        with open(self._filler, "ab", buffering=0) as file:
            for size in (2**20, 4096) * 2:
                with suppress(OSError):
                    while True:
                        os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, size)
                subprocess.run(["sync", "--file-system", self.path], check=True)

    def make_room(self):
        self._filler.unlink(missing_ok=True)

    @contextmanager
    def frozen(self):
        """Every write to the filesystem waits, and cannot be interrupted, until the block ends."""
        assert self.path.is_mount()
        subprocess.run(["fsfreeze", "--freeze", self.path], check=True)
        try:
            yield
        finally:
            subprocess.run(["fsfreeze", "--unfreeze", self.path], check=True)

    def close(self):
        subprocess.run(["umount", "--lazy", self.path], check=True)
