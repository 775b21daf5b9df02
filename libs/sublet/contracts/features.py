"""Features: the parts of a `Launch` that a node must understand to run it.

A feature is a field, like `image` or `ranks.spread`, or one value of a `Literal`, like `pin=bus`. Features are
derived from the types, so a new field or value needs no entry here. A node advertises those that it has, and the
scheduler gives it a job only if the job's launch uses no other feature.
"""

from collections.abc import Collection, Iterator
from typing import Any, Literal, get_args, get_origin

from msgspec import Struct, structs, to_builtins

from sublet.contracts.leases import Launch

# Every node understands these, so they take no room in a heartbeat or a queue entry. Never add to them.
_ORIGINAL = {
    *("command", "cwd", "env", "pin", "pin=uuid", "pin=index", "cpus", "memory_bytes"),
    *("job_id", "attempt", "user", "shared_checkpoints", "checkpoint_key", "first_lease_id"),
    *("checkpoint", "checkpoint.name", "checkpoint.size_bytes", "checkpoint.sha256", "checkpoint.attempt"),
    *("ranks", "ranks.own", "ranks.threads", "ranks.gpu_ranks", "ranks.gpus_per_rank", "ranks.node_rank"),
    *("ranks.node_of", "ranks.mpi", "ranks.see_all_gpus"),
}


def _declared(kind: Any, path: str = "") -> Iterator[str]:
    """Every field within a type, and every value of each `Literal` there."""
    if isinstance(kind, type) and issubclass(kind, Struct):
        for field in structs.fields(kind):
            name = f"{path}.{field.name}".removeprefix(".")
            yield name
            yield from _declared(field.type, name)
    elif get_origin(kind) is Literal:
        yield from (f"{path}={value}" for value in get_args(kind))
    else:
        for part in get_args(kind):
            yield from _declared(part, path)


KNOWN = tuple(sorted(set(_declared(Launch)) - _ORIGINAL))


def of_node(has_apptainer: bool) -> tuple[str, ...]:
    return tuple(it for it in KNOWN if has_apptainer or it != "image")


def lacks_apptainer(advertised: Collection[str]) -> bool:
    """Whether a node is new enough to run images, and cannot. Every version that knows `setup` knows `image`."""
    return "setup" in advertised and "image" not in advertised


def used_by(launch: Launch) -> tuple[str, ...]:
    """The features that appear in a launch's JSON, which leaves out the fields that have their defaults."""
    sent = to_builtins(launch)
    return tuple(feature for feature in KNOWN if _appears(feature, sent))


def _appears(feature: str, sent: object) -> bool:
    path, _, value = feature.partition("=")
    found = [sent]
    for name in path.split("."):
        values = [it[name] for it in found if isinstance(it, dict) and name in it]
        found = [item for it in values for item in (it if isinstance(it, list | tuple) and it else [it])]
    return value in map(str, found) if value else bool(found)
