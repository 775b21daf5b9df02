"""Unix sockets in a node's folder, whose path may be longer than the 107 bytes an address can hold."""

import os
import socket


def connect(folder: str, name: str, timeout: float) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.settimeout(timeout)
        directory = os.open(folder, os.O_PATH)
        try:
            sock.connect(f"/proc/self/fd/{directory}/{name}")
        finally:
            os.close(directory)
    except OSError:
        sock.close()
        raise
    return sock


def ask(folder: str, name: str, request: bytes, timeout: float) -> bytes:
    """Send one line, and wait for one. Raises `OSError`."""
    with connect(folder, name, timeout) as sock, sock.makefile("rb") as replies:
        sock.sendall(request + b"\n")
        return replies.readline()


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
    directory = os.open(folder, os.O_PATH)
    try:
        sock.bind(f"/proc/self/fd/{directory}/{name}")
    finally:
        os.close(directory)
    os.chmod(path, mode)
    sock.listen(1024)
    sock.setblocking(False)
    return sock
