"""The one claim that stands for all of the node's pods.

Pods outlive this process, so the claim names PID 1 as its holder: it lasts until its file is removed.
"""

import os
from contextlib import suppress
from pathlib import Path

from sublet import paths, procs, sockets
from sublet.contracts.base import encode
from sublet.contracts.node import DeviceView, TakeClaim
from sublet.owner import lockfile

_PREFIX = "kube"
_DIAL_SECONDS = 0.2


class PodsClaim:
    def __init__(self, node_dir: str) -> None:
        self._node_dir = node_dir
        self._folder = Path(node_dir, paths.CLAIMS_DIR)
        self._request: TakeClaim | None = None
        self._lock: int | None = None

    def hold(self, uuids: frozenset[str] | None) -> bool:
        """Claim these GPUs, or all for None, in place of any claimed before. Returns whether that is a change."""
        view = DeviceView(gpus=None if uuids is None else tuple(sorted(uuids)))
        if self._request and self._request.view == view and (self._folder / self._request.id).exists():
            return False
        request = TakeClaim(
            id=_PREFIX + os.urandom(4).hex(), pid=1, view=view, start_ticks=procs.start_ticks(1)
        )
        line = encode(request) + b"\n"
        lock = lockfile.take(self._node_dir, request.id, line)
        # The executor finds the file by itself. This only makes it look at once.
        with suppress(OSError), sockets.connect(self._node_dir, paths.OWNER_SOCKET, _DIAL_SECONDS) as sock:
            sock.sendall(line)
        self.release(but=request.id)
        self._request, self._lock = request, lock
        return True

    def release(self, but: str | None = None) -> bool:
        """End the claim, and any that an earlier run left. Returns whether there was one."""
        ended = False
        for file in self._folder.glob(f"{_PREFIX}*"):
            with suppress(FileNotFoundError):
                if file.name != but and file.lstat().st_uid == os.geteuid():
                    file.unlink()
                    ended = True
        if self._lock is not None:
            os.close(self._lock)
        self._request = self._lock = None
        return ended
