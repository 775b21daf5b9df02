"""Subjects, as the hub account sees them. Names of nodes and users enter a subject only through `token`."""

import re

from sublet.contracts.usage import GPU_LIMITS_KEY, LIMITS_BUCKET

# These five are as a user sees them. The broker adds or strips the user's name, so nobody can choose another's.
SUBMIT = "job.submit"
API = "api"
OUT = "out"
POLICY = "policy"
STORAGE = "storage"
# Like `SUBMIT`, but it skips the relay, so message ids are shared by all users. It is for Sublet's own
# clients, whose ids are random.
SUBMIT_DIRECT = "job.direct"

# Where the hub receives an admin's `api` requests.
ADMIN_API = "admin"
# Where each broker's relay receives `job.submit`.
RELAY = "relay"
# An empty message that uses up the id of a lost submission. No user's name makes this token.
LOST_SUBMISSION = f"{SUBMIT}.~lost"
# Each broker answers the first with its version, settings and time, and the second with whether a write has failed.
BROKER_INFO = "broker.info"
BROKER_HEALTH = "broker.health"

# Within the hub: the storage service's requests to the scheduler and to the brokers, and the scheduler's notices
# that it leads, and that a user's jobs no longer name some files.
STORAGE_SCHEDULER = f"{STORAGE}.scheduler"
STORAGE_DISK = f"{STORAGE}.disk"
STORAGE_LEADER = f"{STORAGE}.leader"
STORAGE_UNWANTED = f"{STORAGE}.unwanted"

FLEET_BUCKET = "fleet"
TRAINING_STREAM = "TRAINING"
HUB_API_PREFIX = "HUB"


def token(name: str) -> str:
    """Encode a name as one subject token that is also a valid KV key and consumer name: `a.b` is `a=2Eb`."""
    return re.sub(rb"[^A-Za-z0-9_-]", lambda found: b"=%02X" % found[0][0], name.encode()).decode()


def name_in(subject: str, position: int) -> str:
    """The name that `token` put at this position of a subject."""
    text = subject.split(".")[position].encode()
    return re.sub(rb"=([0-9A-F]{2})", lambda found: bytes([int(found[1], 16)]), text).decode(errors="replace")


def lease_command(node: str) -> str:
    return f"lease.command.{token(node)}"


def lease_event(node: str) -> str:
    return f"lease.event.{token(node)}"


def training_resumed(node: str) -> str:
    return f"training.resumed.{token(node)}"


def gpu_event(kind: str, node: str) -> str:
    return f"gpu.{kind}.{token(node)}"


def fleet_key(node: str) -> str:
    return f"$KV.{FLEET_BUCKET}.{token(node)}.gpus"


def log(node: str | None, user: str, job_id: str, attempt: int) -> str:
    """The subject of an attempt's output. With no node, it matches every node's."""
    return f"log.{'*' if node is None else token(node)}.{token(user)}.{job_id}.{attempt}"


def job_event(user: str, job_id: str) -> str:
    return f"{OUT}.{token(user)}.job.{job_id}"


def sensor(node: str) -> str:
    return f"health.{token(node)}"


def policy_requests(user_token: str, admin: bool) -> str:
    return f"{POLICY}.{ADMIN_API if admin else API}.{user_token}.*"


def checkpoint(node: str) -> str:
    return f"checkpoint.{token(node)}"


def hub_storage_requests() -> str:
    """Where the hub sends its own `storage` requests, which count as an admin's."""
    return storage_requests("admin", "hub")


def storage_requests(role: str, name_token: str) -> str:
    """Where the hub receives the `storage` requests of a node, a user or an admin."""
    return f"{STORAGE}.{role}.{name_token}"


def usage(host: str) -> str:
    return f"usage.{token(host)}"


def limits_key(host: str | None) -> str:
    """The key of one host's limits. With no host, that of the limits on jobs, which the scheduler reads."""
    return f"$KV.{LIMITS_BUCKET}.{GPU_LIMITS_KEY if host is None else f'host.{token(host)}'}"


def get_limits(host: str) -> str:
    """The JetStream call that reads this host's key, and can read no other."""
    return f"DIRECT.GET.KV_{LIMITS_BUCKET}.{limits_key(host)}"
