"""HTTP calls to Prometheus and to webhooks, which may be slow, down or wrong."""

import http.client
import socket
import ssl
import threading
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import Any

from sublet.errors import SubletError, Unreachable
from sublet.formats import documents

TIMEOUT_SECONDS = 20
_MAX_REPLY_BYTES = 2**24


def read_secret(setting: str, file: str | None) -> str | None:
    """Read a password or token from its file. It is read for each use, so that it can change with no restart."""
    if not file:
        return None
    text = documents.read_text(Path(file), setting).strip()
    if not (text and text.isascii() and text.isprintable()):
        raise SubletError(f"the {setting} {file} must hold one line of ASCII text and nothing else")
    return text


def tls_context(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise SubletError(
            f"policy.ca_file: cannot use {ca_file} ({error}); give certificates in PEM"
        ) from None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses redirects, which would drop the body and send the token to another server."""

    def http_error_302(self, *_: object, **__: object) -> None:
        return None

    http_error_301 = http_error_303 = http_error_307 = http_error_308 = http_error_302


class _Impatient(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    """Hangs up on a server that sends its headers a little at a time, and so never trips the socket's timeout."""

    def do_open(self, http_class: Any, req: urllib.request.Request, **options: Any) -> Any:
        connection = http_class(req.host, timeout=req.timeout, **options)

        def hang_up() -> None:
            with suppress(OSError):
                if sock := connection.sock:
                    socket.socket.shutdown(sock, socket.SHUT_RDWR)

        timer = threading.Timer(3 * TIMEOUT_SECONDS, hang_up)
        timer.daemon = True
        timer.start()
        try:
            return super().do_open(lambda *_, **__: connection, req)
        finally:
            timer.cancel()


def post(
    url: str,
    body: bytes,
    mime_type: str,
    token: str | None,
    tls: ssl.SSLContext,
    most_reply_bytes: int = _MAX_REPLY_BYTES,
) -> tuple[int, bytes]:
    """POST, and return the reply's status and body. Errors leave out the URL, which can be a secret."""
    headers = {"Content-Type": mime_type} | ({"Authorization": f"Bearer {token}"} if token else {})
    opener = urllib.request.build_opener(_NoRedirects, _Impatient(context=tls))
    try:
        try:
            reply = opener.open(urllib.request.Request(url, body, headers), timeout=TIMEOUT_SECONDS)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, reply.read(most_reply_bytes)
    except OSError as error:
        raise Unreachable(str(getattr(error, "reason", error))) from None
    except (http.client.HTTPException, ValueError) as error:
        raise Unreachable(f"no answer in HTTP ({type(error).__name__})") from None
