"""Finds and pickles the globals of the user's script that a call needs. `sublet_worker.script` receives them.

Each global is pickled by itself, so that its digest shows whether it has changed. The script's functions are
pickled without their globals, and use the worker's `__main__`.
"""

import inspect
import io
import pickle
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar, copy_context
from enum import Enum
from functools import partial
from itertools import chain
from logging import Logger
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

from sublet.futures import parts
from sublet_worker import pickling, script
from sublet_worker.unsent import Unsent

_T = TypeVar("_T")
# The versions of its globals, and the digest of its data, and the data.
_Group = tuple[dict[str, bytes], bytes, bytes]

# The worker has its own.
_NEVER_SENT = {"__builtins__", "__file__", "__loader__", "__name__", "__package__", "__spec__"}
# A child process has its own of these, so a global may hold one though it cannot be pickled.
_MADE_ANEW: dict[type, Callable[[], object]] = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
    threading.local: threading.local,
}
_DEFINITIONS = (type, FunctionType, ModuleType)
_SINGLETONS = (*_DEFINITIONS, BuiltinFunctionType, Enum, Logger)


class _WorkersNamespace:
    def __reduce__(self) -> tuple[Any, ...]:
        return script.namespace, ()


class _StandIn:
    def __init__(self, name: str, error: Exception) -> None:
        self._problem = (
            f"the script's global {name!r} could not be sent to this worker ({error}); "
            "make it inside the task, or assign it in an initializer"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Unsent, (self._problem,)


class _Pickler(pickling.Pickler):
    def __init__(self, file: io.BytesIO, has_definition: Callable[[str], bool], in_global: bool) -> None:
        super().__init__(file)
        self._has_definition, self._in_global = has_definition, in_global
        # The globals that unpickling needs, and those that the pickled functions use when they run.
        self.needed: set[str] = set()
        self.used: set[str] = set()

    def by_name(self, name: str) -> bool:
        if found := self._has_definition(name):
            self.needed.add(name)
        return found

    def reducer_override(self, value: Any) -> Any:
        if self._in_global and (make := _MADE_ANEW.get(type(value))):
            return make, ()
        if type(value) is weakref.WeakKeyDictionary:  # as `functools.singledispatch` has
            return weakref.WeakKeyDictionary, (), None, None, iter(list(value.items()))
        if type(value) is CodeType:
            self.used |= _used_indirectly(value)
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        # What is left is a function or a class that cloudpickle sends by value.
        make, arguments, state, *rest = reduced
        if type(value) is FunctionType and value.__globals__ is script.namespace():
            self.used |= state[1]["__globals__"].keys() - _NEVER_SENT
            state[1]["__globals__"] = {}
            return make, (arguments[0], _WorkersNamespace(), *arguments[2:]), state, *rest
        if isinstance(value, type):
            state[0].pop(
                "__slotnames__", None
            )  # pickling an instance adds it, which is no change of the class
            if self._in_global and not issubclass(value, Enum):
                return script.make_class, (make, arguments, type(value), value.__bases__), state, *rest
        return reduced


def _used_indirectly(code: CodeType) -> set[str]:
    """The globals that cloudpickle does not find: those that a class's body names, and subclasses."""
    globals_, used = script.namespace(), set[str]()
    if not code.co_flags & inspect.CO_OPTIMIZED:
        used |= {name for name in code.co_names if name in globals_} - _NEVER_SENT
    if "__subclasses__" in code.co_names:
        classes = {name: it for name, it in list(globals_.items()) if issubclass(type(it), type)}
        used |= {name for name, it in classes.items() if it.__module__ == "__main__"}
    return used


class _Global(NamedTuple):
    data: bytes
    # A digest of the data, and of the definitions that the data names.
    version: bytes
    needed: set[str]
    used: set[str]
    # The pickler's memo, which has every object in it, unless none of them can have state.
    memo: Any


def _is_plain(value: object) -> bool:
    if type(value) is FunctionType:
        return not (value.__defaults__ or value.__kwdefaults__ or value.__closure__ or vars(value))
    return value is None or type(value) in (ModuleType, bool, int, float, str, bytes)


def _has_state(value: object) -> bool:
    """Whether a copy could be told from this object, by a change to one of them or by `is`."""
    kind = type(value)
    if issubclass(kind, _SINGLETONS) or kind.__module__ in ("dataclasses", "typing"):
        return False
    if kind.__hash__ is None or kind.__dictoffset__ != 0 or kind.__module__ == "__main__":
        return True
    with suppress(Exception):  # it has a reducer elsewhere, as types that are built in do
        # What is pickled by its name, like `torch.float32`, is never copied.
        return kind.__hash__ is object.__hash__ and not isinstance(value.__reduce_ex__(5), str)
    return False


class _Pickled:
    """What has been pickled of one state of the script."""

    def __init__(self) -> None:
        self.globals: dict[str, _Global] = {}
        self.groups: dict[frozenset[str], list[_Group]] = {}


_reused: ContextVar[_Pickled | None] = ContextVar("reused", default=None)


def pickling_globals_once(function: Callable[..., _T]) -> Callable[..., _T]:
    """Wrap a function so that all its calls share one pickle of each global, however large that is."""
    (context := copy_context()).run(_reused.set, _Pickled())
    return partial(context.run, function)


class ScriptGlobals:
    """The globals that one call needs, as they are now."""

    def __init__(self) -> None:
        self._script = script.namespace()
        self._pickled = _reused.get() or _Pickled()
        self._found: dict[str, _Global] = {}
        self._under_way: set[str] = set()
        # The pickled stand-in of each global that cannot be pickled.
        self._unsent: dict[str, bytes] = {}

    @property
    def names(self) -> list[str]:
        return [*self._found, *self._unsent]

    def dump(self, value: object, file: io.BytesIO) -> None:
        """Pickle a value, and note the globals that it needs."""
        (pickler := _Pickler(file, self._add, in_global=False)).dump(value)
        if names := pickler.needed | pickler.used:
            self.add_all(names)

    def add_all(self, names: Iterable[str]) -> None:
        waiting = sorted(seen := set(names))
        while waiting:
            try:
                self._add(name := waiting.pop())
            except Exception as error:  # the code that names it may never run on a worker
                self._unsent[name] = pickle.dumps({name: _StandIn(name, error)})
                continue
            waiting += sorted(more := (self._found[name].needed | self._found[name].used) - seen)
            seen |= more

    def groups(self) -> list[_Group]:
        """The groups, in the order in which the script would have set them."""
        if (names := frozenset(self.names)) not in self._pickled.groups:
            self._pickled.groups[names] = list(self._groups())
        return self._pickled.groups[names]

    def _groups(self) -> Iterator[_Group]:
        for name, data in self._unsent.items():
            yield {name: (version := parts.digest(data))}, version, data
        # Definitions go first, since unpickling an instance can run its class's code.
        order = [name for name in list(self._script) if name in self._found] if self._found else []
        order.sort(key=lambda name: not issubclass(type(self._script[name]), _DEFINITIONS))
        group_of, done = self.linked(), set[str]()
        for name in order:
            if name not in done:
                done |= (group := group_of[name])
                versions = {it: self._found[it].version for it in sorted(group)}
                if len(group) == 1:
                    yield versions, versions[name], self._found[name].data
                else:
                    data, _ = self._pickle(list(versions), (self._found.keys() - group).__contains__)
                    yield versions, parts.digest(data), data

    def _add(self, name: str) -> bool:
        """False for a definition that refers back to itself, which must then be pickled in place."""
        if name in self._under_way:
            return False
        if name not in self._pickled.globals:
            self._under_way.add(name)
            try:
                data, pickler = self._pickle([name], self._add)
            except Exception as error:
                error.add_note(f"The task needs the script's global {name!r}, which could not be pickled.")
                raise
            finally:
                self._under_way.remove(name)
            version = parts.digest(data, *(self._found[it].version for it in sorted(pickler.needed)))
            memo = None if _is_plain(self._script[name]) else pickler.memo
            self._pickled.globals[name] = _Global(data, version, pickler.needed, pickler.used, memo)
        self._found[name] = self._pickled.globals[name]
        return True

    def _pickle(self, names: list[str], has_definition: Callable[[str], bool]) -> tuple[bytes, _Pickler]:
        pickler = _Pickler(file := io.BytesIO(), has_definition, in_global=True)
        pickler.dump({name: self._script[name] for name in names})
        return file.getvalue(), pickler

    def linked(self) -> dict[str, set[str]]:
        """Each global's group. An optimizer and its model are in one, or they would have two sets of weights."""
        group_of = {name: {name} for name in self._found}

        def join(first: str, second: str) -> None:
            if group_of[first] is not group_of[second]:
                both = group_of[first] | group_of[second]
                group_of.update(dict.fromkeys(both, both))

        holder_of: dict[int, str] = {}
        holders = [name for name, it in self._found.items() if it.memo is not None]
        for name in holders if len(holders) > 1 else ():
            memo: dict[int, tuple[int, object]] = self._found[name].memo.copy()
            for shared in memo.keys() & holder_of.keys():
                if _has_state(memo[shared][1]):
                    join(name, holder_of[shared])
            holder_of |= dict.fromkeys(memo, name)
        # A group that others may need must need none itself, or two groups could each need the other.
        wanted = set(chain.from_iterable(it.needed for it in self._found.values()))
        while lacking := [
            (name, needed)
            for name, group in group_of.items()
            if len(group) > 1 and group & wanted
            for needed in self._found[name].needed - group
        ]:
            for pair in lacking:
                join(*pair)
        return group_of


class SentGlobals:
    """The names of the globals that one executor has sent.

    A task that names only a model must bring the optimizer of an earlier task too, or a worker would have them apart.
    """

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._linked: dict[str, set[str]] = {}
        self._lock = threading.Lock()

    def add(self, names: list[str]) -> set[str]:
        """Note a call's globals, and return those of other calls that share an object with them."""
        with self._lock:
            if not self._names.issuperset(names):
                self._names.update(names)
                (every := ScriptGlobals()).add_all(self._names & script.namespace().keys())
                self._linked = every.linked()
            linked = set(chain.from_iterable(self._linked.get(name, ()) for name in names))
        return {name for name in linked.difference(names) if name in script.namespace()}
