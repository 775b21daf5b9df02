"""A worker's `__main__`, which holds the globals of the user's script that tasks have needed.

The script itself never runs here. A global is set when it first arrives, and again only when the script's own
value has changed. So what tasks and the initializer do to it lasts, as in a child process.
"""

import hashlib
import pickle
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle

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
# The globals that the initializer may have changed in place, and how to run it again when one of them is replaced.
_prepared: set[str] = set()
_initialize_again: list[Callable[[], None]] = []


def namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def initialize(initializer: Callable[..., object], initargs: tuple[object, ...]) -> None:
    """Run an initializer. A global that it assigns is the worker's own from then on."""
    before = dict(namespace())
    states = {name: _state(before.get(name)) for name in versions}
    initializer(*initargs)
    _own.update(
        name for name, it in list(namespace().items()) if name not in before or before[name] is not it
    )
    _prepared.update(
        name for name, it in states.items() if name not in _own and (not it or it != _state(before.get(name)))
    )
    _initialize_again[:] = [partial(initialize, initializer, initargs)] if _prepared else []


def _state(value: object) -> object:
    """Something that differs once the value has been changed in place, or None if that cannot be told."""
    digest = hashlib.sha256()
    if isinstance(value, type):  # it may be pickled by its name
        value = {name: it for name, it in vars(value).items() if not name.startswith(("__", "_abc_"))}
    try:
        _StatePickler(SimpleNamespace(write=digest.update)).dump(value)
    except Exception:
        return None
    return digest.digest()


class _StatePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves out classes, and the globals of functions. Each of those has a state of its own."""

    def reducer_override(self, value: Any) -> Any:
        if value is tuple or not isinstance(value, type | FunctionType):
            return super().reducer_override(value)
        cells = getattr(value, "__closure__", None) or ()
        held = (value.__defaults__, vars(value), cells) if isinstance(value, FunctionType) else ()
        return tuple, ((id(value),),), held or None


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


def make_class(
    make: Callable[..., type], arguments: tuple[object, ...], metaclass: type, bases: tuple[type, ...]
) -> type:
    """Make an empty class without the script's hooks. They ran in the script, and what they did there is sent."""
    hooks = [(it, "__init_subclass__") for base in bases for it in base.__mro__]
    hooks += [(it, name) for it in metaclass.__mro__ for name in ("__new__", "__init__")]
    with ExitStack() as put_back:
        for holder, name in hooks:
            if holder.__module__ == "__main__" and name in vars(holder):
                put_back.callback(setattr, holder, name, vars(holder)[name])
                delattr(holder, name)
        return make(*arguments)


def update(groups: Iterable[Group], read: Callable[[Part], bytes]) -> None:
    """Set the globals that are new or have changed, in the order given."""
    changed = [Group(it.versions, it.part._replace(data=read(it.part))) for it in groups if not _has(it)]
    replaced = {name for group in changed for name in group.versions}
    if again := not _prepared.isdisjoint(replaced):
        changed += [
            Group({name: it for name, it in group.versions.items() if name not in replaced}, group.part)
            for group in received()
            if _prepared & group.versions.keys()
        ]
    _due.update({name: group for group in changed for name in group.versions})
    try:
        for group in changed:
            if group.versions.keys() & _due.keys():
                _set(group)
        if again:
            _initialize_again[0]()
    except BaseException:
        if again:  # so that the next task that needs them tries again
            versions.update(dict.fromkeys(_prepared, b""))
        raise
    finally:
        _due.clear()


def _has(group: Group) -> bool:
    """Whether these versions are set, and were set together, so that they share what they do in the script."""
    is_set = group.versions.items() <= versions.items()
    return is_set and len({_groups[name].part.digest for name in group.versions}) == 1


def _set(group: Group) -> None:
    for name in group.versions:
        del _due[name]
    script, values = namespace(), pickle.loads(group.part.data or b"")
    for name, version in group.versions.items():
        if name not in _own:
            script[name] = values[name]
        versions[name], _groups[name] = version, group
