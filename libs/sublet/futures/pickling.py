"""Pickling of calls and their results. Nothing else in Sublet unpickles."""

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
    """A function may return this in place of its value, to say how its task ended."""

    value: object
    failed: bool = False
    # The worker must not be used again.
    spent: bool = False


class _Raised(NamedTuple):
    # Pickled separately, so that the text survives an exception that cannot be rebuilt.
    error: bytes
    text: str


def _code_with_filename(
    filename: str, make: Callable[..., CodeType], arguments: tuple[object, ...]
) -> CodeType:
    return make(*arguments).replace(co_filename=filename)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the name of a function's file, which cloudpickle drops and tracebacks and `inspect.getsource` need."""

    def reducer_override(self, value: object) -> object:
        if type(value) is CodeType:
            return _code_with_filename, (value.co_filename, *self.dispatch_table[CodeType](value))
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def call_with_pickled(function: Callable[..., _T], args: bytes) -> _T:
    """On a worker: call a function whose arguments were pickled before the task was submitted."""
    return function(*pickle.loads(args))


def pack(function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> bytes:
    """Pickle the import path and then the call. The path is first, since unpickling the call imports modules."""
    file = io.BytesIO()
    path = [entry if entry.startswith("/") else os.path.abspath(entry) for entry in map(str, sys.path)]
    pickle.dump(path, file)
    _Pickler(file).dump((function, args, kwargs))
    return file.getvalue()


def run(call: bytes, set_path: Callable[[list[str]], None]) -> tuple[bytes, TaskResult]:
    """On a worker: run a call, and return its pickled result and how it ended. `SystemExit` is not caught."""
    file = io.BytesIO(call)
    try:
        set_path(pickle.load(file))
        function, args, kwargs = pickle.load(file)
        value = function(*args, **kwargs)
        outcome = value if isinstance(value, TaskResult) else TaskResult(value)
        return dumps(outcome.value), outcome._replace(value=None)
    except SystemExit:
        raise
    except BaseException as error:
        text, pickled = traceback.format_exc().rstrip(), b""
        with suppress(Exception):
            pickled = dumps(error)
        return pickle.dumps(_Raised(pickled, text)), TaskResult(None, failed=True)


def set_result(future: Future[Any], result: bytes | bytearray) -> None:
    """Unpickle a task's result, and give the future its value or its exception."""
    try:
        value = pickle.loads(result)
    except BaseException as error:  # importing a script can end in `SystemExit`
        error.add_note("The task finished, but its result could not be unpickled here.")
        return future.set_exception(error)
    if isinstance(value, _Raised):
        return future.set_exception(_unpickle_error(value))
    return future.set_result(value)


def _unpickle_error(raised: _Raised) -> BaseException:
    error: BaseException
    try:
        error = pickle.loads(raised.error)
    except BaseException:
        last_line = raised.text.splitlines()[-1]
        error = SubletError(f"the task raised an exception that cannot be pickled: {last_line}")
    error.__cause__ = RemoteTraceback(f"\n{raised.text}")
    return error
