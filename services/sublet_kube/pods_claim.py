"""The one claim that covers all of the node's pods.

Pods outlive this process, so the claim names PID 1 as its holder, and lasts until the executor is told to end it.
"""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from sublet.contracts.base import Message, encode
from sublet.contracts.owner_api import Claims, DeviceView, EndClaim, ListClaims, TakeClaim
from sublet.host import paths, processes, unix_sockets
from sublet.owner import markers

_PREFIX = "kube"
_ANSWER_SECONDS = 0.2


class PodsClaim:
    def __init__(self, node_dir: str) -> None:
        self._node_dir = node_dir
        self._folder = Path(node_dir, paths.CLAIMS_DIR)
        self._request: TakeClaim | None = None
        self._marker: markers.Marker | None = None

    def hold(self, uuids: frozenset[str] | None) -> bool:
        """Claim these GPUs, or all for None, in place of any claimed before. Returns whether that is a change."""
        view = DeviceView(gpus=None if uuids is None else tuple(sorted(uuids)))
        changed = self._request is None or self._request.view != view
        if self._request is None or changed:
            claim_id = _PREFIX + os.urandom(4).hex()
            self._request = TakeClaim(id=claim_id, pid=1, view=view, start_ticks=processes.start_ticks(1))
            self._mark(markers.for_claim(markers.key(self._node_dir), self._node_dir, claim_id))
        # Each call repeats these steps until they have worked, since the executor or the disk may be unavailable.
        try:
            if not (file := self._folder / self._request.id).exists():
                self._tell(self._request)
                self._folder.mkdir(parents=True, exist_ok=True)
                paths.write_atomically(file, encode(self._request), 0o644)
        finally:
            self._end_all(but=self._request.id)
        return changed

    def release(self) -> bool:
        """End the claim, and any that an earlier run left. Returns whether there was one."""
        self._request = None
        self._mark(None)
        return self._end_all(but=None)

    def _mark(self, marker: markers.Marker | None) -> None:
        if marker:
            marker.show()
        if self._marker:
            self._marker.hide()
        self._marker = marker

    def _end_all(self, but: str | None) -> bool:
        ended = False
        for file in self._folder.glob(f"{_PREFIX}*"):
            with suppress(FileNotFoundError):
                if file.name != but and file.lstat().st_uid == os.geteuid():
                    file.unlink()
                    ended = True
        with suppress(OSError, msgspec.DecodeError):
            request = encode(ListClaims())
            answer = unix_sockets.ask(self._node_dir, paths.OWNER_SOCKET, request, _ANSWER_SECONDS)
            for claim in msgspec.json.decode(answer, type=Claims).claims:
                if claim.id.startswith(_PREFIX) and claim.id != but:
                    self._tell(EndClaim(claim.id))
                    ended = True
        return ended

    def _tell(self, message: Message) -> None:
        with (
            suppress(OSError),
            unix_sockets.connect(self._node_dir, paths.OWNER_SOCKET, _ANSWER_SECONDS) as sock,
        ):
            sock.sendall(encode(message) + b"\n")
