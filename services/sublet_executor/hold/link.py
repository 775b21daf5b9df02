"""Where the hold file is, and the link to it in the folder of profiles that NVIDIA's library reads in `cuInit`."""

import os
import socket
from binascii import crc32
from contextlib import suppress

from sublet.host import paths

_PROFILES = "nvidia-application-profiles-rc.d"


class Link:
    def __init__(self, node_dir: str, for_all_users: bool) -> None:
        # A home may be shared by many hosts, and one host may run several nodes.
        name = f"sublet-{crc32(os.fsencode(f'{socket.gethostname()} {node_dir}')):08x}"
        self.target = os.path.join(os.path.abspath(node_dir), paths.HOLD_FILE)
        self._runtime_folder: str | None = None
        if for_all_users:
            self.path = f"/etc/nvidia/{_PROFILES}/{'sublet' if node_dir == paths.FLEET_NODE_DIR else name}"
            return
        self.path = os.path.expanduser(f"~/.nv/{_PROFILES}/{name}")
        # A state folder is often on NFS, where a file cannot be leased.
        if (runtime := os.environ.get("XDG_RUNTIME_DIR")) and os.access(runtime, os.W_OK):
            self._runtime_folder = os.path.join(runtime, name)
            self.target = os.path.join(self._runtime_folder, os.path.basename(paths.HOLD_FILE))

    def make(self) -> None:
        with suppress(OSError):
            if os.readlink(self.path) == self.target:
                return
        profiles = os.path.dirname(self.path)
        for folder in (os.path.dirname(profiles), profiles):
            with suppress(FileExistsError):
                os.mkdir(folder)
                os.chmod(folder, 0o755)
        self._unlink()
        os.symlink(self.target, self.path)

    def remove(self) -> None:
        self._unlink()
        if self._runtime_folder:
            os.unlink(self.target)
            os.rmdir(self._runtime_folder)

    def _unlink(self) -> None:
        if os.path.islink(self.path):
            os.unlink(self.path)

    def is_seen_from_the_host(self) -> bool:
        """False if this process has folders of its own, as in a container, and can tell so."""
        return not os.access("/proc/1/root/", os.X_OK) or os.path.exists(f"/proc/1/root{self.path}")
