"""`sublet.Executor`: a `concurrent.futures` executor whose workers are jobs."""

import atexit
import math
import multiprocessing
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from multiprocessing.context import BaseContext
from typing import Any, ParamSpec, TypeVar, Unpack, cast

from sublet.client.connection import PathLike
from sublet.contracts.base import encode
from sublet.contracts.credentials import Credentials
from sublet.futures import parts, pickling, worker_program
from sublet.futures.dispatcher import Dispatcher
from sublet.futures.mapping import WithMap
from sublet.futures.pool import Pool
from sublet.futures.script_globals import SentGlobals
from sublet.futures.tasks import Kind
from sublet.jobspec import job_options
from sublet.units import parse_duration
from sublet_worker.calls import Imports
from sublet_worker.protocol import Start
from sublet_worker.script import initialize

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
        return Submitter(self._executor, self._with(options))

    def _with(self, options: TaskOptions) -> TaskOptions:
        env = {**(self._options.get("env") or {}), **(options.get("env") or {})}
        return self._options | options | {"env": env}

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        """Submit a task. The function and its arguments are pickled at once, and if that fails the future fails."""
        dispatcher = self._executor._dispatcher
        dispatcher.check_open()
        try:
            imports = worker_program.imports(self._executor._python, self._options)
            call = pickling.pack((fn, args, kwargs), imports, dispatcher.parts, self._executor._sent)
        except Exception as error:
            failed: Future[_T] = Future()
            failed.set_exception(error)
            return failed
        self._executor._before_first_task(imports)
        return dispatcher.submit(self._kind, call, self._priority, self._timeout)


class Executor(WithMap):
    """Runs Python calls on lent GPUs. A task that is evicted runs again, and its future knows nothing of it.

    The arguments up to `max_tasks_per_child` are those of `ProcessPoolExecutor`. It finds the cluster as `Client`
    does. `python` is the workers' interpreter: by default this one, or with `setup` or `image` their `python3`.
    A worker with nothing to do gives its GPUs back after `idle_timeout`. With `echo`, what tasks print is printed here.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: BaseContext | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        echo: bool = True,
        idle_timeout: float | str = 30,
        python: PathLike | None = None,
        url: str | None = None,
        state: PathLike | None = None,
        credentials: PathLike | Credentials | None = None,
        **options: Unpack[TaskOptions],
    ) -> None:
        if max_workers is not None and max_workers < 1:
            raise ValueError("max_workers must be greater than 0, or None for no limit")
        if mp_context is not None and not hasattr(mp_context, "get_start_method"):
            raise TypeError('mp_context must be a context, like multiprocessing.get_context("spawn")')
        self._start_method = mp_context.get_start_method(allow_none=True) if mp_context else None
        _check_max_tasks(max_tasks_per_child, self._start_method)
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        self._max_tasks = max_tasks_per_child
        self._initializer = None if initializer is None else (initializer, tuple(initargs))
        self._first_task, self._has_had_a_task = threading.Lock(), False
        self._sent = SentGlobals()
        self._python = os.fspath(python) if python else None
        workers = Pool(max_workers, parse_duration(idle_timeout))
        self._dispatcher = Dispatcher(url, state, credentials, workers, echo)
        _open.add(self._dispatcher)
        weakref.finalize(self, self._dispatcher.close).atexit = False
        folder = os.path.abspath(os.path.expanduser(options.get("cwd") or "."))
        # With no cycle, an executor that is dropped gives its GPUs back as soon as its tasks are done.
        self._default = Submitter(weakref.proxy(self), options | {"cwd": folder})

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        return self._default.submit(fn, *args, **kwargs)

    def options(self, **options: Unpack[TaskOptions]) -> Submitter:
        return Submitter(self, self._default._with(options))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks. With `wait`, the workers' jobs have ended by the time that this returns."""
        self._dispatcher.close()
        if cancel_futures:
            self._dispatcher.cancel_waiting()
        if wait:
            _finish(self._dispatcher, give_up=False)

    def stop(self) -> None:
        """Cancel every unfinished task, running or not, and shut down."""
        _finish(self._dispatcher, give_up=True)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        _finish(self._dispatcher, give_up=kind is KeyboardInterrupt)

    def _kind(self, options: TaskOptions) -> Kind:
        gang = options.get("layout") is not None
        job: dict[str, Any] = {"name": "python worker"}
        job |= {key: it for key, it in options.items() if key in job_options.WorkerOptions.__annotations__}
        job["env"] = {**(job.get("env") or {}), worker_program.BOOT_VARIABLE: worker_program.boot(gang)}
        command = worker_program.command(self._python, job)
        submission = job_options.build(command, cast(job_options.JobOptions, job))
        return Kind(encode(submission), gang, worker_program.has_own_environment(job))

    def _before_first_task(self, imports: Imports) -> None:
        """Take what workers start with at the moment that a process pool would: when the first task is submitted."""
        with self._first_task:
            if self._has_had_a_task:
                return
            part, held, store = None, list[parts.Held](), self._dispatcher.parts
            if self._initializer:
                try:
                    call, held = pickling.pack(
                        (initialize, self._initializer, {}), imports, store, self._sent
                    )
                except Exception as error:
                    error.add_note(
                        "Workers are on other machines, so initializer and initargs must be picklable."
                    )
                    raise
                part = store.add(parts.digest(call), call, held)
            authkey = bytes(multiprocessing.current_process().authkey)
            method = self._start_method or multiprocessing.get_start_method(allow_none=True)
            start = Start(list(sys.argv), authkey, method, self._max_tasks, part)
            self._dispatcher.start_workers_with(start, held)
            self._has_had_a_task = True


def _check_max_tasks(count: object, start_method: str | None) -> None:
    if count is None:
        return
    if not isinstance(count, int):
        raise TypeError("max_tasks_per_child must be an integer")
    if count < 1:
        raise ValueError("max_tasks_per_child must be 1 or more, or None for no limit")
    if start_method == "fork":
        raise ValueError(
            "max_tasks_per_child cannot be used with the fork start method; leave out mp_context"
        )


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
