"""`with sublet.lend():`: an owner offers its GPUs for a pause that it knows is coming."""

from __future__ import annotations

import json
import os

from sublet.host import unix_sockets
from sublet.owner import nodes
from sublet.owner.claim import DEFAULT_TIMEOUT_SECONDS, Claim, claim, device_view, warn

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from collections.abc import Iterable

_ANSWER_SECONDS = 2.0


class Offer:
    """An owner's offer of its GPUs. It lasts as long as its connection, so it also ends if the owner dies."""

    def __init__(self, return_claim: Claim, state: str | os.PathLike[str] | None) -> None:
        self._claim = return_claim
        self._state = state
        self._sockets: list[socket.socket] = []
        self._pid = os.getpid()

    def __enter__(self) -> Offer:
        self._pid = os.getpid()
        line = json.dumps({"type": "make_offer", "v": 1, "view": device_view(self._claim.wanted)}).encode()
        problem = "no Sublet node answers"
        try:
            for _, sock in nodes.find(self._state).dial(_ANSWER_SECONDS):
                # Keep it even with no answer. The node may yet take the offer, so the GPUs must be claimed back.
                self._sockets.append(sock)
                unix_sockets.tell(sock, line)
        except OSError as error:
            problem = f"cannot look for a Sublet node: {error}"
        for sock in self._sockets:
            try:
                problem = json.loads(sock.recv(65536)).get("error")
            except (OSError, ValueError, AttributeError, RecursionError):
                continue
        if problem:
            warn(f"{problem}, so nothing is lent; carrying on")
        return self

    def __exit__(self, *_: object) -> None:
        if not self._sockets or os.getpid() != self._pid:
            return
        try:
            self._claim.acquire()
        finally:
            while self._sockets:
                with self._sockets.pop() as sock:
                    unix_sockets.hang_up(sock)
            self._claim.release()


def lend(
    gpus: Iterable[int | str] | int | str | None = None,
    *,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    strict: bool = False,
    state: str | os.PathLike[str] | None = None,
) -> Offer:
    """Lend this process's GPUs at once, and block at the end until they are back.

        with sublet.lend():
            wait_for_rollouts()

    Guests are offered the memory that is free, so release what you can first. The arguments are those
    of `claim`, which is what ends the block.
    """
    return Offer(claim(gpus, timeout=timeout, strict=strict, state=state), state)
