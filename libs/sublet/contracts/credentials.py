"""A fleet's members, credentials and broker settings. These records hold secrets, and are stored at mode 0600."""

from typing import Literal

from msgspec import Struct

from sublet.contracts.base import Versioned

Role = Literal["admin", "user", "owner", "node"]


class Member(Struct, frozen=True):
    name: str
    role: Role
    password: str


class Roster(Versioned, frozen=True):
    """Every user and node. The fleet stores it, and each broker keeps a copy to start from."""

    members: tuple[Member, ...]
    revision: int = 0


class Credentials(Versioned, frozen=True, kw_only=True):
    """All that one party needs to reach the fleet."""

    urls: tuple[str, ...]
    user: str | None = None
    password: str | None = None
    # The PEM certificate that signed the brokers'. With it, only TLS is accepted.
    ca: str | None = None
    replicas: int = 1


class BrokerSettings(Versioned, frozen=True, kw_only=True):
    name: str
    listen: str
    port: int
    hub: Credentials
    # For a cluster: where this server listens for the others, and their addresses.
    route_port: int | None = None
    routes: tuple[str, ...] = ()
    route_password: str | None = None
