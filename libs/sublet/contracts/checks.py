"""What admins' commands print."""

from typing import Literal

from msgspec import Struct

from sublet.contracts.access import Role


class Check(Struct, frozen=True):
    name: str
    status: Literal["ok", "warn", "fail"]
    detail: str
    fix: str | None = None


class Listed(Struct, frozen=True):
    """A member of the fleet, and where the admin's folder keeps its credentials."""

    name: str
    role: Role
    folder: str
