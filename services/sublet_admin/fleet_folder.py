"""The admin's folder, which `sublet init` makes. Each folder in it is copied whole to the host that needs it."""

import json
import os
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from sublet.auth import credentials, logins
from sublet.bus import server_config
from sublet.contracts.credentials import BrokerSettings, Credentials, Member, Role, Roster
from sublet.errors import SubletError
from sublet.host import paths
from sublet.host.paths import BROKER_FILE, ROSTER_FILE
from sublet.host.tcp_listener import is_loopback, split_address

CREDENTIALS_FILE, CONFIG_FILE, TOKEN_FILE = "credentials.json", "sublet.toml", "token"
ADMIN = "admin"

_ROUTE_PORT_OFFSET = 2000
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,63}")
_NATS = f'[nats]\ncredentials = "{CREDENTIALS_FILE}"\n'
_NODE_CONFIG = f"""auth_token_file = "{TOKEN_FILE}"

# Whose account guests run under. A node that runs as root needs guest_user or guest_users.
{{guests}}

# Each guest is in a sandbox, which shows the system's folders and those listed here.
# guests.readable = ["/datasets"]
# guests.writable = ["/scratch/{{{{user}}}}"]
# Jobs across nodes need the host's network.
# guests.network = true

[harvest]
enabled = true
allow_exec = {{lend}}

[node]
name = {{name}}

{_NATS}"""
_SHARED_ACCOUNT = "guest_user = {account}"
_NO_ACCOUNT = '# guest_user = "sublet-guest"\n# guest_users = { alice = "alice" }'


def new_member(name: str, role: Role) -> Member:
    if not _NAME.fullmatch(name):
        raise SubletError(f"{name!r} cannot be a name; use up to 64 letters, digits and _ . @ -")
    return Member(name, role, secrets.token_hex(24))


def _broker_address(text: str) -> tuple[str, int]:
    try:
        host, port = split_address(text if ":" in text else f"{text}:4222")
    except ValueError:
        host, port = "", 0
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]*", host) or host == "0.0.0.0" or not 0 < port < 63000:
        raise SubletError(
            f"{text!r} is not a broker's address; give the name that others reach it by, as HOST[:PORT]"
        )
    return host, port


def _write(path: Path, content: bytes, mode: int = 0o600) -> None:
    """Write a file that is not JSON, for the admin or nats-server to read."""
    try:
        paths.write_atomically(path, content, mode)
    except OSError as error:
        raise SubletError(f"cannot write {path}: {error.strerror}") from None


class FleetFolder:
    def __init__(self, given: Path | None) -> None:
        self.path = Path(given or os.environ.get("SUBLET_FLEET") or "fleet").absolute()

    @property
    def exists(self) -> bool:
        return (self.path / "scheduler" / CREDENTIALS_FILE).exists()

    @property
    def hub(self) -> Credentials:
        if not self.exists:
            raise SubletError(
                f"{self.path} is not a fleet's folder; give --fleet DIR, or make one: sublet init"
            )
        return credentials.read(self.path / "scheduler" / CREDENTIALS_FILE, Credentials)

    def folder_of(self, member: Member) -> Path:
        return self.path / ("nodes" if member.role == "node" else "users") / member.name

    def create(self, brokers: Sequence[str], members: Sequence[Member], guest_user: str | None) -> None:
        from sublet_admin.certificates import Authority

        addresses = [_broker_address(text) for text in brokers]
        if len(set(addresses)) != len(addresses) or len(addresses) not in (1, 3):
            raise SubletError("give --broker once, or three times with different addresses for a cluster")
        if len({logins.login(member) for member in members}) != len(members):
            raise SubletError(f"each user and each node needs a name of its own, and {ADMIN} is taken")
        if self.path.exists() and any(self.path.iterdir()):
            raise SubletError(
                f"{self.path} is not empty, and its credentials must not be lost; name a new folder"
            )
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise SubletError(f"cannot make {self.path}: {error.strerror}; name another folder") from None
        authority, route_password = Authority(), secrets.token_hex(24)
        urls = tuple(f"tls://{host}:{port}" for host, port in addresses)
        hub = Credentials(
            urls=urls,
            user=logins.HUB,
            password=secrets.token_hex(24),
            ca=authority.pem.decode(),
            replicas=len(urls),
        )
        _write(self.path / server_config.CA_FILE, authority.pem, 0o644)
        for host, port in addresses:
            name = host if port == 4222 else f"{host}-{port}"
            settings = BrokerSettings(
                name=name,
                listen=host if is_loopback(host) else "0.0.0.0",
                port=port,
                hub=hub,
                route_port=port + _ROUTE_PORT_OFFSET,
                routes=tuple(f"{h}:{p + _ROUTE_PORT_OFFSET}" for h, p in addresses if (h, p) != (host, port)),
                route_password=route_password,
            )
            folder = self.path / "brokers" / name
            credentials.write(folder / BROKER_FILE, settings)
            credentials.write(folder / ROSTER_FILE, Roster(tuple(members)))
            names = (server_config.CA_FILE, server_config.CERTIFICATE_FILE, server_config.KEY_FILE)
            for file, content in zip(names, (authority.pem, *authority.issue(host)), strict=True):
                _write(folder / file, content)
        for member in members:
            self.issue(member, hub, guest_user)
        credentials.write(self.path / "scheduler" / CREDENTIALS_FILE, hub)
        _write(self.path / "scheduler" / CONFIG_FILE, _NATS.encode())

    def issue(self, member: Member, hub: Credentials, guest_user: str | None = None) -> Credentials:
        """Write a member's folder. A node lends from the start only if its guests' account is known."""
        folder = self.folder_of(member)
        issued = replace(hub, user=logins.login(member), password=member.password)
        credentials.write(folder / CREDENTIALS_FILE, issued)
        if member.role == "node":
            guests = _SHARED_ACCOUNT.format(account=json.dumps(guest_user)) if guest_user else _NO_ACCOUNT
            text = _NODE_CONFIG.format(
                guests=guests, lend=json.dumps(bool(guest_user)), name=json.dumps(member.name)
            )
        else:  # for a gateway that acts as this user
            text = f'auth_token_file = "{TOKEN_FILE}"\n\n{_NATS}'
        if member.role != "owner":
            _write(folder / CONFIG_FILE, text.encode())
            _write(folder / TOKEN_FILE, secrets.token_hex(24).encode())
        return issued

    def withdraw(self, member: Member) -> None:
        """Delete the files that `issue` wrote, and their folder if the admin has put nothing else in it."""
        folder = self.folder_of(member)
        # The name comes from the stored roster, and only a name that Sublet admits stays inside this folder.
        if _NAME.fullmatch(member.name) and not folder.is_symlink():
            try:
                for name in (CREDENTIALS_FILE, CONFIG_FILE, TOKEN_FILE):
                    (folder / name).unlink(missing_ok=True)
            except OSError as error:
                raise SubletError(
                    f"{member.name} has left the fleet, but {error.filename} remains: {error.strerror}"
                ) from None
            with suppress(OSError):
                folder.rmdir()
