"""A call and its result as bytes. Nothing else in Sublet unpickles."""

import io
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from types import CodeType
from typing import Any, NamedTuple, TypeVar

import cloudpickle

from sublet.errors import SubletError

_T = TypeVar("_T")


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that a task raised: its traceback on the worker, as text."""


class TaskResult(NamedTuple):
    """What a function returns to say more about its task than the value."""

    value: object
    failed: bool = False
    # The worker must not be used again.
    spent: bool = False


class _Raised(NamedTuple):
    # Pickled apart, so that the text survives an exception that cannot be rebuilt.
    error: bytes
    text: str


def _code_in(filename: str, make: Callable[..., CodeType], arguments: tuple[object, ...]) -> CodeType:
    return make(*arguments).replace(co_filename=filename)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle drops the name of a function's file, which tracebacks and `inspect.getsource` need."""

    def reducer_override(self, value: object) -> object:
        if type(value) is CodeType:
            return _code_in, (value.co_filename, *self.dispatch_table[CodeType](value))
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def call_with_pickled(function: Callable[..., _T], args: bytes) -> _T:
    """On a worker: call a function whose arguments were pickled before the task was submitted."""
    return function(*pickle.loads(args))


def pack(function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> bytes:
    """The import path goes first, since unpickling the call imports its modules."""
    file = io.BytesIO()
    pickle.dump(
        [entry if entry.startswith("/") else os.path.abspath(entry) for entry in map(str, sys.path)], file
    )
    _Pickler(file).dump((function, args, kwargs))
    return file.getvalue()


def run(call: bytes, set_path: Callable[[list[str]], None]) -> tuple[bytes, TaskResult]:
    """On a worker. Returns the packed result too. `SystemExit` is let through, and ends the worker."""
    file = io.BytesIO(call)
    try:
        set_path(pickle.load(file))
        function, args, kwargs = pickle.load(file)
        value = function(*args, **kwargs)
        verdict = value if isinstance(value, TaskResult) else TaskResult(value)
        return dumps(verdict.value), verdict._replace(value=None)
    except SystemExit:
        raise
    except BaseException as error:
        text, pickled = traceback.format_exc().rstrip(), b""
        with suppress(Exception):
            pickled = dumps(error)
        return pickle.dumps(_Raised(pickled, text)), TaskResult(None, failed=True)


def settle(future: Future[Any], result: bytes | bytearray) -> None:
    try:
        value = pickle.loads(result)
    except BaseException as error:  # importing a script can end in `SystemExit`
        error.add_note("The task finished, but its result could not be unpickled here.")
        return future.set_exception(error)
    if isinstance(value, _Raised):
        return future.set_exception(_rebuilt(value))
    return future.set_result(value)


def _rebuilt(raised: _Raised) -> BaseException:
    error: BaseException
    try:
        error = pickle.loads(raised.error)
    except BaseException:
        error = SubletError(
            f"the task raised an exception that cannot be pickled: {raised.text.splitlines()[-1]}"
        )
    error.__cause__ = RemoteTraceback(f"\n{raised.text}")
    return error
