"""The only way out of a sandbox that has no network, for a set-up or an image's pull: an HTTP proxy.

Its process is forked before the sandbox is joined, so it has the host's network, under the guest's account. It is sent
sockets that listen inside the sandbox, and connects only to the hosts in `guests.registries`. Those sockets are
shut before the job's command starts, and it then exits.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import re
import socket
import time
from fnmatch import fnmatchcase

from sublet_executor.keeper.run_ranks import say

_REQUEST = re.compile(
    rb"(?:CONNECT |(?P<method>[A-Z]+) http://)(?P<host>[A-Za-z0-9_.-]{1,253})(?::(?P<port>[0-9]{1,5}))?"
    rb"(?P<path>/[!-~]*)? HTTP/1\.[01]\r\n"
)
_DROPPED_HEADERS = (b"host:", b"connection:", b"proxy-")
_MOST_HEAD_BYTES = 2**16
_MOST_CONNECTIONS = 256
_MOST_NAMED = 5
_CONNECT_SECONDS = 30
_LOOPBACK = ("localhost", "127.0.0.1")


def allows(registries: list[str], host: str, port: int) -> bool:
    for entry in registries:
        pattern, _, own_port = entry.lower().partition(":")
        if fnmatchcase(host.lower(), pattern) and port in ((int(own_port),) if own_port else (80, 443)):
            return True
    return False


def _copy(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(2**17):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def _reply(client: socket.socket, status: str, text: str) -> None:
    client.sendall(
        f"HTTP/1.1 {status}\r\nContent-Length: {len(text)}\r\nConnection: close\r\n\r\n{text}".encode()
    )


class _Server:
    def __init__(self, registries: list[str], link: socket.socket) -> None:
        self._registries, self._link = registries, link
        self._refused: set[str] = set()
        self._clients: set[socket.socket] = set()

    def run(self) -> None:
        """Each message has a listener, with the host and port that it stands for, or with "proxy"."""
        while (message := socket.recv_fds(self._link, 512, 1))[0]:
            _thread.start_new_thread(self._accept, (socket.socket(fileno=message[1][0]), message[0]))

    def _accept(self, listener: socket.socket, target: bytes) -> None:
        while True:
            try:
                client = listener.accept()[0]
                self._clients.add(client)
                _thread.start_new_thread(self._serve, (client, target))
            except (OSError, RuntimeError):  # out of descriptors or threads
                time.sleep(0.1)
            while len(self._clients) >= _MOST_CONNECTIONS:
                time.sleep(0.1)

    def _serve(self, client: socket.socket, target: bytes) -> None:
        with client, contextlib.suppress(OSError, RuntimeError):
            host, _, port = target.partition(b":")
            if not port:
                self._serve_request(client)
            elif allows(self._registries, host.decode(), int(port)):  # the link's other end is in the sandbox
                self._relay(client, host, int(port), b"", b"")
        self._clients.discard(client)

    def _serve_request(self, client: socket.socket) -> None:
        data = b""
        while b"\r\n\r\n" not in data and len(data) < _MOST_HEAD_BYTES and (piece := client.recv(4096)):
            data += piece
        head, ended, body = data.partition(b"\r\n\r\n")
        if not (ended and (asked := _REQUEST.match(data))):
            return _reply(client, "400 Bad Request", "this proxy takes CONNECT, and URLs that begin http://")
        host, port = asked["host"], int(asked["port"] or 80)
        name = host.decode() if port in (80, 443) else f"{host.decode()}:{port}"
        if not allows(self._registries, host.decode(), port):
            text = f"{name} is not in guests.registries"
            if name not in self._refused and len(self._refused) < _MOST_NAMED:
                self._refused.add(name)
                say(text)
                self._link.send(name.encode())
            return _reply(client, f"403 {text}", text)
        if not asked["method"]:
            return self._relay(client, host, port, body, b"HTTP/1.1 200 OK\r\n\r\n")
        lines = [
            b"%s %s HTTP/1.1" % (asked["method"], asked["path"] or b"/"),
            b"Host: %s" % (host if port == 80 else b"%s:%d" % (host, port)),
            b"Connection: close",
            *(it for it in head.split(b"\r\n")[1:] if not it.lower().startswith(_DROPPED_HEADERS)),
        ]
        return self._relay(client, host, port, b"\r\n".join([*lines, b"", body]), b"")

    def _relay(
        self, client: socket.socket, host: bytes, port: int, to_server: bytes, to_client: bytes
    ) -> None:
        try:  # as bytes, a name needs no codec, which this process could not import
            server = socket.create_connection((host, port), _CONNECT_SECONDS)  # type: ignore[arg-type]
        except OSError as error:
            return _reply(client, "502 Bad Gateway", f"the node cannot reach {host.decode()}: {error}")
        with server:
            server.settimeout(None)
            server.sendall(to_server)
            client.sendall(to_client)
            sent = _thread.allocate_lock()
            sent.acquire()

            def send() -> None:
                _copy(client, server)
                sent.release()

            _thread.start_new_thread(send, ())
            _copy(server, client)
            for sock in (client, server):
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)
            sent.acquire()
        return None


class RegistryProxy:
    """The first process's end of the proxy. `registries` is None if the guest has a network, and so needs none."""

    def __init__(self, registries: list[str] | None) -> None:
        self._registries = registries
        self._link: socket.socket | None = None
        self._variables: dict[str, str] = {}
        self._listeners: list[socket.socket] = []
        if registries:
            self._link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                if os.fork() == 0:
                    try:
                        os.closerange(3, theirs.fileno())
                        os.closerange(theirs.fileno() + 1, 2**16)
                        _Server(registries, theirs).run()
                    finally:
                        os._exit(0)

    def open(self) -> dict[str, str]:
        """Listen inside the sandbox. Returns the variables that send programs through the proxy."""
        if self._link and not self._variables:
            # Many programs use no proxy for the loopback, so a registry there is given its own port in the sandbox.
            for entry in self._registries or ():
                host, _, port = entry.partition(":")
                if host in _LOOPBACK and port:
                    with contextlib.suppress(OSError):
                        self._listen(int(port), entry)
            url = f"http://127.0.0.1:{self._listen(0, 'proxy')}"
            lower = {"http_proxy": url, "https_proxy": url, "all_proxy": url, "no_proxy": ""}
            self._variables = lower | {name.upper(): value for name, value in lower.items()}
        return self._variables

    def _listen(self, port: int, target: str) -> int:
        assert self._link
        listener = socket.create_server((b"127.0.0.1", port), backlog=_MOST_CONNECTIONS)
        self._listeners.append(listener)
        socket.send_fds(self._link, [target.encode()], [listener.fileno()])
        return int(listener.getsockname()[1])

    def advice(self) -> str:
        """What to add to a failure's text, if the network may be its cause."""
        refused = []
        with contextlib.suppress(OSError):
            while self._link and (name := self._link.recv(512, socket.MSG_DONTWAIT)):
                refused.append(name.decode())
        if refused:
            return f"; it was refused {', '.join(refused)}, which the admin can add to guests.registries"
        if self._registries is None:
            return ""
        listed = ", ".join(self._registries) or "none"
        return f"; guests here have no network but the hosts in guests.registries ({listed})"

    def close(self) -> None:
        """End the proxy. Sockets are shut down, since it and the sandbox's outer process still hold copies."""
        for sock in filter(None, (*self._listeners, self._link)):
            with sock, contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
