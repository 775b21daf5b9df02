"""Where a job's `notify` may point: `mail` for its user's own address, another address, or a webhook's URL.

A URL is often its own password, so nothing but `masked` may show one.
"""

import re
from typing import NamedTuple
from urllib.parse import unquote

OWN_MAIL = "mail"
MAIL_DOMAIN = r"[A-Za-z0-9][A-Za-z0-9.-]{0,252}"
MAIL_ADDRESS = rf"[A-Za-z0-9_][A-Za-z0-9_.+'-]{{0,127}}@{MAIL_DOMAIN}"

# It leaves out all that parsers of URLs disagree about: a login, a backslash, a fragment, and anything but ASCII.
_URL = re.compile(
    r"(?P<scheme>https?)://(?P<host>[A-Za-z0-9][A-Za-z0-9_.-]*|\[[0-9A-Fa-f:]+\])(?::(?P<port>[0-9]{1,5}))?"
    r"(?P<path>/[\w.~!$&'()*+,;=:@%/-]*)?(?P<query>\?[\w.~!$&'()*+,;=:@%/?\[\]-]*)?",
    re.ASCII,
)


class Webhook(NamedTuple):
    # Like `https://host` or `http://host:8080`.
    origin: str
    path: str
    query: str

    def allows(self, other: "Webhook") -> bool:
        """Whether `other` is this URL, or beneath it. One that has a query allows only itself."""
        beneath = other.origin == self.origin and f"{other.path}/".startswith(f"{self.path.rstrip('/')}/")
        return other == self if self.query else beneath


def webhook(text: str) -> Webhook | None:
    """Parse a URL. One whose path a server could read as leading somewhere else is none."""
    if not (found := _URL.fullmatch(text)):
        return None
    scheme, path = found["scheme"], found["path"] or "/"
    usual_port = 443 if scheme == "https" else 80
    port = int(found["port"] or usual_port)
    if not 0 < port < 2**16 or re.search(r"(?i)[/\\]\.\.([/\\;?#\x00-\x20]|$)|%(2e|2f|5c|25)", unquote(path)):
        return None
    origin = f"{scheme}://{found['host'].lower()}" + ("" if port == usual_port else f":{port}")
    return Webhook(origin, path, found["query"] or "")


def is_mail(text: str) -> bool:
    return text == OWN_MAIL or bool(re.fullmatch(MAIL_ADDRESS, text))


def masked(text: str) -> str:
    if found := webhook(text):
        return f"{found.origin}/***"
    return text if is_mail(text) else "***"
