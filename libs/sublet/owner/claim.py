"""`with sublet.claim():`. It writes the messages of `sublet.contracts.owner_api` by hand, without msgspec."""

from __future__ import annotations

import json
import os
import sys
import time

from sublet.errors import ClaimError
from sublet.host import claim_writer, processes, unix_sockets
from sublet.owner import markers, nodes

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from collections.abc import Iterable
    from typing import Any

DEFAULT_TIMEOUT_SECONDS = 60.0
# A working executor sends a line several times a second while a claim waits.
_SILENCE_SECONDS = 2.0
_REDIAL_SECONDS = 0.02
# However short the timeout, a node has this long for its first reply.
_GRACE_SECONDS = 0.2
_MAX_REPLY_BYTES = 2**16
_NO_ANSWER = {"held": ["a guest or its memory remains, and the executor does not answer"]}


def _printable(text: str) -> str:
    """Blank out control characters. Any account can run a node, so its text must not steer the owner's terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def warn(text: str) -> None:
    try:
        print(f"sublet: {_printable(text)}", file=sys.stderr, flush=True)
    except (OSError, ValueError):
        return


def device_view(gpus: list[str] | None) -> dict[str, object]:
    """What this process knows about the GPUs it sees, without opening one."""
    try:
        names, dev_filesystem = os.listdir("/dev"), os.stat("/dev").st_dev
    except OSError:
        names, dev_filesystem = [], None
    nvidia = (name for name in names if name.startswith("nvidia") and name[6:].isdigit())
    return {
        "gpus": gpus,
        "cuda_visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "cuda_device_order": os.environ.get("CUDA_DEVICE_ORDER"),
        "minor_numbers": [int(name[6:]) for name in nvidia if os.access(f"/dev/{name}", os.R_OK | os.W_OK)],
        "dev_filesystem": dev_filesystem,
        "in_slurm": "SLURM_JOB_ID" in os.environ,
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
    }


def _parse(line: bytes) -> dict[str, Any]:
    """Parse a node's reply, keeping only the fields of its type. Raises `ValueError` for anything else."""
    try:
        reply = json.loads(line)
        if reply["type"] == "claim_waiting":
            return {"held": list(map(str, reply["held"]))}
        if reply["type"] == "claim_ready":
            note = reply["note"] and str(reply["note"])
            return {"gpus": list(map(int, reply["gpus"])), "evicted": int(reply["evicted"]), "note": note}
        return {"error": str(reply["error"])}
    except (KeyError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(error) from None


def _read_reply(sock: socket.socket, asked_at: float, deadline: float) -> dict[str, Any] | None:
    """A node's final reply, or its latest by the deadline. None if it hung up or fell silent before that."""
    last, received, heard_at = None, b"", asked_at
    while len(received) < _MAX_REPLY_BYTES:
        try:
            sock.settimeout(max(min(heard_at + _SILENCE_SECONDS, deadline) - time.monotonic(), 0.001))
            data = sock.recv(_MAX_REPLY_BYTES)
            *lines, received = (received + data).split(b"\n")
            last = _parse(lines[-1]) if lines else last
        except (OSError, ValueError):
            data = b""
        heard_at = time.monotonic()
        if (last and "held" not in last) or heard_at >= deadline:
            return last
        if not data:
            break
    return None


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
        self._id = ""
        self._nodes: nodes.Nodes | None = None
        # By the key of their node.
        self._markers: dict[str, markers.Marker] = {}
        self._sockets: dict[str, socket.socket] = {}
        self._files: list[str] = []

    def __enter__(self) -> Claim:
        return self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def acquire(self, *, across_exec: bool = False) -> Claim:
        """Evict guests and wait for their memory. `across_exec` hands the claim to the next program."""
        return self.acquire_as(os.urandom(4).hex(), None, across_exec=across_exec)

    def acquire_as(
        self,
        claim_id: str,
        view: dict[str, object] | None,
        on: nodes.Nodes | None = None,
        *,
        across_exec: bool = False,
    ) -> Claim:
        """`acquire`, for GPUs as another process sees them. `view` is a `DeviceView`, or None for this process's."""
        if self._nodes:  # it is held already
            return self
        began = time.monotonic()
        self._pid, self._id = os.getpid(), claim_id
        _held.add(self)
        try:
            try:
                self._nodes = on or nodes.find(self._state)
                deadline = began + max(self._timeout, _GRACE_SECONDS)
                replies = self._ask(self._nodes, view, across_exec, deadline)
            except OSError as error:
                replies = [{"error": f"cannot tell whether the GPUs are empty: {error}"}]
            self._apply_replies(replies)
        except BaseException:
            self.release()
            raise
        if across_exec:
            os.environ[markers.VARIABLE + claim_id] = " ".join([str(self._pid), *self._markers])
            for marker in self._markers.values():
                for descriptor in marker.descriptors:
                    os.set_inheritable(descriptor, True)
            for sock in self._sockets.values():
                sock.set_inheritable(True)
        self.waited_seconds = time.monotonic() - began
        return self

    def release(self) -> None:
        if os.getpid() != self._pid:  # a forked worker that leaves the block must not end its parent's claim
            return
        while self._markers:
            self._markers.popitem()[1].hide()
        while self._sockets:
            with self._sockets.popitem()[1] as sock:
                unix_sockets.hang_up(sock)
        for path in self._files:
            claim_writer.remove(path)
        line = json.dumps({"type": "end_claim", "v": 1, "id": self._id}).encode()
        try:
            for _, sock in self._nodes.dial(0) if self._nodes else ():
                with sock:
                    unix_sockets.tell(sock, line)
        except OSError:  # the node sees for itself that the markers are gone
            pass
        self._nodes, self._files = None, []
        _held.discard(self)

    def _ask(
        self, found: nodes.Nodes, view: dict[str, object] | None, across_exec: bool, deadline: float
    ) -> list[dict[str, Any]]:
        """Claim on each node, and return the replies. Markers come first, for an executor that starts meanwhile."""
        scopes: dict[str, str | None] = dict(found.folders)
        if found.whole_machine:
            scopes[markers.MACHINE] = None
        for key, folder in scopes.items():
            self._markers[key] = markers.for_claim(key, folder, self._id)
            self._markers[key].show()
        request = {
            "type": "take_claim",
            "v": 1,
            "id": self._id,
            "pid": self._pid,
            "view": view or device_view(self.wanted),
            "start_ticks": processes.start_ticks(self._pid) if across_exec else None,
            "locked": False,
        }
        line, replies, answered = json.dumps(request).encode(), [], set[str]()
        while True:
            asked, asked_at = [], time.monotonic()
            for key, sock in found.dial(_SILENCE_SECONDS, skip=answered):
                unix_sockets.tell(sock, line)
                asked.append((key, sock))
            for key, sock in asked:
                if reply := _read_reply(sock, asked_at, deadline):
                    replies.append(reply)
                    answered.add(key)
                # A node that is silent now may yet read the request, and hold the claim by this connection.
                if earlier := self._sockets.get(key):
                    earlier.close()
                self._sockets[key] = sock
            for key in found.folders.keys() - answered:
                if not answered or os.path.isdir(found.folders[key]):
                    self._leave_file(key, found.folders[key], line)
            # Keepers kill their guests when the executor dies or freezes. Wait for the memory.
            if not found.have_guests(skip=answered):
                return replies
            if time.monotonic() >= deadline:
                return [*replies, _NO_ANSWER]
            time.sleep(_REDIAL_SECONDS)

    def _leave_file(self, key: str, folder: str, line: bytes) -> None:
        if (path := claim_writer.path_of(folder, self._id)) not in self._files:
            self._files.append(path)
            claim_writer.leave(path, line.decode())
            self._markers[key].show()  # the folder may be new

    def _apply_replies(self, replies: list[dict[str, Any]]) -> None:
        ready = [reply for reply in replies if "gpus" in reply]
        self.confirmed = bool(replies) and ready == replies
        self.gpus = sorted({gpu for reply in ready for gpu in reply["gpus"]})
        self.evicted = sum(reply["evicted"] for reply in ready)
        if not replies:
            warn(f"no Sublet node answers at {self._nodes}; carrying on")
        for note in dict.fromkeys(reply["note"] for reply in ready if reply["note"]):
            warn(note)
        for reply in replies:
            if "gpus" not in reply:
                held = "; ".join(reply.get("held", ()))
                problem = reply.get("error") or f"still held after {self._timeout:g}s: {held}"
                if self._strict:
                    raise ClaimError(_printable(problem))
                warn(f"{problem}; carrying on")


# Keeps acquired claims alive, so that one does not end when its owner drops the last reference.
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
    If Sublet is not running, this warns and carries on. It does the same after `timeout` seconds, or when
    the node refuses the claim, unless `strict` asks for a `ClaimError`.
    """
    if isinstance(gpus, int | str):
        gpus = str(gpus).split(",")
    return Claim(None if gpus is None else [str(gpu).strip() for gpu in gpus], timeout, strict, state)
