"""Tokens for the web page. A user's token holds their login to the broker, so that the gateway stores none."""

import base64
from urllib.parse import quote

from msgspec.structs import replace

from sublet.auth.logins import USER_PREFIX
from sublet.contracts.credentials import Credentials
from sublet.errors import SubletError

_PREFIX = "sublet1."


def token_of(own: Credentials) -> str:
    if not (own.user and own.password and own.user.startswith(USER_PREFIX)):
        raise SubletError(
            "signing in needs a user's credentials; name that user's file in SUBLET_CREDENTIALS"
        )
    return _PREFIX + base64.urlsafe_b64encode(f"{own.user}:{own.password}".encode()).decode().rstrip("=")


def credentials_in(token: str, brokers: Credentials) -> Credentials | None:
    """The token's login, for these brokers and no others. None if it is no user's token."""
    try:
        login = base64.urlsafe_b64decode(token.removeprefix(_PREFIX) + "==").decode()
    except ValueError:
        return None
    user, _, password = login.partition(":")
    valid = token.startswith(_PREFIX) and user.startswith(USER_PREFIX) and password and len(login) < 1024
    return replace(brokers, user=user, password=password) if valid else None


def link(gateway_url: str, token: str) -> str:
    """A link that signs in. A browser never sends the fragment, so the token stays out of servers' and proxies' logs."""
    return f"{gateway_url.rstrip('/')}/#token={quote(token, safe='')}"
