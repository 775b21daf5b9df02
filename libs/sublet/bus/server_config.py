"""The broker's configuration: an account for the hub, for each node and for each user.

Permissions inside one account would stop mistakes only, since reply subjects are not checked against
them. So nodes and users each have an account of their own with no JetStream, and import just their
own subjects from the hub. That is also how the hub knows who is speaking, and who is an admin.
Each user has a second account, for Python tasks, which imports and exports nothing.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

from sublet.auth.logins import HUB, login, tasks_login
from sublet.contracts import subjects
from sublet.contracts.credentials import BrokerSettings, Member, Role
from sublet.contracts.subjects import token

CA_FILE, CERTIFICATE_FILE, KEY_FILE = "ca.pem", "broker.pem", "broker.key"

SYSTEM_ACCOUNT = "system"
_ABOUT_BROKERS = {
    "$SYS.REQ.SERVER.PING.VARZ": subjects.BROKER_INFO,
    "$SYS.REQ.SERVER.PING.HEALTHZ": subjects.BROKER_HEALTH,
}
# By default the streams' limits must fit the free space, so a broker on a nearly full disk would not start.
_NO_RESERVATIONS = 2**50
_LIMITS = {"max_connections": 1024, "max_subscriptions": 65536}

_Entry = dict[str, Any]


def _service(subject: str, local: str | None = None, account: str = HUB) -> _Entry:
    return {"service": {"account": account, "subject": subject}, **({"to": local} if local else {})}


def _stream(subject: str, local: str | None = None) -> _Entry:
    return {"stream": {"account": HUB, "subject": subject}, **({"to": local} if local else {})}


def _broker_info() -> list[_Entry]:
    return [_service(subject, local, SYSTEM_ACCOUNT) for subject, local in _ABOUT_BROKERS.items()]


def _imports(member: Member, broker: str) -> list[_Entry]:
    """Every subject that a member can reach. The hub's exports follow from this."""
    name = token(member.name)
    if member.role == "owner":
        return [_service("training.resumed.*")]
    if member.role == "node":
        consumer = f"{subjects.TRAINING_STREAM}.{name}"
        calls = [f"CONSUMER.{call}.{consumer}" for call in ("INFO", "MSG.NEXT")]
        return [
            _stream(subjects.lease_command(member.name)),
            _service(subjects.lease_event(member.name)),
            _service(subjects.checkpoint(member.name)),
            _service(subjects.storage_requests(member.role, name), subjects.STORAGE),
            _service(subjects.fleet_key(member.name)),
            _service(subjects.gpu_event("*", member.name)),
            _service(subjects.training_resumed(member.name)),
            _service(subjects.usage(member.name)),
            _stream(subjects.limits_key(member.name)),
            _service(
                f"$JS.API.{subjects.get_limits(member.name)}",
                f"{subjects.HUB_API_PREFIX}.{subjects.get_limits(member.name)}",
            ),
            _service(f"log.{name}.>"),
            _service(f"$JS.ACK.{consumer}.>"),
            *(_service(f"$JS.API.{call}", f"{subjects.HUB_API_PREFIX}.{call}") for call in calls),
            *_broker_info(),
        ]
    admin = member.role == "admin"
    return [
        _service(f"{subjects.RELAY}.{token(broker)}.{name}", subjects.SUBMIT),
        _service(f"{subjects.SUBMIT}.{name}", subjects.SUBMIT_DIRECT),
        _service(f"{subjects.ADMIN_API if admin else subjects.API}.{name}.*", f"{subjects.API}.*"),
        _service(subjects.policy_requests(name, admin), f"{subjects.POLICY}.*"),
        _service(subjects.storage_requests(member.role, name), subjects.STORAGE),
        _stream(f"{subjects.OUT}.{name}.>", f"{subjects.OUT}.>"),
        *([_service("training.resumed.*"), _stream("gpu.*.*")] if admin else []),
        *_broker_info(),
    ]


def _hub_exports() -> list[_Entry]:
    """What a member of each role imports from the hub, with a wildcard for the member's and the broker's names."""
    exports: dict[tuple[str, str], _Entry] = {}
    for entry in (it for role in get_args(Role) for it in _imports(Member("ANY", role, ""), "ANY")):
        kind = "service" if "service" in entry else "stream"
        if entry[kind]["account"] == HUB:
            subject = entry[kind]["subject"].replace("ANY", "*")
            many_replies = {"response_type": "stream"} if ".MSG.NEXT." in subject else {}
            exports[kind, subject] = {kind: subject, **many_replies}
    return list(exports.values())


def render(settings: BrokerSettings, members: Iterable[Member], folder: Path, store: Path) -> bytes:
    """A configuration file for nats-server, in its JSON form. `folder` holds the certificates."""
    accounts: dict[str, _Entry] = {
        SYSTEM_ACCOUNT: {"exports": [{"service": it, "response_type": "stream"} for it in _ABOUT_BROKERS]},
        HUB: {
            "users": [{"user": HUB, "password": settings.hub.password}],
            "jetstream": "enabled",
            "exports": _hub_exports(),
            "imports": _broker_info(),
        },
    }
    for member in members:
        users = [{"user": login(member), "password": member.password}]
        accounts[login(member)] = {
            "users": users,
            "imports": _imports(member, settings.name),
            "limits": _LIMITS,
        }
        if member.role == "node":
            accounts[login(member)]["exports"] = [
                {"service": subjects.sensor(member.name), "accounts": [HUB]}
            ]
            accounts[HUB]["imports"].append(_service(subjects.sensor(member.name), account=login(member)))
        elif member.role != "owner":
            name, password = tasks_login(login(member), member.password)
            accounts[name] = {"users": [{"user": name, "password": password}], "limits": _LIMITS}
    config: _Entry = {
        "server_name": settings.name,
        "host": settings.listen,
        "port": settings.port,
        # The default syncs every two minutes, and a power cut then loses acknowledged jobs.
        "jetstream": {"store_dir": str(store), "sync_interval": "always", "max_file_store": _NO_RESERVATIONS},
        "system_account": SYSTEM_ACCOUNT,
        "accounts": accounts,
    }
    tls = {"cert_file": str(folder / CERTIFICATE_FILE), "key_file": str(folder / KEY_FILE), "timeout": 5}
    if settings.hub.ca:
        config["tls"] = tls
    if settings.routes:
        config["cluster"] = {
            "name": "sublet",
            "host": settings.listen,
            "port": settings.route_port,
            "no_advertise": True,
            "ping_interval": "2s",
            "authorization": {"user": "route", "password": settings.route_password, "timeout": 5},
            "routes": [f"nats-route://route:{settings.route_password}@{peer}" for peer in settings.routes],
            "tls": tls | {"ca_file": str(folder / CA_FILE), "verify": True},
        }
    return json.dumps(config, indent=2, ensure_ascii=False).encode()
