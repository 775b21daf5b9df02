"""A service's Prometheus endpoint."""

import socket
import threading
import time
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from prometheus_client import make_wsgi_app

from sublet.host import tcp_listener

SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_MAX_CONNECTIONS = 16
_ACCEPT_AGAIN_SECONDS = 0.2


class _Server(ThreadingMixIn, WSGIServer):
    """Accepts only a few connections at once. The rest wait in the kernel, and use no file descriptors."""

    daemon_threads = True

    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock.getsockname()[:2], _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = sock
        self.server_name, self.server_port = sock.getsockname()[:2]
        self.setup_environ()
        self._slots = threading.Semaphore(_MAX_CONNECTIONS)

    def get_request(self) -> tuple[socket.socket, Any]:
        self._slots.acquire()
        try:
            return super().get_request()
        except OSError:
            self._slots.release()
            time.sleep(_ACCEPT_AGAIN_SECONDS)  # with no descriptor to spare, it would otherwise spin
            raise

    def close_request(self, request: Any) -> None:
        super().close_request(request)
        self._slots.release()


class _Handler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *_: object) -> None:
        """Scrapes are not logged."""


def serve(host: str, port: int, token: str | None) -> str:
    """Serve metrics, on any free port if `port` is taken, and return the URL. Beyond loopback it needs the token."""
    token = tcp_listener.required_token("metrics_host", host, token)
    metrics = make_wsgi_app()

    def app(environ: dict[str, Any], start_response: Any) -> Any:
        if token and not tcp_listener.has_bearer_token(environ.get("HTTP_AUTHORIZATION"), token):
            start_response("401 Unauthorized", [("WWW-Authenticate", "Bearer")])
            return [b"send auth_token as a bearer token\n"]
        return metrics(environ, start_response)

    sock = tcp_listener.bind(host, port, or_any=True)
    server = _Server(sock)
    server.set_app(app)
    threading.Thread(target=server.serve_forever, args=(3600,), daemon=True).start()
    return f"{tcp_listener.url_of(sock)}/metrics"
