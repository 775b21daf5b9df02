"""A Parsl executor. It needs the `parsl` extra."""

import math
import os
import signal
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

try:
    from parsl.app.errors import AppTimeout, RemoteExceptionWrapper
    from parsl.executors.base import ParslExecutor
    from parsl.executors.errors import InvalidResourceSpecification
    from parsl.executors.execute_task import execute_task
    from parsl.serialize.errors import SerializationError
    from parsl.serialize.facade import deserialize, pack_apply_message, serialize
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error}; install it with: pip install 'sublet[parsl]'", name=error.name
    ) from None

from sublet import procs
from sublet.errors import JobRejected, SubletError
from sublet.futures.calls import Verdict
from sublet.futures.executor import Executor, Submitter, TaskOptions

_KEYS = ("gpus", "cores", "memory", "priority", "running_time_min")
# Parsl warns of anything larger, for the sake of its own executors' transports.
_ANY_SIZE = 2**62


class SubletExecutor(ParslExecutor):
    """Runs Python and bash apps on lent GPUs. Other keyword arguments are those of `sublet.Executor`."""

    def __init__(
        self,
        label: str = "sublet",
        *,
        working_dir: str | None = None,
        storage_access: list[Any] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        self.label = label
        self.working_dir = working_dir
        self.storage_access = storage_access
        self._settings = settings
        self._executor: Executor | None = None

    def __repr__(self) -> str:
        """Parsl logs this, so it leaves out the settings: `url` and `env` may hold secrets."""
        return f"SubletExecutor(label={self.label!r})"

    def start(self) -> None:
        super().start()
        # As in HighThroughputExecutor, an app with no priority runs after all that have one.
        settings: dict[str, Any] = {"name": f"parsl {self.label}", "priority": -math.inf} | self._settings
        self._executor = Executor(**settings)

    def submit(
        self, func: Callable[..., Any], resource_specification: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Future[Any]:
        if self._executor is None:
            raise SubletError("this executor has not been started; put it in the Config given to parsl.load")
        submitter: Executor | Submitter = self._executor
        if resource_specification:
            try:
                submitter = submitter.options(**_options(resource_specification))
            except JobRejected as error:
                raise InvalidResourceSpecification(set(resource_specification), str(error)) from None
        try:
            app = pack_apply_message(func, args, kwargs, _ANY_SIZE)
        except TypeError as error:
            raise SerializationError(getattr(func, "__name__", repr(func))) from error
        return submitter.submit(_run, app)

    def shutdown(self) -> None:
        """Apps that have not finished are stopped, as with Parsl's other remote executors."""
        if self._executor:
            self._executor.stop()
        super().shutdown()


def _options(asked: Mapping[str, Any]) -> TaskOptions:
    if unknown := asked.keys() - set(_KEYS):
        raise InvalidResourceSpecification(unknown, f"Sublet takes: {', '.join(_KEYS)}")
    numbers = {key: _number(key, value) for key, value in asked.items()}
    options: TaskOptions = {}
    if "gpus" in numbers:
        options["gpus"] = numbers["gpus"]
    if "cores" in numbers:
        options["cpus"] = numbers["cores"]
    if "memory" in numbers:
        options["mem"] = int(numbers["memory"] * 2**20)
    if "priority" in numbers:
        options["priority"] = -numbers["priority"]
    return options


def _number(key: str, value: Any) -> Any:
    """Parsl's own examples give some numbers as text."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise InvalidResourceSpecification({key}, f"{key} must be a number, not {value!r}")
    return int(number) if number.is_integer() else number


class _Serialized:
    """A value that travels in Parsl's own format, so that its serializer plug-ins apply."""

    def __init__(self, value: object) -> None:
        self._data = serialize(value, _ANY_SIZE)

    def __reduce__(self) -> tuple[Callable[[bytes], object], tuple[bytes]]:
        return deserialize, (self._data,)


def _run(app: bytes) -> Verdict:
    """On a worker. Parsl leaves a timed-out app's processes running, so they are killed here.

    Any that have left this process's tree go with the worker's job.
    """
    result = execute_task(app)
    failed = isinstance(result, RemoteExceptionWrapper)
    timed_out = failed and isinstance(result.e_value, AppTimeout)
    if timed_out:
        procs.signal_descendants(os.getpid(), signal.SIGKILL)
    return Verdict(_Serialized(result), failed, spent=timed_out)
