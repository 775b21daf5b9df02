"""A Parsl executor. It needs the `parsl` extra."""

import math
import os
import signal
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

try:
    from parsl.app.errors import AppTimeout, MissingOutputs, RemoteExceptionWrapper
    from parsl.executors.base import ParslExecutor
    from parsl.executors.errors import InvalidResourceSpecification
    from parsl.executors.execute_task import execute_task
    from parsl.monitoring.radios.base import RadioConfig
    from parsl.monitoring.radios.filesystem import FilesystemRadio
    from parsl.serialize.errors import SerializationError
    from parsl.serialize.facade import deserialize, pack_apply_message, serialize
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error}; install it with: pip install 'sublet[parsl]'", name=error.name
    ) from None

from sublet.errors import JobRejected, SubletError
from sublet.futures.executor import Executor, Submitter, TaskOptions
from sublet.host import processes
from sublet_worker.calls import TaskResult

_RANK_KEYS = ("num_nodes", "num_ranks", "ranks_per_node")
_KEYS = ("gpus", "cores", "memory", "priority", "running_time_min", *_RANK_KEYS)
# Under Parsl's MPIExecutor these start the ranks. Here every rank already runs the app.
_NO_LAUNCHERS = {f"PARSL_{name}_PREFIX": "" for name in ("MPI", "MPIEXEC", "SRUN", "APRUN")}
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
        remote_monitoring_radio: RadioConfig | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        self.label = label
        self.working_dir = working_dir
        self.storage_access = storage_access
        self.remote_monitoring_radio = remote_monitoring_radio or FilesystemRadio()
        self._settings = settings
        self._executor: Executor | None = None

    def __repr__(self) -> str:
        """Leave out the settings, since Parsl logs this, and `url` and `env` may hold secrets."""
        return f"SubletExecutor(label={self.label!r})"

    def start(self) -> None:
        super().start()
        # As in HighThroughputExecutor, an app with no priority runs after all that have one.
        settings: dict[str, Any] = {"name": f"parsl {self.label}", "priority": -math.inf, "echo": False}
        self._executor = Executor(**settings | self._settings)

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
        """Stop the apps that have not finished, as Parsl's other remote executors do."""
        if self._executor:
            self._executor.stop()
        super().shutdown()


def _options(asked: Mapping[str, Any]) -> TaskOptions:
    if unknown := asked.keys() - set(_KEYS):
        raise InvalidResourceSpecification(unknown, f"Sublet takes: {', '.join(_KEYS)}")
    numbers = {key: _number(key, value) for key, value in asked.items()}
    options: TaskOptions = {}
    if numbers.keys() & set(_RANK_KEYS):
        options = _with_ranks(numbers)
    else:
        if "gpus" in numbers:
            options["gpus"] = numbers["gpus"]
        if "cores" in numbers:
            options["cpus"] = numbers["cores"]
    if "memory" in numbers:
        options["mem"] = int(numbers["memory"] * 2**20)
    if "priority" in numbers:
        options["priority"] = -numbers["priority"]
    return options


def _with_ranks(numbers: Mapping[str, Any]) -> TaskOptions:
    """The options for an MPI app. Any two of the counts give the third. `gpus` and `cores` are for all ranks together."""
    given = numbers.keys() & set(_RANK_KEYS)
    if not all(isinstance(numbers[key], int) and numbers[key] > 0 for key in given):
        raise InvalidResourceSpecification(given, "give whole numbers, from 1")
    nodes, each = numbers.get("num_nodes"), numbers.get("ranks_per_node")
    ranks = numbers.get("num_ranks") or (nodes or 1) * (each or 1)
    each = each or (nodes and math.ceil(ranks / nodes))
    if nodes and each and math.ceil(ranks / each) != nodes:
        raise InvalidResourceSpecification(
            given, f"{ranks} ranks, {each} to a node, do not make {nodes} nodes"
        )
    gpus = numbers.get("gpus", ranks)
    if gpus > ranks and gpus % ranks:
        raise InvalidResourceSpecification({"gpus"}, f"{gpus} GPUs cannot be shared evenly by {ranks} ranks")
    layout = {
        "ranks": ranks,
        "ranks_per_node": each,
        "cores_per_rank": max(numbers.get("cores", ranks) // ranks, 1),
        "gpu_processes": min(gpus, ranks),
        "gpus_per_rank": max(gpus // ranks, 1),
        "mpi": True,
    }
    counts = dict(zip(_RANK_KEYS, (nodes, ranks, each), strict=True))
    variables = {f"PARSL_{key.upper()}": str(count) for key, count in counts.items() if count}
    # The layout stands in for the executor's own `gpus` and `cpus`.
    return {"layout": layout, "env": _NO_LAUNCHERS | variables, "gpus": 1, "cpus": None}


def _number(key: str, value: Any) -> Any:
    """Read a number, which may be given as text, as in Parsl's own examples."""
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


def _run(app: bytes) -> TaskResult:
    """Run an app on a worker. Parsl leaves a timed-out app's processes running, so they are killed here.

    Any that have left this process's tree go with the worker's job.
    """
    result = execute_task(app)
    error = result.e_value if isinstance(result, RemoteExceptionWrapper) else None
    if isinstance(error, MissingOutputs) and os.environ.get("RANK", "0") != "0":
        error = None  # they may be rank 0's to write, and it checks too
    if timed_out := isinstance(error, AppTimeout):
        processes.signal_descendants(os.getpid(), signal.SIGKILL)
    return TaskResult(_Serialized(result), failed=error is not None, spent=timed_out)
