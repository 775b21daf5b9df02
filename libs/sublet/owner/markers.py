"""Markers: facts about a node that the kernel holds for as long as a process lives, with no write to any disk.

A marker has two parts, and either is enough. One is a name among the abstract Unix sockets. Any account can list
those, and nobody can delete one, but each network namespace has its own. The other is a read lock on one byte of
the node's folder, which shows in every container that has the folder, and is lost if the folder is removed.

    sublet/owners/NODE/GPUS/...   an executor, which takes claims on this socket
    sublet/guests/NODE/GPUS/...   a keeper that has a guest, or a sensor that sees a guest's memory; byte 0
    sublet/claim/NODE/ID          a claim on one node, or with `machine` on all that have real GPUs; a byte for each id
    sublet/gpu/UUID               the one executor that may lend this GPU

NODE is the node's `key`, and GPUS is `real` or `simulated`. A function here that cannot tell raises `OSError`.
"""

from __future__ import annotations

import errno
import fcntl
import os
import socket
import struct
from binascii import crc32

MACHINE = "machine"
# With a claim's id, this names a variable of the command that `sublet claim` becomes, which may close its
# descriptors. The value is the command's PID, then each NODE.
VARIABLE = "SUBLET_CLAIM_"
REAL, SIMULATED = "real", "simulated"

_NOT_THERE = (FileNotFoundError, NotADirectoryError, PermissionError)
_PREFIX = "sublet/"
_FLOCK = "hhqqi4x"
_GUESTS_BYTE = 0
_ID_DIGITS = 8
_DIGITS = "0123456789abcdefghijklmnopqrstuvwxyz"


def key(node_dir: str) -> str:
    """A short name for a node's folder, which need not exist. /run/sublet has a different one in each container."""
    nearest, rest = os.path.abspath(node_dir), ""
    while True:
        try:
            real = os.path.realpath(nearest, strict=True)
            return f"{os.stat(real).st_dev:x}-{crc32(os.fsencode(real.rstrip('/') + rest)):08x}"
        except _NOT_THERE:
            nearest, name = os.path.split(nearest)
            rest = f"/{name}{rest}"


# Names.


def address(name: str) -> str:
    return f"\0{_PREFIX}{name}"


def take_name(name: str) -> socket.socket | None:
    """A listening socket that holds the name, or None if the name is taken."""
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.bind(address(name))
        sock.listen(4096)
    except OSError as error:
        sock.close()
        if error.errno == errno.EADDRINUSE:
            return None
        raise
    return sock


def is_taken(name: str) -> bool:
    if sock := take_name(name):
        sock.close()
    return sock is None


def names(*prefixes: str) -> set[str]:
    """The names that are taken, and begin with one of these."""
    try:
        with open("/proc/thread-self/net/unix", "rb") as table:
            rows = table.read().split(f" @{_PREFIX}".encode())[1:]
    except (FileNotFoundError, PermissionError):  # this /proc shows no sockets
        return set()
    found = (os.fsdecode(row.partition(b"\n")[0]) for row in rows)
    return {name for name in found if name.startswith(prefixes)}


def peer(sock: socket.socket) -> tuple[int, int]:
    """The PID and UID at the other end of a socket, as the kernel reports them."""
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


def taken_by(name: str) -> tuple[int, int] | None:
    """The PID and UID that hold the name, or None. Ask rarely: each call stays in the holder's queue of 4,096."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as sock:
        try:
            sock.connect(address(name))
        except ConnectionRefusedError:
            return None
        return peer(sock)


# Locks on a node's folder.


def open_folder(node_dir: str) -> int | None:
    try:
        return os.open(node_dir, os.O_RDONLY | os.O_DIRECTORY)
    except _NOT_THERE:
        return None


def _lock_in(folder: int, start: int, length: int) -> tuple[int, int] | None:
    """The start and length of some lock in this range. A length of 0 means no end."""
    asked = struct.pack(_FLOCK, fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
    kind, _, start, length, _ = struct.unpack(_FLOCK, fcntl.fcntl(folder, fcntl.F_GETLK, asked))
    return None if kind == fcntl.F_UNLCK else (start, length)


def claim_byte(claim_id: str) -> int:
    return _GUESTS_BYTE + 1 + int(claim_id[-_ID_DIGITS:], len(_DIGITS))


def claim_is_locked(folder: int, claim_id: str) -> bool:
    return _lock_in(folder, claim_byte(claim_id), 1) is not None


def locked_claims(folder: int) -> set[str]:
    """The last eight characters of the id of each claim that has a lock on this folder."""
    found, base = set(), len(_DIGITS)
    ranges = [(claim_byte("0"), claim_byte("z" * _ID_DIGITS) + 1)]
    while ranges:
        low, high = ranges.pop()
        if low < high and (lock := _lock_in(folder, low, high - low)):
            start, length = lock
            ranges += [(low, start), (start + length if length else high, high)]
            if length == 1:
                number = start - claim_byte("0")
                found.add("".join(_DIGITS[number // base**n % base] for n in reversed(range(_ID_DIGITS))))
    return found


class Marker:
    """A marker that this process holds. A part that cannot be made is left out."""

    def __init__(self, name: str, node_dir: str | None, byte: int) -> None:
        self._name = name
        self._node_dir = node_dir
        self._byte = byte
        self._sock: socket.socket | None = None
        self._folder: int | None = None

    @property
    def descriptors(self) -> list[int]:
        return [it for it in (self._sock.fileno() if self._sock else None, self._folder) if it is not None]

    def show(self) -> None:
        """Make whichever part is not there yet."""
        try:
            self._sock = self._sock or take_name(self._name)
        except OSError:
            self._sock = None
        try:
            if self._folder is None and self._node_dir:
                self._folder = open_folder(self._node_dir)
                self._set_lock(fcntl.F_RDLCK)
        except OSError:
            return

    def hide(self) -> None:
        """End the marker, even if forked children have copies of it."""
        try:
            self._set_lock(fcntl.F_UNLCK)
            if self._sock:
                self._sock.shutdown(socket.SHUT_RDWR)
        except OSError:
            pass
        self.close_copy()

    def close_copy(self) -> None:
        """Close a forked child's copy, which leaves the marker to its parent."""
        if self._sock:
            self._sock.close()
        if self._folder is not None:
            os.close(self._folder)
        self._sock = self._folder = None

    def _set_lock(self, kind: int) -> None:
        if self._folder is not None:
            lock = struct.pack(_FLOCK, kind, os.SEEK_SET, self._byte, 1, 0)
            fcntl.fcntl(self._folder, fcntl.F_OFD_SETLK, lock)


def for_claim(node_key: str, node_dir: str | None, claim_id: str) -> Marker:
    return Marker(f"claim/{node_key}/{claim_id}", node_dir, claim_byte(claim_id))


def for_guests(node_key: str, node_dir: str, gpus: str) -> Marker:
    return Marker(f"guests/{node_key}/{gpus}/{os.urandom(4).hex()}", node_dir, _GUESTS_BYTE)


def guests_locked(node_dir: str) -> bool:
    if (folder := open_folder(node_dir)) is None:
        return False
    try:
        return _lock_in(folder, _GUESTS_BYTE, 1) is not None
    finally:
        os.close(folder)
