"""A worker's `__main__`, which holds the globals of the user's script that tasks have needed.

The script itself never runs here. A global is set when it first arrives, and again only when the script's own
value has changed. So what tasks and the initializer do to it lasts, as in a child process.
"""

import pickle
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from sublet_worker.protocol import Part


class Group(NamedTuple):
    """Globals that are pickled together, as a dict, because they share an object. Most are alone."""

    # By name. A version is a digest of the script's value.
    versions: dict[str, bytes]
    part: Part


# The version of each global that has been set.
versions: dict[str, bytes] = {}
# The group that each came in, with its data.
_groups: dict[str, Group] = {}
_due: dict[str, Group] = {}
_own: set[str] = set()


def namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def initialize(initializer: Callable[..., object], initargs: tuple[object, ...]) -> None:
    """Run an initializer. A global that it assigns is the worker's own from then on."""
    before = dict(namespace())
    initializer(*initargs)
    _own.update(
        name for name, it in list(namespace().items()) if name not in before or before[name] is not it
    )


def received() -> list[Group]:
    """The groups from which another process can set the same globals. Each names only those that it still holds."""
    held: dict[bytes, Group] = {}
    for name, group in _groups.items():
        held.setdefault(group.part.digest, Group({}, group.part)).versions[name] = versions[name]
    return list(held.values())


def find(qualified_name: str) -> object:
    """One of the script's functions or classes. The `Executor` calls this too, as it unpickles a result."""
    if group := _due.get(qualified_name.partition(".")[0]):
        _set(group)
    found: object = sys.modules["__main__"]
    for name in qualified_name.split("."):
        found = getattr(found, name)
    return found


def update(groups: Iterable[Group], read: Callable[[Part], bytes]) -> None:
    """Set the globals that are new or have changed, in the order given."""
    changed = [
        Group(it.versions, it.part._replace(data=read(it.part)))
        for it in groups
        if not it.versions.items() <= versions.items()
    ]
    _due.update({name: group for group in changed for name in group.versions})
    try:
        for group in changed:
            if group.versions.keys() & _due.keys():
                _set(group)
    finally:
        _due.clear()


def _set(group: Group) -> None:
    for name in group.versions:
        del _due[name]
    script, values = namespace(), pickle.loads(group.part.data or b"")
    for name, version in group.versions.items():
        if name not in _own:
            script[name] = values[name]
        versions[name], _groups[name] = version, group
