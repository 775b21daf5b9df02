"""A worker's first code, which its job carries as text. It fetches the rest through the node's relay.

The node may have another version of Sublet, so the variable and the frames here must never change.
"""

import os
import socket
import struct
import sys
import tempfile
import time

SOCKET_VARIABLE = "SUBLET_RELAY_SOCKET"
# A request starts with the seconds after which the relay repeats it, and a reply with its kind. Then comes the length.
HEADER = struct.Struct("!BI")
# Any other kind of reply is a code to exit with, and holds the reason.
REPLY = 255
CODE_REQUEST = b"code"


class WorkerExit(BaseException):
    """The worker must exit, with this code and reason."""


class Link:
    """A connection to the relay, for one request at a time."""

    def __init__(self, path: str) -> None:
        # The whole path may be too long for a socket's address. The relay starts at the same time as this process.
        folder = os.open(os.path.dirname(path), os.O_PATH)
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)
        for _ in range(12000):
            if not (error := self._socket.connect_ex(f"/proc/self/fd/{folder}/{os.path.basename(path)}")):
                break
            time.sleep(0.005)
        os.close(folder)
        if error:
            raise OSError(error, os.strerror(error), path)

    def request(self, data: bytes, seconds: int) -> bytes:
        self._socket.sendall(HEADER.pack(seconds, len(data)) + data, socket.MSG_NOSIGNAL)
        return self.receive()

    def receive(self) -> bytes:
        kind, size = HEADER.unpack(self._read(HEADER.size))
        if kind != REPLY:
            raise WorkerExit(kind, self._read(size).decode())
        return self._read(size)

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (piece := self._socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise ConnectionResetError("the node's relay has stopped")
            data += piece
        return data


def start(python: str, gang: bool) -> None:
    if python != sys.implementation.cache_tag:
        sys.exit(
            f"sublet: {sys.executable} is {sys.implementation.cache_tag} and the client is {python}, so it "
            "cannot run the client's functions; use the same minor version, or name another with python="
        )
    if not (path := os.environ.pop(SOCKET_VARIABLE, "")):
        sys.exit("sublet: this node or its scheduler is too old to run this client's tasks; upgrade them")
    try:
        # The file has no name, so nothing is left when the worker is killed. Child processes can still open it.
        with tempfile.TemporaryFile() as code:
            code.write(Link(path).request(CODE_REQUEST, 10))
            sys.path.insert(0, f"/proc/{os.readlink('/proc/self')}/fd/{os.dup(code.fileno())}")
    except WorkerExit as stop:
        if stop.args[1]:
            print(f"sublet: {stop.args[1]}", file=sys.stderr)
        sys.exit(stop.args[0])
    except OSError as error:
        sys.exit(f"sublet: the worker cannot fetch its code into a temporary file: {error}")
    __import__("sublet_worker.main").main.main(path, gang)
