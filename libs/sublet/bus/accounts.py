"""The broker's configuration: an account for the hub, for each node and for each user.

Permissions inside one account would stop mistakes only, since reply subjects are not checked against
them. So nodes and users each have an account of their own with no JetStream, and import just their
own subjects from the hub. That is also how the hub knows who is speaking.
"""

import json
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import quote

from sublet.contracts import subjects
from sublet.contracts.subjects import token

HUB = "hub"


class Login(NamedTuple):
    name: str
    password: str

    def url(self, host: str, port: int) -> str:
        return f"nats://{quote(self.name, safe='')}:{quote(self.password, safe='')}@{host}:{port}"


def node_account(node: str) -> str:
    return f"node-{token(node).replace('=', '~')}"


def user_account(user: str) -> str:
    return f"user-{token(user).replace('=', '~')}"


def _service(subject: str, local: str | None = None) -> dict[str, object]:
    return {"service": {"account": HUB, "subject": subject}, **({"to": local} if local else {})}


def _node_imports(node: str) -> list[dict[str, object]]:
    name = token(node)
    consumer = f"{subjects.TRAINING_STREAM}.{name}"
    return [
        {"stream": {"account": HUB, "subject": subjects.lease_command(node)}},
        _service(subjects.lease_event(node)),
        _service(subjects.fleet_key(node)),
        _service(subjects.gpu_event("*", node)),
        _service(f"log.{name}.>"),
        _service(f"$JS.ACK.{consumer}.>"),
        *(
            _service(
                f"$JS.API.CONSUMER.{call}.{consumer}", f"{subjects.HUB_API_PREFIX}.CONSUMER.{call}.{consumer}"
            )
            for call in ("INFO", "MSG.NEXT")
        ),
    ]


def _user_imports(user: str, admin: bool) -> list[dict[str, object]]:
    name = token(user)
    imports: list[dict[str, object]] = [
        _service(f"{subjects.SUBMIT}.{name}", subjects.SUBMIT),
        _service(f"{subjects.API}.{name}.*", f"{subjects.API}.*"),
        {"stream": {"account": HUB, "subject": f"{subjects.OUT}.{name}.>"}, "to": f"{subjects.OUT}.>"},
    ]
    if admin:
        imports += [_service("training.resumed.*"), {"stream": {"account": HUB, "subject": "gpu.*.*"}}]
    return imports


def _account(name: str, passwords: Mapping[str, str], **settings: object) -> dict[str, object]:
    return {name: {"users": [{"user": name, "password": passwords[name]}], **settings}}


def render(
    *,
    port: int,
    store_dir: str,
    passwords: Mapping[str, str],
    nodes: list[str],
    users: list[str],
    admins: list[str],
) -> bytes:
    """A configuration file for nats-server, in its JSON form. `passwords` are by account."""
    training = subjects.TRAINING_STREAM
    services = [
        f"{subjects.SUBMIT}.*",
        f"{subjects.API}.*.*",
        "training.resumed.*",
        "lease.event.*",
        f"$KV.{subjects.FLEET_BUCKET}.>",
        "gpu.*.*",
        "log.>",
        f"$JS.ACK.{training}.>",
        f"$JS.API.CONSUMER.INFO.{training}.*",
    ]
    exports = [
        *({"service": subject} for subject in services),
        {"service": f"$JS.API.CONSUMER.MSG.NEXT.{training}.*", "response_type": "stream"},
        *({"stream": subject} for subject in ("lease.command.*", f"{subjects.OUT}.>", "gpu.*.*")),
    ]
    accounts = _account(HUB, passwords, jetstream="enabled", exports=exports)
    for node in nodes:
        accounts |= _account(node_account(node), passwords, imports=_node_imports(node))
    for user in users:
        accounts |= _account(user_account(user), passwords, imports=_user_imports(user, user in admins))
    config = {
        "host": "127.0.0.1",
        "port": port,
        # The default syncs every two minutes, and a power cut then loses acknowledged jobs.
        "jetstream": {"store_dir": store_dir, "sync_interval": "always"},
        "accounts": accounts,
    }
    return json.dumps(config, indent=2, ensure_ascii=False).encode()
