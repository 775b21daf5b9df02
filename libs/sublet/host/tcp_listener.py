"""The rule for every TCP listener: beyond loopback, nothing is served without the token."""

import hmac
import ipaddress
import socket

from sublet.errors import SubletError

# In place of an address, for an HTTP service that is not to run.
OFF = "off"


def split_address(text: str) -> tuple[str, int]:
    """`host:port`, `[::1]:port`, or `:port` for every interface."""
    host, colon, port = text.strip().rpartition(":")
    if not (colon and port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 2**16):
        raise ValueError(f"{text!r} is not an address; write it like 127.0.0.1:9876")
    return host.strip("[]") or "0.0.0.0", int(port)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


def required_token(setting: str, host: str, token: str | None) -> str | None:
    """The token that a listener on this host must demand, or None on loopback. Raises if one is needed but unset."""
    if is_loopback(host):
        return None
    if not token:
        raise SubletError(f"{setting} is {host}, beyond loopback, which needs authentication; set auth_token")
    return token


def has_bearer_token(authorization: str | None, token: str) -> bool:
    """Whether an Authorization header carries this bearer token."""
    scheme, _, given = (authorization or "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), token.encode())


def bind(host: str, port: int, or_any: bool) -> socket.socket:
    """Listen on an address. With `or_any`, a port that is taken is replaced by any free one."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, UnicodeError) as error:
        if or_any and port:
            return bind(host, 0, or_any=False)
        raise SubletError(
            f"cannot listen on {host}:{port} ({error}); free it, or set another address"
        ) from None


def is_free(host: str, port: int) -> bool:
    try:
        bind(host, port, or_any=False).close()
    except SubletError:
        return False
    return True


def url_of(sock: socket.socket) -> str:
    host, port = sock.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
