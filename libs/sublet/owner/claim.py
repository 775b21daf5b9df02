"""`with sublet.claim():`. The messages are those of `sublet.contracts.node`, written without msgspec."""

from __future__ import annotations

import json
import os
import sys
import time

from sublet import paths, procs, sockets
from sublet.errors import ClaimError
from sublet.owner import lockfile

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from collections.abc import Iterable
    from typing import Any

DEFAULT_TIMEOUT_SECONDS = 60.0
# A working executor speaks several times a second while a claim waits.
_SILENCE_SECONDS = 2.0
_REDIAL_SECONDS = 0.02


def warn(text: str) -> None:
    try:
        print(f"sublet: {text}", file=sys.stderr, flush=True)
    except (OSError, ValueError):
        return


def device_view(gpus: list[str] | None) -> dict[str, object]:
    """What this process knows about the GPUs it sees, without opening one."""
    try:
        names, dev_filesystem = os.listdir("/dev"), os.stat("/dev").st_dev
    except OSError:
        names, dev_filesystem = [], None
    return {
        "gpus": gpus,
        "cuda_visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "cuda_device_order": os.environ.get("CUDA_DEVICE_ORDER"),
        "minor_numbers": [
            int(name[6:])
            for name in names
            if name.startswith("nvidia")
            and name[6:].isdigit()
            and os.access(f"/dev/{name}", os.R_OK | os.W_OK)
        ],
        "dev_filesystem": dev_filesystem,
        "in_slurm": "SLURM_JOB_ID" in os.environ,
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
    }


class _NodeClaim:
    """A claim on one node: its lock, and the wait for that node's answer."""

    def __init__(self, node_dir: str, claim_id: str) -> None:
        """Connecting first lets the executor find out who is calling while the lock is being made."""
        self.node_dir = node_dir
        self._id = claim_id
        self._line = b""
        self._lock: int | None = None
        self._asked = False
        self._sock: socket.socket | None
        try:
            self._sock = sockets.connect(node_dir, paths.OWNER_SOCKET, _SILENCE_SECONDS)
        except OSError:  # `wait` dials again, once the lock is there for a new executor to find
            self._sock = None

    def lock(self, request: dict[str, Any]) -> None:
        self._line = json.dumps(request).encode() + b"\n"
        try:
            self._lock = lockfile.take(self.node_dir, self._id, self._line)
        except OSError:  # a full disk, say: the connection holds the claim instead
            self._line = json.dumps({**request, "locked": False}).encode() + b"\n"

    @property
    def locked(self) -> bool:
        return self._lock is not None

    def wait(self, deadline: float) -> dict[str, Any] | None:
        """The executor's last word by the deadline. None if no executor answers and no guest is left."""
        last: dict[str, Any] = {
            "type": "claim_waiting",
            "held": ["a guest or its memory remains, and the executor does not answer"],
        }
        received = b""
        while True:
            try:
                if self._sock is None:
                    self._sock = sockets.connect(self.node_dir, paths.OWNER_SOCKET, _SILENCE_SECONDS)
                if not self._asked:
                    self._sock.sendall(self._line)
                    self._asked = True
                self._sock.settimeout(min(max(deadline - time.monotonic(), 0.2), _SILENCE_SECONDS))
                data = self._sock.recv(65536)
                if not data:
                    raise ConnectionResetError
                *lines, received = (received + data).split(b"\n")
                last = json.loads(lines[-1]) if lines else last
                if last["type"] != "claim_waiting":
                    return last
            except (OSError, ValueError) as error:
                if not isinstance(error, TimeoutError):
                    self._hang_up()
                    received = b""
                # Keepers kill their guests when the executor dies or freezes. Wait for the memory.
                if not lockfile.guests_remain(self.node_dir):
                    return None
                time.sleep(_REDIAL_SECONDS)
            if time.monotonic() >= deadline:
                return last

    def keep_across_exec(self) -> None:
        if self._lock is not None:
            os.set_inheritable(self._lock, True)
        elif self._sock is not None:
            self._sock.set_inheritable(True)

    def release(self) -> None:
        self._hang_up()
        if self._lock is not None:
            lockfile.remove(self.node_dir, self._id)
            os.close(self._lock)
            self._lock = None

    def _hang_up(self) -> None:
        if self._sock is not None:
            self._sock.close()
            self._sock, self._asked = None, False


class Claim:
    """An owner's hold on GPUs. Use it in `with`, or call `acquire` and keep it until the process exits.

    After `acquire`: `confirmed` says whether a node saw the memory come back, `gpus` are the node's
    indices, `evicted` counts the leases that were ended, and `waited_seconds` is how long it took.
    """

    def __init__(
        self, gpus: list[str] | None, timeout: float, strict: bool, state: str | os.PathLike[str] | None
    ) -> None:
        self.confirmed = False
        self.gpus: list[int] = []
        self.evicted = 0
        self.waited_seconds = 0.0
        self.wanted = gpus
        self._timeout = timeout
        self._strict = strict
        self._state = state
        self._pid = os.getpid()
        self._nodes: list[_NodeClaim] = []

    def __enter__(self) -> Claim:
        return self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def locked(self) -> bool:
        """False if a lock file could not be made, so that only a connection holds the claim."""
        return all(node.locked for node in self._nodes)

    def acquire(self, *, across_exec: bool = False) -> Claim:
        """Evict guests and wait for their memory. `across_exec` hands the claim to the next program."""
        return self.acquire_as(
            os.urandom(4).hex(), None, paths.node_dirs(self._state), across_exec=across_exec
        )

    def acquire_as(
        self,
        claim_id: str,
        view: dict[str, object] | None,
        node_dirs: list[str],
        *,
        across_exec: bool = False,
    ) -> Claim:
        """`acquire`, for GPUs as somebody else sees them. `view` is a `DeviceView`, or None for this process's."""
        began = time.monotonic()
        self._pid = os.getpid()
        nodes = [_NodeClaim(node_dir, claim_id) for node_dir in node_dirs]
        self._nodes += nodes
        _held.add(self)
        try:
            request = {
                "type": "take_claim",
                "v": 1,
                "id": claim_id,
                "pid": self._pid,
                "view": view or device_view(self.wanted),
                "start_ticks": procs.start_ticks(self._pid) if across_exec else None,
            }
            for node in nodes:
                node.lock(request)
            self._judge([reply for node in nodes if (reply := node.wait(began + self._timeout))])
        except BaseException:
            self.release()
            raise
        if across_exec:
            for node in nodes:
                node.keep_across_exec()
        self.waited_seconds = time.monotonic() - began
        return self

    def release(self) -> None:
        if os.getpid() == self._pid:  # a forked worker that leaves the block must not end its parent's claim
            while self._nodes:
                self._nodes.pop().release()
            _held.discard(self)

    def _judge(self, replies: list[dict[str, Any]]) -> None:
        self.confirmed = bool(replies) and all(reply["type"] == "claim_ready" for reply in replies)
        if not replies:
            where = " or ".join(node.node_dir for node in self._nodes)
            warn(f"no Sublet node answers at {where}; carrying on")
        for reply in replies:
            if reply["type"] == "claim_ready":
                self.gpus, self.evicted = reply["gpus"], reply["evicted"]
                if reply["note"]:
                    warn(reply["note"])
                continue
            problem = reply.get("error") or f"still held after {self._timeout:g}s: {'; '.join(reply['held'])}"
            if self._strict:
                raise ClaimError(problem)
            warn(f"{problem}; carrying on")


# A claim that its owner acquired and then forgot must not end when it is collected.
_held: set[Claim] = set()


def claim(
    gpus: Iterable[int | str] | int | str | None = None,
    *,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    strict: bool = False,
    state: str | os.PathLike[str] | None = None,
) -> Claim:
    """Take GPUs back from their guests, and keep new guests off them.

        with sublet.claim(gpus=[0, 1]):
            train()

    `gpus` are numbered as this process sees them, or are UUIDs. None means all that it can see.
    If Sublet is not running, this warns and carries on. So it does after `timeout` seconds, or when
    the node refuses the claim, unless `strict` asks for a `ClaimError`.
    """
    if isinstance(gpus, int | str):
        gpus = str(gpus).split(",")
    return Claim(None if gpus is None else [str(gpu).strip() for gpu in gpus], timeout, strict, state)
