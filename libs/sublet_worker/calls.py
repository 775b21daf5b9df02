"""Runs a pickled call on a worker, and pickles how it ended."""

import os
import pickle
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from sublet_worker import pickling, script
from sublet_worker.protocol import Part

_T = TypeVar("_T")

# A call ends with the offset of its `Context`, which is known only once the rest has been pickled. 0 is none.
OFFSET_BYTES = 8


class Imports(NamedTuple):
    """Where a call's modules are. They are paths on the machine that submitted it."""

    path: list[str]
    # Whether `path` goes before the worker's own.
    first: bool
    # The script's `__file__` and `__package__`.
    file: str | None
    package: str | None


class Context(NamedTuple):
    """What must be in place before a call is unpickled."""

    imports: Imports | None
    groups: list[script.Group]


class TaskResult(NamedTuple):
    """A function may return this in place of its value, to say how its task ended."""

    value: object
    failed: bool = False
    # The worker must not be used again.
    spent: bool = False


class Raised(NamedTuple):
    # Pickled separately, so that the text survives an exception that cannot be rebuilt.
    error: bytes
    text: str
    # False if the call could not be unpickled.
    started: bool


def load(data: bytes, set_imports: Callable[[Imports], None], read: Callable[[Part], bytes]) -> Any:
    if offset := int.from_bytes(data[-OFFSET_BYTES:]):
        context: Context = pickle.loads(memoryview(data)[offset:])
        if context.imports:
            set_imports(context.imports)
        script.update(context.groups, read)
    return pickle.loads(data)


def own_data(part: Part) -> bytes:
    assert part.data is not None
    return part.data


def call_with_pickled(function: Callable[..., _T], args: bytes) -> _T:
    """Call a function whose arguments were pickled before the task was submitted."""
    return function(*load(args, lambda _: None, own_data))


class CallRunner:
    """Must be made while the worker's own code is first on `sys.path`."""

    def __init__(self, read: Callable[[Part], bytes]) -> None:
        self._read = read
        self._code, *self._own_path = sys.path
        # With `sync`: the folder that was sent, and this worker's copy of it.
        self._sent, self._copy = os.environ.get("SUBLET_SYNC_SOURCE"), os.environ.get("SUBLET_SYNC_DIR")
        self._imports: Imports | None = None
        self._path = list(sys.path)
        self._added: list[str] = []

    def keep_path(self) -> None:
        """Keep what the initializer has added to `sys.path`."""
        self._added = [entry for entry in sys.path if entry not in self._path]
        self._imports = None

    def run(self, call: bytes) -> tuple[bytes, TaskResult]:
        """Return the pickled result, and how the call ended. After an error, the latter's value is an exit code."""
        started = False
        try:
            function, args, kwargs = load(call, self._set_imports, self._read)
            started = True
            value = function(*args, **kwargs)
            outcome = value if isinstance(value, TaskResult) else TaskResult(value)
            return pickling.dumps(outcome.value), outcome._replace(value=None)
        except BaseException as error:
            text, pickled = traceback.format_exc().rstrip(), b""
            with suppress(Exception):
                pickled = pickling.dumps(error)
            code = error.code if isinstance(error, SystemExit) else 1
            exit_code = code if isinstance(code, int) else int(code is not None)
            return pickle.dumps(Raised(pickled, text, started)), TaskResult(exit_code, failed=True)

    def _set_imports(self, imports: Imports) -> None:
        if imports != self._imports:
            self._imports, theirs = imports, [self._in_copy(entry) for entry in imports.path]
            joined = theirs + self._own_path if imports.first else self._own_path + theirs
            self._path = list(dict.fromkeys([self._code, *self._added, *joined]))
            script.namespace()["__package__"] = imports.package
            if imports.file:
                script.namespace()["__file__"] = self._in_copy(imports.file)
        sys.path[:] = self._path

    def _in_copy(self, path: str) -> str:
        """What was not sent, like a virtualenv, stays where it is."""
        if not (self._sent and self._copy and f"{path}/".startswith(f"{self._sent}/")):
            return path
        return moved if os.path.exists(moved := self._copy + path.removeprefix(self._sent)) else path
