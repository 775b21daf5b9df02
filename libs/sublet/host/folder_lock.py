"""A lock that lets one process at a time use a folder, and that deleting files cannot lift.

It has two parts. A locked file is seen from every container that shares the folder, but can be deleted.
An abstract socket named after that file cannot be deleted, but is seen only in its own namespaces.
"""

import errno
import fcntl
import hashlib
import os
import socket
import struct
import time
from contextlib import suppress
from pathlib import Path

from sublet.host.claim_reader import is_locked

# `is_held` locks the file for a moment, and must not make `hold` fail.
_SECOND_TRY_SECONDS = 0.05


def _socket_name(path: Path) -> bytes:
    """The name of the lock's socket. It covers the mount namespace, since only there does a path mean one file."""
    place = os.readlink("/proc/self/ns/mnt") + os.path.realpath(path)
    return b"\0sublet-" + hashlib.sha256(os.fsencode(place)).hexdigest().encode()


def _socket_is_held(path: Path) -> bool:
    """Whether this user holds the lock's socket. Any account can take any name, so another user's does not count."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as sock:
        if sock.connect_ex(_socket_name(path)):
            return False
        _, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return bool(uid == os.geteuid())


def is_held(path: Path) -> bool:
    """Whether a process of this user's has the lock. Raises `OSError` if that cannot be known."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError), open(path, "rb") as file:
        if is_locked(file.fileno()):
            return True
    return _socket_is_held(path)


class FolderLock:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._socket: socket.socket | None = None

    def hold(self) -> None:
        """Take the lock until this process ends. Call it again now and then, to replace what was deleted.

        Raises `BlockingIOError` if another process has the lock.
        """
        self._hold_socket()
        with suppress(FileNotFoundError):
            if self._descriptor is not None and os.path.samestat(
                os.fstat(self._descriptor), self._path.stat()
            ):
                return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._lock_file()
        except BlockingIOError:
            time.sleep(_SECOND_TRY_SECONDS)
            self._lock_file()

    def _lock_file(self) -> None:
        descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(descriptor)
            raise
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = descriptor

    def _hold_socket(self) -> None:
        if self._socket:
            with suppress(BlockingIOError):
                while True:  # each check by `is_held` leaves a connection in the queue
                    self._socket.accept()[0].close()
            return
        sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            sock.bind(_socket_name(self._path))
            sock.listen(socket.SOMAXCONN)
            self._socket = sock
        except OSError as error:
            sock.close()
            if error.errno != errno.EADDRINUSE:
                raise
            if _socket_is_held(self._path):
                raise BlockingIOError(errno.EAGAIN, "another process has the lock") from None
