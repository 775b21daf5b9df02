"""HTTP calls to Prometheus and to webhooks, which may be slow, down or wrong."""

import http.client
import ssl
import urllib.error
import urllib.request
from pathlib import Path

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

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def post(url: str, body: bytes, mime_type: str, token: str | None, tls: ssl.SSLContext) -> tuple[int, bytes]:
    """POST, and return the reply's status and body. Errors leave out the URL, which can be a secret."""
    headers = {"Content-Type": mime_type} | ({"Authorization": f"Bearer {token}"} if token else {})
    opener = urllib.request.build_opener(_NoRedirects, urllib.request.HTTPSHandler(context=tls))
    try:
        try:
            reply = opener.open(urllib.request.Request(url, body, headers), timeout=TIMEOUT_SECONDS)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, reply.read(_MAX_REPLY_BYTES)
    except OSError as error:
        raise Unreachable(str(getattr(error, "reason", error))) from None
    except (http.client.HTTPException, ValueError) as error:
        raise Unreachable(f"no answer in HTTP ({type(error).__name__})") from None
