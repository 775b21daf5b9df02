"""`sublet.Executor`: a `concurrent.futures` executor whose workers are jobs."""

import atexit
import math
import os
import sys
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar, Unpack, cast

from sublet.client.connection import PathLike
from sublet.contracts.base import encode
from sublet.contracts.credentials import Credentials
from sublet.futures import pickling, protocol
from sublet.futures.dispatcher import Dispatcher
from sublet.futures.mapping import WithMap
from sublet.futures.pool import Pool
from sublet.futures.tasks import Kind
from sublet.jobspec import job_options
from sublet.units import parse_duration

_P = ParamSpec("_P")
_T = TypeVar("_T")


class TaskOptions(job_options.WorkerOptions, total=False):
    """The options of a task's worker, and two that are the task's own.

    With `layout`, every rank runs the task, in a job of its own, and the result is rank 0's.
    """

    timeout: float | str | None
    priority: float


class Submitter(WithMap):
    """An executor's `submit` and `map`, with other options. It shares the executor's workers, and ends with it."""

    def __init__(self, executor: "Executor", options: TaskOptions) -> None:
        job_options.check_names(options, TaskOptions.__annotations__)
        self._executor = executor
        self._options = options
        self._priority, timeout = options.get("priority", 0), options.get("timeout")
        if not isinstance(self._priority, int | float) or math.isnan(self._priority):
            raise ValueError(f"priority is {self._priority!r}; give a number, higher to run sooner")
        self._timeout = None if timeout is None else parse_duration(timeout)
        self._kind = executor._kind(options)

    def options(self, **options: Unpack[TaskOptions]) -> "Submitter":
        """A submitter for tasks with other needs: `executor.options(gpus=2, timeout="1h").submit(train)`."""
        env = {**(self._options.get("env") or {}), **(options.get("env") or {})}
        return Submitter(self._executor, self._options | options | {"env": env})

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        """Submit a task. The function and its arguments are pickled at once, and if that fails the future fails."""
        dispatcher = self._executor._dispatcher
        dispatcher.check_open()
        try:
            call = pickling.pack(fn, args, kwargs)
        except Exception as error:
            failed: Future[_T] = Future()
            failed.set_exception(error)
            return failed
        return dispatcher.submit(self._kind, call, self._priority, self._timeout)


class Executor(WithMap):
    """Runs Python calls on lent GPUs. A task that is evicted runs again, and its future knows nothing of it.

    It finds the cluster as `Client` does. `python` is the workers' interpreter, by default this one.
    A worker with nothing to do gives its GPUs back after `idle_timeout`.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        idle_timeout: float | str = 30,
        python: PathLike | None = None,
        url: str | None = None,
        state: PathLike | None = None,
        credentials: PathLike | Credentials | None = None,
        **options: Unpack[TaskOptions],
    ) -> None:
        if max_workers is not None and max_workers < 1:
            raise ValueError("max_workers must be 1 or more, or None for no limit")
        self._python = os.fspath(python or sys.executable)
        self._dispatcher = Dispatcher(
            url, state, credentials, Pool(max_workers, parse_duration(idle_timeout))
        )
        _open.add(self._dispatcher)
        weakref.finalize(self, self._dispatcher.close).atexit = False
        folder = os.path.abspath(os.path.expanduser(options.get("cwd") or "."))
        self._default = Submitter(self, options | {"cwd": folder})

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        return self._default.submit(fn, *args, **kwargs)

    def options(self, **options: Unpack[TaskOptions]) -> Submitter:
        return self._default.options(**options)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks. With `wait`, the workers' jobs have ended by the time that this returns."""
        self._dispatcher.close()
        for future in self._dispatcher.unfinished() if cancel_futures else ():
            if not future.running():
                future.cancel()
        if wait:
            _finish(self._dispatcher, give_up=False)

    def stop(self) -> None:
        """Cancel every unfinished task, running or not, and shut down."""
        _finish(self._dispatcher, give_up=True)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        _finish(self._dispatcher, give_up=kind is KeyboardInterrupt)

    def _kind(self, options: TaskOptions) -> Kind:
        gang = options.get("layout") is not None
        ticket = protocol.Ticket(
            python=sys.implementation.cache_tag,
            credentials=self._dispatcher.first_credentials,
            subject=self._dispatcher.subject,
            key=self._dispatcher.key,
            same_python=self._python == sys.executable,
            gang=gang,
        )
        job: dict[str, Any] = {"name": "python worker"}
        job |= {key: it for key, it in options.items() if key in job_options.WorkerOptions.__annotations__}
        job["env"] = {**(job.get("env") or {}), protocol.TICKET_VARIABLE: encode(ticket).decode()}
        # -P keeps a file in the working folder from shadowing a module that the worker needs.
        command = [self._python, "-P", "-m", "sublet.futures.worker"]
        return Kind(encode(job_options.build(command, cast(job_options.JobOptions, job))), gang)


def _finish(dispatcher: Dispatcher, give_up: bool) -> None:
    """Wait for the tasks and then the workers. Ctrl-C cancels the tasks."""
    dispatcher.close()
    try:
        for future in dispatcher.unfinished() if give_up else ():
            future.cancel()
        dispatcher.join()
    except KeyboardInterrupt:
        if not give_up:
            _finish(dispatcher, give_up=True)
        raise


_open: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


@atexit.register
def _finish_all() -> None:
    """Like the standard executors, wait for unfinished tasks, unless an exception is ending the program."""
    for dispatcher in list(_open):
        _finish(dispatcher, give_up=hasattr(sys, "last_value"))
