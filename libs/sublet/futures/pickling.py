"""Pickles calls, and unpickles their results. `sublet_worker.calls` is the other end."""

import io
import pickle
from concurrent.futures import Future
from typing import Any, NamedTuple

from sublet.errors import SubletError
from sublet.futures.errors import RemoteTraceback, TaskExited, WorkerFailed
from sublet.futures.parts import Held, Parts
from sublet.futures.script_globals import ScriptGlobals, SentGlobals
from sublet_worker.calls import OFFSET_BYTES, Context, Imports, Raised
from sublet_worker.protocol import Part
from sublet_worker.script import Group


class Packed(NamedTuple):
    data: bytes
    # What the data leaves out. It must be kept for as long as a worker may need it.
    held: list[Held]


def pack(
    value: object, imports: Imports | None = None, parts: Parts | None = None, sent: SentGlobals | None = None
) -> Packed:
    """Pickle a value with the globals that it needs. Without `parts`, nothing is left out."""
    script, file = ScriptGlobals(), io.BytesIO()
    held: list[Held] = []
    script.dump(value, file)
    if sent and (names := script.names):
        script.add_all(sent.add(names))
    if not (imports or script.names):
        return Packed(file.getvalue() + bytes(OFFSET_BYTES), held)
    groups = [
        Group(versions, parts.add(digest, data, held) if parts else Part(digest, len(data), data))
        for versions, digest, data in script.groups()
    ]
    offset = file.tell()
    pickle.dump(Context(imports, groups), file)
    file.write(offset.to_bytes(OFFSET_BYTES))
    return Packed(file.getvalue(), held)


def set_result(future: Future[Any], result: bytes | bytearray) -> None:
    """Unpickle a task's result, and give the future its value or its exception."""
    try:
        value = pickle.loads(result)
    except BaseException as error:  # importing a script can end in `SystemExit`
        failure = WorkerFailed(f"the task finished, but its result could not be unpickled here: {error!r}")
        failure.__cause__ = error
        return future.set_exception(failure)
    if isinstance(value, Raised):
        return future.set_exception(_unpickle_error(value))
    return future.set_result(value)


def _unpickle_error(raised: Raised) -> BaseException:
    error: BaseException
    last_line = raised.text.splitlines()[-1]
    if not raised.started:
        error = WorkerFailed(f"the worker could not unpickle the task: {last_line}")
        if last_line.startswith("ModuleNotFoundError"):
            error.add_note("Modules are not sent with tasks. See the executor's sync=, setup= and python=.")
    else:
        try:
            error = pickle.loads(raised.error)
        except BaseException:
            error = SubletError(f"the task raised an exception that cannot be pickled: {last_line}")
    if type(error) is SystemExit:
        error = TaskExited(*error.args)
    error.__cause__ = RemoteTraceback(f"\n{raised.text}")
    return error
