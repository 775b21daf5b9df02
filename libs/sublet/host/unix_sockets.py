"""Unix sockets in a node's folder, whose path may be longer than the 107 bytes an address can hold."""

import os
import socket

_MAX_REPLY_BYTES = 2**24


def connect_to(address: str, timeout: float) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.settimeout(timeout)
        sock.connect(address)
    except OSError:
        sock.close()
        raise
    return sock


def connect(folder: str, name: str, timeout: float) -> socket.socket:
    directory = os.open(folder, os.O_PATH)
    try:
        return connect_to(f"/proc/self/fd/{directory}/{name}", timeout)
    finally:
        os.close(directory)


def ask(folder: str, name: str, request: bytes, timeout: float) -> bytes:
    """Send one line, and wait for one. Raises `OSError`."""
    return ask_on(connect(folder, name, timeout), request)


def ask_on(sock: socket.socket, request: bytes) -> bytes:
    """`ask`, on a connection that is then closed."""
    with sock, sock.makefile("rb") as replies:
        sock.sendall(request + b"\n")
        return replies.readline(_MAX_REPLY_BYTES)


def tell(sock: socket.socket, line: bytes) -> None:
    """Send one line, unless the peer has gone."""
    try:
        sock.sendall(line + b"\n", socket.MSG_NOSIGNAL)
    except OSError:
        return


def hang_up(sock: socket.socket) -> None:
    """End the connection, even if forked children have copies of it."""
    try:
        sock.shutdown(socket.SHUT_RDWR)
    except OSError:
        return


def listen(folder: str, name: str, mode: int) -> socket.socket:
    path = os.path.join(folder, name)
    if os.path.lexists(path):
        os.unlink(path)
    sock = socket.socket(socket.AF_UNIX)
    try:
        directory = os.open(folder, os.O_PATH)
        try:
            sock.bind(f"/proc/self/fd/{directory}/{name}")
        finally:
            os.close(directory)
        os.chmod(path, mode)
        sock.listen(1024)
    except OSError:
        sock.close()
        raise
    return sock
