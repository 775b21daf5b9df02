"""The names and passwords with which members log in to the broker."""

import hmac

from msgspec.structs import replace

from sublet.contracts.credentials import Credentials, Member
from sublet.contracts.subjects import token
from sublet.errors import SubletError

HUB = "hub"
USER_PREFIX = "user-"


def login(member: Member) -> str:
    """The name of a member's broker account, and of that account's one user. A node's never equals a person's."""
    return f"{'node-' if member.role == 'node' else USER_PREFIX}{token(member.name).replace('=', '~')}"


def tasks_login(user: str, password: str) -> tuple[str, str]:
    """The name and password for a user's tasks. They derive from the user's password, and do not reveal it."""
    derived = hmac.digest(password.encode(), b"sublet tasks", "sha256").hex()
    return f"tasks-{user.removeprefix(USER_PREFIX)}", derived


def for_tasks(own: Credentials) -> Credentials:
    """The credentials that a user's executors and workers log in with."""
    if not (own.user and own.password and own.user.startswith(USER_PREFIX)):
        raise SubletError("tasks need a user's credentials; name that user's file in SUBLET_CREDENTIALS")
    user, password = tasks_login(own.user, own.password)
    return replace(own, user=user, password=password)
